"""`x[indices]` and `x[indices] = values`, in the cases that the native kernels get wrong.

They refuse a mapped mask, and put the batch dim in the wrong place for a shared mask of several
dims, for an empty index, and for a write in place that skips a dim.

A 0-d tensor in a subscript acts as an int in a plain call, and never reaches these operators. A
mapped one does, and has to act as an int all the same.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.internals import dispatcher, native
from batching.rules.aliasing import picks
from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.annotations import Dims, Result
from batching.rules.operators.checks import checked_rule, is_index
from batching.rules.operators.masks import hits
from batching.rules.registry import Info

Indices = list[Any]

_MASKS = (torch.bool, torch.uint8)


def _is_unusual(x: Tensor, indices: Indices, *rest: object) -> bool:
    for index in indices:
        if index is not None and (index.dtype in _MASKS or index.numel() == 0 or not index.ndim):
            return True
    return False


def _is_unusual_write(x: Tensor, indices: Indices, *rest: object) -> bool:
    return any(index is None for index in indices) or _is_unusual(x, indices)


def _fits(shape: torch.Size, indices: Indices, dims: Dims) -> bool:
    """Whether the indices have valid dtypes, and each mask the shape of the dims that it covers."""
    used = 0
    for index, dim in zip(indices, dims):
        if index is None or is_index(index):
            used += 1
            continue
        covered = example_shape(index, dim)
        if index.dtype not in _MASKS or not covered or shape[used : used + len(covered)] != covered:
            return False
        used += len(covered)
    return used <= len(shape) and any(index is not None for index in indices)


def _is_scalar(index: Tensor | None, dim: int | None) -> bool:
    if index is None or example_shape(index, dim):
        return False
    return dim is not None or native.is_mapped(index)


def _refuse_scalar_masks(info: Info, indices: Indices, dims: Dims) -> None:
    """Python has taken such a mask for an index of one dim, and sliced the wrong dims after it."""
    if any(_is_scalar(x, dim) and x.dtype in _MASKS for x, dim in zip(indices, dims)):
        cause, cure = "a mapped 0-d bool is used as an index", "Use torch.where or an `if`."
        levels.refuse(cause, cure, level=info.level)


class _Subscript:
    """Indices as integers, with a leading dim for the examples if any of them is mapped."""

    def __init__(self, size: int, indices: Indices, dims: Dims) -> None:
        self.size = size
        columns: list[tuple[Any, bool]] = []
        for index, dim in zip(indices, dims):
            is_scalar = _is_scalar(index, dim)
            mapped = dim is not None or is_scalar
            if is_scalar and torch.is_grad_enabled():
                index = index.clone()  # autograd keeps it, and the function may go on to `i += 1`
            index = batch_first(index, dim, size) if mapped else index
            if index is None or index.dtype not in _MASKS:
                columns.append((index, mapped))
            else:
                found = hits(index.bool()) if mapped else index.nonzero()
                columns += [(column, mapped) for column in found.unbind(-1)]
        ranks = [index.ndim - mapped for index, mapped in columns if index is not None]
        self.used = len(ranks)
        self.is_mapped = any(mapped for _, mapped in columns)
        # The number of dims that the indices give a result, and where one example has them.
        self.rank = max(ranks)
        self.start = _start([x for x, mapped in columns if not (mapped and x.ndim == 1)])
        self.indices = [_padded(x, self.rank) if mapped else x for x, mapped in columns]

    def over_batch(self, x: Tensor) -> tuple[Indices, int]:
        """The indices for a tensor with the examples in dim 0, and where they put their dims."""
        if not self.is_mapped and (self.start or self.used == 1 or self.rank == 0):
            return [None, *self.indices], self.start
        return [_padded(torch.arange(self.size, device=x.device), self.rank), *self.indices], 0


def _start(indices: Indices) -> int:
    """The dims that indices make stay in place, unless a whole dim lies between two of them."""
    used = [n for n, index in enumerate(indices) if index is not None]
    return used[0] if used and used[-1] - used[0] + 1 == len(used) else 0


def _moved(tensor: Tensor, count: int, source: int, destination: int) -> Tensor:
    if source == destination:
        return tensor
    return tensor.movedim(
        tuple(range(source, source + count)), tuple(range(destination, destination + count))
    )


def _padded(tensor: Tensor, rank: int) -> Tensor:
    missing = rank + 1 - tensor.ndim
    return tensor[(slice(None),) + (None,) * missing] if missing > 0 else tensor


@checked_rule("index.Tensor", "_unsafe_index.Tensor", when=_is_unusual)
def index(info: Info, in_dims: Sequence[Any], x: Tensor, indices: Indices) -> Result:
    _refuse_scalar_masks(info, indices, in_dims[1])
    if not _fits(example_shape(x, in_dims[0]), indices, in_dims[1]):
        return NotImplemented
    subscript, given = _Subscript(info.batch_size, indices, in_dims[1]), (x, indices)
    if in_dims[0] is None and subscript.is_mapped:
        result = info.op(x, subscript.indices)
        result, start = _moved(result, subscript.rank + 1, _start(subscript.indices), 0), 0
    else:
        x = batch_first(x, in_dims[0], info.batch_size)
        indices, start = subscript.over_batch(x)
        result = info.op(x, indices)
    if subscript.rank == 0 and subscript.is_mapped:
        picks.note(info.level, result, given, in_dims)
    return _moved(result, subscript.rank, start + 1, subscript.start + 1), 0


@checked_rule(
    "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put", when=_is_unusual_write
)
def index_put(
    info: Info,
    in_dims: Sequence[Any],
    x: Tensor,
    indices: Indices,
    values: Tensor,
    accumulate: bool,
    unsafe: bool = False,
) -> Result:
    size, in_place = info.batch_size, dispatcher.is_mutable(info.op)
    _refuse_scalar_masks(info, indices, in_dims[1])
    if not _fits(example_shape(x, in_dims[0]), indices, in_dims[1]):
        return NotImplemented
    target = batch_first(x, in_dims[0], size)
    values = batch_first(values.to(x.device), in_dims[2], size)
    result = _put_through_mask(target, indices, in_dims[1], values, accumulate)
    if result is None:
        subscript = _Subscript(size, indices, in_dims[1])
        rank = target.ndim - 1 - subscript.used + subscript.rank
        if subscript.rank == 0 and not accumulate:
            values = values.to(x.dtype)  # as `x[3] = values` does, which is a copy
        if values.dtype != x.dtype or values.ndim > rank + 1:
            return NotImplemented
        indices, start = subscript.over_batch(target)
        values = _moved(_padded(values, rank), subscript.rank, subscript.start + 1, start + 1)
        result = info.op(target, indices, values, accumulate)
    elif in_place:
        target.copy_(result)
    return (x, in_dims[0]) if in_place else (result, 0)


def _put_through_mask(
    x: Tensor, indices: Indices, dims: Dims, values: Tensor, accumulate: bool
) -> Tensor | None:
    """The result, if one mask gets the same values at all hits, whose number is then no matter."""
    given = [n for n, index in enumerate(indices) if index is not None]
    start = given[0]
    if len(given) > 1 or indices[start].dtype not in _MASKS:
        return None
    mask = batch_first(indices[start].to(x.device, torch.bool), dims[start], x.shape[0])
    before, after = x.shape[: start + 1], x.shape[start + mask.ndim :]
    wanted = (*before, 1, *after)
    if values.dtype != x.dtype:
        if accumulate or values.shape[1:].numel() != 1:
            return None
        values = values.to(x.dtype)
    values = _padded(values, len(wanted) - 1)
    if values.ndim != len(wanted) or any(n not in (1, m) for n, m in zip(values.shape, wanted)):
        return None
    values = values.unflatten(start + 1, (1,) * (mask.ndim - 1))
    mask = _padded(mask[(..., *(None,) * len(after))], x.ndim - 1)
    return torch.where(mask, x + values if accumulate else values, x)
