import pytest
import torch

from tests.oracle import assert_like_loop
from tests.rules.layouts import (
    assert_all_layouts,
    assert_raises_like_loop,
    floats,
    ints,
    masks,
    padded,
    runs_of,
)

ALL = slice(None)


def written(x, where, values):
    x = x.clone()
    x[where] = values
    return x


@pytest.mark.parametrize(
    ("shape", "where"),
    [
        ((3,), lambda m: m),
        ((3, 3), lambda m: m),
        ((3, 3, 3), lambda m: m),
        ((3,), lambda m: (ALL, m)),
        ((3, 3), lambda m: (..., m)),
        ((3,), lambda m: (m, ALL, torch.tensor([2]))),
        ((3, 3), lambda m: (m, torch.tensor([[2], [0]]))),
        ((3,), lambda m: (ALL, torch.tensor([[2], [0]]), m)),
        ((3,), lambda m: (m, ALL, m.flip(0))),
    ],
)
def test_reading_and_writing_by_a_mask(shape, where):
    def func(x, mask):
        picked = x[where(mask)]
        x = x * (1 + 0 * mask.sum())
        changed = x.clone()
        changed[where(mask)] += picked.cos()
        return padded(picked), changed, written(x, where(mask), 2.0)

    assert_all_layouts(func, floats(3, 3, 3, 3), masks(3, *shape))


def test_a_shared_mask_of_two_dims_beside_a_mapped_index():
    mask = torch.tensor([[True, False], [True, True]])
    assert_all_layouts(lambda x, i: x[mask, i], floats(3, 2, 2, 4), ints(-4, 4, 3, 3))
    assert_all_layouts(lambda x, i: x[mask, :, i], floats(3, 2, 2, 3, 4), ints(-4, 4, 3, 3))


def test_masks_without_hits_and_empty_indices():
    nothing = torch.zeros(3, 4, dtype=torch.bool)
    assert_all_layouts(lambda x, m: x[:, m], floats(3, 2, 4), nothing)
    assert_all_layouts(
        lambda x, i: x[i, torch.tensor([[1], [3]])], floats(3, 2, 4), ints(0, 1, 3, 0)
    )


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("shape", [(), (1,), (4,), (1, 4), (3, 1, 4)])
def test_values_that_are_equal_at_all_hits_need_no_split(shape, accumulate):
    def func(x, mask, values):
        return torch.ops.aten.index_put(x, [None, mask], values, accumulate)

    args = floats(3, 3, 2, 2, 4), masks(3, 2, 2), floats(3, *shape)
    assert_all_layouts(func, *args)
    assert runs_of(func, *args) == 1


def test_writing_a_number_needs_no_split():
    assert runs_of(lambda x: written(x, x > 0, 0), floats(16, 5)) == 1
    assert runs_of(lambda x, s: written(x, x > 0, s), floats(16, 5), ints(0, 9, 16)) == 1


def test_examples_with_different_numbers_of_hits_rejoin():
    assert runs_of(lambda v: v[v > 0].sum(), floats(200, 6)) <= 3


@pytest.mark.parametrize(
    "func",
    [
        lambda x: padded(x.nonzero()),
        lambda x: padded(torch.argwhere(x)),
        lambda x: [padded(column) for column in x.nonzero(as_tuple=True)],
        lambda x: [padded(column) for column in torch.where(x > 0)],
        lambda x: x.nonzero_static(size=3, fill_value=-7) if x.ndim else x,
        lambda x: x.nonzero_static(size=0),
    ],
)
@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (2, 0)])
def test_nonzero(func, shape):
    assert_all_layouts(func, floats(4, *shape).relu(), grad=False)


@pytest.mark.parametrize(("shape", "covered"), [((2, 3), (3,)), ((3,), (2, 3)), ((), ())])
def test_masked_operators_broadcast(shape, covered):
    x, mask = floats(3, *shape), masks(3, *covered)
    assert_all_layouts(lambda x, m: padded(x.masked_select(m)), x, mask)
    assert_all_layouts(torch.masked_scatter, x, mask, floats(3, 2, 4))
    assert_all_layouts(torch.masked_fill, x, mask, floats(3))
    assert runs_of(torch.masked_scatter, x, mask, floats(3, 7)) == 1


def test_masked_operators_in_place():
    def func(x, mask, source):
        x = x + source[0] * mask
        return x.clone().masked_scatter_(mask, source), x.clone().masked_fill_(mask, source[1])

    assert_all_layouts(func, floats(3, 2, 3), masks(3, 3), floats(3, 6))


def test_ill_formed_masks_raise():
    x, mask = floats(2, 3), torch.tensor([[True, False, False], [True, True, True]])
    assert_raises_like_loop(lambda x, m: x[m[:2]], x, mask)
    assert_raises_like_loop(lambda x, m: written(x, m[:2], 0), x, mask)
    assert_raises_like_loop(lambda x, m: written(x, m, x[:2]), x, mask)
    assert_raises_like_loop(lambda x, m: x.masked_scatter(m, x[:2]), x, mask)
    assert_raises_like_loop(lambda x, m: x.masked_select(m.long()), x, mask)
    assert_raises_like_loop(lambda x, m: x.masked_fill(m, x), x, mask)


def test_a_0d_mask():
    func = lambda x, flag: x[flag, 1:].sum(0)
    assert_like_loop(func, floats(3, 4, 2), torch.tensor([True, False, True]), fallback="allow")
