import pytest
import torch
import torch.nn.functional as F

from batching import vmap
from tests.oracle import assert_like_loop


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("rows", [(), (0,), (1,), (3,)])
@pytest.mark.parametrize("in_dims", [(0, 0), (-1, -1), (0, None), (None, 0)])
def test_with_ignored_rows(reduction, rows, in_dims):
    x, y = torch.randn(6, *rows, 4, requires_grad=True), torch.randint(4, (6, *rows))
    y[1] = 2
    args = [t[0] if dim is None else t.movedim(0, dim) for t, dim in zip((x, y), in_dims)]
    loss = lambda x, y: F.cross_entropy(x, y, ignore_index=2, reduction=reduction)
    assert_like_loop(loss, *args, in_dims=in_dims)


def test_nested_and_empty():
    x, y = torch.randn(2, 3, 5, 4, requires_grad=True), torch.randint(4, (2, 3, 5))
    assert_like_loop(vmap(F.cross_entropy), x, y)
    assert vmap(F.cross_entropy)(x[0, :0], y[0, :0]).shape == (0,)


def test_a_class_out_of_range_raises():
    with pytest.raises(IndexError, match="out of bounds"):
        vmap(F.cross_entropy)(torch.randn(2, 4), torch.tensor([0, 4]))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="new in PyTorch 2.13")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("in_dims", [0, (0, None, 0, None), (None, 0, None, None)], ids=str)
def test_fused_with_a_linear_layer(reduction, in_dims):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2, allow_retain_graph=True)
    settings = {"reduction": reduction, "ignore_index": 1, "weight": torch.rand(6) + 0.5}

    def f(x, table, target, bias):
        return F.linear_cross_entropy(
            x, table, target, linear_bias=bias, options=options, **settings
        )

    x, table, bias = (torch.randn(3, *shape).requires_grad_() for shape in ((5, 4), (6, 4), (6,)))
    args = x, table, torch.randint(6, (3, 5)), bias
    dims = in_dims or (0, 0, 0, 0)
    args = [arg[0] if dim is None else arg for arg, dim in zip(args, dims)]
    assert_like_loop(f, *args, in_dims=in_dims, tol=1e-4)
