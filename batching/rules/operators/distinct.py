"""The distinct values or slices of each example. Examples are grouped by how many they have."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batching.rules.arguments import batch_first
from batching.rules.operators.annotations import Dims, Results
from batching.rules.operators.checks import (
    agreed_size,
    anywhere,
    checked_rule,
    flattened,
    position,
)
from batching.rules.registry import Info


def _starts(differs: Tensor) -> Tensor:
    """Where a run starts along the last dim, given where an entry differs from the one before."""
    return torch.cat([differs.new_ones(*differs.shape[:-1], 1), differs], -1)


def _changes(x: Tensor) -> Tensor:
    return _starts(x[..., 1:] != x[..., :-1])


def _unsorted(values: Tensor, order: Tensor | None) -> Tensor:
    return values if order is None else values.scatter(-1, order, values)


def _runs(
    starts: Tensor, order: Tensor | None, inverse: bool, counts: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The place of each run's first entry, each entry's run, and the length of each run."""
    size, length = starts.shape
    number = agreed_size(
        starts.sum(1), "the number of distinct values", "Use torch.sort, which keeps the shape."
    )
    first = starts.nonzero()[:, 1].view(size, number)
    return (
        first if order is None else order.gather(1, first),
        _unsorted(starts.cumsum(1) - 1, order) if inverse else None,
        torch.diff(first, append=first.new_full((size, 1), length)) if counts else None,
    )


def _results(values: Tensor, *extras: Tensor | None) -> tuple[Sequence[Tensor], Dims]:
    """A result that was not asked for is an empty tensor."""
    empty = torch.empty(0, dtype=torch.int64, device=values.device)
    outputs = (values, *(empty if extra is None else extra for extra in extras))
    return outputs, (0, *(None if extra is None else 0 for extra in extras))


def _of_empty(info: Info, x: Tensor, dim: int | None, *args: object) -> Results:
    """Examples without elements are all alike."""
    outputs = info.op(batch_first(x, dim, info.batch_size)[0], *args)
    return outputs, (None,) * len(outputs)


def _of_values(x: Tensor, sort: bool, inverse: bool, counts: bool) -> tuple[Sequence[Tensor], Dims]:
    flat = flattened(x)
    ordered, order = flat.sort(dim=1, stable=True) if sort else (flat, None)
    first, labels, lengths = _runs(_changes(ordered), order, inverse, counts)
    return _results(
        flat.gather(1, first), None if labels is None else labels.reshape(x.shape), lengths
    )


@checked_rule("_unique2", "_unique")
def unique(
    info: Info, in_dims: Dims, x: Tensor, sort: bool, inverse: bool, *counts: bool
) -> Results:
    if x.numel() == 0:
        return _of_empty(info, x, in_dims[0], sort, inverse, *counts)
    if x.is_complex():
        return NotImplemented
    outputs, dims = _of_values(
        batch_first(x, in_dims[0], info.batch_size), True, inverse, any(counts)
    )
    return outputs[: 2 + len(counts)], dims[: 2 + len(counts)]


@checked_rule("unique_consecutive")
def unique_consecutive(
    info: Info, in_dims: Dims, x: Tensor, inverse: bool, counts: bool, dim: int | None
) -> Results:
    if x.numel() == 0:
        return _of_empty(info, x, in_dims[0], inverse, counts, dim)
    x = batch_first(x, in_dims[0], info.batch_size)
    if dim is None or (dim == 0 and x.ndim == 2):
        return NotImplemented if x.is_complex() else _of_values(x, False, inverse, counts)
    return _of_slices(x, dim, False, inverse, counts)


@checked_rule("unique_dim")
def unique_dim(
    info: Info, in_dims: Dims, x: Tensor, dim: int, sort: bool, *extras: bool
) -> Results:
    if x.numel() == 0:
        return _of_empty(info, x, in_dims[0], dim, sort, *extras)
    return _of_slices(batch_first(x, in_dims[0], info.batch_size), dim, True, *extras)


@checked_rule("unique_dim_consecutive")
def unique_dim_consecutive(
    info: Info, in_dims: Dims, x: Tensor, dim: int, *extras: bool
) -> Results:
    if x.numel() == 0:
        return _of_empty(info, x, in_dims[0], dim, *extras)
    return _of_slices(batch_first(x, in_dims[0], info.batch_size), dim, False, *extras)


def _of_slices(x: Tensor, dim: int, sort: bool, inverse: bool, counts: bool) -> Results:
    at = position(dim, x.ndim - 1)
    # NaN has no place in the order of slices, so only PyTorch's own sort gives the loop's result.
    if at is None or x.ndim == 1 or x.is_complex() or (sort and anywhere(x.isnan())):
        return NotImplemented
    columns = x.movedim(at, -1).reshape(x.shape[0], -1, x.shape[at])
    if sort:
        keys, order = _sort_keys(columns).sort(dim=1, stable=True)
        starts = _changes(keys)
    else:
        starts, order = _changes(columns).any(1), None
    first, labels, lengths = _runs(starts, order, inverse, counts)
    shape = [x.shape[0], *(first.shape[1] if n == at else 1 for n in range(1, x.ndim))]
    return _results(x.take_along_dim(first.view(shape), at), labels, lengths)


def _sort_keys(columns: Tensor) -> Tensor:
    """For [example, column, slice], keys that order the slices by their first unequal column.

    Each round replaces the columns by their ranks, and joins neighbours into one number.
    """
    while columns.shape[1] > 1:
        ordered, order = columns.sort(dim=2)
        ranks = _unsorted(_changes(ordered).cumsum(2) - 1, order)
        ranks = torch.nn.functional.pad(ranks, (0, 0, 0, ranks.shape[1] % 2))
        columns = ranks[:, ::2] * ranks.shape[2] + ranks[:, 1::2]
    return columns[:, 0]
