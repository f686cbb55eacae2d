"""Writes in place to tensors that outlive a run. Each is noted, so that it can be undone."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import modes, native
from batching.core.levels import Level
from batching.core.needs import Need
from batching.rules.arguments import tensors_of
from batching.watch import effects
from batching.watch.effects import Effect

_SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
KEYWORDS = frozenset(("out", "inplace", "max_norm"))


def before_call(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
    effect, run = effects.effect_of(func), level.run
    # Statistics and gradients move only once the run is known to count.
    if effect is Effect.NORMALISES or func == _SET_GRAD:
        if effect is Effect.NORMALISES and run.transaction and run.transaction.is_isolated:
            _note_statistics(run.transaction, args, kwargs)
        return
    if effect is Effect.LENDS and not run.is_quiet:
        return _note_loan(run.transaction, args[0])
    if func in effects.SETS_FLAG and native.is_wrapped(args[0]) and not native.is_batched(args[0]):
        return  # the flag is that of a transform's wrapper, and the tensor inside keeps its own
    is_first = func in effects.SETS_FLAG or effect is Effect.LENDS
    targets = args[:1] if is_first else effects.written(func, effect, args, kwargs)
    with native.without_modes():
        for target in targets:
            if run.copied and native.storage_id(target) in run.copied:
                cause = "a tensor is changed in place that cond or while_loop has returned"
                levels.refuse(cause, "Clone it first.", level=level)
            if native.storage_id(target) in run.made:
                if "max_norm" in kwargs and native.is_mapped_at(args[0], level.number):
                    cause = "an embedding with max_norm shortens rows of a table that is made here"
                    levels.refuse(cause, "Shorten the result instead.", level=level)
                continue
            is_mapped = native.is_mapped_at(target, level.number)
            if is_mapped and not (is_argument(level, target) or _is_weight(level, target)):
                continue
            if is_mapped and len(run.inputs) > 1 and _reaches_other_rows(level, target):
                cause = "an example is changed in place, and another argument has the same memory"
                levels.refuse(cause, "Clone the example first.", level=level)
            if run.is_quiet:
                cause = "the function changes in place a tensor that it has not made"
                levels.retry(cause, "", Need.TRANSACTION, level=level)
            if run.transaction is not None:
                has_history = effect not in (Effect.VIEWS, Effect.ALTERS) and records_history(
                    args, kwargs
                )
                _note(level, target, is_mapped, has_history, is_repeatable="max_norm" in kwargs)


def _note_loan(transaction: Any, tensor: Tensor) -> None:
    with native.without_modes():
        if transaction is not None and transaction.is_shared(tensor):
            transaction.journal.note(tensor, True)


def _note_statistics(transaction: Any, args: Args, kwargs: Kwargs) -> None:
    """A kernel moves them itself where its input is shared."""
    if kwargs.get("training", kwargs.get("use_input_stats", True)):
        with native.without_modes():
            for tensor in tensors_of((*args[1:], *kwargs.values())):
                if not native.needs_grad(tensor) and transaction.is_shared(tensor):
                    transaction.journal.note(tensor, False)


def note_reads(storages: set[int], func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
    """All but those of a norm layer itself, or of an embedding that shortens its rows."""
    if kwargs.get("max_norm") is not None:
        return
    if effects.effect_of(func) not in (Effect.NORMALISES, Effect.VIEWS) and func is not Tensor.add_:
        with native.without_modes():
            storages.update(map(native.storage_id, tensors_of((*args, *kwargs.values()))))


def records_history(args: Args, kwargs: Kwargs) -> bool:
    return torch.is_grad_enabled() and any(
        map(native.needs_grad, tensors_of((*args, *kwargs.values())))
    )


def is_argument(level: Level, tensor: Tensor) -> bool:
    """Whether it has the memory of one of the caller's own mapped tensors."""
    return native.storage_id(tensor) in map(native.storage_id, tensors_of(level.run.inputs))


def _is_weight(level: Level, tensor: Tensor) -> bool:
    """A gradient function maps a parameter by expanding it, which keeps its memory."""
    transaction = level.run.transaction
    return transaction is not None and transaction.is_isolated and transaction.is_shared(tensor)


def _reaches_other_rows(level: Level, target: Tensor) -> bool:
    """As with `y[1:]` and `y[:-1]`. Arguments that are columns of one tensor do not."""
    same = [
        x for x in tensors_of(level.run.inputs) if native.storage_id(x) == native.storage_id(target)
    ]
    if len(same) < 2 or any(x.layout is not torch.strided or not x.ndim for x in same):
        return False
    starts, step = [int(x.storage_offset()) for x in same], same[0].stride(0)
    if all(x.stride(0) == step for x in same) and max(starts) - min(starts) < step:
        return False
    spans = sorted(
        (start, start + sum((n - 1) * s for n, s in zip(x.shape, x.stride())))
        for start, x in zip(starts, same)
    )
    return any(one[1] >= other[0] for one, other in itertools.pairwise(spans))


def _note(
    level: Level, target: Tensor, is_mapped: bool, has_history: bool, is_repeatable: bool
) -> None:
    transaction = level.run.transaction
    is_shared = transaction.is_shared(target)
    if is_shared and is_mapped:
        cause = "an example is changed in place, and a tensor that all share has the same memory"
        levels.refuse(cause, "Clone the example first.", level=level)
    if is_shared and has_history and not is_repeatable:
        cause = "a tensor that all the examples share is changed in place under autograd"
        levels.refuse(cause, "Make that tensor inside the function.", level=level)
    if is_shared and is_repeatable and not transaction.is_isolated:
        if level.run.reads is None:
            levels.retry("an embedding shortens its own rows", "", Need.READS, level=level)
        transaction.renormalised.add(native.storage_id(target))
    if is_shared or (is_mapped and not has_history):
        # Shortening the rows of an embedding a second time changes nothing.
        transaction.journal.note(target, is_shared and not is_repeatable)


class Guard(modes.Mode):
    """In plain calls, tells of each tensor before it is written, and with None of a `.grad`."""

    def __init__(self, transaction: Any, before_write: Callable[[Tensor | None], None]) -> None:
        self.transaction, self.before_write = transaction, before_write

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        if func in (Tensor.backward, torch.autograd.backward, _SET_GRAD):
            self.before_write(None)
        elif (effect := effects.effect_of(func)) is Effect.LENDS:
            _note_loan(self.transaction, args[0])
        elif effect is not Effect.NORMALISES or kwargs.get("training", True):
            with native.without_modes():
                for target in effects.written(func, effect, args, kwargs):
                    self.before_write(target)
        return func(*args, **kwargs)
