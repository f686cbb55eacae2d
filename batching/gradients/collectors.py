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
        return [empty(self.size, parameter) for parameter in self.model.parameters]

    def open(self, rows: Rows) -> None:
        super().open(rows)
        self.missing = set(range(len(self.values)))

    def take(self, number: int, gradient: ParameterGradient) -> None:
        self.missing.remove(number)
        if isinstance(self.rows, slice):
            return gradient.write(self.values[number][self.rows])
        gradient.write(part := empty(len(self.rows), gradient.parameter))
        self.values[number][self.rows] = part

    def close(self) -> None:
        for number in self.missing:
            self.values[number][self.rows] = 0

    def result(self) -> dict[str, Tensor]:
        return dict(zip(self.model.names, self.values))


def empty(size: int, parameter: Tensor) -> Tensor:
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


def __getattr__(name: str) -> type[Collector]:
    """Pickles of earlier releases look for the clipped sum here."""
    if name != "ClippedSum":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from batching.gradients.clipping import ClippedSum

    return ClippedSum
