"""The commonest call, without a Batch or a Piece: dense tensors over dim 0, with nothing open.

On small tensors those two would cost more than the work, and so would a transaction, which the
simplest functions do not need. The run is the ordinary one, and whatever
it meets beyond a single mapped result is handed to the scheduler.
"""

from gc import get_referents
from sys import getrefcount
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, contiguous_format, strided

from batching.core import settings
from batching.core.internals import native
from batching.core.internals.dispatcher import count_dispatch_modes
from batching.core.internals.modes import count as count_modes
from batching.core.internals.native import (
    attach,
    depth,
    detach,
    plain_storage_id,
    saved_tensor_hooks,
)
from batching.core.internals.tensors import version
from batching.core.levels import Level, Retry, Run, opened_first, state
from batching.core.outside.code import mentions
from batching.core.outside.quiet import is_quiet
from batching.core.outside.transaction import Transaction
from batching.core.values import inputs
from batching.rules.dispatch.loader import load
from batching.schedule import calls, cost, runner, steps
from batching.schedule.arguments import Changes
from batching.schedule.plan import Plan, tiny_key
from batching.watch import effects
from batching.watch.specials import SPECIAL
from batching.watch.watcher import Watcher

_BARE = {x for x in effects.pure_functions() if x not in SPECIAL and x is not Tensor.norm}
_BARE_NAMES = {x.__name__ for x in _BARE} - {getattr(x, "__name__", "") for x in SPECIAL}  # type: ignore[attr-defined]
_OPERANDS = {Tensor, torch.nn.Parameter, int, float}


@native.never_compiled
def call(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    func = plan.options.func
    if kwargs or not plan.is_plain or state.events is not None or state.only_loops:
        return calls.call(plan, args, kwargs)
    if depth() or count_modes() or count_dispatch_modes() or saved_tensor_hooks(False):
        return calls.call(plan, args, kwargs)
    if not (plan.in_one_piece or tiny_key(args) in plan.tiny):
        return calls.call(plan, args, kwargs)
    leaves: list[Tensor] = []
    size, before = 0, []
    try:
        for arg in args:
            if type(arg) is not Tensor or arg.layout is not strided:
                size = 0
                break
            if not leaves:
                size = arg.shape[0]
            elif arg.shape[0] != size:
                size = 0
                break
            before.append(version(arg))
            leaves.append(attach(arg, 0, 1))
    except (IndexError, RuntimeError):  # a scalar, a nested tensor, or one from inference mode
        size = 0
    if not size or size >= plan.compiled_from:
        return calls.call(plan, args, kwargs)
    transaction, is_bare = None, _is_bare(func)
    if not (is_bare or is_quiet(func)):
        transaction = Transaction([func], (), (), plan.suspects)
        found = transaction.snapshot
        is_unusual = plan.suspects or found.streams or found.has_variables or found.has_lazy
        if is_unusual or cost.is_long_walk(found.size, size):
            plan.is_plain = False
            return calls.call(plan, args, kwargs)
    load()
    # Their constructors would take a tenth of the call.
    level, run, watcher = _new(Level), _new(Run), _new(Watcher)
    level.number, level.size, level.options, level.parent = 1, size, plan.options, None
    level.run, run.warned, run.inputs, watcher.level = run, plan.warned, args, level
    run.scheduled = run.watched = True
    run.is_quiet, run.may_rejoin = transaction is None, True
    result = None
    run.settings = None if is_bare else settings.current()
    try:
        if transaction is None:
            result = opened_first(level, None if is_bare else watcher, func, leaves)
        else:
            result = _in_transaction(plan, transaction, watcher, leaves)
    except BaseException as error:
        may_repeat = isinstance(error, Exception) and not Changes(list(args), before).made_by(level)
        if is_bare and may_repeat:
            run.signal = run.signal or Retry(level, "a function without a watcher fails", "")
        if not runner.end(plan, watcher, error):
            raise
    else:
        if watcher.failures or run.partial_errors or run.copies:
            runner.end(plan, watcher, None)
    if type(result) is Tensor and not (run.signal or run.updates or run.when_done):
        inner, dim = detach(result, 1)
        if dim == 0 and inner.shape[0] == size:
            del result
            for leaf in leaves:
                if getrefcount(leaf) > _HELD_BY_LOOP and not run.keeps_examples:
                    runner.retire(leaf)
            storage = plain_storage_id(inner)
            for arg in args:
                if plain_storage_id(arg) == storage:
                    return inner.clone(memory_format=contiguous_format)
            return inner.clone(memory_format=contiguous_format) if 0 in inner.stride() else inner
    held = [result]
    del result
    batch = inputs.read(plan.options, args, kwargs)
    outcome = runner.conclude(plan, level, held, leaves, batch.dims)
    results = steps.Schedule(plan, batch).resume(level, outcome, Changes(list(args), before))
    return calls.result_of(plan, batch, results)


def _is_bare(func: Any) -> bool:
    """Whether it only calls operators that need no watcher, unless they fail."""
    if type(func) is not FunctionType:
        return type(func) is BuiltinFunctionType and func in _BARE
    named = mentions(func.__code__)
    if not (named.is_formula and named.attributes <= _BARE_NAMES) or func.__defaults__:
        return False
    for name in named.globals:
        if (value := func.__globals__.get(name)) is not torch and type(value) not in _OPERANDS:
            return False
    return not func.__closure__ or _OPERANDS.issuperset(map(type, get_referents(*func.__closure__)))


def _in_transaction(plan: Plan, transaction: Transaction, watcher: Watcher, leaves: Any) -> Any:
    """A run that changes something is undone, and left to the scheduler."""
    level, is_kept = watcher.level, False
    try:
        transaction.open()
        transaction.begin(level, None)
        try:
            result = opened_first(level, watcher, plan.options.func, leaves)
        except Exception:
            if transaction.judge(False) is None:
                raise
        else:
            if transaction.judge(False) is None:
                is_kept = level.run.signal is None and not transaction.journal.entries
                if is_kept or level.run.signal is not None:
                    return result
        plan.is_plain = False
        level.run.signal = Retry(level, "the function changes state outside it", "")
        return None
    finally:
        if not is_kept:
            level.run.written = set(level.run.written) - transaction.journal.storages()
            transaction.undo()
        transaction.close()


def _count_in_loop() -> int:
    for leaf in [object()]:
        count = getrefcount(leaf)
    return count


_HELD_BY_LOOP = _count_in_loop()
_new = object.__new__
