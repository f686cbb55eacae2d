"""The examples of one chunk: run together, split into groups that run again, or looped."""

import copy
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from batching.core import fallbacks, questions, updates
from batching.core.draws import Draw, Draws, tape_for
from batching.core.errors import FallbackError, Place, user_place
from batching.core.internals import dispatcher, modes, native
from batching.core.levels import Failure, Level, Refusal, Retry, Signal, Split, Update, state
from batching.core.outside.transaction import Transaction
from batching.core.outside.verdicts import SEEDED, Verdict
from batching.core.seeding import Probes, SeedDetector
from batching.core.values.inputs import Batch, overrides_functions
from batching.core.values.outputs import Piece
from batching.core.values.selections import Selection, as_list
from batching.rules.arguments import tensors_of
from batching.schedule import arguments, cost, items, loop, runner
from batching.schedule.arguments import Changes
from batching.schedule.chunking import memory
from batching.schedule.plan import PlainCalls, Plan, Reason
from batching.schedule.runner import Done, Outcome
from batching.watch import writes

# A piece, the examples it holds (the first of a consecutive run, or all of them), and how many.
Result = tuple[Piece, int | Tensor, int]

# What a run keeps of its signal, which refers back to it and so would keep its inputs alive.
ABANDONED = Signal(None, "the function changes state outside it", "", Place("", 0))  # type: ignore[arg-type]


class CarriesOver(BaseException):
    """The chunk has to start again, since its examples would see each other's changes."""


class Call:
    """What the chunks of one call share: a budget, and under "same" a random state."""

    # Whether something may have happened that must not happen twice.
    has_effects = False
    has_drawn = has_looped = has_doubted = False
    last_reason: Reason | None = None

    def __init__(self, plan: Plan, batch: Batch) -> None:
        self.plan = plan
        self.batch = batch
        self.budget = cost.Budget()
        self.same = Draws() if plan.options.randomness == "same" else None
        self.probes = Probes(plan.outside_generators)
        # Why all the examples run as plain calls, if they do.
        self.plain = plan.recall(batch) if plan.plain_calls else None

    def loop_always(self, plain: PlainCalls) -> None:
        self.plain = plain
        self.plan.remember(self.batch, plain)


class _Group(NamedTuple):
    rows: Tensor | None  # None for the whole chunk
    size: int
    tape: list[Draw] | None
    # How many PyTorch calls it is known to make.
    calls: int


class Groups:
    """They wait in a queue, so no number of paths fills the stack."""

    transaction: Transaction | None = None
    loop_reason: Reason
    # Whether examples are looped to find the one that raises.
    has_failed = False

    def __init__(self, call: Call, chunk: Selection) -> None:
        self.call, self.plan, self.batch = call, call.plan, call.batch
        self.chunk, self.loop_options = chunk, call.plan.options
        self.whole = _Group(None, chunk.size, None, 0)
        self.queue: deque[_Group] = deque()
        self.waiting = cost.Waiting()
        self.looped: list[_Group] = []
        self.results: list[Result] = []
        # What the runs that count have left to be done once all of them do.
        self.levels: list[Level] = []
        self.effects: list[Callable[[], None]] = []
        self.updates: list[Update] = []
        leaves = zip(chunk.leaves, chunk.dims) if self.batch.irregular else ()
        self.unbound = [leaf for leaf, dim in leaves if dim is not None and type(leaf) is tuple]

    def starts_in_loop(self) -> bool:
        plain = self.call.plain
        is_reference = state.only_loops and (not state.top or self.plan.options.axis_name is None)
        if is_reference or (plain is not None and plain.is_silent):
            self.looped.append(self.whole)
        elif reason := _obstacle(self.unbound) or (plain and plain.reason):
            self._send_to_loop([self.whole], reason)
        return bool(self.looped)

    def start(self) -> None:
        if not self.unbound:
            return self._run(self.whole)
        cause = "the examples of a nested tensor differ in length"
        self.call.last_reason = cause, "Pad them.", user_place()
        shapes = list(zip(*([example.shape for example in leaf] for leaf in self.unbound)))
        self._split(self.whole, questions.labels_of(shapes), [], 0)

    def finish(self) -> list[Result]:
        while self._give_way():
            group = self.queue.popleft()
            self.waiting.count(group.size, group.calls, -1)
            self._run(group)
        self.call.has_effects |= bool(self.looped or self.updates or self.effects)
        if (transaction := self.transaction) is not None:
            if self.looped and self.results and not self.batch.is_isolated:
                self._loop_the_rest(transaction)
            transaction.commit()
        for effect in self.effects:
            effect()
        if self.looped:
            self._loop()
        if self.has_failed:
            level = runner.new_level(self.plan, self.chunk.size)
            fallbacks.fall_back("loop", level, *self.loop_reason)
        if self.updates:
            updates.apply(self.updates)
        return self.results

    def _loop_the_rest(self, transaction: Transaction) -> None:
        """These examples come out of turn, which is right only if they too change nothing."""
        cause, cure, place = self.loop_reason
        in_turn = Verdict(cause, cure, may_settle=False, place=place)
        rows = [group.rows for group in self.looped]
        if self.updates or not items.include_looped(transaction, self.chunk, rows):
            self._start_again(in_turn)
        transaction.begin_plain_calls()
        arguments = set(map(native.storage_id, tensors_of(transaction.mapped)))

        def before_write(target: Tensor | None) -> None:
            if (
                target is None
                or transaction.is_shared(target)
                or native.storage_id(target) in arguments
            ):
                self._start_again(in_turn)

        modes.call_under(writes.Guard(transaction, before_write), self._loop)
        if transaction.judge(self.plan.options.randomness == "same") is not None:
            self._start_again(in_turn)
        self.looped = []

    def _run(self, group: _Group) -> None:
        chunk, batch, transaction = self.chunk, self.batch, self.transaction
        assert transaction is not None
        selection = chunk if group.rows is None else chunk.take(group.rows)
        changes = Changes(
            [x if dim is not None else None for x, dim in zip(chunk.leaves, chunk.dims)]
        )
        own_changes = None if group.rows is None else Changes(selection.leaves)
        level = self._level(selection, group.tape, changes)
        transaction.begin(level, group.rows)
        try:
            outcome = transaction.call(runner.run, self.plan, batch, selection, level)
        except Exception as error:
            transaction.note_error(error)
            # In the loop, the state that the examples before had left might have spared this one.
            if not (isinstance(error, FallbackError) or memory.ran_out(error) or batch.is_isolated):
                self._judge(level, transaction, changes)
            raise
        if isinstance(outcome, Done) or transaction.verdict is not None:
            outcome = self._judge(level, transaction, changes) or outcome
        if isinstance(outcome, Split) and transaction.has_drawn_apart:
            outcome = Refusal(level, outcome.cause, outcome.cure, outcome.place)
        if not isinstance(outcome, Done):
            self._undo(level, transaction)
        elif batch.is_isolated:
            is_as_judged = not batch.finish_run()
            level.run.updates = ()
            transaction.isolate(is_as_judged=is_as_judged)
        else:
            transaction.keep()
        self.act(group, level, outcome, changes)
        if isinstance(outcome, Done) and own_changes is not None and group.rows is not None:
            changed = own_changes.made_by(level)
            self.effects += [
                partial(arguments.write_back, chunk, selection, group.rows, changed)
            ] * bool(changed)

    def _undo(self, level: Level, transaction: Transaction) -> None:
        if level.run.written:
            level.run.written -= transaction.journal.storages()
        transaction.undo()

    def _judge(self, level: Level, transaction: Transaction, changes: Changes) -> Refusal | None:
        options = self.plan.options
        verdict = transaction.judge(options.randomness == "same")
        if verdict is None or (
            options.axis_name is not None
            and transaction.verdict is None
            and verdict.suspects is None
        ):
            return None  # with collectives there is no loop to be like
        if not transaction.minds(verdict):
            return None
        level.run.signal = ABANDONED
        is_doubtful = verdict is SEEDED and not self.call.has_doubted
        if (
            self.batch.is_isolated
            and not (verdict.may_settle or is_doubtful)
            and self.chunk.size > 1
        ):
            return Refusal(level, verdict.cause, verdict.cure, verdict.place)
        self._undo(level, transaction)
        arguments.forbid_changes(self.batch, changes, level)
        if level.draws is not None:
            level.draws.rewind()
        self._start_again(verdict)

    def _start_again(self, verdict: Verdict) -> NoReturn:
        for level in reversed(self.levels):
            level.run.signal = ABANDONED
            if level.draws is not None:
                level.draws.rewind()
        raise CarriesOver(verdict)

    def _level(self, selection: Selection, tape: list[Draw] | None, changes: Changes) -> Level:
        level, same = runner.new_level(self.plan, selection.size), self.call.same
        level.partial = selection.partial
        if same is not None:
            same.rewind()
            level.draws = same
        elif level.options.randomness == "different":
            level.draws = Draws([] if tape is None and (self.plan.tape or _outer_tape()) else tape)
            # A fake draw moves no generator, which would look like a state that was put back.
            if self.batch.size > 1 and not dispatcher.is_faking():
                probes = self.call.probes
                level.draws.seed_detector = SeedDetector(
                    level, probes, lambda: not changes.made_by(level)
                )
        fallbacks.record("run", level)
        return level

    def act(self, group: _Group, level: Level, outcome: Outcome, changes: Changes) -> None:
        is_done = isinstance(outcome, Done)
        self.call.has_drawn |= bool(level.draws and level.draws.count)
        if not is_done or self.queue or self.results or self.looped:
            arguments.forbid_changes(self.batch, changes, level)
        if isinstance(outcome, Done):
            self.call.budget.charge(level, True)
            return self._keep(group, level, outcome.piece)
        reason = self.call.last_reason = outcome.cause, outcome.cure, outcome.place
        again, tape = self._prepare_again(outcome)
        level.run.signal = ABANDONED
        if again:
            return self._wait(group._replace(tape=tape))
        self.call.budget.charge(level, False)
        if isinstance(outcome, Split):
            fallbacks.record("split", level, *reason)
            return self._split(group, outcome.labels, tape or [], level.run.calls)
        if isinstance(outcome, Failure):
            self.loop_reason, self.has_failed = reason, True
            return self.looped.append(group._replace(tape=tape))
        is_for_speed = isinstance(outcome, Refusal) and outcome.is_for_speed
        plain = PlainCalls(reason, self.batch.size if is_for_speed else None)
        self._send_to_loop([group._replace(tape=tape)], reason)
        if group.rows is None:
            self.call.loop_always(plain)

    def _keep(self, group: _Group, level: Level, piece: Piece) -> None:
        self.levels.append(level)
        self.effects += level.run.when_done
        if group.rows is None:
            self.updates += level.run.updates
            self.results.append((piece, self.chunk.start, group.size))
            return
        with native.without_transforms():
            self.updates += [x._replace(rows=group.rows[x.rows]) for x in level.run.updates]
            self.results.append((piece, group.rows + self.chunk.start, group.size))

    def _prepare_again(self, signal: Signal) -> tuple[bool, list[Draw] | None]:
        """Whether the same examples are to run together again, and the draws that they keep."""
        level, again = signal.level, self.plan.learn(signal)
        if again and isinstance(signal, Retry):
            fallbacks.record(signal.step, level, signal.cause, signal.cure, signal.place)
        elif again:
            fallbacks.record("rejoined", level, signal.cause, "", signal.place)
        draws = level.draws
        if draws is None or draws is self.call.same:
            return again, None
        if draws.count and draws.tape is None:
            draws.rewind()
            if level.run.questions and not again:
                # What ended the run may depend on the draws, so each example has to keep its own.
                self.plan.tape = again = True
        return again, draws.tape

    def _wait(self, group: _Group) -> None:
        self.queue.append(group)
        self.waiting.count(group.size, group.calls, 1)

    def _split(self, group: _Group, labels: Tensor, tape: list[Draw], calls: int) -> None:
        with native.without_transforms():
            ordered, order = labels.sort(stable=True)
            sizes = torch.unique_consecutive(ordered, return_counts=True)[1].tolist()
            members = order if group.rows is None else group.rows[order]
        outlook, tally = copy.copy(self.waiting), Counter(sizes)
        for size, times in tally.items():
            outlook.count(size, calls, times)
        hopeless = self.call.budget.verdict(outlook) != "none"
        if hopeless and all(cost.is_too_small(size, calls) for size in tally):
            return self._send_to_loop([group._replace(tape=tape)], self._stopped_paying())
        with native.without_transforms():
            parts = zip(order.split_with_sizes(sizes), members.split_with_sizes(sizes), sizes)
        for local, rows, size in parts:
            self._wait(_Group(rows, size, tape_for(tape, local), calls))

    def _give_way(self) -> bool:
        """Loop the groups for which a run no longer pays. Returns whether any still waits."""
        if self.queue and (verdict := self.call.budget.verdict(self.waiting)) != "none":
            groups, self.queue, self.waiting = self.queue, deque(), cost.Waiting()
            losers = []
            for group in groups:
                if verdict == "all" or cost.is_too_small(group.size, group.calls):
                    losers.append(group)
                else:
                    self._wait(group)
            if losers:
                self._send_to_loop(losers, self._stopped_paying())
        return bool(self.queue)

    def _stopped_paying(self) -> Reason:
        assert self.call.last_reason is not None
        cause, cure, place = self.call.last_reason
        return f"{cost.TOO_MANY_PATHS}: {cause}", cure, place

    def _send_to_loop(self, groups: list[_Group], reason: Reason) -> None:
        level = runner.new_level(self.plan, sum(group.size for group in groups))
        fallbacks.fall_back("loop", level, *reason)
        self.looped += groups
        self.call.has_looped, self.loop_reason = True, reason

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
        looped = loop.Loop(self.loop_options, self.batch, self.chunk, self.call.same)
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
