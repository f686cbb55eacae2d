import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

from batching import (
    FallbackError,
    cond,
    hessian,
    jacfwd,
    jacrev,
    per_example,
    per_sample_grad,
    vmap,
)
from batching import per_sample_grad_norm as norms
from tests.autograd.test_functions import scale
from tests.oracle import assert_like_loop, assert_same, loop

kinds = pytest.mark.parametrize("reentrant", [False, True])


def buffered(x):
    made = torch.zeros(4)
    made[1:] = x[:3].exp()
    return made.sin() * x


def masked(run, layer, x, mask):
    return run(lambda u: layer(u.sin() * mask).tanh(), x)


def branch(run, layer, x, mask):
    y = x + 1
    return run(lambda u: layer(u * y[0] * mask).tanh() * y, x) if x[0] > 0 else y


def in_cond(run, layer, x, mask):
    y = x + 1
    return cond(x[0] > 0, lambda: run(lambda u: layer(u * y).tanh() * y, x) * y, lambda: y)


def around_cond(run, layer, x, mask):
    y = x + 1
    inner = lambda u: cond(u[1] > 0, lambda: layer(u * y).tanh(), lambda: u.sin() * y)
    return cond(x[0] > 0, lambda: run(inner, x), lambda: run(inner, -x))


PROGRAMS = {
    "closure": masked,
    "nested": lambda run, layer, x, _: run(lambda u: run(layer, run(layer, u).sin()).exp(), x),
    "parameter as argument": lambda run, layer, x, _: run(F.linear, x.sin(), layer.weight).sin(),
    "buffers": lambda run, layer, x, _: run(
        lambda u: buffered(layer(u)), buffered(x) + torch.zeros(4)
    ),
    "split inside": lambda run, layer, x, _: run(
        lambda u: layer(u).sin() if u[0] > 0 else u.exp(), x
    ),
    "in a branch": branch,
    "in cond": in_cond,
    "around cond": around_cond,
    "function": lambda run, layer, x, _: run(lambda u: scale(layer(u), layer.bias, 2).sin(), x),
    "inner map": lambda run, layer, x, _: run(lambda u: vmap(layer)(u.outer(u)).sin().sum(0), x),
    "in an inner map": lambda run, layer, x, mask: vmap(
        lambda row: masked(run, layer, row, mask), fallback="error"
    )(x.outer(x)).sum(0),
    "per_example": lambda run, layer, x, _: run(lambda u: per_example(torch.sin)(layer(u)), x),
    "sequential": lambda run, layer, x, _: checkpoint_sequential(
        [layer, torch.tanh, layer, torch.sin], 2, x, **run.keywords
    ),
}


def problem():
    return nn.Linear(4, 4), torch.randn(7, 4, requires_grad=True), torch.rand(7, 4) > 0.3


def gradients(output, *tensors):
    for tensor in tensors:
        tensor.grad = None
    output.cos().sum().backward()
    return output, [tensor.grad for tensor in tensors]


@kinds
@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("name", PROGRAMS)
def test_like_the_loop(name, reentrant, chunk_size):
    layer, xs, masks = problem()
    f = partial(PROGRAMS[name], partial(checkpoint, use_reentrant=reentrant), layer)
    got = vmap(f, fallback="error", chunk_size=chunk_size)(xs, masks)
    assert_same(*(gradients(y, xs, layer.weight) for y in (got, loop(f)(xs, masks))), 1e-4)


@kinds
@pytest.mark.parametrize("name", PROGRAMS)
def test_per_sample_gradients(name, reentrant):
    layer, xs, masks = problem()
    run = partial(checkpoint, use_reentrant=reentrant)
    # As transformers does, since a reentrant checkpoint needs an input with a gradient.
    loss = lambda x, mask: PROGRAMS[name](run, layer, (x[0] * 1).requires_grad_(), mask[0]).sum()

    def one(x, mask):
        layer.zero_grad()
        loss(x[None], mask[None]).backward()
        return torch.zeros(4, 4) if layer.weight.grad is None else layer.weight.grad

    xs = xs.detach()
    got = per_sample_grad(loss, layer, fallback="error")(xs, masks)["weight"]
    assert_same(got, loop(one)(xs, masks), 1e-4)


def drops(run, x):
    return run(lambda u: F.rrelu(F.dropout(u, 0.5) * torch.rand(()), training=True), x)


def splits_after(run, x):
    y = drops(run, x)
    return y * 2 if [0, 1][int(y[0] < 0)] else drops(run, y)


def loops_after(run, x):
    y = drops(run, x)
    y.detach().numpy()
    return y if y[0] < 0 else drops(run, y)


def drops_in_cond(run, x):
    return cond(drops(run, x)[0] < 0, lambda: drops(run, x), lambda: x * 3)


@kinds
@pytest.mark.parametrize("randomness", ["different", "same"])
@pytest.mark.parametrize("chunk_size", [None, 7])
@pytest.mark.parametrize("f", [drops, splits_after, loops_after, drops_in_cond])
def test_draws_are_replayed(f, randomness, chunk_size, reentrant):
    """Each result is its input times what was drawn, so it shows what the gradient must be."""
    xs = torch.full((20, 8), -1.0, requires_grad=True)
    fallback = "allow" if f is loops_after else "error"
    f = partial(f, partial(checkpoint, use_reentrant=reentrant))
    ys = vmap(f, randomness=randomness, chunk_size=chunk_size, fallback=fallback)(xs)
    state = torch.get_rng_state()
    ys.sum().backward()
    assert_same(xs.grad, -ys.detach())
    assert torch.equal(state, torch.get_rng_state())


class Peak(TorchDispatchMode):
    """The most bytes that the results of operators have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(x, torch.Tensor) and id(storage := x.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@kinds
@pytest.mark.parametrize("way", ["vmap", "branch", "norms"])
def test_memory_is_saved(way, reentrant):
    block = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 8))
    blocks = nn.ModuleList(copy.deepcopy(block) for _ in range(12))
    xs = torch.randn(8, 200, 8)

    def peak(run):
        def loss(x):
            x = (x * 1).requires_grad_()
            for block in blocks:
                x = x + run(block, x)
            return x.square().sum()

        f = (lambda x: cond(x[0, 0] > -1, lambda: loss(x), x.sum)) if way == "branch" else loss
        options = {"randomness": "different", "fallback": "error", "chunk_size": None}
        gc.collect()
        with Peak() as meter:
            norms(f, blocks, **options)(xs) if way == "norms" else vmap(f, **options)(
                xs
            ).sum().backward()
        return meter.peak

    assert peak(partial(checkpoint, use_reentrant=reentrant)) < 0.3 * peak(lambda f, x: f(x))


def test_the_reentrant_kind_keeps_its_ways():
    layer, xs, _ = problem()
    with pytest.warns(UserWarning, match="None of the inputs"):
        ys = vmap(lambda x: checkpoint(layer, x, use_reentrant=True))(xs.detach())
    assert not ys.requires_grad
    first, [second] = vmap(lambda x: checkpoint(lambda u: (u * 2, [u * 3]), x, use_reentrant=True))(
        xs
    )
    assert first.requires_grad and not second.requires_grad
    with pytest.raises(ValueError, match="Unexpected keyword"):
        vmap(lambda x: checkpoint(torch.sum, x, dim=0, use_reentrant=True))(xs)


def test_keywords_and_a_selective_policy():
    layer, xs, masks = problem()
    contexts = partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
    )
    block = lambda u, *, mask: layer(u * mask).sin()
    f = lambda x, mask: checkpoint(block, x, mask=mask, use_reentrant=False, context_fn=contexts)
    assert_like_loop(f, xs, masks, wrt=[layer.weight])


def test_under_derivatives():
    layer, xs, _ = problem()
    plain = lambda x: layer(x).sin().sum()
    f = lambda x: checkpoint(plain, x, use_reentrant=False)
    assert_like_loop(lambda x: torch.autograd.grad(f(x), x, create_graph=True)[0], xs)
    for transform in jacrev, jacfwd, hessian:
        assert_same(transform(f)(xs[0]), transform(plain)(xs[0]))


def test_a_function_that_changes_its_mind():
    is_first = True

    def block(u):
        return u.sin() if is_first or u[0] > 0 else u.cos()

    ys = vmap(lambda x: checkpoint(block, x, use_reentrant=False))(problem()[1])
    is_first = False
    with pytest.raises(RuntimeError, match="when a checkpoint ran again"):
        ys.sum().backward()


@kinds
@pytest.mark.parametrize("chunk_size", [None, 3, "auto"])
@pytest.mark.parametrize("name", ["closure", "buffers", "split inside", "in a branch", "function"])
def test_a_checkpoint_around_the_map(name, reentrant, chunk_size):
    layer, xs, masks = problem()
    calls = []

    def f(x, mask):
        calls.append(1)
        return PROGRAMS[name](partial(checkpoint, use_reentrant=False), layer, x, mask).exp()

    mapped = vmap(f, fallback="error", chunk_size=chunk_size)
    ys = checkpoint(mapped, xs, masks, use_reentrant=reentrant)
    before = len(calls)
    got = gradients(ys, xs, layer.weight)
    assert len(calls) > before
    assert_same(got, gradients(loop(f)(xs, masks), xs, layer.weight), 1e-4)


def test_hooks_inside_the_map():
    xs = problem()[1]

    def offloaded(x):
        with torch.autograd.graph.save_on_cpu():
            return x.sin().exp()

    def rescaled(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t / t.max(), lambda t: t):
            return x.sin().exp()

    assert_like_loop(offloaded, xs)
    assert_like_loop(rescaled, xs, fallback="allow")
    with pytest.raises(FallbackError, match="saved-tensor hooks"):
        vmap(rescaled, fallback="error")(xs)
