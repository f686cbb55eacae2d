"""`clipped_grad_sum`, and the course of a call that clips, on one process or on several."""

import contextlib
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from batching.core import pickles
from batching.core.errors import describe
from batching.core.internals import modules
from batching.core.values import trees
from batching.core.values.inputs import Batch
from batching.distributed import models, seeds
from batching.distributed.exchange import Ranks
from batching.distributed.sums import RankSums, Sums
from batching.entry.transform import Fallback, Randomness
from batching.gradients import batches, mistakes, patterns
from batching.gradients.collect import units
from batching.gradients.collect.clipping import Bounds, ClippedSum
from batching.gradients.functions.base import ChunkSize, GradientFunction, Loss, Outcome, Patterns
from batching.gradients.models import ModelSnapshot

MaxNorm = float | Mapping[str, float]
Nonfinite = Literal["propagate", "zero"]
Unit = Callable[..., object] | None

_CLIPPING = "max_norm", "nonfinite", "unit", "group"


class _Task(NamedTuple):
    """What one rank has to do in a call."""

    snapshot: ModelSnapshot
    batch: Batch
    bounds: Bounds
    ids: list[Hashable] | None


class _Note(NamedTuple):
    """What the other ranks need to know of it."""

    size: int
    ids: list[Hashable] | None
    seed: int
    is_last: bool
    terms: dict[str, object]
    # A few values of each parameter.
    values: dict[str, Tensor]


class Round(NamedTuple):
    """The examples that ran between two meetings of the ranks, or in a call on one process."""

    outcome: Outcome
    sums: Sums
    # The units of all ranks.
    ids: list[Hashable]
    # Whether this rank has held back its last examples, since others still accumulate.
    waits: bool = False


class Clipped(GradientFunction):
    """A function of a batch that clips."""

    joined_by = "sum"
    has_compared = False

    def check_arguments(self) -> None:
        super().check_arguments()
        name = self.options.name
        max_norm, nonfinite, unit, group = map(self.arguments.__getitem__, _CLIPPING)

        def limit(label: str, value: object) -> float:
            if (number := number_of(value)) is None or not number > 0:
                raise ValueError(
                    f"{name}: {label} is {describe(value)}. Give a positive number, or "
                    f'float("inf") to clip nothing. For groups of parameters, give a dict such '
                    f'as {{"encoder.*": 0.1, "*": 0.5}}.'
                )
            return number

        if isinstance(max_norm, Mapping):
            keys = patterns.checked(name, "max_norm", max_norm)
            max_norm = {key: limit(f"max_norm[{key!r}]", max_norm[key]) for key in keys}
        else:
            max_norm = limit("max_norm", max_norm)
        if nonfinite not in ("propagate", "zero"):
            raise ValueError(f"{name}: nonfinite is {nonfinite!r}. Choose 'propagate' or 'zero'.")
        if not (unit is None or callable(unit)):
            raise TypeError(
                f"{name}: unit is {describe(unit)}. Give a function that takes the arguments of "
                f"the loss and returns the ids, such as `lambda x, y, user: user`."
            )
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"{name}: group is {describe(group)}. Give a process group that this rank is in, "
                f"such as torch.distributed.group.WORLD or mesh.get_group()."
            )
        self.arguments["max_norm"] = max_norm

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.prepared() as shards:
            return self.result(self.round(shards, args, kwargs).outcome)

    def round(
        self,
        shards: dict[str, Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_last: bool = True,
    ) -> Round:
        if (group := self.group(bool(shards))) is not None:
            return self._over_ranks(Ranks(self.options.name, group), shards, args, kwargs, is_last)
        self.check_call(is_last)
        task = self._task(args, kwargs)
        self.check_units(task.ids or [])
        sums = Sums(task.snapshot.parameters)
        with self.around_loss(task.snapshot):
            outcome = self._clip(task, sums, [])
        self.check_reached(task.snapshot, task.batch.size, outcome.reached)
        if is_last:
            self.add_once(sums)
            modules.advance_power_iterations(task.snapshot.modules)
        return Round(outcome, sums, task.ids or [])

    def group(self, has_shards: bool) -> "dist.ProcessGroup | None":
        given: dist.ProcessGroup | None = self.arguments["group"]
        return dist.group.WORLD if given is None and has_shards else given

    def check_call(self, is_last: bool) -> None:
        """Raise if no examples may run now."""

    def check_units(self, ids: list[Hashable]) -> None:
        """Raise if one of these may not be clipped."""

    def around_loss(self, snapshot: ModelSnapshot) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def add_once(self, sums: Sums) -> None:
        """What one rank alone adds to the sums, after its examples."""

    def terms(self) -> dict[str, object]:
        """The settings that all ranks must share."""
        max_norm = self.arguments["max_norm"]
        return {
            "max_norm": list(max_norm.items()) if isinstance(max_norm, dict) else max_norm,
            "nonfinite": self.arguments["nonfinite"],
            "whether there is a unit": self.arguments["unit"] is not None,
        }

    def _task(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Task:
        name, max_norm, unit = self.options.name, self.arguments["max_norm"], self.arguments["unit"]
        snapshot, batch = self.snapshot(), batches.read(self.options, args, kwargs)
        group_of = [0] * len(snapshot.names)
        if isinstance(max_norm, dict):
            group_of = patterns.groups(name, list(max_norm), self.model, snapshot.names)
        ids = None if unit is None else units.ids_of(name, unit, batch)
        batch = batches.without_lists(self.options, batch)
        return _Task(snapshot, batch, Bounds.of(max_norm, group_of), ids)

    def _clip(self, task: _Task, sums: Sums, spanning: list[Hashable]) -> Outcome:
        snapshot, batch, bounds, ids = task
        drops = self.arguments["nonfinite"] == "zero"
        if ids is None:
            return self.run(batch, ClippedSum(snapshot, batch.size, bounds, drops, sums))
        order = units.order_by_unit(ids)
        ordered = [ids[example] for example in order]
        collector = units.UnitClippedSum(snapshot, bounds, drops, sums, ordered, spanning)
        if ordered == ids:
            return self.run(batch, collector)
        rows = torch.tensor(order, device="cpu")
        outcome, back = self.run(batches.reordered(batch, rows), collector), rows.argsort()
        collector.unit_of = [collector.unit_of[row] for row in back.tolist()]
        losses, aux = trees.map_tensors(lambda x: x[back], (outcome.losses, outcome.aux))
        return outcome._replace(losses=losses, aux=aux)

    def _over_ranks(
        self,
        ranks: Ranks,
        shards: dict[str, Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_last: bool,
    ) -> Round:
        def prepare() -> tuple[_Task, _Note]:
            _check_mesh(ranks, shards)
            self.check_call(is_last)
            task = self._task(args, kwargs)
            pairs = zip(task.snapshot.names, task.snapshot.parameters)
            layouts = [(name, tuple(x.shape), x.dtype) for name, x in pairs]
            terms = {**self.terms(), "the trainable parameters": layouts}
            values = {} if self.has_compared else _some_values(task.snapshot)
            return task, _Note(task.batch.size, task.ids, seeds.draw(), is_last, terms, values)

        task, notes = ranks.attempt(prepare)
        _check_alike(ranks.name, notes)
        self._compare_replicas(notes)
        snapshot, seed = task.snapshot, notes[0].seed
        seed += ranks.rank if self.options.randomness != "same" else 0
        all_are_last = all(note.is_last for note in notes)
        if waits := is_last and not all_are_last:
            task = self._task((), {})
        notes = [note for note in notes if note.is_last == all_are_last]
        ids = [unit for note in notes for unit in note.ids or ()]
        self.check_units(ids)
        sums = RankSums(ranks, list(map(shards.get, snapshot.names, snapshot.parameters)))
        spanning = units.on_several_ranks(note.ids or () for note in notes)

        def work() -> tuple[Outcome, bool]:
            try:
                with seeds.forked(seed, snapshot.parameters), self.around_loss(snapshot):
                    outcome = self._clip(task, sums, spanning)
                if ranks.rank == 0 and all_are_last:
                    self.add_once(sums)
            finally:
                sums.drain()
            return outcome, outcome.reached

        outcome, reached = ranks.attempt(work)
        if isinstance(outcome.collector, units.UnitClippedSum):
            outcome.collector.finish_spanning()
        self.check_reached(snapshot, sum(note.size for note in notes), any(reached))
        if all_are_last:
            modules.advance_power_iterations(snapshot.modules)
        return Round(outcome, sums, ids, waits)

    def _compare_replicas(self, notes: list[_Note]) -> None:
        self.has_compared = True
        for rank, note in enumerate(notes):
            for name, first in notes[0].values.items():
                if not first.allclose(note.values.get(name, first), 1e-3, equal_nan=True):
                    self.warner.warn("replicas", mistakes.replicas_differ(name, rank))

    def combination(self) -> int | str | tuple[int | str, ...]:
        if self.arguments["unit"] or self.group(models.has_shards(self.model)) is not None:
            raise ValueError(
                f"shard: {self.options.name} has a unit, a group or a model under fully_shard, and "
                f"so its examples cannot be dealt out. Give it group=, and each rank its own "
                f"examples, in place of shard."
            )
        return super().combination()


def _some_values(snapshot: ModelSnapshot) -> dict[str, Tensor]:
    pairs = zip(snapshot.names, snapshot.parameters)
    return {name: x.detach().flatten()[-4:].to("cpu", copy=True) for name, x in pairs}


def _check_mesh(ranks: Ranks, shards: Mapping[str, Any]) -> None:
    members = sorted(dist.get_process_group_ranks(ranks.group))
    for mesh in {shard.device_mesh for shard in shards.values()}:
        if (owners := sorted(mesh.mesh.flatten().tolist())) != members:
            raise ValueError(
                f"{ranks.name}: the model is sharded over the ranks {owners}, but the group has "
                f"{members}. Pass the group of the ranks in the model's mesh."
            )


def _check_alike(name: str, notes: list[_Note]) -> None:
    for rank, note in enumerate(notes):
        for term, first in notes[0].terms.items():
            if note.terms.get(term) != first:
                raise ValueError(
                    f"{name}: ranks 0 and {rank} differ in {term}. Only the examples may differ "
                    f"between the ranks of a group."
                )


def number_of(value: object) -> float | None:
    """The value of a real number, however it is held."""
    if isinstance(value, Tensor) and not value.ndim:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else None


@pickles.public
def clipped_grad_sum(
    loss: Loss,
    model: nn.Module,
    max_norm: MaxNorm,
    *,
    nonfinite: Nonfinite = "propagate",
    unit: Unit = None,
    group: "dist.ProcessGroup | None" = None,
    return_norms: bool = False,
    chunk_size: ChunkSize = "auto",
    randomness: Randomness = "different",
    fallback: Fallback = "warn",
    max_memory: int | str | None = None,
    return_losses: bool = False,
    has_aux: bool = False,
    parameters: Patterns = None,
    progress: bool = False,
    compile: bool = False,
) -> GradientFunction:
    """Turn a batch loss into a function that adds up the examples' gradients, each one clipped.

    The function returns `{name: sum of g * min(1, max_norm / |g|)}`, where `|g|` is the L2 norm of
    an example's gradient over all parameters. What else is asked for follows, in the order
    `(sums, losses, norms, aux)`. The other arguments are those of `per_sample_grad`.

    Args:
        max_norm: A number, or a dict such as `{"encoder.*": 0.1, "*": 0.5}`. Each pattern is then a
            group that is clipped on its own, and a parameter belongs to the first that matches.
        nonfinite: An example with a NaN or an infinity in its gradient puts NaN in the sum
            ("propagate"), or adds nothing ("zero"). Its norm shows it in both cases.
        unit: Takes the arguments of `loss` for the whole batch, and returns an id for each example.
            Examples with equal ids are added up and clipped as one, across chunks and ranks.
        group: A `torch.distributed` process group. Each rank passes its own examples, and all get
            the sum over all of them. Under `fully_shard` the sums are sharded like the parameters.
        return_norms: Also return the norms before clipping: a tensor `[examples]`, or a dict of
            them by pattern. With `unit`, each example has its unit's norm.

    Example:
        >>> import torch
        >>> from batching import clipped_grad_sum
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> clipped = clipped_grad_sum(lambda x: model(x).sum(), model, max_norm=1.0)
        >>> clipped(torch.tensor([[3.0, 4], [0, 0.5]]))
        {'weight': tensor([[0.6000, 1.3000]])}
    """
    return Clipped(clipped_grad_sum, locals())
