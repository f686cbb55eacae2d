"""The sum of the examples' gradients, each one clipped."""

from torch import Tensor

from batching.gradients.collectors import Norms, Rows, empty
from batching.gradients.factors.runs import clip_weights
from batching.gradients.models import ModelSnapshot


class ClippedSum(Norms):
    def __init__(self, model: ModelSnapshot, size: int, max_norm: float) -> None:
        super().__init__(model, size)
        self.max_norm = max_norm
        self.totals: dict[int, Tensor] = {}

    def start_chunk(self) -> None:
        self.chunk_totals: dict[int, Tensor] = {}

    def open(self, rows: Rows) -> None:
        super().open(rows)
        self.run.keep = True

    def close(self) -> None:
        norms = self.run.norms()
        self.norms[:, self.rows] = norms.values.to(self.norms.dtype)
        for number, total in self.run.weighted(clip_weights(norms.bounds, [self.max_norm])):
            _add(self.chunk_totals, number, total)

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
