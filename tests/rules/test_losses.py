import pytest
import torch
import torch.nn.functional as F

from batching import vmap
from tests.oracle import assert_like_loop
from tests.rules.layers import assert_any_mapping, randn

every_reduction = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


@every_reduction
@pytest.mark.parametrize(("rows", "targets"), [((), ()), ((), (1,)), ((2,), (2,)), ((1,), ())])
@pytest.mark.parametrize("p", [1, 2])
def test_multi_margin(reduction, rows, targets, p):
    f = lambda x, y, weight: F.multi_margin_loss(x, y, p, 0.7, weight, reduction=reduction)
    assert_any_mapping(f, randn(3, *rows, 4), torch.randint(4, (3, *targets)), randn(3, 4).detach())


@every_reduction
@pytest.mark.parametrize("rows", [(), (2,)])
def test_multilabel_margin(reduction, rows):
    f = lambda x, y: F.multilabel_margin_loss(x, y, reduction=reduction)
    assert_any_mapping(f, randn(3, *rows, 4), torch.randint(-1, 4, (3, *rows, 4)))


@every_reduction
def test_soft_margin(reduction):
    f = lambda x, y: F.soft_margin_loss(x, y, reduction=reduction)
    assert_any_mapping(f, randn(3, 2, 4), randn(3, 2, 4).detach().sign())


@every_reduction
@pytest.mark.parametrize("shape", [(4,), (5, 4), (2, 4, 3), (2, 4, 3, 2), (0, 4)])
@pytest.mark.parametrize("ignored", [1, -100])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy(reduction, shape, ignored, smoothing):
    targets = torch.randint(4, (3, *shape[:-1][:1], *shape[2:]))
    targets[targets == 1] = targets[2] = ignored
    options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
    f = lambda *args: F.cross_entropy(*args, **options)
    assert_any_mapping(f, randn(3, *shape), targets)
    assert_any_mapping(f, randn(3, *shape), targets, randn(3, 4).detach().exp())


@pytest.mark.parametrize("weighted", [False, True])
def test_an_ignored_row_may_hold_anything(weighted):
    x, targets = randn(3, 2, 4).detach(), torch.tensor([[-100, 1], [2, 3], [0, -100]])
    x[0, 0], x[2, 1] = torch.nan, -torch.inf
    weight = torch.rand(4, dtype=x.dtype) if weighted else None
    assert_any_mapping(
        lambda x, y: F.nll_loss(x, y, weight), x.requires_grad_(), targets, always=[0, 1]
    )


@pytest.mark.parametrize("bad", [-2, 4])
@pytest.mark.parametrize("loss", [F.nll_loss, F.multi_margin_loss])
def test_a_target_out_of_range_raises(loss, bad):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        vmap(loss)(randn(2, 2, 4), torch.tensor([[0, bad], [1, 2]]))


@every_reduction
@pytest.mark.parametrize("joined", [False, True])
def test_ctc_with_lengths_for_each_example(reduction, joined):
    targets = torch.randint(1, 4, (3, 4) if joined else (3, 2, 3))
    lengths = torch.tensor([[6, 5], [1, 6], [4, 4]]), torch.tensor([[2, 2], [3, 1], [1, 3]])
    f = lambda x, *rest: F.ctc_loss(
        x.log_softmax(-1), *rest, reduction=reduction, zero_infinity=True
    )
    assert_any_mapping(f, randn(3, 6, 2, 4), targets, *lengths)
    assert_like_loop(lambda x, y: f(x, y, [6, 5], [3, 1]), randn(3, 6, 2, 4), targets)


def test_ctc_of_one_sequence():
    args = randn(3, 6, 4), torch.randint(1, 4, (3, 2)), torch.tensor([6, 4, 5]), torch.full((3,), 2)
    assert_any_mapping(F.ctc_loss, *args)


def test_ctc_targets_reach_no_neighbour():
    lengths = torch.full((2, 1), 6), torch.tensor([[1], [3]])
    with pytest.raises(RuntimeError, match=r"(?s)size at least 3.*example 1"):
        vmap(F.ctc_loss)(randn(2, 6, 1, 4), torch.ones(2, 1, 2, dtype=torch.long), *lengths)
