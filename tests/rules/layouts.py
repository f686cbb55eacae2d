"""Compares a function with the loop in every way that its arguments can be mapped."""

import itertools
import re

import pytest
import torch
from torch.utils import _pytree as pytree

from batching import vmap
from tests.oracle import OperatorCount, assert_like_loop, assert_same, loop


def floats(*shape):
    return torch.randn(shape, dtype=torch.float64)


def ints(low, high, *shape):
    return torch.randint(low, high, shape)


def masks(*shape):
    return torch.rand(shape) < 0.5


def padded(result, length=40):
    """One shape for results of different sizes, which keeps their own shapes and values."""
    flat = torch.nn.functional.pad(result.flatten(), (0, length - result.numel()))
    return flat, torch.tensor(result.shape, dtype=torch.int64)


def _choices(count):
    return [dims for dims in itertools.product((0, None), repeat=count) if 0 in dims]


def _scalar(outputs):
    leaves = [x for x in pytree.tree_leaves(outputs) if x.is_floating_point() or x.is_complex()]
    leaves = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in leaves]
    return sum((x * torch.arange(x.numel()).cos().view(x.shape)).sum() for x in leaves)


def _tangents(func, wrt):
    def pushed(*args):
        def of_floats(*moving):
            given = dict(zip(wrt, moving))
            return _scalar(func(*(given.get(n, arg) for n, arg in enumerate(args))))

        primals = tuple(args[n] for n in wrt)
        return torch.func.jvp(of_floats, primals, tuple(x.cos() for x in primals))

    return pushed


def assert_all_layouts(func, *batches, grad=True, jvp=True, tol=None):
    """Each argument shared, or mapped first or last; nested maps; derivatives inside and outside.

    Any example of one argument must go with any example of another.
    """
    wrt = tuple(n for n, x in enumerate(batches) if grad and x.is_floating_point())
    for dims in _choices(len(batches)):
        args = [x[1].clone() if dim is None else x.clone() for x, dim in zip(batches, dims)]
        if wrt:
            per_example = torch.func.grad(lambda *xs: _scalar(func(*xs)), wrt)
            assert_like_loop(per_example, *args, in_dims=dims, tol=tol)
        if wrt and jvp:
            assert_like_loop(_tangents(func, wrt), *args, in_dims=dims, tol=tol)
        last = [x if dim is None else x.movedim(0, -1).contiguous() for x, dim in zip(args, dims)]
        last = [x.detach().requires_grad_(n in wrt) for n, x in enumerate(last)]
        assert_like_loop(
            func, *last, in_dims=tuple(dim if dim is None else -1 for dim in dims), tol=tol
        )
        _assert_nested(func, batches, dims, tol)
    assert_like_loop(func, *(x[:1] for x in batches), tol=tol)


def _assert_nested(func, batches, inner, tol):
    """The outer map takes the arguments that the inner one shares, and the last of its own."""
    both = max(n for n, dim in enumerate(inner) if dim == 0)
    outer = tuple(0 if dim is None or n == both else None for n, dim in enumerate(inner))
    args = [x[:2] if dim is None else x for x, dim in zip(batches, inner)]
    args[both] = torch.stack([args[both], args[both].roll(1, 0)])
    got = vmap(vmap(func, inner, fallback="error"), outer, fallback="error")(*args)
    assert_same(got, loop(loop(func, inner), outer)(*args), tol)


def assert_raises_like_loop(func, *args, in_dims=0, match=None):
    """The loop's type of error, and its words unless `match` gives ours. Sizes may differ."""
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as expected:
        loop(func, in_dims)(*args)
    with pytest.raises(expected.type, match=match) as found:
        vmap(func, in_dims, fallback="error")(*args)
    assert found.type is expected.type
    ours, theirs = (" ".join(re.findall("[a-z]+", str(each.value))) for each in (found, expected))
    assert match or theirs in ours


def assert_no_loop(func, *batches):
    """Four times the examples dispatch no more operators. Native kernels loop without a word."""
    counts = []
    for copies in (1, 1, 4):
        args = [torch.cat([x] * copies) for x in batches]
        with OperatorCount() as counter:
            vmap(func, fallback="error")(*args)
        counts.append(counter.count)
    assert counts[2] <= counts[1]


def runs_of(func, *args):
    """How often one call runs the function."""
    calls = []
    assert_like_loop(func, *args)
    vmap(lambda *xs: (calls.append(None), func(*xs))[1])(*args)
    return len(calls)
