"""Takes one chunk through the steps: direct, watched, split, loop."""

import copy
from collections import Counter, deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.core import fallbacks, updates
from batching.core.draws import Draw, Draws, tape_for
from batching.core.errors import user_place
from batching.core.internals import native
from batching.core.levels import Level, Split, state
from batching.core.values import trees
from batching.core.values.inputs import Batch, overrides_functions
from batching.core.values.outputs import Piece
from batching.core.values.selections import IN_GROUPS, Selection, as_list, versions
from batching.schedule import loop, runner
from batching.schedule.budget import Budget, Waiting
from batching.schedule.plan import Plan, Reason

# A piece, the examples it holds (the first of a consecutive run, or all of them), and how many.
Result = tuple[Piece, int | Tensor, int]


def run(plan: Plan, batch: Batch, chunk: Selection, same: Draws | None) -> list[Result]:
    """The pieces of a chunk. `same` has the random state that all runs of the call start from."""
    if batch.irregular or plan.loops or state.only_loops:
        return _Steps(plan, batch, chunk, same).start()
    before = versions((*chunk.leaves, *batch.kwargs.values()) if batch.kwargs else chunk.leaves)
    level = _level(plan, chunk, same, None)
    piece = runner.run(plan, batch, chunk, level)
    return conclude(plan, batch, chunk, same, level, piece, before)


def conclude(
    plan: Plan,
    batch: Batch,
    chunk: Selection,
    same: Draws | None,
    level: Level,
    piece: Piece | None,
    before: list[int],
) -> list[Result]:
    """Go on from a chunk's first run. `before` has the versions that its arguments had."""
    if piece is None:
        return _Steps(plan, batch, chunk, same).resume(level, before)
    if level.run.updates:
        updates.apply(list(level.run.updates))
    return [(piece, chunk.start, chunk.size)]


def _level(plan: Plan, selection: Selection, same: Draws | None, tape: list[Draw] | None) -> Level:
    level = runner.new_level(plan, selection.size)
    level.partial = selection.partial
    if same is not None:
        same.rewind()
        level.draws = same
    elif plan.options.randomness == "different":
        level.draws = Draws([] if tape is None and (plan.tape or _outer_tape()) else tape)
        level.draws.seeds, level.draws.restores = plan.seeds, plan.restores
    if state.events is not None:
        fallbacks.record("run", level)
    return level


def _outer_tape() -> bool:
    """Rewinding a generator would put the same draw on an outer level's tape twice."""
    level = state.top
    while level is not None and (level.draws is None or level.draws.tape is None):
        level = level.parent
    return level is not None


class _Group(NamedTuple):
    rows: Tensor | None  # None for the whole chunk
    size: int
    tape: list[Draw] | None
    questions: int


class _Steps:
    def __init__(self, plan: Plan, batch: Batch, chunk: Selection, same: Draws | None) -> None:
        self.plan = plan
        self.batch = batch
        self.chunk = chunk
        self.same = same
        self.queue: deque[_Group] = deque()
        self.waiting = Waiting()
        self.budget = Budget()
        self.looped: list[_Group] = []
        self.results: list[Result] = []
        self.updates: list[updates.Update] = []
        self.last_split: Reason | None = None
        self.whole = _Group(None, chunk.size, None, 0)

    def start(self) -> list[Result]:
        """Begin without the direct run, where the inputs or an earlier call rule it out."""
        mapped = [x for x, dim in zip(self.chunk.leaves, self.chunk.dims) if dim is not None]
        nested = [leaf for leaf in mapped if isinstance(leaf, tuple)]
        reason = self.plan.recall_loop(self.batch)
        if any(leaf and leaf[0].layout != torch.strided for leaf in nested):
            reason = "a mapped input is sparse", "Pass it as a dense tensor.", user_place()
        if any(leaf and overrides_functions(leaf[0]) for leaf in nested):
            cause = "a mapped input is of a class with its own __torch_function__"
            reason = cause, "Pass it as a plain tensor.", user_place()
        if state.only_loops and (state.top is None or self.plan.options.axis_name is None):
            self.looped.append(self.whole)
        elif reason is not None:
            self._send_to_loop([self.whole], reason)
        elif nested:
            known: dict[Any, int] = {}
            shapes = zip(*([example.shape for example in leaf] for leaf in nested))
            with native.without_transforms():
                labels = torch.tensor([known.setdefault(shape, len(known)) for shape in shapes])
            reason = "the examples of a nested tensor differ in length", "Pad them.", user_place()
            self._split(self.whole, labels, [], 0, reason)
        else:
            self._wait(self.whole)
        return self._finish()

    def resume(self, level: Level, before: list[int]) -> list[Result]:
        """Go on from a direct run that ended in a signal."""
        self._check_unchanged(level, before, whole=True)
        self._answer(self.whole, level)
        return self._finish()

    def _wait(self, group: _Group) -> None:
        self.queue.append(group)
        self.waiting.count(group.size, group.questions, 1)

    def _finish(self) -> list[Result]:
        while self.queue:
            self._give_way()
            if self.queue:
                group = self.queue.popleft()
                self.waiting.count(group.size, group.questions, -1)
                self._run(group)
        if self.looped:
            self._loop()
        if self.updates:
            updates.apply(self.updates)
        return self.results

    def _run(self, group: _Group) -> None:
        chunk, batch = self.chunk, self.batch
        selection = chunk if group.rows is None else chunk.take(group.rows)
        before = versions((*chunk.leaves, *batch.kwargs.values()))
        copies = versions(selection.leaves)
        level = _level(self.plan, selection, self.same, group.tape)
        piece = runner.run(self.plan, batch, selection, level)
        if piece is None or self.queue or self.results or self.looped:
            self._check_unchanged(level, before, whole=group.rows is None)
        if piece is None:
            return self._answer(group, level)
        self.budget.charge(group.size, level.run.questions, finished=True)
        if group.rows is None:
            self.updates += level.run.updates
            self.results.append((piece, chunk.start, chunk.size))
            return
        self._write_back(selection, copies, level)
        with native.without_transforms():
            self.updates += [
                each._replace(rows=group.rows[each.rows]) for each in level.run.updates
            ]
            self.results.append((piece, group.rows + chunk.start, group.size))

    def _answer(self, group: _Group, level: Level) -> None:
        """Act on the signal that ended a run."""
        signal, draws = level.run.signal, level.draws
        assert signal is not None
        reason = signal.cause, signal.cure, signal.place
        self.budget.charge(group.size, level.run.questions, finished=False)
        again = self.plan.learn(signal)
        if again:
            fallbacks.record("watched", level, *reason)
        tape = None if draws is None or draws is self.same else draws.tape
        if draws is not None and draws is not self.same and draws.count and tape is None:
            draws.rewind()
            if level.run.questions and not again:
                # What ended the run may depend on the draws, so each example has to keep its own.
                self.plan.tape = again = True
        if again:
            self._wait(group._replace(tape=tape))
        elif isinstance(signal, Split):
            fallbacks.record("split", level, *reason)
            self._split(group, signal.labels, tape or [], level.run.questions, reason)
        else:
            self._send_to_loop([group._replace(tape=tape)], reason)
            if group.rows is None:
                self.plan.remember_loop(self.batch, reason)

    def _split(
        self, group: _Group, labels: Tensor, tape: list[Draw], asked: int, reason: Reason
    ) -> None:
        self.last_split = reason
        with native.without_transforms():
            ordered, order = labels.sort(stable=True)
            sizes = torch.unique_consecutive(ordered, return_counts=True)[1].tolist()
            members = order if group.rows is None else group.rows[order]
        outlook, tally = copy.copy(self.waiting), Counter(sizes)
        for size, times in tally.items():
            outlook.count(size, asked, times)
        hopeless = self.budget.verdict(outlook) != "none"
        if hopeless and all(self.budget.too_small(size, asked) for size in tally):
            return self._send_to_loop([group._replace(tape=tape)], self._stopped_paying())
        with native.without_transforms():
            parts = zip(order.split_with_sizes(sizes), members.split_with_sizes(sizes), sizes)
        for local, rows, size in parts:
            self._wait(_Group(rows, size, tape_for(tape, local), asked))

    def _give_way(self) -> None:
        verdict = self.budget.verdict(self.waiting)
        if verdict == "none":
            return
        groups, self.queue, self.waiting = self.queue, deque(), Waiting()
        losers = []
        for group in groups:
            if verdict == "all" or self.budget.too_small(group.size, group.questions):
                losers.append(group)
            else:
                self._wait(group)
        if losers:
            self._send_to_loop(losers, self._stopped_paying())

    def _stopped_paying(self) -> Reason:
        cause, cure, place = self.last_split or ("it runs again and again", "", user_place())
        return f"the examples take too many different paths: {cause}", cure, place

    def _send_to_loop(self, groups: list[_Group], reason: Reason) -> None:
        level = runner.new_level(self.plan, sum(group.size for group in groups))
        fallbacks.fall_back("loop", level, *reason)
        self.looped += groups

    def _loop(self) -> None:
        chunk, options = self.chunk, self.plan.options
        rows, tapes = [], {}
        for group in self.looped:
            members = list(range(group.size)) if group.rows is None else as_list(group.rows)
            rows += members
            if group.tape:
                tapes.update({row: tape_for(group.tape, n) for n, row in enumerate(members)})
        rows.sort()
        looped = loop.run(options, self.batch, chunk, rows, self.same, tapes, self.updates)
        for piece, members in looped:
            if len(members) == chunk.size:
                self.results.append((piece, chunk.start, chunk.size))
            else:
                with native.without_transforms():
                    self.results.append((piece, torch.tensor(members) + chunk.start, len(members)))

    def _check_unchanged(self, level: Level, before: list[int], whole: bool) -> None:
        chunk, batch = self.chunk, self.batch
        values = (*chunk.leaves, *batch.kwargs.values())
        after = versions(values)
        if after == before and not level.run.written:
            return
        for n, value in enumerate(values):
            if after[n] != before[n] or (whole and _written(value, level)):
                name = (batch.names(level.options.func) + list(batch.kwargs))[n]
                signal = level.run.signal
                why = IN_GROUPS if signal is None else f"{signal.cause} at {signal.place}"
                raise RuntimeError(
                    f"{level.options.name}: the argument {name} was changed in place, and the "
                    f"function has to run again, because {why}. That would change it twice. "
                    f"Clone it first, as in `{name} = {name}.clone()`."
                )

    def _write_back(self, group: Selection, before: list[int], level: Level) -> None:
        """Pass on to the arguments what the function changed in a group's copies of them."""
        assert group.rows is not None
        after = versions(group.leaves)
        if after == before and not level.run.written:
            return
        for n, (own, original, dim) in enumerate(zip(group.leaves, self.chunk.leaves, group.dims)):
            if dim is None or not (after[n] != before[n] or _written(own, level)):
                continue
            if isinstance(original, tuple):
                for row, example in zip(as_list(group.rows), own.unbind(dim)):
                    original[row].copy_(example)
            else:
                original.index_copy_(dim, group.rows.to(original.device), own)


def _written(value: Any, level: Level) -> bool:
    return any(native.storage_id(tensor) in level.run.written for tensor in trees.tensors_in(value))
