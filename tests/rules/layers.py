"""Ways to compare a layer with the loop."""

import itertools

import torch
from torch.func import functional_call, grad
from torch.utils import _pytree as pytree

from tests.oracle import assert_like_loop


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def scalar(outputs):
    """A loss with uneven weights: a plain sum has no gradient through softmax and the norms."""
    floats = [x for x in pytree.tree_leaves(outputs) if x is not None and x.is_floating_point()]
    return sum((x * torch.arange(x.numel()).cos().view(x.shape)).sum() for x in floats)


def with_grads(func, args):
    """The function of `args` that gives the gradients of those that require grad."""
    wrt = tuple(n for n, arg in enumerate(args) if arg.requires_grad)
    return grad(lambda *args: scalar(func(*args)), wrt)


def assert_any_mapping(func, *args, always=(), **options):
    """Compare with every choice of mapped arguments, with gradients from outside and inside."""
    for dims in itertools.product((0, None), repeat=len(args)):
        if 0 not in dims or any(dims[n] is None for n in always):
            continue
        given = [x if dim == 0 else x[0] for x, dim in zip(args, dims)]
        assert_like_loop(func, *given, in_dims=dims, **options)
        if any(x.requires_grad for x in args):
            detached = [x.detach() for x in given]
            assert_like_loop(with_grads(func, args), *detached, in_dims=dims, **options)


def assert_sample_grads(model, *args, call=lambda model, *args: model(*args), **options):
    """Compare the gradients of a module's parameters for each example."""

    def loss(params, *example):
        return scalar(call(lambda *a, **k: functional_call(model, params, a, k), *example))

    params = {name: value.detach() for name, value in model.named_parameters()}
    assert_like_loop(grad(loss), params, *args, in_dims=(None, *[0] * len(args)), **options)
