"""How far a graph takes the gradients, and how its results reach the call's own collector.

A graph cannot measure an example again in double precision. On a CPU it leaves out each example
that would need that, and marks it as a *doubt*, for the eager code to run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.distributed.sums import Sums
from batching.gradients.collect.clipping import ClippedSum
from batching.gradients.collect.collectors import Collector, Norms
from batching.gradients.factors import runs
from batching.gradients.factors.runs import GroupNorms
from batching.gradients.factors.sums import Form, ParameterGradient
from batching.kernels import precision

# In elements for each example. Smaller gradients are formed in the graph.
_SMALL = 1 << 14

# Takes the call's collector, the graph's results, and what picks the examples that count from a
# tensor with a row for each of the graph's.
Delivery = Callable[[Any, Sequence[Tensor], Callable[[Tensor], Tensor]], None]


class Ending(NamedTuple):
    results: list[Tensor]
    deliver: Delivery
    doubts: Tensor | None = None


def stand_in(collector: Collector, is_live: Tensor, reports_norms: bool) -> Collector:
    """The collector to record with, whose result is an `Ending`. Some rows only fill the graph."""
    if type(collector) is ClippedSum:
        return _Clipped(collector, is_live, reports_norms)
    if type(collector) is Norms:
        return _Norms(collector.model, len(is_live), collector.groups is not None)
    return _Factors(collector.model, len(is_live))


class _Clipped(ClippedSum):
    doubts: Tensor | None = None

    def __init__(self, like: ClippedSum, is_live: Tensor, reports_norms: bool) -> None:
        sums = Sums(like.model.parameters)
        super().__init__(like.model, len(is_live), like.bounds, like.drops_nonfinite, sums)
        self.is_live, self.reports_norms = is_live, reports_norms

    def weights_for(self, norms: GroupNorms) -> Tensor:
        weights = super().weights_for(norms)
        if precision.is_checked_later(weights):
            is_loose = runs.are_loose(norms)
            # Below its limit, an example gets the weight 1 whatever its norm is.
            is_loose = is_loose if self.reports_norms else is_loose & (weights != 1)
            self.doubts = (is_loose | ~(weights >= runs.LEAST_WEIGHT)).any(0)
        return weights

    def dropped(self, weights: Tensor) -> Tensor:
        masks = [x for x in (super().dropped(weights), self.doubts) if x is not None]
        return torch.stack([~self.is_live, *masks]).any(0)

    def result(self) -> Any:
        numbers = list(self.sums.totals)

        def deliver(collector: ClippedSum, results: Sequence[Tensor], pick: Any) -> None:
            collector.take_sums(pick(results[0]), zip(numbers, results[1:]))

        return Ending([self.norms.T, *self.sums.totals.values()], deliver, self.doubts)


class _Norms(Norms):
    doubts: Tensor | None = None

    def close(self) -> None:
        found = self.run.norms(self.groups)
        self.norms = found.values.to(self.norms.dtype)
        if precision.is_checked_later(self.norms):
            self.doubts = runs.are_loose(found).any(0)

    def result(self) -> Any:
        return Ending([self.norms], _deliver_norms, self.doubts)


def _deliver_norms(collector: Norms, results: Sequence[Tensor], pick: Any) -> None:
    collector.norms[:, collector.rows] = pick(results[0].T).T


class _Factors(Collector):
    """The eager code writes large gradients faster, and it alone knows the units."""

    def start_chunk(self) -> None:
        self.gradients: dict[int, ParameterGradient] = {}

    def take(self, number: int, gradient: ParameterGradient) -> None:
        if gradient.shape.numel() <= _SMALL:
            with precision.full_float32():
                gradient = gradient.formed()
        self.gradients[number] = gradient

    def result(self) -> Ending:
        results = [x for gradient in self.gradients.values() for x in gradient.tensors()]
        # The fake tensors give way to the real ones at each delivery.
        blanks = {
            number: (Form(x.shape, x.dtype, x.device), x.parts)
            for number, x in self.gradients.items()
        }

        def deliver(collector: Collector, results: Sequence[Tensor], pick: Any) -> None:
            picked = map(pick, results)
            for number, (form, parts) in blanks.items():
                filled = [(region, term.map(lambda _: next(picked))) for region, term in parts]
                collector.take(number, ParameterGradient(form, filled))
            with torch.no_grad():
                collector.close()

        return Ending(results, deliver)
