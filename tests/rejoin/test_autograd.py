"""Backward passes, `.grad` and the bodies of Functions, where the examples part."""

import copy

import pytest
import torch
from torch import nn

from batching import vmap
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rejoin.checks import assert_rejoins, examples


@pytest.fixture
def starts():
    return torch.randn(40, 2, dtype=torch.float64)


def descend(start):
    x = start.clone().requires_grad_()
    while (loss := x.square().sum()) > 0.1:
        loss.backward()
        with torch.no_grad():
            x -= 0.2 * x.grad
        x.grad = None
    return x.detach()


def accumulate(start):
    x = start.clone().requires_grad_()
    x.sum().backward()
    first = x.grad
    for n in range(2):
        if start[n] > 0:
            (x ** (n + 2)).sum().backward()
    return first, x.grad


def fill_on_some_paths(start):
    x = start.clone().requires_grad_()
    if start[0] > 0:
        x.exp().sum().backward()
    elif start[1] > 0:
        x.grad = start * 3
    return -start if x.grad is None else x.grad


def reach_one_leaf(start):
    a, b = start.clone().requires_grad_(), start.clone().requires_grad_()
    loss = a.sin().sum() if start[0] > 0 else b.cos().sum()
    loss.backward()
    return b.grad if a.grad is None else a.grad + 10


def bind_anew(start):
    x = start.clone().requires_grad_()
    while x.norm() > 0.5:
        x.square().sum().backward()
        x = (x - 0.2 * x.grad).detach().requires_grad_()
    return x.detach()


@pytest.mark.parametrize("func", [descend, accumulate, fill_on_some_paths, bind_anew])
def test_backward_in_a_branch(func, starts):
    assert_like_loop(func, starts)


def test_a_leaf_that_the_loss_does_not_reach_keeps_no_grad(starts):
    assert_like_loop(reach_one_leaf, starts)


def test_a_shared_parameter_gets_the_sum(starts):
    def func(start):
        x = start.clone().requires_grad_()
        while x.norm() > 0.5:
            (x * w).square().sum().backward()
            x.data -= 0.1 * x.grad
            x.grad.zero_()
        return x.detach()

    w = torch.tensor([1.0, 1.5], dtype=torch.float64, requires_grad=True)
    want = loop(func)(starts), w.grad
    w.grad = None
    assert_same((vmap(func, fallback="error")(starts), w.grad), want)


def test_a_second_pass_in_a_branch_raises(starts):
    def func(start):
        loss = start.clone().requires_grad_().exp().sum()
        if start[0] > 0:
            loss.backward()
        loss.backward()
        return start

    with pytest.raises(RuntimeError, match="a second time"):
        vmap(func, fallback="allow")(starts)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.steps = 0
        while x.abs().max().item() > 0.01:
            x, ctx.steps = x / 2, ctx.steps + 1
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        for _ in range(ctx.steps):
            grad = grad / 2
        while grad.abs().max() < ctx.saved_tensors[0].abs().max():
            grad = grad * 3
        return grad


def test_loops_in_a_function(starts):
    def slope(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(Halved.apply(x).sin().sum(), x)[0]

    wide = starts * torch.logspace(0, 20, len(starts), dtype=torch.float64)[:, None]
    assert_like_loop(slope, wide)
    assert_like_loop(lambda x: Halved.apply(x) if x[0] > 0 else x, wide.requires_grad_())


@pytest.mark.parametrize("scoring", [torch.no_grad, torch.inference_mode])
def test_early_stopping_returns_the_best_models(scoring):
    first, x = nn.Linear(2, 1).double(), torch.randn(8, 2, dtype=torch.float64)

    def fit(rate):
        model, best = copy.deepcopy(first), float("inf")
        optimizer = torch.optim.SGD(model.parameters(), lr=rate.item(), momentum=0.5)
        for _ in range(5):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            with scoring():
                loss = model(x).square().mean().item()
            if loss > best:
                break
            best, kept = loss, copy.deepcopy(model.state_dict())
        model.load_state_dict(kept)
        return model

    rates = torch.linspace(0.01, 1.5, 80, dtype=torch.float64)
    state = lambda model: (model.weight, model.bias, model.weight.grad)
    got, want = vmap(fit, fallback="error")(rates), map(fit, rates)
    assert_same(list(map(state, got)), list(map(state, want)))


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_branch_freezes_or_unfreezes_a_parameter(starts, is_trained):
    def func(start):
        w, b = start.clone().requires_grad_(not is_trained), start.clone().requires_grad_()
        if start[0] > 0:
            w.requires_grad_(is_trained)
        optimizer = torch.optim.SGD([w, b], lr=0.1)
        (w * b).sum().backward()
        optimizer.step()
        return w.detach(), b.detach()

    assert_like_loop(func, starts)


def test_a_shared_gradient_is_clipped_for_each_example(starts):
    def func(limit):
        w = torch.ones(2, dtype=limit.dtype, requires_grad=True)
        w.exp().sum().backward()
        nn.utils.clip_grad_norm_([w], limit.item())
        return w.grad

    assert_like_loop(func, starts.flatten().abs())


def test_data_has_no_history_below_the_map(starts):
    w = torch.randn(2, dtype=torch.float64, requires_grad=True)

    def func(start):
        x = start.clone().requires_grad_()
        return torch.autograd.grad((x * x * w.data).sum(), x)[0] + w * w.data

    assert_like_loop(func, starts, wrt=[w])


def test_an_attack_that_clips_and_stops_early():
    def attack(x, n):
        x = x.clone()
        for _ in range(n):
            x.requires_grad = True
            x.sin().square().sum().backward()
            torch.nn.utils.clip_grad_norm_([x], 0.5)
            step, x.grad = x.grad, None
            x.requires_grad = False
            x += step
        return x

    assert_rejoins(attack, *examples())


def test_a_checkpointed_block_that_branches():
    def block(h):
        return h.tanh() if h[0] > 0 else h.roll(1).sin()

    def f(x, n):
        for _ in range(6):
            x = x.flip(0) + torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        return x

    assert_rejoins(f, *examples(grad=True))
