"""Squared norms without the gradients: |LᵀR|² is the sum of the entries of (LLᵀ) ∘ (RRᵀ).

That sum has signs, and loses twice the digits that the gradient itself loses when its steps
cancel. So it comes with the sizes that its rounding error grows with.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from batching.core.internals import symbols
from batching.core.values import buffers
from batching.gradients.factors.sums import ParameterGradient, Region
from batching.gradients.factors.terms import Dense, Lookup, Outer, Patches, Routed, Term
from batching.kernels import patches, precision

# On an accelerator, writing and reading an element takes as long as this many multiplications.
_TRAFFIC_IN_HALVES = 512
_TRAFFIC = 32
# On a CPU, the same for all the passes over a Gram matrix of pixels.
_PASSES_OVER_PIXELS = 96


class Squares(NamedTuple):
    """Each field has a value for each example."""

    total: Tensor
    # The same sum without signs, which also bounds the square of any partial sum of the steps.
    unsigned: Tensor
    # The squared norms of all the factors. What underflows in one factor is scaled by the other.
    factors: Tensor


def working_dtype(gradient: ParameterGradient) -> torch.dtype:
    """Where a result cannot be inspected and done again, it gets twice the factors' digits."""
    values = [x for x in gradient.tensors() if x.is_floating_point()]
    if precision.can_repair(values[0]) or all(x.dtype in precision.HALVES for x in values):
        return gradient.dtype
    return precision.widest(gradient.device)


def suits(gradient: ParameterGradient) -> bool:
    """Whether `squares` applies, and is cheaper than forming the gradients."""
    by_region = _by_region(gradient)
    if gradient.dtype.is_complex or not _are_disjoint(list(by_region)):
        return False
    for found in by_region.values():
        if len(found) > 1 and [type(term) for term in found] != [Outer, Lookup]:
            return False
        if not (isinstance(found[0], (Dense, Lookup)) or _is_cheaper(found[0])):
            return False
    return not all(isinstance(term, Dense) for _, term in gradient.parts)


def squares(gradient: ParameterGradient) -> Squares:
    dtype, found = working_dtype(gradient), []
    for first, *others in _by_region(gradient).values():
        own = _of_term(first, dtype)
        if others:
            assert isinstance(first, Outer) and isinstance(others[0], Lookup)
            total, unsigned, factors = map(torch.add, own, _of_term(others[0], dtype))
            own = Squares(total + 2 * _cross(first, others[0], dtype), 2 * unsigned, factors)
        found.append(own)
    return _added(found)


def joined(found: list[Squares]) -> Squares:
    """Those of several blocks of examples."""
    return found[0] if len(found) == 1 else Squares(*map(torch.cat, zip(*found)))


def _by_region(gradient: ParameterGradient) -> dict[Region | None, list[Term]]:
    groups: dict[Region | None, list[Term]] = {}
    for region, term in gradient.parts:
        groups.setdefault(region, []).append(term)
    return groups


def _are_disjoint(regions: list[Region | None]) -> bool:
    spans = sorted((0, math.inf) if x is None else (x.offset, x.end()) for x in regions)
    return all(before[1] <= after[0] for before, after in itertools.pairwise(spans))


def _is_cheaper(term: Term) -> bool:
    left, right = term.tensors()[:2]
    steps, copies = symbols.guess(term.steps()), term.count if isinstance(term, Routed) else 1
    if isinstance(term, Patches):
        rows, columns = len(term.weight) // term.groups, term.weight.shape[1:].numel()
        width = rows + min(columns, _width_by_pixels(term))
    else:
        rows, columns = left.shape[2], right.shape[2]
        width = rows + columns
    price, traffic = 1.0, 0
    if not precision.can_repair(left):
        traffic = _TRAFFIC_IN_HALVES
        if not (left.dtype in precision.HALVES and right.dtype in precision.HALVES):
            price, traffic = precision.price_of_float64(left.device), _TRAFFIC
    return price * steps * steps * width <= copies * rows * columns * (steps + traffic)


def _width_by_pixels(term: Patches) -> float:
    """The multiplications for each pair of steps, if the products come from those of pixels."""
    wide, narrow, _ = term.layout()
    if not precision.can_repair(wide) or torch.SymInt in map(type, wide.shape):
        return math.inf
    share = math.prod(wide.shape[3:]) / math.prod(narrow.shape[3:])
    return share * share * (term.weight.shape[1] + _PASSES_OVER_PIXELS)


def _of_term(term: Term, dtype: torch.dtype) -> Squares:
    if isinstance(term, Outer):
        return _of_outer(term, dtype)
    if isinstance(term, Routed):
        return _of_outer(term.outer, dtype, term.groups)
    if isinstance(term, Lookup):
        return _of_lookup(term, dtype)
    if isinstance(term, Patches):
        if _width_by_pixels(term) < term.weight.shape[1:].numel():
            of_groups = _of_pixels(term, dtype)
        else:
            of_groups = joined([_of_outer(block, dtype) for block in term.unfolded()])
        if term.groups == 1:
            return of_groups
        return Squares(*(x.view(-1, term.groups).sum(1) for x in of_groups))
    values = term.tensors()[0]
    total = values.reshape(len(values), -1).to(dtype).square().sum(1)
    return Squares(total, total, total)


def _of_outer(term: Outer, dtype: torch.dtype, groups: Tensor | None = None) -> Squares:
    """With `groups`, steps meet only within a group."""
    size, steps, found = len(term.left), term.steps(), []
    converted = sum(x.shape[2] for x in term.tensors() if not _is_ready(x, dtype))
    for rows in buffers.blocks(term.left, steps * (2 * steps + converted)):
        block = [x if rows.stop - rows.start == size else x[rows] for x in term.tensors()]
        block = [x if _is_ready(x, dtype) else x.to(dtype) for x in block]
        own = None if groups is None else groups[rows]
        found.append(_added([_of_strip(block, strip, dtype, own) for strip in _strips(term)]))
    return joined(found)


def _strips(term: Outer) -> list[slice | None]:
    """Gram matrices are symmetric. On a CPU, large ones come in strips from the diagonal on."""
    steps, width = term.steps(), term.left.shape[2] + term.right.shape[2]
    if type(steps) is not int or steps < 64 or width < 512 or not precision.can_repair(term.left):
        return [None]
    height = math.ceil(steps / 64) * 16
    return [slice(start, start + height) for start in range(0, steps, height)]


def _of_strip(
    factors: list[Tensor], strip: slice | None, dtype: torch.dtype, groups: Tensor | None
) -> Squares:
    def sides(x: Tensor) -> tuple[Tensor, Tensor]:
        return (x, x) if strip is None else (x[:, strip], x[:, strip.start :])

    left, right = (precision.batched_product(a, b.mT, dtype) for a, b in map(sides, factors))
    lengths = (left.diagonal(0, 1, 2) + right.diagonal(0, 1, 2)).sum(1)
    left.mul_(right)
    if groups is not None:
        rows, columns = sides(groups)
        left.masked_fill_(rows[:, :, None] != columns[:, None], 0)
    if strip is not None:
        left[:, :, left.shape[1] :].mul_(2)
    return Squares(left.sum((1, 2)), left.abs_().sum((1, 2)), lengths)


def _added(found: list[Squares]) -> Squares:
    return Squares(*(sum(column[1:], column[0]) for column in zip(*found)))


def _of_pixels(term: Patches, dtype: torch.dtype) -> Squares:
    """With a value for each group of each example."""
    wide, narrow, window = term.layout()
    steps, found = term.steps(), []
    pixels = wide.shape[1] * math.prod(wide.shape[3:])
    for rows in buffers.blocks(wide, 4 * term.groups * pixels * pixels):
        right = patches.gram_of_patches(wide[rows], window, narrow.shape[3:], dtype)
        left = narrow[rows].transpose(1, 2).reshape(right.shape[2], -1, steps)
        left, right = precision.batched_product(left.mT, left, dtype), right.permute(2, 0, 1)
        factors = left.diagonal(0, 1, 2).sum(1) + right.diagonal(0, 1, 2).sum(1)
        left.mul_(right)
        found.append(Squares(left.sum((1, 2)), left.abs_().sum((1, 2)), factors))
    return joined(found)


def _is_ready(factor: Tensor, dtype: torch.dtype) -> bool:
    is_native = dtype == torch.float32 and precision.multiplies_halves(factor, factor)
    return is_native or factor.dtype == dtype


def _of_lookup(term: Lookup, dtype: torch.dtype) -> Squares:
    """The rows that an example touches are few, and so they are formed."""
    values, places = term.values.to(dtype), term.places()
    Lookup(places, values, term.steps()).write(touched := values.new_empty(values.shape), False)
    lengths = vector_norm(values, dim=2)
    unsigned = torch.zeros_like(lengths).scatter_add_(1, places, lengths).square_().sum(1)
    return Squares(vector_norm(touched, dim=2).square_().sum(1), unsigned, unsigned)


def _cross(outer: Outer, lookup: Lookup, dtype: torch.dtype) -> Tensor:
    """Each example's inner product of the two uses of a tied weight."""
    steps, found = outer.steps(), []
    for rows in buffers.blocks(lookup.values, 2 * steps * lookup.steps()):
        picked = outer.left[rows].gather(2, lookup.indices[rows, None].expand(-1, steps, -1))
        products = precision.batched_product(outer.right[rows], lookup.values[rows].mT, dtype)
        found.append(products.mul_(picked).sum((1, 2)))
    return torch.cat(found)
