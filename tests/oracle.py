"""The loop, and the one comparison of `vmap` with it."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from batching import vmap


def _along(dims, value, function):
    """Apply `function(leaf, dim)` under a prefix of dims."""
    if dims is None:
        return value
    if isinstance(dims, int):
        return pytree.tree_map_only(torch.Tensor, lambda leaf: function(leaf, dims), value)
    if isinstance(dims, dict):
        return {key: _along(dims[key], child, function) for key, child in value.items()}
    return type(value)(_along(dim, child, function) for dim, child in zip(dims, value, strict=True))


def _stack(results, dims):
    first = results[0]
    if dims is None:
        return first
    if isinstance(dims, int):

        def join(*leaves):
            if leaves[0] is None or isinstance(leaves[0], str):
                return leaves[0]
            return torch.stack([torch.as_tensor(leaf) for leaf in leaves], dims)

        return pytree.tree_map(join, *results)
    if isinstance(dims, dict):
        return {key: _stack([result[key] for result in results], dims[key]) for key in first}
    return type(first)(_stack(column, dim) for column, dim in zip(zip(*results), dims))


def loop(func, in_dims=0, out_dims=0):
    """What `vmap(func, in_dims, out_dims)` must equal."""

    def looped(*args, **kwargs):
        sizes = []
        _along(in_dims, args, lambda leaf, dim: sizes.append(leaf.shape[dim]))
        examples = [
            _along(in_dims, args, lambda leaf, dim, n=n: leaf.select(dim, n))
            for n in range(sizes[0])
        ]
        return _stack([func(*example, **kwargs) for example in examples], out_dims)

    return looped


def assert_same(got, want, tol=None):
    """Equal in structure, shapes, dtypes and values."""
    (got, got_spec), (want, want_spec) = pytree.tree_flatten(got), pytree.tree_flatten(want)
    assert got_spec == want_spec
    for ours, theirs in zip(got, want):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, rtol=tol, atol=tol, equal_nan=True)
        else:
            assert ours == theirs


def assert_like_loop(func, *args, in_dims=0, out_dims=0, wrt=(), tol=None, pair=(-1, 0), **options):
    """Compare with the loop, with fallbacks forbidden unless `fallback` says otherwise.

    Gradients are compared too: those of every argument that requires grad, and of `wrt`. A warm
    call follows on other data: the two examples of `pair` in turn, so that a branch splits evenly.
    Without a `pair` there is only one call.
    """
    options.setdefault("fallback", "error")
    want = loop(func, in_dims, out_dims)(*args)
    mapped = vmap(func, in_dims, out_dims, **options)
    got = mapped(*args)
    assert_same(got, want, tol)
    tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    inputs = [leaf for leaf in tensors if leaf.requires_grad] + list(wrt)
    pairs = zip(pytree.tree_leaves(got), pytree.tree_leaves(want))
    pairs = [pair for pair in pairs if getattr(pair[1], "requires_grad", False)]
    if inputs:
        assert pairs, "no output requires grad"
        seeds = [torch.randn_like(theirs) for _, theirs in pairs]
        grads = [
            torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, materialize_grads=True)
            for outputs in zip(*pairs)
        ]
        assert_same(*grads, tol)

    if pair is None:
        return got

    def in_turn(leaf, dim):
        size = leaf.shape[dim]
        return torch.stack([leaf.select(dim, pair[n % 2]) for n in range(size)], dim)

    assert_same(mapped(*_along(in_dims, args, in_turn)), _along(out_dims, want, in_turn), tol)
    return got


class OperatorCount(TorchDispatchMode):
    """Counts the operators that reach the backend."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))
