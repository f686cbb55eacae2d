"""Runs the function once for a selection: open a level, attach, call, detach."""

from typing import Any

import torch

from batching.core import native, outputs
from batching.core.inputs import Batch
from batching.core.levels import Level, Signal, state
from batching.core.outputs import Piece
from batching.core.selections import Selection
from batching.schedule import refusals
from batching.schedule.plan import Plan

# On an accelerator, autograd runs backward passes on threads that would not see our levels.
_HAS_DEVICE_THREADS = torch.accelerator.current_accelerator() is not None


def new_level(plan: Plan, size: int) -> Level:
    level = Level(native.depth() + 1, size, plan.options, state.top)
    level.scheduled = True
    level.warned = plan.warned
    return level


def run(plan: Plan, batch: Batch, selection: Selection, level: Level) -> Piece | None:
    """The selection's piece. None if it must run another way: `level.signal` then says why."""
    options = plan.options
    try:
        if _HAS_DEVICE_THREADS and torch.autograd.is_multithreading_enabled():
            result = _call_on_this_thread(plan, batch, selection, level)
        else:
            result = _call(plan, batch, selection, level)
    except Signal as signal:
        if signal.level is not level:
            raise
    except Exception as error:
        if level.signal is None:
            level.signal = refusals.recognise(error, level, plan.grad)
            if level.signal is None:
                raise
    if level.signal is not None:
        # Its traceback holds the tensors of the whole run.
        level.signal.__traceback__ = level.signal.__context__ = None
        return None
    piece = outputs.read(options, result)
    outputs.detach(options, piece, level.number, level.size)
    return piece


def _call(plan: Plan, batch: Batch, selection: Selection, level: Level) -> Any:
    number = level.number
    hooks_allowed = native.hooks_refusal() is None
    level.inputs = given = selection.leaves
    if plan.watch:
        given = [x if dim is None else x.view_as(x) for x, dim in zip(given, selection.dims)]
    # Ctrl-C can land after any call, so each `finally` ends with its only one.
    try:
        try:
            state.top = level
            native.open_vmap(level.size, plan.options.randomness)
            if hooks_allowed:
                native.refuse_hooks(refusals.HOOKS_MESSAGE, False)
            leaves = [
                leaf if dim is None else native.attach(leaf, dim, number)
                for leaf, dim in zip(given, selection.dims)
            ]
            if plan.watch:
                from batching.schedule import watch

                return watch.call(plan, batch, leaves, level)
            return batch.call(plan.options.func, leaves)
        finally:
            state.top = level.parent
            native.close_to(number - 1)
    finally:
        if hooks_allowed:
            native.allow_hooks()


def _call_on_this_thread(plan: Plan, batch: Batch, selection: Selection, level: Level) -> Any:
    try:
        torch._C._set_multithreading_enabled(False)
        return _call(plan, batch, selection, level)
    finally:
        torch._C._set_multithreading_enabled(True)
