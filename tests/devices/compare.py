"""Comparisons with the loop by relative error, since a device's kernels round in their own ways."""

import torch
from torch.func import grad
from torch.utils import _pytree as pytree

import batching
from tests.oracle import loop


def vmap(f, **options):
    return batching.vmap(f, fallback="error", **options)


def assert_near(got, want, tol=1e-3):
    for ours, theirs in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
        ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
        assert (ours - theirs).norm() <= tol * (theirs.norm() + 1e-4)


def plain_grad(f, x, *args):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(f(x, *args), x)[0]


def forward(f, x, tol):
    assert_near(vmap(f)(x), loop(f)(x), tol)


def backward(f, x, tol):
    weigh = lambda y: (y.float() * torch.arange(y.shape[-1], device=y.device).cos()).sum()
    got, want = (plain_grad(lambda x, g=g: weigh(g(x)), x) for g in (vmap(f), loop(f)))
    assert_near(got, want, tol)


def inner_grad(f, x, tol):
    scalar = lambda x: f(x).float().sin().sum()
    assert_near(vmap(grad(scalar))(x), loop(lambda x: plain_grad(scalar, x))(x), tol)


def jacobian(f, x, tol):
    g = lambda x: f(x).flatten()[-6:]
    got = batching.jacrev(g, fallback="error")(x[0])
    assert_near(got, torch.autograd.functional.jacobian(g, x[0]), tol)


WAYS = [forward, backward, inner_grad, jacobian]


def assert_sample_gradients(model, loss, batch, tol):
    """The three gradient functions."""
    params = [p for p in model.parameters() if p.requires_grad]

    def one(*row):
        grads = torch.autograd.grad(loss(*(x[None] for x in row)), params, materialize_grads=True)
        return torch.cat([g.flatten() for g in grads])

    want = loop(one)(*batch)
    norms = want.float().norm(dim=1)
    grads = batching.per_sample_grad(loss, model, fallback="error")(*batch)
    assert_near(torch.cat([g.flatten(1) for g in grads.values()], 1), want, tol)
    assert_near(batching.per_sample_grad_norm(loss, model, fallback="error")(*batch), norms, tol)
    limit = float(norms.median())
    total = batching.clipped_grad_sum(loss, model, limit, fallback="error")(*batch)
    total = torch.cat([g.flatten() for g in total.values()]).float()
    assert_near(total, (limit / norms).clamp(max=1) @ want.float(), tol)
