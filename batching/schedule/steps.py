"""The scheduler: runs each chunk of a call, and acts on the outcome until every example is done."""

import copy
import warnings
from collections import Counter, deque
from typing import NamedTuple

import torch
from torch import Tensor

from batching.core import fallbacks, other_generators, questions, updates
from batching.core.draws import Draw, Draws, tape_for
from batching.core.errors import user_place
from batching.core.internals import native
from batching.core.levels import Level, Retry, Signal, Split, state
from batching.core.seeding import Probes, SeedDetector
from batching.core.values.inputs import Batch, overrides_functions
from batching.core.values.outputs import Piece
from batching.core.values.selections import Selection, as_list
from batching.schedule import arguments, budget, loop, runner
from batching.schedule.arguments import Changes
from batching.schedule.plan import Plan, Reason
from batching.schedule.runner import Done, Outcome

# A piece, the examples it holds (the first of a consecutive run, or all of them), and how many.
Result = tuple[Piece, int | Tensor, int]


class Schedule:
    """One call. Its chunks share a budget, and under "same" the random state to start from."""

    def __init__(self, plan: Plan, batch: Batch) -> None:
        self.plan = plan
        self.batch = batch
        self.budget = budget.Budget()
        self.same = Draws() if plan.options.randomness == "same" else None
        self.probes = Probes(plan.outside_generators)
        self.loop_reason = plan.recall_loop(batch) if plan.loops else None
        # Whether something may have happened that must not happen twice.
        self.has_effects = False
        self.ran_together = False
        draws_apart = plan.options.randomness == "different"
        self.other_states = other_generators.states() if draws_apart else None

    def run(self, chunk: Selection) -> list[Result]:
        groups = _Groups(self, chunk)
        groups.start()
        return groups.finish()

    def resume(self, level: Level, outcome: Outcome, changes: Changes) -> list[Result]:
        """Go on from a first run of the whole batch that the caller has made."""
        groups = _Groups(self, self.batch)
        groups.act(groups.whole, level, outcome, changes)
        return groups.finish()

    def close(self) -> None:
        if self.same is not None:
            self.same.fast_forward()
        if self.other_states is not None and self.ran_together:
            for source in other_generators.moved_since(self.other_states):
                self._warn_once(other_generators.complaint(source))

    def _warn_once(self, text: str) -> None:
        if (key := (place := user_place(), text)) not in self.plan.warned:
            warnings.warn_explicit(f"{self.plan.options.name}: {text}", UserWarning, *place)
            self.plan.warned.add(key)


class _Group(NamedTuple):
    rows: Tensor | None  # None for the whole chunk
    size: int
    tape: list[Draw] | None
    questions: int


class _Groups:
    """The examples of one chunk. They wait in a queue, so no number of paths fills the stack."""

    def __init__(self, schedule: Schedule, chunk: Selection) -> None:
        self.schedule, self.plan, self.batch = schedule, schedule.plan, schedule.batch
        self.chunk = chunk
        self.whole = _Group(None, chunk.size, None, 0)
        self.queue: deque[_Group] = deque()
        self.waiting = budget.Waiting()
        self.looped: list[_Group] = []
        self.results: list[Result] = []
        self.updates: list[updates.Update] = []
        self.last_signal: Reason | None = None
        schedule.budget.start_chunk(chunk.size)

    def start(self) -> None:
        leaves = zip(self.chunk.leaves, self.chunk.dims) if self.batch.irregular else ()
        unbound = [leaf for leaf, dim in leaves if dim is not None and type(leaf) is tuple]
        is_reference = state.only_loops and (not state.top or self.plan.options.axis_name is None)
        if is_reference or self.plan.recall_few(self.batch):
            self.looped.append(self.whole)
        elif (reason := _obstacle(unbound) or self.schedule.loop_reason) is not None:
            self._send_to_loop([self.whole], reason)
        elif unbound:
            self.last_signal = (
                "the examples of a nested tensor differ in length",
                "Pad them.",
                user_place(),
            )
            shapes = list(zip(*([example.shape for example in leaf] for leaf in unbound)))
            self._split(self.whole, questions.labels_of(shapes), [], 0)
        else:
            self._run(self.whole)

    def finish(self) -> list[Result]:
        while self._give_way():
            group = self.queue.popleft()
            self.waiting.count(group.size, group.questions, -1)
            self._run(group)
        self.schedule.has_effects |= bool(self.looped or self.updates)
        if self.looped:
            self._loop()
        if self.updates:
            updates.apply(self.updates)
        return self.results

    def _run(self, group: _Group) -> None:
        chunk, batch = self.chunk, self.batch
        selection = chunk if group.rows is None else chunk.take(group.rows)
        changes = Changes([*chunk.leaves, *batch.kwargs.values()])
        own_changes = None if group.rows is None else Changes(selection.leaves)
        level = self._level(selection, group.tape, changes)
        outcome = runner.run(self.plan, batch, selection, level)
        self.act(group, level, outcome, changes)
        if isinstance(outcome, Done) and own_changes is not None and group.rows is not None:
            arguments.write_back(chunk, selection, group.rows, own_changes.made_by(level))

    def _level(self, selection: Selection, tape: list[Draw] | None, changes: Changes) -> Level:
        level, same = runner.new_level(self.plan, selection.size), self.schedule.same
        level.partial = selection.partial
        if same is not None:
            same.rewind()
            level.draws = same
        elif level.options.randomness == "different":
            level.draws = Draws([] if tape is None and (self.plan.tape or _outer_tape()) else tape)
            if self.batch.size > 1:
                probes = self.schedule.probes
                level.draws.seed_detector = SeedDetector(
                    level, probes, lambda: not changes.made_by(level)
                )
        fallbacks.record("run", level)
        return level

    def act(self, group: _Group, level: Level, outcome: Outcome, changes: Changes) -> None:
        is_done = isinstance(outcome, Done)
        self.schedule.budget.charge(group.size, level.run.questions, is_done)
        if not is_done or self.queue or self.results or self.looped:
            arguments.forbid_changes(self.batch, changes, level)
        if isinstance(outcome, Done):
            return self._keep(group, level, outcome.piece)
        reason = self.last_signal = outcome.cause, outcome.cure, outcome.place
        again, tape = self._prepare_again(outcome)
        if again:
            self._wait(group._replace(tape=tape))
        elif isinstance(outcome, Split):
            fallbacks.record("split", level, *reason)
            self._split(group, outcome.labels, tape or [], level.run.questions)
        else:
            self._send_to_loop([group._replace(tape=tape)], reason)
            if group.rows is None:
                self.plan.remember_loop(self.batch, reason)
                self.schedule.loop_reason = reason

    def _keep(self, group: _Group, level: Level, piece: Piece) -> None:
        self.schedule.ran_together |= group.size > 1
        for effect in level.run.when_done:
            self.schedule.has_effects = True
            effect()
        if level.run.suits_plain_calls and group.size == self.batch.size and level.number == 1:
            self._prefer_plain_calls(level)
        if group.rows is None:
            self.updates += level.run.updates
            self.results.append((piece, self.chunk.start, group.size))
            return
        with native.without_transforms():
            self.updates += [x._replace(rows=group.rows[x.rows]) for x in level.run.updates]
            self.results.append((piece, group.rows + self.chunk.start, group.size))

    def _prefer_plain_calls(self, level: Level) -> None:
        """That is no fallback. After a draw it would make the numbers depend on earlier calls."""
        if not (level.draws and level.draws.count) and self.plan.remember_few(self.batch):
            cause = "so few examples part that later calls of this size are plain calls"
            fallbacks.record("few", level, cause, "Map more examples at once.")

    def _prepare_again(self, signal: Signal) -> tuple[bool, list[Draw] | None]:
        """Whether the same examples are to run together again, and the draws that they keep."""
        level, again = signal.level, self.plan.learn(signal)
        if again and isinstance(signal, Retry):
            fallbacks.record(signal.step, level, signal.cause, signal.cure, signal.place)
        elif again:
            fallbacks.record("rejoined", level, signal.cause, "", signal.place)
        draws = level.draws
        if draws is None or draws is self.schedule.same:
            return again, None
        if draws.count and draws.tape is None:
            draws.rewind()
            if level.run.questions and not again:
                # What ended the run may depend on the draws, so each example has to keep its own.
                self.plan.tape = again = True
        return again, draws.tape

    def _wait(self, group: _Group) -> None:
        self.queue.append(group)
        self.waiting.count(group.size, group.questions, 1)

    def _split(self, group: _Group, labels: Tensor, tape: list[Draw], asked: int) -> None:
        with native.without_transforms():
            ordered, order = labels.sort(stable=True)
            sizes = torch.unique_consecutive(ordered, return_counts=True)[1].tolist()
            members = order if group.rows is None else group.rows[order]
        outlook, tally = copy.copy(self.waiting), Counter(sizes)
        for size, times in tally.items():
            outlook.count(size, asked, times)
        hopeless = self.schedule.budget.verdict(outlook) != "none"
        if hopeless and all(budget.is_too_small(size, asked) for size in tally):
            return self._send_to_loop([group._replace(tape=tape)], self._stopped_paying())
        with native.without_transforms():
            parts = zip(order.split_with_sizes(sizes), members.split_with_sizes(sizes), sizes)
        for local, rows, size in parts:
            self._wait(_Group(rows, size, tape_for(tape, local), asked))

    def _give_way(self) -> bool:
        """Loop the groups for which a run no longer pays. Returns whether any still waits."""
        if self.queue and (verdict := self.schedule.budget.verdict(self.waiting)) != "none":
            groups, self.queue, self.waiting = self.queue, deque(), budget.Waiting()
            losers = []
            for group in groups:
                if verdict == "all" or budget.is_too_small(group.size, group.questions):
                    losers.append(group)
                else:
                    self._wait(group)
            if losers:
                self._send_to_loop(losers, self._stopped_paying())
        return bool(self.queue)

    def _stopped_paying(self) -> Reason:
        assert self.last_signal is not None
        cause, cure, place = self.last_signal
        return f"the examples take too many different paths: {cause}", cure, place

    def _send_to_loop(self, groups: list[_Group], reason: Reason) -> None:
        level = runner.new_level(self.plan, sum(group.size for group in groups))
        fallbacks.fall_back("loop", level, *reason)
        self.looped += groups

    def _loop(self) -> None:
        is_whole = sum(group.size for group in self.looped) == self.chunk.size
        rows: set[int] = set()
        tapes = {}
        for group in self.looped:
            if is_whole and not group.tape:
                continue
            members = range(group.size) if group.rows is None else as_list(group.rows)
            rows.update(members)
            if group.tape:
                tapes.update({row: tape_for(group.tape, n) for n, row in enumerate(members)})
        looped = loop.Loop(self.plan.options, self.batch, self.chunk, self.schedule.same)
        self.results += looped.run(None if is_whole else rows, tapes, self.updates)


def _obstacle(unbound: list[tuple[Tensor, ...]]) -> Reason | None:
    """Why inputs that take no mapped dim cannot run in groups either."""
    if any(leaf and overrides_functions(leaf[0]) for leaf in unbound):
        cause = "a mapped input is of a class with its own __torch_function__"
        return cause, "Pass it as a plain tensor.", user_place()
    if any(leaf and leaf[0].layout != torch.strided for leaf in unbound):
        return "a mapped input is sparse", "Pass it as a dense tensor.", user_place()
    return None


def _outer_tape() -> bool:
    """Rewinding a generator would put the same draw on an outer level's tape twice."""
    level = state.top
    while level is not None and (level.draws is None or level.draws.tape is None):
        level = level.parent
    return level is not None
