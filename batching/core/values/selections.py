"""Selections: the examples that run together, cut out of the leaves of a batch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native, tensors
from batching.core.values import trees

_SCALARS = frozenset((bool, int, float, str, type(None)))

IN_GROUPS = "the examples take different paths, and are split into groups"
_IN_CHUNKS = "the batch runs in chunks"


class Items(tuple[Any, ...]):
    """A mapped leaf from `each`, with an entry for every example."""


class Selection:
    """A chunk of consecutive examples, or a group of some rows of a chunk."""

    # The chunk's first example, counted in the whole batch.
    start = 0
    # A group's rows, counted in its chunk.
    rows: Tensor | None = None
    # Why these are not all the examples of the call, if they are not.
    partial: str | None = None

    def __init__(self, leaves: Any, dims: list[int | None], size: int) -> None:
        self.leaves = leaves
        self.dims = dims
        self.size = size

    def cut(self, sizes: Sequence[int]) -> Iterator["Selection"]:
        """Consecutive chunks of these sizes."""
        columns = [
            itertools.repeat(leaf) if dim is None else _cut(leaf, dim, sizes)
            for leaf, dim in zip(self.leaves, self.dims)
        ]
        start = self.start
        for size, *leaves in zip(sizes, *columns):
            chunk = Selection(leaves, self.dims, size)
            chunk.start, chunk.partial = start, _IN_CHUNKS
            start += size
            yield chunk

    def part(self, start: int, size: int) -> "Selection":
        """One chunk of consecutive examples."""
        leaves = [
            leaf if dim is None else _narrow(leaf, dim, start, size)
            for leaf, dim in zip(self.leaves, self.dims)
        ]
        chunk = Selection(leaves, self.dims, size)
        chunk.start, chunk.partial = self.start + start, _IN_CHUNKS
        return chunk

    def take(self, rows: Tensor) -> "Selection":
        """A group, holding copies of these rows. A tensor that is passed twice is copied once."""
        copies: dict[tuple[int, int], Any] = {}
        leaves = []
        for leaf, dim in zip(self.leaves, self.dims):
            if dim is not None and (id(leaf), dim) not in copies:
                copies[id(leaf), dim] = _take(leaf, dim, rows)
            leaves.append(leaf if dim is None else copies[id(leaf), dim])
        group = Selection(leaves, self.dims, len(rows))
        group.start, group.rows, group.partial = self.start, rows, IN_GROUPS
        return group

    def examples(self) -> list[Any]:
        """For each leaf, its value in each example."""
        return [
            [leaf] * self.size if dim is None else unbind(leaf, dim)
            for leaf, dim in zip(self.leaves, self.dims)
        ]


def unbind(leaf: Any, dim: int) -> Sequence[Tensor]:
    """The examples of a mapped leaf: a tensor of any layout, or the tuple of a nested one's."""
    if isinstance(leaf, tuple):
        return leaf
    if leaf.layout == torch.jagged and leaf.lengths() is None:
        lengths = leaf.offsets().diff().tolist()
        ragged_dim = tensors.ragged_dim(leaf) - 1
        values = leaf.values().narrow(ragged_dim, int(leaf.offsets()[0]), sum(lengths))
        return tuple(values.split_with_sizes(lengths, ragged_dim))
    if leaf.is_nested:
        return tuple(leaf.unbind())
    if leaf.layout != torch.strided:
        return [leaf.select(dim, n) for n in range(leaf.shape[dim])]
    return tuple(leaf.unbind(dim))


def _narrow(leaf: Any, dim: int, start: int, size: int) -> Any:
    if isinstance(leaf, tuple):
        return type(leaf)(leaf[start : start + size])
    return leaf.narrow(dim, start, size)


def _cut(leaf: Any, dim: int, sizes: Sequence[int]) -> Any:
    if not isinstance(leaf, tuple) and native.needs_grad(leaf) and torch.is_grad_enabled():
        # The backward of each narrow would fill a tensor as large as the whole.
        return leaf.split_with_sizes(list(sizes), dim)
    starts = itertools.accumulate(sizes, initial=0)
    return (_narrow(leaf, dim, start, size) for start, size in zip(starts, sizes))


def _take(leaf: Any, dim: int, rows: Tensor) -> Any:
    if type(leaf) is Items:
        return Items(map(leaf.__getitem__, as_list(rows)))
    if isinstance(leaf, tuple):
        return torch.stack([leaf[row] for row in as_list(rows)], dim)
    taken: Tensor = leaf.index_select(dim, rows.to(leaf.device))
    return taken


def as_list(rows: Tensor) -> list[int]:
    with native.without_transforms():
        return rows.tolist()


def versions(values: Any) -> list[int]:
    """A number for each value that moves when a tensor in it is changed in place."""
    if not native.depth() and trees.TENSOR_TYPES.issuperset(map(type, values)):
        try:
            return list(map(tensors.version, values))
        except RuntimeError:
            pass
    return [_version(value) for value in values]


def _version(value: object) -> int:
    if not isinstance(value, Tensor):
        # Items are changed only once their run is done.
        return (
            0
            if type(value) in _SCALARS or type(value) is Items
            else sum(map(_version, trees.tensors_in(value)))
        )
    try:
        return tensors.version(native.plain(value))
    except RuntimeError:  # a tensor made in inference mode has no counter
        return 0
