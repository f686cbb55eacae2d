"""The sum of the examples' gradients, each one clipped."""

import torch
from torch import Tensor

from batching.gradients.collectors import Norms, empty
from batching.gradients.factors.sums import ParameterGradient
from batching.gradients.models import ModelSnapshot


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
            name: self.totals[n].to(like.dtype) if n in self.totals else empty(1, like)[0].zero_()
            for n, (name, like) in enumerate(zip(self.model.names, self.model.parameters))
        }


def _add(totals: dict[int, Tensor], number: int, value: Tensor) -> None:
    totals[number] = totals[number].add_(value) if number in totals else value
