"""`.backward()` inside the map leaves the results and the `.grad`s that the loop would."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from batching import FallbackError, vmap
from tests.oracle import assert_like_loop, assert_same, loop


def accumulate(model, x):
    loss = model(x).square().sum()
    loss.backward()
    return loss.detach()


def twice(model, x):
    y = model(x)
    y.backward(x[:2].detach(), retain_graph=True)
    torch.autograd.backward([y.sum(), model[0].weight.square().sum()])
    return y.detach()


def chosen_inputs(model, x):
    model(x).sum().backward(inputs=[model[0].bias])
    return x


def branches(model, x):
    before = accumulate(model, x)
    return before + accumulate(model, x * 2) if x[0] > 0 else before


def saliency(model, x):
    x = x.detach().requires_grad_()
    accumulate(model, x)
    return x.grad


def inner_optimiser(model, x):
    w = torch.zeros(3, requires_grad=True)
    optimiser = torch.optim.SGD([w], lr=0.1, momentum=0.5)
    for _ in range(3):
        optimiser.zero_grad()
        accumulate(model, w + x)
        optimiser.step()
    return w.detach()


def attack(model, x):
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(2):
        accumulate(model, x + delta)
        with torch.no_grad():
            delta += 0.1 * delta.grad
        delta.grad.zero_()
    return delta.detach()


def cleared_first(model, x, set_to_none=True):
    model.zero_grad(set_to_none)
    accumulate(model, x)
    return [p.grad.clone() for p in model.parameters()]


def cleared_and_clipped(model, x):
    model.zero_grad()
    accumulate(model, x if [0, 1][int(x[0] > 0)] else 2 * x)
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def inner_map(model, x):
    return vmap(partial(accumulate, model))(x.outer(x))


def checkpointed(model, x):
    return accumulate(lambda x: checkpoint(model, x, use_reentrant=False), x)


def cleared_last(model, x):
    accumulate(model, x)
    grad = model[0].weight.grad
    model.zero_grad()
    return grad


def running_total(model, x):
    accumulate(model, x)
    return model[0].weight.grad.clone()


def previous(model, x):
    grad = model[0].bias.grad
    grad = torch.zeros(4) if grad is None else grad.clone()
    model.zero_grad()
    accumulate(model, x)
    return grad


def given_up(model, x):
    loss = accumulate(model, x)
    return loss * loss.numpy().item()


def compare(f, *, filled=False, tracked=False, **options):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    xs, found = torch.randn(7, 3), []
    for mapper in partial(vmap, **options), loop:
        own, source = copy.deepcopy(model), xs.clone().requires_grad_(tracked)
        if filled:
            accumulate(own, xs)
        mapped = mapper(partial(f, own))
        results = [mapped(source + 1) for _ in range(2)]
        found.append((results, source.grad, [p.grad for p in own.parameters()]))
    assert_same(*found, 1e-4)


VECTORISED = [accumulate, twice, chosen_inputs, branches, saliency, inner_optimiser, attack]
VECTORISED += [cleared_first, cleared_and_clipped, inner_map, checkpointed]


@pytest.mark.parametrize("f", VECTORISED)
@pytest.mark.parametrize(("chunk_size", "filled"), [(None, False), (3, True), ("auto", False)])
def test_vectorised(f, chunk_size, filled):
    compare(f, filled=filled, chunk_size=chunk_size, fallback="error")


@pytest.mark.parametrize("f", [accumulate, cleared_first])
def test_gradients_reach_the_history_of_the_arguments(f):
    compare(f, tracked=True, chunk_size=4, fallback="error")


@pytest.mark.parametrize("filled", [False, True])
def test_zeroed_in_place(filled):
    compare(partial(cleared_first, set_to_none=False), filled=filled, fallback="error")


def test_cleared_last():
    compare(cleared_last, fallback="error")
    compare(cleared_last, filled=True, fallback="allow")


@pytest.mark.parametrize("f", [running_total, previous, given_up])
@pytest.mark.parametrize("filled", [False, True])
def test_what_depends_on_earlier_examples_loops(f, filled):
    compare(f, filled=filled, fallback="allow")
    with pytest.raises(FallbackError):
        compare(f, filled=filled, fallback="error")


def test_a_hook_on_a_parameter_sees_each_example():
    def clamped(model, x):
        with model[0].bias.register_hook(lambda grad: grad.clamp(-0.01, 0.01)):
            return accumulate(model, x)

    compare(clamped, fallback="allow")


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x.detach().sum(), "does not require grad"),
        (torch.sin, "only for scalar outputs"),
    ],
)
def test_bad_input(f, message):
    xs = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match=message):
        vmap(lambda x: f(x).backward())(xs)
    assert xs.grad is None


def test_a_new_leaf_after_a_gradient():
    def cube_root(x):
        y = x
        for _ in range(3):
            y = y.detach().requires_grad_()
            error = y**3 - x
            y = y - error / torch.autograd.grad(error, y)[0]
        return y.detach()

    assert_like_loop(cube_root, torch.rand(5) + 1)
