"""The three things to make of per-sample gradients, a parameter and some examples at a time."""

import functools
from typing import Any

import torch
from torch import Tensor

from batching.core.values import buffers
from batching.gradients.factors import terms
from batching.gradients.factors.sums import ParameterGradient
from batching.gradients.models import ModelSnapshot

# Examples, counted in the whole batch.
Rows = slice | Tensor

_HUGE_PAGE = 2 << 20


class Collector:
    """For each run: `open`, `take` for each parameter with a gradient, `close`.

    A chunk may be started again, so what adds up across chunks waits for `commit`.
    """

    def __init__(self, model: ModelSnapshot, size: int) -> None:
        self.model = model
        self.size = size

    def start_chunk(self) -> None: ...

    def open(self, rows: Rows) -> None:
        self.rows = rows

    def take(self, number: int, gradient: ParameterGradient) -> None:
        raise NotImplementedError

    def close(self) -> None: ...

    def commit(self) -> None: ...

    def result(self) -> Any:
        raise NotImplementedError


class Gradients(Collector):
    @functools.cached_property
    def values(self) -> list[Tensor]:
        """Made within the first chunk, where chunk_size="auto" measures what the call keeps."""
        return [_empty(self.size, parameter) for parameter in self.model.parameters]

    def open(self, rows: Rows) -> None:
        super().open(rows)
        self.missing = set(range(len(self.values)))

    def take(self, number: int, gradient: ParameterGradient) -> None:
        self.missing.remove(number)
        if isinstance(self.rows, slice):
            return gradient.write(self.values[number][self.rows])
        gradient.write(part := _empty(len(self.rows), gradient.parameter))
        self.values[number][self.rows] = part

    def close(self) -> None:
        for number in self.missing:
            self.values[number][self.rows] = 0

    def result(self) -> dict[str, Tensor]:
        return dict(zip(self.model.names, self.values))


def _empty(size: int, parameter: Tensor) -> Tensor:
    like = parameter if parameter.layout == torch.strided else parameter.detach().values()
    count, spare = size * parameter.numel(), _HUGE_PAGE // like.element_size()
    if count < 16 * spare or not like.is_cpu:
        return buffers.empty((size, *parameter.shape), like)
    # With slack at both ends, no part of the result lies on small pages.
    memory = buffers.empty((count + 2 * spare,), like)
    start = -memory.data_ptr() % _HUGE_PAGE // like.element_size()
    return memory[start : start + count].view(size, *parameter.shape)


class Norms(Collector):
    def __init__(self, model: ModelSnapshot, size: int, by_parameter: bool = False) -> None:
        super().__init__(model, size)
        self.by_parameter = by_parameter
        dtypes = {parameter.dtype for parameter in model.parameters}
        dtype = functools.reduce(torch.promote_types, dtypes, torch.float32).to_real()
        device = model.parameters[0].device if model.parameters else None
        # A row for each parameter, or one for all of them.
        shape = (len(model.parameters), size) if by_parameter else (size,)
        self.norms = torch.zeros(shape, dtype=dtype, device=device)

    def open(self, rows: Rows) -> None:
        super().open(rows)
        self.found: dict[int, Tensor] = {}

    def take(self, number: int, gradient: ParameterGradient) -> None:
        self.found[number] = gradient.norms().to(self.norms)

    def close(self) -> None:
        if self.by_parameter:
            self.norms[:, self.rows] = 0
            for number, norms in self.found.items():
                self.norms[number, self.rows] = norms
        elif self.found:
            self.norms[self.rows] = terms.row_norms(torch.stack([*self.found.values()], 1))
        else:
            self.norms[self.rows] = 0

    def result(self) -> Any:
        if self.by_parameter:
            return {name: row.clone() for name, row in zip(self.model.names, self.norms)}
        return self.norms


class ClippedSum(Norms):
    def __init__(self, model: ModelSnapshot, size: int, max_norm: float) -> None:
        super().__init__(model, size)
        self.max_norm = max_norm
        self.totals: dict[int, Tensor] = {}

    def start_chunk(self) -> None:
        self.chunk_totals: dict[int, Tensor] = {}
        self.held: list[tuple[int, ParameterGradient]] = []

    def take(self, number: int, gradient: ParameterGradient) -> None:
        gradient.compact()
        super().take(number, gradient)
        self.held.append((number, gradient))

    def close(self) -> None:
        super().close()
        norms = self.norms[self.rows]
        factors = torch.div(self.max_norm, norms).clamp_max_(1)
        # The factor 0 of an infinite norm would pass for clipping. Here it becomes NaN.
        factors += norms - norms
        while self.held:
            number, gradient = self.held.pop()
            _add(self.chunk_totals, number, gradient.weighted(factors))

    def commit(self) -> None:
        while self.chunk_totals:
            _add(self.totals, *self.chunk_totals.popitem())

    def result(self) -> dict[str, Tensor]:
        return {
            name: self.totals[n].to(like.dtype) if n in self.totals else _empty(1, like)[0].zero_()
            for n, (name, like) in enumerate(zip(self.model.names, self.model.parameters))
        }


def _add(totals: dict[int, Tensor], number: int, value: Tensor) -> None:
    totals[number] = totals[number].add_(value) if number in totals else value
