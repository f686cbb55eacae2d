"""All the terms of one parameter: their sum, its norm, and its weighted sum over the examples."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from batching.core.values import buffers
from batching.gradients.factors import terms
from batching.gradients.factors.terms import Dense, Lookup, Outer, Term, row_norms


class Region(NamedTuple):
    """A view of a contiguous parameter, such as a transpose or some of its rows."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, whole: Tensor) -> Tensor:
        """The same view of each example in dim 0."""
        shape, strides = (len(whole), *self.shape), (whole.stride(0), *self.strides)
        return whole.as_strided(shape, strides, whole.storage_offset() + self.offset)

    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides))


class ParameterGradient:
    """Each example's gradient of a parameter. A term with the region None covers all of it."""

    def __init__(self, parameter: Tensor, parts: list[tuple[Region | None, Term]]) -> None:
        self.parameter = parameter
        self.parts = parts if len(parts) == 1 else _merged(parts)

    def write(self, out: Tensor, rows: slice | None = None) -> None:
        """Fill a contiguous tensor with the gradients of all the examples, or of some."""
        if self.parts[0][0] is not None:
            out.zero_()
        for n, (region, term) in enumerate(self.parts):
            target = out if region is None else region.of(out)
            (term if rows is None else term.part(rows)).write(target, add=n > 0)

    def norms(self) -> Tensor:
        """The L2 norm of each example's gradient, by the cheapest way."""
        if len(self.parts) == 1:
            term = self.parts[0][1]
            if isinstance(term, Dense):
                return row_norms(term.values)
            if isinstance(term, Outer) and term.left.shape[1] == 1:
                return row_norms(term.left) * row_norms(term.right)
        groups: dict[Region | None, list[Term]] = {}
        for region, term in self.parts:
            groups.setdefault(region, []).append(term)
        if _are_disjoint(list(groups)) and all(map(_has_shortcut, groups.values())):
            first, *others = map(_shortcut, groups.values())
            # Rounding can take a sum of signed products below zero.
            return sum(others, first).clamp_min_(0).sqrt_()
        like, found = self.parts[0][1].held()[0], []
        scratch = None
        for rows in buffers.blocks(like, self.parameter.numel()):
            count = rows.stop - rows.start
            scratch = self._empty(count) if scratch is None else scratch[:count]
            self.write(scratch, rows)
            found.append(row_norms(scratch))
        return torch.cat(found)

    def compact(self) -> None:
        """Form the gradients now if they take no more memory than their factors."""
        if len(self.parts) == 1 and isinstance(self.parts[0][1], Dense):
            return
        held = [tensor for _, term in self.parts for tensor in term.held()]
        if held[0].shape[0] * self.parameter.numel() <= sum(map(torch.numel, held)):
            self.write(values := self._empty(len(held[0])))
            self.parts = [(None, Dense(values))]

    def weighted(self, weights: Tensor) -> Tensor:
        shape, total = self.parameter.shape, None
        weights = weights.to(self.parameter.device, terms.exact(self.parameter.dtype).to_real())
        for region, term in self.parts:
            value = term.weighted(weights)
            if total is None and region is None:
                total = (value if value.shape == shape else value.reshape(shape)).contiguous()
                continue
            if total is None:
                total = value.new_zeros(shape)
            target = total if region is None else region.of(total[None])[0]
            target.add_(value.reshape(target.shape))
        assert total is not None
        return total

    def _empty(self, count: int) -> Tensor:
        dtype = terms.exact(self.parameter.dtype)
        return self.parameter.new_empty((count, *self.parameter.shape), dtype=dtype)


def _merged(parts: list[tuple[Region | None, Term]]) -> list[tuple[Region | None, Term]]:
    """One term for all the outer products of a region, and one for its lookups."""
    groups: dict[tuple[Region | None, type], list] = {}
    for region, term in parts:
        groups.setdefault((region, type(term)), []).append(term)
    merged: list[tuple[Region | None, Term]] = []
    for (region, kind), found in groups.items():
        if len(found) > 1 and kind is Outer:
            found = [Outer(_joined(found, "left"), _joined(found, "right"))]
        elif len(found) > 1 and kind is Lookup:
            found = [Lookup(_joined(found, "indices"), _joined(found, "values"), found[0].rows)]
        merged += [(region, term) for term in found]
    # The first term overwrites, so it should cover everything. A lookup would first write zeros.
    return sorted(merged, key=lambda part: (part[0] is not None, isinstance(part[1], Lookup)))


def _joined(found: list[Term], factor: str) -> Tensor:
    return torch.cat([getattr(term, factor) for term in found], 1)


def _are_disjoint(regions: list[Region | None]) -> bool:
    spans = sorted((0, math.inf) if x is None else (x.offset, x.end()) for x in regions)
    return all(before[1] <= after[0] for before, after in itertools.pairwise(spans))


def _has_shortcut(found: list[Term]) -> bool:
    """Whether the squared norm of the terms of one region is best found without their sum."""
    if len(found) > 1 and [type(term) for term in found] != [Outer, Lookup]:
        return False
    return isinstance(found[0], (Dense, Lookup)) or found[0].prefers_gram()


def _shortcut(found: list[Term]) -> Tensor:
    first, last = found[0], found[-1]
    if isinstance(first, Dense):
        return row_norms(first.values).square_()
    if isinstance(first, Outer) and isinstance(last, Lookup):
        return first.gram_squares() + last.gram_squares() + 2 * last.inner(first)
    return first.gram_squares()
