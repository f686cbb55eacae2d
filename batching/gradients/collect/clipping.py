"""The sum of the examples' gradients, each one clipped."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batching.distributed.sums import Sums
from batching.gradients.collect.collectors import Collector, Rows, count
from batching.gradients.factors.norms import row_norms
from batching.gradients.factors.runs import GroupNorms, RunGradients, clip_weights
from batching.gradients.factors.sums import ParameterGradient
from batching.gradients.models import ModelSnapshot


class Bounds(NamedTuple):
    """The most that one example adds to each group of parameters, which are given by number."""

    limits: list[float]
    groups: list[list[int]]
    # What the user calls the groups, or None for the one group of a plain `max_norm`.
    patterns: list[str] | None = None

    @classmethod
    def of(cls, max_norm: float | Mapping[str, float], group_of: Sequence[int]) -> "Bounds":
        if not isinstance(max_norm, Mapping):
            return cls([max_norm], [list(range(len(group_of)))])
        groups: list[list[int]] = [[] for _ in max_norm]
        for number, group in enumerate(group_of):
            groups[group].append(number)
        return cls(list(max_norm.values()), groups, list(max_norm))


class ClippedSum(Collector):
    """With `drops_nonfinite`, an example with a NaN or an infinity anywhere adds nothing at all."""

    holds_factors = True

    def __init__(
        self, model: ModelSnapshot, size: int, bounds: Bounds, drops_nonfinite: bool, sums: Sums
    ) -> None:
        super().__init__(model, size)
        self.bounds, self.drops_nonfinite, self.sums = bounds, drops_nonfinite, sums
        self.device = self.home()
        shape = len(self.bounds.limits), size
        self.norms = torch.zeros(shape, dtype=self.real_dtype(), device=self.device)
        self.examples_added = 0

    def start_over(self) -> bool:
        if cleared := self.sums.clear():
            self.examples_added = 0
        return cleared

    def start_chunk(self) -> None:
        self.sums.roll_back()
        self.examples_pending = 0
        self.run: RunGradients | None = None

    def open(self, rows: Rows) -> None:
        super().open(rows)
        self.count = count(rows)
        self.run = RunGradients(self.count, self.device)
        self.measured: dict[int, tuple[Tensor, Tensor]] = {}
        self.weights: Tensor | None = None

    def take(self, number: int, gradient: ParameterGradient) -> None:
        assert self.run is not None
        self.run.add(number, gradient)

    def take_several(self, numbers: list[int], gradient: ParameterGradient) -> None:
        assert self.run is not None
        self.run.add_several(numbers, gradient)

    def close(self) -> None:
        run, self.run = self.run, None
        assert run is not None
        if not self.measured:
            self.clip(run)
        self.examples_pending += self.count

    def commit(self) -> None:
        self.sums.commit()
        self.examples_added += self.examples_pending
        if self.examples_added > self.size:
            raise RuntimeError(
                "Memory ran short after a chunk was added to the clipped sum, and running it again "
                "would count its examples twice. Set max_memory or chunk_size."
            )

    def clip(self, run: RunGradients) -> None:
        self.norms[:, self.rows] = self.add_clipped(run)

    def add_clipped(self, run: RunGradients) -> Tensor:
        """Add each row of a run to the sums, and return the norms, as [groups, rows]."""
        groups = self.bounds.groups
        norms = run.norms(groups)
        weights = self.weights_for(norms)
        for number, total in run.weighted(weights, groups, self.dropped(weights)):
            self.sums.add(number, total)
        return norms.values.to(self.norms)

    def take_sums(self, norms: Tensor, totals: Iterable[tuple[int, Tensor]]) -> None:
        """In place of `take` and `close`, for examples that have been clipped elsewhere."""
        if self.count == self.size:
            self.norms = norms.T
        else:
            self.norms[:, self.rows] = norms.T
        for number, total in totals:
            self.sums.add(number, total)
        self.examples_pending += self.count

    def weights_for(self, norms: GroupNorms) -> Tensor:
        return clip_weights(norms.bounds, self.bounds.limits)

    def dropped(self, weights: Tensor) -> Tensor | None:
        return weights.isnan().any(0) if self.drops_nonfinite else None

    def measure(self, number: int, gradient: ParameterGradient) -> None:
        """In place of `take`, in the first of two backward passes, which hold no factors."""
        norms = self._alone(number, gradient).norms()
        self.measured[number] = norms.values[0], norms.bounds[0]

    def add(self, number: int, gradient: ParameterGradient) -> None:
        """In the second pass."""
        if self.weights is None:
            self.weights = self._weights_from_measures()
        group = next(n for n, group in enumerate(self.bounds.groups) if number in group)
        run = self._alone(number, gradient)
        # A recomputation that draws anew gives another gradient, which must keep the bound too.
        first, second = self.measured[number][1], run.norms().bounds[0]
        shrink = torch.where(second <= first, 1, first / second + (second - second))
        weights = self.weights * shrink
        for _, total in run.weighted(weights[group, None], None, self.dropped(weights)):
            self.sums.add(number, total)

    def _alone(self, number: int, gradient: ParameterGradient) -> RunGradients:
        run = RunGradients(self.count, self.device)
        run.add(number, gradient)
        return run

    def _weights_from_measures(self) -> Tensor:
        nothing = torch.zeros_like(next(iter(self.measured.values()))[0])

        def joined(which: int) -> Tensor:
            columns = (
                [self.measured[n][which] if n in self.measured else nothing for n in group]
                for group in self.bounds.groups
            )
            return torch.stack([row_norms(torch.stack(found, 1)) for found in columns])

        norms = GroupNorms(joined(0), joined(1))
        self.norms[:, self.rows] = norms.values.to(self.norms)
        return self.weights_for(norms)

    def reported_norms(self) -> Tensor | dict[str, Tensor]:
        patterns = self.bounds.patterns
        return self.norms[0] if patterns is None else dict(zip(patterns, self.norms))

    def result(self) -> dict[str, Tensor]:
        totals = zip(self.model.names, self.sums.finish(), self.sums.parameters)
        return {name: total.to(like.device, like.dtype) for name, total, like in totals}
