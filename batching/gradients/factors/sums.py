"""All the terms of one parameter, whose sum is each example's gradient of it."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from batching.core.internals import symbols
from batching.core.values import buffers
from batching.gradients.factors import terms
from batching.gradients.factors.terms import Dense, Lookup, Term
from batching.kernels import precision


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


class Form(NamedTuple):
    """All that a gradient needs to know of its parameter."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


# A term with the region None covers the whole parameter.
Part = tuple[Region | None, Term]


class ParameterGradient:
    """Each example's gradient of a parameter. `dtype` is the one to compute with it in."""

    def __init__(self, parameter: "Tensor | Form | ParameterGradient", parts: list[Part]) -> None:
        self.shape: torch.Size = parameter.shape
        self.dtype: torch.dtype = precision.accumulator(parameter.dtype)
        self.device: torch.device = parameter.device
        self.parts = parts if len(parts) == 1 else _merged(parts)

    def __len__(self) -> int:
        return self.parts[0][1].tensors()[0].shape[0]

    def tensors(self) -> list[Tensor]:
        return [tensor for _, term in self.parts for tensor in term.tensors()]

    def whole_term(self) -> Term | None:
        """The only term, if there is one and it covers the parameter."""
        region, term = self.parts[0]
        return term if region is None and len(self.parts) == 1 else None

    def map(self, change: Callable[[Tensor], Tensor]) -> "ParameterGradient":
        return ParameterGradient(self, [(region, term.map(change)) for region, term in self.parts])

    def take(self, rows: slice | list[int] | Tensor) -> "ParameterGradient":
        return self.map(lambda x: x[rows])

    def split(self, count: int) -> list["ParameterGradient"]:
        """Equally many consecutive examples in each."""
        size = len(self) // count
        return [self.take(slice(n * size, (n + 1) * size)) for n in range(count)]

    def summed(self, index: Tensor) -> "ParameterGradient":
        """The gradients whose example `i` is the sum of the examples `index[i]`."""
        index = index.to(self.device, non_blocking=True)
        return ParameterGradient(self, [(region, x.summed(index)) for region, x in self.parts])

    def without(self, skipped: Tensor) -> "ParameterGradient":
        """With zeros for the examples that a mask marks."""
        skipped = skipped.to(self.device)
        return self.map(lambda x: x.masked_fill(terms.per_example(skipped, x), 0))

    def widened(self) -> "ParameterGradient":
        """The same factors, to be computed with in double precision."""
        dtype = torch.promote_types(self.dtype, torch.float64)
        return ParameterGradient(Form(self.shape, dtype, self.device), self.parts)

    def write(self, out: Tensor) -> None:
        """Fill a contiguous `[examples, *shape]`."""
        if self.parts[0][0] is not None:
            out.zero_()
        for n, (region, term) in enumerate(self.parts):
            term.write(out if region is None else region.of(out), add=n > 0)

    def dense(self) -> Tensor:
        """`[examples, *shape]`, which may be the memory of a term."""
        if isinstance(term := self.whole_term(), Dense):
            return term.values.reshape(len(self), *self.shape).to(self.dtype)
        self.write(values := self._empty(len(self)))
        return values

    def blocks(self, most: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """The gradients of a few examples at a time, in scratch memory of `most` elements."""
        size, scratch = len(self), None
        for rows in example_blocks(self.tensors()[0], self.shape.numel(), most):
            count = rows.stop - rows.start
            scratch = self._empty(count) if scratch is None else scratch[:count]
            (self if count == size else self.take(rows)).write(scratch)
            yield rows, scratch

    def is_smaller_dense(self) -> bool:
        """Whether the gradients take no more memory than their factors."""
        held = sum(tensor.numel() * tensor.element_size() for tensor in self.tensors())
        return len(self) * self.shape.numel() * self.dtype.itemsize <= symbols.guess(held)

    def formed(self) -> "ParameterGradient":
        return ParameterGradient(self, [(None, Dense(self.dense()))])

    def weighted(self, weights: Tensor) -> Tensor:
        """The sum of the gradients, each times its weight."""
        shape, total = self.shape, None
        weights = weights.to(self.device, self.dtype.to_real())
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
        return self.tensors()[0].new_empty((count, *self.shape), dtype=self.dtype)


def example_blocks(like: Tensor, scratch: int, most: int | None) -> Iterator[slice]:
    """Runs of examples that need `scratch` elements each, and no more than `most` together."""
    for rows in buffers.blocks(like, scratch):
        step = rows.stop - rows.start if most is None else max(1, most // max(1, scratch))
        for start in range(rows.start, rows.stop, step):
            yield slice(start, min(start + step, rows.stop))


def _merged(parts: list[Part]) -> list[Part]:
    """One term for all those of a region whose steps can be concatenated."""
    groups: dict[tuple[Region | None, Hashable], list[Term]] = {}
    for region, term in parts:
        groups.setdefault((region, term.kind()), []).append(term)
    merged: list[Part] = []
    for (region, kind), found in groups.items():
        if len(found) > 1 and kind is not Dense:
            found = [terms.concatenated(found, 1)]
        merged += [(region, term) for term in found]
    # The first term overwrites, so it should cover everything. A lookup would first write zeros.
    return sorted(merged, key=lambda part: (part[0] is not None, isinstance(part[1], Lookup)))
