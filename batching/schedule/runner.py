"""Runs the function once for a selection: open a level, attach, call, detach."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native
from batching.core.levels import Level, Signal, state
from batching.core.values import outputs
from batching.core.values.inputs import Batch
from batching.core.values.outputs import Piece
from batching.core.values.selections import Selection
from batching.schedule.plan import Plan
from batching.watch import refusals, watcher

# On an accelerator, autograd runs backward passes on threads that would not see our levels.
_HAS_DEVICE_THREADS = torch.accelerator.current_accelerator() is not None
_HELD_BY_LIST = max(map(sys.getrefcount, [object()]))
_NO_LEVEL = 63


def new_level(plan: Plan, size: int) -> Level:
    level = Level(native.depth() + 1, size, plan.options, state.top)
    level.run.scheduled, level.run.warned = True, plan.warned
    return level


def run(plan: Plan, batch: Batch, selection: Selection, level: Level) -> Piece | None:
    """The selection's piece. None if it must run another way: `level.run.signal` then says why."""
    number, attach, dims = level.number, native.attach, selection.dims
    level.run.inputs = given = selection.leaves
    if plan.watch:
        given = [x if dim is None else x.view_as(x) for x, dim in zip(given, dims)]
    leaves = [x if dim is None else attach(x, dim, number) for x, dim in zip(given, dims)]
    try:
        if plan.watch:
            result = call_at(level, watcher.call, (plan, batch, leaves, level))
        else:
            result = call_at(level, batch.call, (plan.func, leaves))
    except (Signal, Exception) as error:
        if not is_signal(error, plan, level):
            raise
    if level.run.copies is not None:
        level.run.copies.close()
    if level.run.signal is not None:
        return None
    piece = finish(level, result)
    del result
    if plan.options.owner == "vmap":
        retire_kept(leaves, dims)
    return piece


def call_at(level: Level, function: Callable[..., Any], args: Any) -> Any:
    """Open a level, make a call, and close the level whatever happens."""
    if _HAS_DEVICE_THREADS and torch.autograd.is_multithreading_enabled():
        try:
            torch._C._set_multithreading_enabled(False)
            return call_at(level, function, args)
        finally:
            torch._C._set_multithreading_enabled(True)
    hooks_allowed = native.hooks_refusal() is None
    below = level.number - 1
    # Ctrl-C can land after any call, so each `finally` ends with its only one. It can also land
    # inside `close_to`, and in Python 3.10 as a `finally` begins. So everything comes twice.
    try:
        try:
            try:
                state.top = level
                native.open_vmap(level.size, level.options.randomness)
                if hooks_allowed:
                    native.refuse_hooks(refusals.HOOKS_MESSAGE, False)
                return function(*args)
            finally:
                state.top = level.parent
                native.close_to(below)
        except BaseException as error:
            state.top = level.parent
            # Closing fails if Ctrl-C caught a rule that had stepped out of several levels.
            if native.depth() < below and isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            native.close_to(min(below, native.depth()))
            raise
        finally:
            if hooks_allowed:
                native.allow_hooks()
    except KeyboardInterrupt:
        if hooks_allowed:
            native.allow_hooks()
        raise


def is_signal(error: BaseException, plan: Plan, level: Level) -> bool:
    """Whether an error only asks for another run of this level."""
    if isinstance(error, Signal) and error.level is not level:
        return False
    if level.run.signal is None and isinstance(error, Exception):
        level.run.signal = refusals.recognise(error, level, plan.grad)
    if level.run.signal is None:
        return False
    # Its traceback holds the tensors of the whole run.
    level.run.signal.__traceback__ = level.run.signal.__context__ = None
    return True


def finish(level: Level, result: Any) -> Piece:
    piece = outputs.read(level.options, result)
    outputs.detach(level.options, piece, level.number, level.size)
    return piece


def retire(example: Tensor) -> None:
    """Move an example that the function has kept to a level that is never open.

    It would otherwise pass for one of the next map with the same number. Now using it fails.
    """
    native.relabel(example, _NO_LEVEL)


def retire_kept(leaves: list[Any], dims: list[int | None]) -> None:
    if leaves and max(map(sys.getrefcount, leaves)) > _HELD_BY_LIST:
        for leaf, dim in zip(leaves, dims):
            if dim is not None:
                retire(leaf)
