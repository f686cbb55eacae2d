"""Backward kernels when only the cotangent is mapped, as in every Jacobian."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import vjp

from batching import vmap
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rules.layers import randn


def assert_pullback(f, *args):
    output, pull = vjp(f, *args)
    seeds = torch.randn(2, 3, *output.shape, dtype=output.dtype)
    with torch.no_grad():
        assert_like_loop(pull, seeds[0])
        assert_like_loop(pull, seeds[0].movedim(0, -1).contiguous(), in_dims=-1)
        assert_same(vmap(vmap(pull, fallback="error"))(seeds), loop(loop(pull))(seeds))


@pytest.mark.parametrize("p", [1.0, 2.0, 3.0, float("inf")])
@pytest.mark.parametrize(("first", "second"), [((), ()), ((2,), ()), ((2, 1), (3,))])
def test_cdist(first, second, p):
    f = lambda a, b: torch.cdist(a, b, p)
    a, b = randn(3, *first, 5, 3), randn(3, *second, 4, 3)
    assert_pullback(f, a[0].detach(), b[0].detach())
    assert_like_loop(torch.func.grad(lambda *args: f(*args).sin().sum(), (0, 1)), a.data, b.data)


@pytest.mark.parametrize("rows", [(), (1,), (2,)])
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("space", [2, 3])
def test_fractional_max_pool(space, channels, rows):
    pool = getattr(F, f"fractional_max_pool{space}d")
    samples = torch.rand(*rows or [1], channels, space, dtype=torch.float64)
    f = lambda x: pool(x, 2, 3, _random_samples=samples)
    assert_pullback(f, randn(*rows, channels, *[6] * space).detach())
