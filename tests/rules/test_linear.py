import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.oracle import assert_like_loop
from tests.rules.layers import assert_any_mapping, assert_sample_grads, randn


@pytest.mark.parametrize("leading", [(), (1,), (3,), (2, 3)])
def test_large_weight_gradients(leading):
    assert_sample_grads(nn.Linear(300, 400), torch.randn(10, *leading, 300), tol=1e-4)


def test_large_products_are_differentiable():
    assert_like_loop(torch.mm, randn(5, 400, 1), randn(5, 1, 300))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("scales", [{}, {"alpha": 2, "beta": -1}])
def test_large_layer_with_a_shared_bias(dim, scales):
    bias, weight = randn(7), randn(200, 7)
    xs = randn(5, 80, 200).movedim(0, dim)
    layer = lambda x: torch.addmm(bias, x, weight, **scales)
    assert_like_loop(layer, xs, in_dims=dim, wrt=[bias, weight])


def test_large_layer_under_autocast():
    layer = nn.Linear(200, 7)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert_like_loop(layer, torch.randn(5, 80, 200), tol=6e-2)


@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
def test_linear_under_autocast(leading):
    args = [randn(3, *shape, dtype=torch.float32) for shape in ((*leading, 4), (5, 4), (5,))]
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_any_mapping(F.linear, *args, tol=6e-2)


@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
def test_bilinear(leading):
    args = randn(3, *leading, 4), randn(3, *leading, 5), randn(3, 2, 4, 5), randn(3, 2)
    assert_any_mapping(F.bilinear, *args)


@pytest.mark.parametrize(
    "shapes",
    [((8, 4), (3, 4, 12)), ((4, 8), (8, 12)), ((3, 4, 12), (12, 8)), ((3, 4, 8), (3, 8, 4))],
)
def test_grouped_products(shapes):
    args = [randn(3, *shape, dtype=torch.float32) for shape in shapes]
    if min(map(len, shapes)) == 2:
        args.append(torch.tensor([[2, 2, 8], [0, 5, 8], [4, 8, 8]], dtype=torch.int32))
    assert_any_mapping(lambda *args: torch._grouped_mm(*args).sin(), *args, tol=1e-4)


def test_jacobians_of_prelu():
    assert_like_loop(
        torch.func.jacrev(F.prelu, (0, 1)), randn(3, 2, 4), randn(4), in_dims=(0, None)
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_a_sum_of_integer_products_keeps_its_dtype(dtype):
    args = (torch.randint(20, (3, *shape), dtype=dtype) for shape in ((4,), (2, 3, 5), (2, 5, 4)))
    assert_like_loop(lambda *args: torch.addbmm(*args, beta=2, alpha=3), *args)
