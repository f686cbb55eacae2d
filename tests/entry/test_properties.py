"""Seeded searches over trees, dims, nesting and chunk sizes."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from batching import vmap
from tests.oracle import assert_like_loop, assert_same, loop

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
chunk_sizes = st.none() | st.integers(1, 6) | st.just("auto")


@st.composite
def leaves(draw, size):
    """A tensor and its dim."""
    shape = draw(st.lists(st.integers(1, 3), max_size=2))
    dim = draw(st.none() | st.integers(-len(shape) - 1, len(shape)))
    if dim is not None:
        shape.insert(dim % (len(shape) + 1), size)
    return torch.randn(shape, requires_grad=draw(st.booleans())), dim


def trees(size):
    """A tree and its dims, the latter with dict keys in the opposite order."""

    def as_sequence(kind):
        return lambda pairs: (kind(x for x, _ in pairs), kind(dim for _, dim in pairs))

    def as_dict(pairs):
        return {k: x for k, (x, _) in pairs.items()}, {k: pairs[k][1] for k in reversed(pairs)}

    return st.recursive(
        leaves(size),
        lambda inner: (
            st.lists(inner, max_size=3).map(as_sequence(tuple))
            | st.lists(inner, max_size=3).map(as_sequence(list))
            | st.dictionaries(st.sampled_from("abc"), inner).map(as_dict)
        ),
        max_leaves=5,
    )


@seeded
@given(st.data(), st.integers(1, 5), chunk_sizes, st.sampled_from([0, -1]), st.booleans())
def test_trees_dims_and_chunks(data, size, chunk_size, out_dims, branches):
    tree, dims = data.draw(trees(size))

    def f(x, tree):
        total = sum((leaf.sum() for leaf in pytree.tree_leaves(tree)), x)
        scale = total.cos() if branches and x > 0 else total
        return pytree.tree_map(lambda leaf: leaf.sin() * scale, tree), total

    xs = torch.randn(size, requires_grad=True)
    options = {"out_dims": out_dims, "chunk_size": chunk_size}
    assert_like_loop(f, xs, tree, in_dims=(0, dims), tol=1e-4, **options)


layers = st.tuples(st.integers(1, 3), st.sampled_from([(0, 0), (0, None), (None, -1)]), chunk_sizes)


@seeded
@given(st.lists(layers, min_size=1, max_size=3), st.booleans(), st.booleans())
def test_nesting(layers, branches, differentiate):
    def f(a, b):
        return (a * b).sin().sum() if not branches or a[0] > b[0] else (a - b).prod()

    mapped = looped = torch.func.grad(f, (0, 1)) if differentiate else f
    a_shape, b_shape = [2], [2]
    for size, dims, chunk_size in layers:
        mapped = vmap(mapped, dims, chunk_size=chunk_size, fallback="error")
        looped = loop(looped, dims)
        for shape, dim in zip((a_shape, b_shape), dims):
            if dim is not None:
                shape.insert(dim % (len(shape) + 1), size)
    a, b = torch.randn(a_shape), torch.randn(b_shape)
    assert_same(mapped(a, b), looped(a, b))
