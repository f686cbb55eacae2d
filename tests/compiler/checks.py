"""Comparisons of a kernel with the loop."""

import torch
from torch.utils import _pytree as pytree

from batching import explain, vmap
from tests.oracle import assert_like_loop

# More than one group of lanes, and not a whole number of them.
SIZE = 37


def examples(*shape, grad=False, dtype=torch.float64):
    return torch.randn(SIZE, *shape, dtype=dtype).requires_grad_(grad)


def leavers(func, *args, **options):
    """How many examples leave the kernel."""
    report = explain(vmap(func, compile=True, **options), *args)
    assert report.step == "compiled"
    return sum(int(x.cause.split()[0]) for x in report.findings if x.kind == "left")


def assert_compiles(func, *args, left=0, **options):
    """The kernel equals the loop, also when it is warm and gets the examples in another order."""
    mapping = {key: x for key, x in options.items() if key not in ("wrt", "tol")}
    assert leavers(func, *args, **mapping) == left
    options.setdefault("fallback", "allow" if left else "error")
    assert_like_loop(func, *args, compile=True, **options)
    flip = lambda x: x.detach().flip(0).requires_grad_(x.requires_grad) if x.ndim else x
    return assert_like_loop(
        func, *pytree.tree_map_only(torch.Tensor, flip, args), compile=True, **options
    )
