import pytest
import torch
import torch.nn.functional as F

from tests.oracle import assert_like_loop
from tests.rules.layouts import (
    assert_all_layouts,
    assert_no_loop,
    assert_raises_like_loop,
    floats,
    ints,
    padded,
)


@pytest.mark.parametrize("dim", [None, 0, -1])
def test_repeat_interleave(dim):
    func = lambda x, counts: padded(x.repeat_interleave(counts, dim))
    assert_all_layouts(func, floats(3, 3, 3), ints(0, 3, 3, 9 if dim is None else 3))
    assert_all_layouts(func, floats(3, 3, 3), ints(0, 3, 3))


def test_repeat_interleave_with_a_known_size():
    counts = torch.tensor([[1, 3], [4, 0], [2, 2]], dtype=torch.int32)
    func = lambda counts: torch.repeat_interleave(counts, output_size=4)
    assert_all_layouts(func, counts)
    assert_raises_like_loop(func, torch.tensor([[1, 2], [4, 1]]))
    assert_raises_like_loop(func, torch.tensor([[2, 2], [5, -1]]))


@pytest.mark.parametrize("minlength", [0, 4, 9])
@pytest.mark.parametrize("length", [0, 3])
def test_bincount(minlength, length):
    x = ints(0, 7, 4, length)
    assert_all_layouts(lambda x: padded(x.bincount(minlength=minlength)), x.byte())
    for dtype in (torch.float32, torch.float16, torch.int32):
        weights = (4 * floats(4, length)).to(dtype)
        assert_all_layouts(lambda x, w: padded(x.bincount(w, minlength)), x, weights, grad=False)


@pytest.mark.parametrize("shape", [(), (3,), (2, 2)])
@pytest.mark.parametrize("classes", [-1, 5])
def test_one_hot(shape, classes):
    func = lambda x, labels: padded(x * F.one_hot(labels, classes))
    assert_all_layouts(func, floats(4), ints(0, 5, 4, *shape))


def test_a_fixed_number_of_classes_needs_no_split_under_grad():
    loss = lambda logits, label: (logits.log_softmax(0) * F.one_hot(label, 300)).sum()
    assert_like_loop(torch.func.grad(loss), floats(200, 300), torch.arange(200))


@pytest.mark.parametrize("bad", [-1, 3])
def test_a_class_out_of_range_raises(bad):
    labels = torch.tensor([[0, 1], [bad, 2]])
    assert_raises_like_loop(lambda x: F.one_hot(x, 3), labels, match="outside the range")
    assert_raises_like_loop(F.one_hot, -labels.abs(), match="outside the range")
    assert_raises_like_loop(lambda x: x.bincount(minlength=4), labels - 1)


def test_an_error_is_caught_only_for_the_examples_that_raise_it():
    def func(x):
        try:
            return x.bincount(minlength=3)
        except RuntimeError:
            return -torch.ones(3, dtype=torch.int64)

    assert_like_loop(func, torch.tensor([[0, 1], [-1, 2], [2, 2]]))


def test_no_loop():
    assert_no_loop(lambda x: (x.bincount(minlength=5), F.one_hot(x, 5)), ints(0, 5, 4, 6))
