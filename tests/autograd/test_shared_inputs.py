"""An autograd.Function of shared inputs, and autograd's own batching inside a map."""

import pytest
import torch

from batching import vmap
from tests.oracle import assert_like_loop, assert_same


def rounding(backward):
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            ctx.save_for_backward(w)
            return (4 * w).round() / 4

    Rounded.backward = staticmethod(lambda ctx, seed: backward(seed, *ctx.saved_tensors))
    return Rounded.apply


def zero_outside(seed, w):
    seed = seed.clone()
    seed[w.abs() > 1] = 0
    return seed


LINEAR = [lambda g, w: g, lambda g, w: g * (w.abs() < 1) - g.T @ w / 2, zero_outside]
OTHERS = [
    lambda g, w: g.clamp(-0.1, 0.1),
    lambda g, w: g + w,
    lambda g, w: g * g,
    lambda g, w: g.half().float(),
    lambda g, w: g * max(g.flatten().tolist()),
]


@pytest.mark.parametrize("backward", LINEAR + OTHERS)
def test_gradients_are_the_loops(backward):
    rounded, w = rounding(backward), torch.randn(3, 3, requires_grad=True)
    func = lambda x: rounded(w) @ x
    assert_like_loop(func, torch.randn(4, 3), wrt=[w], fallback="allow", tol=1e-5)


@pytest.mark.parametrize("backward", LINEAR)
def test_the_result_is_shared(backward):
    rounded, w = rounding(backward), torch.randn(3, 3, requires_grad=True)
    _, got = vmap(lambda x: (x, rounded(w)), out_dims=(0, None))(torch.randn(4))
    assert_same(got, rounded(w))


def test_vectorised_hessian_inside():
    def func(x):
        return torch.autograd.functional.hessian(lambda x: x.prod() ** 2, x, vectorize=True)

    assert_like_loop(func, torch.randn(5, 3))
