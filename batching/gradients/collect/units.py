"""Clipping where the examples with one id are a unit, whose gradient is the sum of theirs."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.errors import describe
from batching.core.values.inputs import Batch
from batching.distributed.models import is_sharded
from batching.distributed.sums import RankSums, Sums
from batching.gradients.collect.clipping import Bounds, ClippedSum
from batching.gradients.factors.norms import row_norms
from batching.gradients.factors.runs import RunGradients, clip_weights
from batching.gradients.factors.units import by_unit
from batching.gradients.models import ModelSnapshot


def ids_of(owner: str, unit: Callable[..., object], batch: Batch) -> list[Hashable]:
    """Each example's id, as a plain value that compares by what it holds."""
    if not batch.size:
        return []
    given = batch.call(unit, batch.leaves)
    listed = _plain(given)
    ids = [_plain(x) for x in listed] if isinstance(listed, (list, tuple, range)) else None
    if ids is None or len(ids) != batch.size:
        seen = describe(given) + (f" with {len(ids)} ids" if ids is not None else "")
        raise ValueError(
            f"{owner}: unit returned {seen}, for {batch.size} examples. Return one id for each "
            f"example, in a tensor or a list."
        )
    ids = [x[0] if isinstance(x, list) and len(x) == 1 else x for x in ids]
    for n, found in enumerate(ids):
        if not isinstance(found, (int, float, str, bytes)) or found != found:
            raise ValueError(
                f"{owner}: unit gives example {n} the id {found!r}. An id is one number or string."
            )
    return ids


def _plain(value: object) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def order_by_unit(ids: Sequence[Hashable]) -> list[int]:
    """The examples with each unit's together, so that only one unit spans the end of a chunk."""
    members: dict[Hashable, list[int]] = {}
    for example, unit in enumerate(ids):
        members.setdefault(unit, []).append(example)
    return list(itertools.chain.from_iterable(members.values()))


def on_several_ranks(ids_by_rank: Iterable[Iterable[Hashable]]) -> list[Hashable]:
    """In an order that is the same on every rank."""
    ranks = Counter(unit for ids in ids_by_rank for unit in dict.fromkeys(ids))
    return [unit for unit, count in ranks.items() if count > 1]


class UnitClippedSum(ClippedSum):
    """A unit is clipped when its last example is in. Those in `spanning` wait for other ranks."""

    holds_factors = False

    def __init__(
        self,
        model: ModelSnapshot,
        bounds: Bounds,
        drops_nonfinite: bool,
        sums: Sums,
        ids: Sequence[Hashable],
        spanning: Sequence[Hashable],
    ) -> None:
        super().__init__(model, len(ids), bounds, drops_nonfinite, sums)
        numbers = {unit: n for n, unit in enumerate(dict.fromkeys([*spanning, *ids]))}
        self.unit_of = [numbers[unit] for unit in ids]
        # The spanning units have the lowest numbers.
        self.spanning = len(spanning)
        self.sizes = Counter(self.unit_of)
        self.unit_norms = self.norms.new_zeros(len(bounds.limits), len(numbers))
        # For each unfinished unit, the sum of its examples so far and how many they are.
        self.unfinished: dict[int, tuple[RunGradients, int]] = {}

    def start_over(self) -> bool:
        if cleared := super().start_over():
            self.unfinished = {}
        return cleared

    def start_chunk(self) -> None:
        super().start_chunk()
        self.unfinished_pending = dict(self.unfinished)

    def commit(self) -> None:
        super().commit()
        self.unfinished = self.unfinished_pending

    def clip(self, run: RunGradients) -> None:
        rows, unfinished = self.rows, self.unfinished_pending
        examples = range(rows.start, rows.stop) if isinstance(rows, slice) else rows.tolist()
        units = [self.unit_of[example] for example in examples]
        seen, pieces = Counter(units), [(run, units)]
        for unit in sorted(seen.keys() & unfinished.keys()):
            earlier, count = unfinished.pop(unit)
            pieces.append((earlier, [unit]))
            seen[unit] += count
        for joined, units in by_unit(pieces):
            done = []
            for row, unit in enumerate(units):
                if seen[unit] == self.sizes[unit] and unit >= self.spanning:
                    done.append(row)
                else:
                    unfinished[unit] = joined.take([row]), seen[unit]
            if done:
                norms = self.add_clipped(joined if len(done) == len(units) else joined.take(done))
                self.unit_norms[:, [units[row] for row in done]] = norms

    def finish_spanning(self) -> None:
        """Add up and clip each unit that has examples on several ranks. All ranks call it."""
        for unit in range(self.spanning):
            self._clip_totals(unit, self._totals_over_ranks(unit))

    def _totals_over_ranks(self, unit: int) -> list[Tensor]:
        assert isinstance(self.sums, RankSums)
        sums = RankSums(self.sums.ranks, self.sums.parameters)

        def send() -> tuple[None, None]:
            try:
                if unit in self.unfinished:
                    one = self.norms.new_ones(1, 1)
                    for number, total in self.unfinished.pop(unit)[0].weighted(one, None):
                        sums.add(number, total)
                    sums.commit()
            finally:
                sums.drain()
            return None, None

        sums.ranks.attempt(send)
        return sums.finish()

    def _clip_totals(self, unit: int, totals: Sequence[Tensor]) -> None:
        assert isinstance(self.sums, RankSums)
        ranks, (limits, groups, _) = self.sums.ranks, self.bounds
        each = torch.stack([_norm(total).to(self.device) for total in totals])
        norms = torch.cat([row_norms(each[None, group]) for group in groups])[:, None]
        # All scale by the first rank's norms: ranks may round differently.
        norms = ranks.add(norms if ranks.rank == 0 else torch.zeros_like(norms))
        self.unit_norms[:, unit] = norms[:, 0]
        weights = clip_weights(norms, limits)
        if self.drops_nonfinite and weights.isnan().any():
            return
        for group, weight in zip(groups, weights[:, 0].tolist()):
            for number in group:
                self.sums.add_total(number, totals[number].mul_(weight))

    def reported_norms(self) -> Tensor | dict[str, Tensor]:
        self.norms = self.unit_norms[:, self.unit_of]
        return super().reported_norms()


def _norm(total: Any) -> Tensor:
    wide = torch.promote_types(total.dtype, torch.float64)
    norm = torch.linalg.vector_norm(total, dtype=wide)
    found: Tensor = norm.full_tensor() if is_sharded(total) else norm
    return found
