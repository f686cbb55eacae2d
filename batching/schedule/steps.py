"""The scheduler: runs each chunk of a call, and acts on the outcome until every example is done."""

import copy

from batching.core import fallbacks
from batching.core.errors import user_place
from batching.core.levels import Level, state
from batching.core.objects import ATOMS
from batching.core.outside.records import Inseparable
from batching.core.outside.transaction import Transaction
from batching.core.outside.verdicts import CURE, SEEDED, Verdict
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection
from batching.schedule import cost, runner
from batching.schedule.arguments import Changes
from batching.schedule.groups import Call, CarriesOver, Groups, Result
from batching.schedule.plan import PlainCalls, Plan
from batching.schedule.runner import Outcome

# How many more examples run as plain calls each time, in the hope that the state comes to rest.
_PREFIXES = 1, 8, 48
_LAZY = Verdict("a lazy module takes its shapes from the first example")


class Schedule(Call):
    def __init__(self, plan: Plan, batch: Batch) -> None:
        super().__init__(plan, batch)
        self.prefixes = list(_PREFIXES)
        # What has been hidden from the function, and turned out to be read.
        self.read = plan.read
        self.has_suspects = False

    def run(self, chunk: Selection) -> list[Result]:
        results: list[Result] = []
        while True:
            groups = Groups(self, chunk)
            if groups.starts_in_loop():
                return results + groups.finish()
            try:
                return results + self._in_transaction(groups)
            except CarriesOver as found:
                verdict = found.args[0]
            self.batch.restart()
            if count := self._prefix(verdict, chunk):
                first = Groups(self, chunk.part(0, count))
                first.looped.append(first.whole)
                # If the function draws more than its first weights, the next run refuses that.
                if verdict is _LAZY and count < chunk.size and self.same is None:
                    first.loop_options = copy.copy(self.plan.options)
                    first.loop_options.randomness = "different"
                results += first.finish()
                if count == chunk.size:
                    return results
                chunk = chunk.part(count, chunk.size - count)

    def _in_transaction(self, groups: Groups) -> list[Result]:
        chunk, batch, suspects = groups.chunk, self.batch, self.plan.suspects
        given, chunk.leaves = chunk.leaves, list(chunk.leaves)
        roots = [self.plan.options.func, batch.kwargs or None, batch.reach]
        transaction = Transaction(roots, chunk.leaves, chunk.dims, suspects, self.plan.snapshot)
        groups.transaction = transaction
        shared = (x for x, dim in zip(chunk.leaves, chunk.dims) if dim is None)
        # It must not keep an argument alive.
        if batch.is_isolated and not suspects and ATOMS.issuperset(map(type, shared)):
            self.plan.snapshot = transaction.snapshot
        try:
            transaction.is_isolated, transaction.tried = batch.is_isolated, self.read | suspects
            transaction.open()
            if transaction.verdict is not None:
                raise CarriesOver(transaction.verdict)
            if transaction.snapshot.has_lazy and self.prefixes[:1] == [1] and not batch.is_isolated:
                raise CarriesOver(_LAZY)
            self.budget.start_chunk(chunk.size, transaction.snapshot.size)
            groups.start()
            return groups.finish()
        except Inseparable:
            transaction.undo()
            cause = "the function leaves mapped tensors in an object outside it"
            raise CarriesOver(Verdict(cause, "Return them.", may_settle=False)) from None
        except CarriesOver:
            transaction.undo()
            raise
        except BaseException:
            transaction.abort()
            raise
        finally:
            transaction.close()
            chunk.leaves = given

    def _prefix(self, verdict: Verdict, chunk: Selection) -> int:
        """How many examples to run as plain calls before the next attempt."""
        if verdict is SEEDED and not self.has_doubted:
            self.has_doubted = True
            return 0
        plan, hidden = self.plan, self.plan.suspects
        level = runner.new_level(plan, chunk.size)
        suspects = verdict.suspects
        is_read = suspects is not None and not suspects.isdisjoint(self.read)
        if suspects is not None and not is_read and not suspects <= hidden:
            plan.suspects = suspects | hidden if self.has_suspects else suspects
            self.has_suspects = True
            return 0
        if verdict.is_read:
            self.read, plan.suspects = self.read | hidden, frozenset()
        if self.batch.is_isolated and verdict.may_settle:
            plan.read = self.read
            return 0
        if chunk.size == 1 or (verdict.may_settle and not is_read and self.prefixes):
            count = self.prefixes.pop(0) if chunk.size > 1 else 1
            if count == 1 or count <= chunk.size // 2:
                fallbacks.record(
                    "watched", level, verdict.cause, CURE, verdict.place or user_place()
                )
                return count
        self.loop_always(PlainCalls((verdict.cause, verdict.cure, verdict.place or user_place())))
        return 0

    def resume(self, level: Level, outcome: Outcome, changes: Changes) -> list[Result]:
        """Go on from a first run of the whole batch, made without a transaction."""
        groups = Groups(self, self.batch)
        self.budget.start_chunk(self.batch.size, 0)
        groups.act(groups.whole, level, outcome, changes)
        results = self.run(self.batch) if groups.queue else groups.finish()
        self.close()
        return results

    def close(self) -> None:
        if self.same is not None:
            self.same.fast_forward()
        options, size = self.plan.options, self.batch.size
        # After a draw, plain calls would make the numbers depend on earlier calls.
        may_loop = options.fallback != "error" and options.axis_name is None and not self.has_drawn
        chunk = options.chunk_size
        is_alone = state.top is None and options.owner == "vmap"
        may_loop &= chunk is None or (type(chunk) is int and self.budget.has_parted)
        if may_loop and is_alone and self.plain is None and self.budget.has_lost(size):
            cause, cure, place = self.last_reason or ("", "", user_place())
            at_once = min(size, chunk) if type(chunk) is int else size
            if is_small := at_once <= cost.SMALL and not self.has_looped:
                cause = "there are so few examples that later calls of this size are plain calls"
                cure = "Map more examples at once."
                fallbacks.record("few", runner.new_level(self.plan, size), cause, cure, place)
            elif not self.has_looped and not (self.batch.irregular and cause):
                cause = "the examples go such different ways that running them together is slower"
                cure = "Give each variable one type and shape on all paths."
            self.plan.remember(self.batch, PlainCalls((cause, cure, place), size, is_small))
