"""A running sum for each parameter of a model, on one process or over several."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from batching.core.internals import lists, native
from batching.distributed.exchange import Ranks
from batching.distributed.models import is_sharded

_BUCKET_ELEMENTS = 1 << 22


class Sums:
    """Sums in float32 at least, by the parameter's number. What is added counts from `commit`."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.totals: dict[int, Tensor] = {}
        self.pending: dict[int, Tensor] = {}

    def add(self, number: int, value: Tensor) -> None:
        """The value is given away: it may be written to."""
        _accumulate(self.pending, number, value)

    def commit(self) -> None:
        both = [number for number in self.pending if number in self.totals]
        lists.add_each([self.totals[n] for n in both], [self.pending[n] for n in both])
        self.totals, self.pending = self.pending | self.totals, {}

    def roll_back(self) -> None:
        self.pending = {}

    def clear(self) -> bool:
        """Forget all that was added. False if that cannot be done."""
        self.totals, self.pending = {}, {}
        return True

    def resume(self, number: int, total: Tensor) -> None:
        """Add an entry of the `totals` of an earlier call on this process."""
        _accumulate(self.totals, number, total)

    def finish(self) -> list[Tensor]:
        """Hand over the total of each parameter."""
        return [
            self.totals.pop(number) if number in self.totals else _zero_total(parameter)
            for number, parameter in enumerate(self.parameters)
        ]


class RankSums(Sums):
    """Every rank adds its own values, calls `drain`, and gets all ranks' totals from `finish`.

    A value for a sharded parameter is scattered to its owners at once, so that no rank collects
    whole gradients. Ranks add different numbers of values, so before each scatter they agree on the
    parameter, and those with nothing for it send zeros.
    """

    def __init__(self, ranks: Ranks, parameters: Sequence[Tensor]) -> None:
        super().__init__(parameters)
        self.ranks = ranks
        self.sharded = {n for n, parameter in enumerate(parameters) if is_sharded(parameter)}
        self.has_sent = False

    def add(self, number: int, value: Tensor) -> None:
        if number not in self.sharded:
            return super().add(number, value)
        self.has_sent = True
        while (agreed := self._agree(number)) != number:
            assert agreed is not None
            self._scatter(agreed, _whole_zeros(self.parameters[agreed]))
        self._scatter(number, value)

    def add_total(self, number: int, total: Tensor) -> None:
        """Add, once, what `finish` gave every rank."""
        if number in self.sharded or self.ranks.rank == 0:
            _accumulate(self.totals, number, total)

    def commit(self) -> None:
        super().commit()
        self.has_sent = False

    def roll_back(self) -> None:
        if self.has_sent:
            raise RuntimeError(
                f"{self.ranks.name}: memory ran short after part of a chunk's sum had gone to the "
                f"other ranks, so the chunk cannot run again. Set max_memory or chunk_size."
            )
        super().roll_back()

    def clear(self) -> bool:
        return not self.sharded and super().clear()

    def drain(self) -> None:
        """Receive until no rank has more to add. A rank that has failed must call it too."""
        while self.sharded and (agreed := self._agree(None)) is not None:
            self._scatter(agreed, _whole_zeros(self.parameters[agreed]))

    def finish(self) -> list[Tensor]:
        totals = super().finish()
        # Buckets save round trips, and their limit saves memory.
        buckets: dict[tuple[torch.dtype, torch.device], list[list[int]]] = {}
        for number, parameter in enumerate(self.parameters):
            if number not in self.sharded:
                alike = buckets.setdefault((wide_dtype(parameter), parameter.device), [[]])
                if sum(totals[n].numel() for n in alike[-1]) > _BUCKET_ELEMENTS:
                    alike.append([])
                alike[-1].append(number)
        for (dtype, _), alike in buckets.items():
            for numbers in alike:
                flat = self.ranks.add(torch.cat([totals[n].flatten() for n in numbers]).to(dtype))
                for n, part in zip(numbers, flat.split([totals[n].numel() for n in numbers])):
                    totals[n] = part.view(totals[n].shape)
        return totals

    def _agree(self, wanted: int | None) -> int | None:
        """The parameter that the first rank with a value wants to send."""
        count = len(self.parameters)
        nothing = self.ranks.count * count
        with native.without_modes():
            code = nothing if wanted is None else self.ranks.rank * count + wanted
            least = torch.tensor(code, device=self.ranks.device)
            dist.all_reduce(least, dist.ReduceOp.MIN, self.ranks.group)
            code = int(least)
        return None if code == nothing else code % count

    def _scatter(self, number: int, value: Tensor) -> None:
        from torch.distributed.tensor import DTensor, Partial

        parameter: Any = self.parameters[number]
        mesh = parameter.device_mesh
        with native.without_modes(), torch.no_grad():
            value = value.to(wide_dtype(parameter))
            mine = DTensor.from_local(value, mesh, [Partial()] * mesh.ndim)
            shard = mine.redistribute(mesh, parameter.placements)
            # The shard may be a view that keeps the whole tensor alive.
            _accumulate(self.totals, number, shard if number in self.totals else shard.clone())


def _zero_total(parameter: Tensor) -> Tensor:
    if is_sharded(parameter):
        return torch.zeros_like(parameter, dtype=wide_dtype(parameter))
    return _whole_zeros(parameter)


def _whole_zeros(parameter: Tensor) -> Tensor:
    return torch.zeros(parameter.shape, dtype=wide_dtype(parameter), device=parameter.device)


def wide_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def _accumulate(totals: dict[int, Tensor], number: int, value: Tensor) -> None:
    totals[number] = totals[number].add_(value) if number in totals else value
