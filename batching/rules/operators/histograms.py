"""Histograms. The arithmetic follows the plain kernels step by step, so edge cases agree."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import operators
from batching.rules.arguments import batch_first
from batching.rules.operators.annotations import Dims, Result, Results
from batching.rules.operators.checks import checked_rule, fails, flattened
from batching.rules.operators.ranges import evenly_spaced
from batching.rules.registry import Info


def _limits(values: Tensor, margin: float) -> tuple[Tensor, Tensor] | None:
    """The range along dim 1, widened where it is a point. None if it is not finite."""
    low, high = values.amin(1), values.amax(1)
    if fails(~(low.isfinite() & high.isfinite())):
        return None
    widen = (low == high) * margin
    return low - widen.to(low.dtype), high + widen.to(low.dtype)


def _tally(slots: Tensor, inside: Tensor, weights: Tensor, count: int) -> Tensor:
    """Sum the weights by slot. What lies outside goes to a slot of its own."""
    slots = torch.where(inside, slots, count)
    totals = weights.new_zeros(slots.shape[0], count + 1)
    return totals.scatter_add(1, slots, weights.expand(slots.shape))[:, :count].contiguous()


def _counts_integers(x: Tensor, low: float, high: float) -> bool:
    """CUDA takes integers too, which is how a mixture of experts counts its tokens there."""
    is_taken = x.dtype in (torch.int32, torch.int64) and (x.is_cuda or x.is_meta)
    return is_taken and low < high and low % 1 == high % 1 == 0


@checked_rule("histc")
def histc(info: Info, in_dims: Dims, x: Tensor, bins: int, low: float, high: float) -> Result:
    x = flattened(batch_first(x, in_dims[0], info.batch_size)).detach()
    if bins > 0 and _counts_integers(x, low, high):
        wide = x.long()
        slots = ((wide - int(low)) * bins).div(int(high - low), rounding_mode="floor")
        inside = (wide >= int(low)) & (wide <= int(high))
        return _tally(slots.clamp_max(bins - 1), inside, x.new_ones(()), bins), 0
    if bins < 1 or not x.is_floating_point() or not -math.inf < low <= high < math.inf:
        return NotImplemented
    if x.shape[1] == 0:
        return x.new_zeros(info.batch_size, bins), 0
    if low != high:
        first, last = (x.new_full((), end) for end in (low, high))
    elif (limits := _limits(x, 1)) is not None:
        first, last = (end[:, None] for end in limits)
    else:
        return NotImplemented
    scaled = (x - first) * x.new_full((), bins) / (last - first)
    slots = scaled.long().clamp(0, bins - 1)
    return _tally(slots, (x >= first) & (x <= last), x.new_ones(()), bins), 0


def _points(info: Info, x: Tensor, dim: int | None) -> Tensor | None:
    """Points with their coordinates last, as [example, point, coordinate]."""
    x = batch_first(x, dim, info.batch_size)
    if x.ndim < 3 or not x.is_floating_point():
        return None
    return x.flatten(1, -2)


def _edges(points: Tensor, bins: list[int], limits: list[float] | None) -> list[Tensor] | None:
    """For each coordinate, the edges of its bins: in one row, or in one for each example."""
    count = points.shape[2]
    if len(bins) != count or min(bins, default=0) < 1:
        return None
    if limits is not None or points.shape[1] == 0:
        nothing = torch.empty(0, count, dtype=points.dtype, device=points.device)
        return list(operators.histogram_edges(nothing, bins, range=limits))
    found = _limits(points.detach(), 0.5)
    if found is None:
        return None
    return [evenly_spaced(found[0][:, n], found[1][:, n], bins[n] + 1) for n in range(count)]


def _histogram(
    points: Tensor, edges: list[Tensor], weights: Tensor | None, density: bool
) -> Tensor:
    size, _, count = points.shape
    if len(edges) != count or any(e.dtype != points.dtype or e.shape[-1] < 1 for e in edges):
        return NotImplemented
    if weights is not None and (weights.dtype != points.dtype or weights.shape != points.shape[:2]):
        return NotImplemented
    shape = [edge.shape[-1] - 1 for edge in edges]
    slots = points.new_zeros((), dtype=torch.int64)
    inside = points.new_ones((), dtype=torch.bool)
    for values, edge, bins in zip(points.unbind(2), edges, shape):
        found = torch.searchsorted(edge.contiguous(), values.contiguous(), right=True)
        slots = slots * bins + found.clamp(1, bins) - 1
        inside = (values >= edge[..., :1]) & (values <= edge[..., -1:]) & inside
    weights = points.new_ones(()) if weights is None else weights
    totals = _tally(slots, inside, weights, math.prod(shape))
    if not density:
        return totals.view(size, *shape)
    totals = (totals / totals.sum(1, keepdim=True)).view(size, *shape)
    for n, edge in enumerate(edges):
        widths = [bins if m == n else 1 for m, bins in enumerate(shape)]
        totals = totals / edge.diff().view(*edge.shape[:-1], *widths)
    return totals


def _weights(info: Info, weights: Tensor | None, dim: int | None) -> Tensor | None:
    return None if weights is None else flattened(batch_first(weights, dim, info.batch_size))


def _given_edges(edges: list[Tensor], dims: Dims) -> list[Tensor] | None:
    if any(edge.ndim != 1 + (dim is not None) for edge, dim in zip(edges, dims)):
        return None
    return [edge if dim is None else edge.movedim(dim, 0) for edge, dim in zip(edges, dims)]


def _dims(edges: list[Tensor]) -> list[int | None]:
    return [0 if edge.ndim == 2 else None for edge in edges]


@checked_rule("histogram")
def histogram(info: Info, in_dims: Dims, x: Tensor, bins: Any, *options: Any) -> Results:
    *limits, weights, density = options
    if not x.is_floating_point():
        return NotImplemented
    points = flattened(batch_first(x, in_dims[0], info.batch_size))[..., None]
    edges = _edges(points, [bins], *limits) if limits else _given_edges([bins], [in_dims[1]])
    if edges is None:
        return NotImplemented
    totals = _histogram(points, edges, _weights(info, weights, in_dims[-2]), density)
    if totals is NotImplemented:
        return totals
    return (totals, edges[0].clone()), (0, *_dims(edges))


@checked_rule("_histogramdd_bin_edges")
def histogramdd_edges(
    info: Info,
    in_dims: Dims,
    x: Tensor,
    bins: list[int],
    limits: list[float] | None,
    *unused: object,
) -> Results:
    points = _points(info, x, in_dims[0])
    edges = None if points is None else _edges(points, bins, limits)
    return NotImplemented if edges is None else (edges, _dims(edges))


@checked_rule("_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors")
def histogramdd(
    info: Info, in_dims: Sequence[Any], x: Tensor, bins: list[Any], *options: Any
) -> Result:
    *limits, weights, density = options
    points = _points(info, x, in_dims[0])
    if points is None:
        return NotImplemented
    edges = _edges(points, bins, *limits) if limits else _given_edges(bins, in_dims[1])
    if not edges:
        return NotImplemented
    totals = _histogram(points, edges, _weights(info, weights, in_dims[-2]), density)
    return totals if totals is NotImplemented else (totals, 0)
