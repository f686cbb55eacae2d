"""Undoes what a looped example changes, as the scheduler does for examples that run together.

Otherwise its data would stay in the model, and change what the next example adds.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from batching.core import devices, objects
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import modes, native
from batching.core.levels import Level
from batching.core.outside.transaction import Transaction
from batching.core.values.selections import versions
from batching.gradients.models import grads_set_aside
from batching.schedule.plan import Plan
from batching.watch import effects, writes

T = TypeVar("T")


class Isolation:
    """The looped examples of one chunk. `roots` lead to all that the loss can reach."""

    transaction: Transaction | None = None

    def __init__(self, plan: Plan, roots: list[Any]) -> None:
        self.plan, self.roots, self.numbers = plan, roots, itertools.count()

    def run(self, level: Level, example: Callable[[], T]) -> T:
        plan = self.plan
        while True:
            transaction = self.transaction = self.transaction or self._opened()
            try:
                result = self._journalled(transaction, example)
                verdict = transaction.judge(shares_draws=True)
            except BaseException:
                self.transaction = None
                transaction.abort()
                raise
            if verdict is None or not (verdict.may_settle and transaction.minds(verdict)):
                transaction.isolate(keeps_logs=verdict is None or verdict.may_settle)
                return result
            # Once more, to learn whether a count or a log that it has written is also read.
            transaction.undo(draws=False)
            self.close()
            if verdict.is_read:
                plan.read, plan.suspects = plan.read | plan.suspects, frozenset()
            else:
                plan.suspects |= verdict.suspects or frozenset()
            if level.draws is not None:
                level.draws.position = 0
                if level.options.randomness == "same":
                    level.draws.rewind()

    def close(self) -> None:
        transaction, self.transaction = self.transaction, None
        if transaction is not None:
            transaction.commit()

    def _opened(self) -> Transaction:
        transaction = Transaction(self.roots, (), (), self.plan.suspects)
        transaction.is_isolated, transaction.tried = True, self.plan.read | self.plan.suspects
        transaction.open()
        return transaction

    def _journalled(self, transaction: Transaction, example: Callable[[], T]) -> T:
        def before_write(target: Tensor | None) -> None:
            if target is not None and transaction.is_shared(target):
                transaction.journal.note(target, False)

        transaction.begin_plain_calls()
        transaction.plain_rows = (next(self.numbers),)
        reached = transaction.snapshot.tensors
        before = versions(reached)
        # The loss may call `.backward()`, and reach parameters that are none of the model's.
        leaves = {x for x in reached if x.requires_grad and x.is_leaf}
        note_state(transaction, with_weights=True)
        with grads_set_aside(leaves):
            result = transaction.call(modes.call_under, _Guard(transaction, before_write), example)
        known = transaction.journal.storages()
        for tensor, old, new in zip(reached, before, versions(reached)):
            if old != new and native.storage_id(tensor) not in known and not transaction.rivals:
                raise RuntimeError(
                    f"{self.plan.options.name}: compiled code or a backward pass changes in place "
                    f"a tensor of shape {list(tensor.shape)} that all examples share, which cannot "
                    f"be undone. Register that tensor as a buffer of its module."
                )
        return result


class _Guard(writes.Guard):
    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        if func in effects.SETS_FLAG:
            with native.without_modes():
                self.before_write(args[0])
        return super().handle(func, args, kwargs)


def note_state(transaction: Transaction, with_weights: bool = False) -> None:
    """Before code whose writes no mode sees: TorchScript, a thread, a Function's backward pass.

    A copy of the trainable weights costs about as much as one example's gradient.
    """
    for found in transaction.snapshot.found.values() if devices.may_read_values() else ():
        if issubclass(type(found), nn.Module):
            held = [*found.buffers(recurse=False), *vars(found).values()]
            if with_weights:
                held += [x for x in found.parameters(recurse=False) if x.requires_grad]
            for tensor in held:
                if type(tensor) in objects.TENSORS:
                    transaction.journal.note(tensor, True)
