"""Runs the function once for a selection, and returns the outcome."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from batching.core import levels, seeding, settings
from batching.core.internals import native
from batching.core.levels import Level, Refusal, Retry, Signal, state
from batching.core.needs import Need
from batching.core.outside import unread
from batching.core.values import outputs, trees
from batching.core.values.inputs import Batch, overrides_functions
from batching.core.values.outputs import Piece
from batching.core.values.selections import Items, Selection
from batching.schedule import items
from batching.schedule.plan import Plan
from batching.watch.sites import is_wide
from batching.watch.watcher import Watcher

_HELD_BY_LIST = max(map(sys.getrefcount, [object()]))
_NO_LEVEL = 63


class Done(NamedTuple):
    piece: Piece


# Done, or a Split, a Retry or a Refusal.
Outcome = Done | Signal


def new_level(plan: Plan, size: int) -> Level:
    level = Level(native.depth() + 1, size, plan.options, state.top)
    run = level.run
    run.scheduled, run.warned, run.needs = True, plan.warned, plan.needs
    run.may_rejoin = plan.rejoin is not None and not plan.has_tried_rejoining
    return level


def run(plan: Plan, batch: Batch, selection: Selection, level: Level) -> Outcome:
    number, attach, dims, given = level.number, native.attach, selection.dims, selection.leaves
    if selection.rows is None:
        level.run.inputs = [x for x in given if type(x) not in unread.STAND_INS]
    if Need.OWN_VIEWS in level.run.needs:
        given = [
            x if dim is None or type(x) is Items else x.view_as(x) for x, dim in zip(given, dims)
        ]
    if batch.irregular and Items in map(type, given):
        dims = [None if type(x) is Items else dim for x, dim in zip(given, dims)]
        if isinstance(given := items.stand_in(plan, level, given), Signal):
            return given
    leaves = [x if dim is None else attach(x, dim, number) for x, dim in zip(given, dims)]
    if batch.has_subclasses:
        leaves = list(map(_with_class, leaves, given, dims))
    return conclude(plan, level, [call(plan, level, batch.call, (plan.func, leaves))], leaves, dims)


def _with_class(example: Any, given: Any, dim: int | None) -> Any:
    if dim is not None and trees.is_subclass(given) and not overrides_functions(given):
        example.__class__ = type(given)  # `as_subclass` is an operator, and the level is not open
    return example


def call(plan: Plan, level: Level, function: Callable[..., Any], args: Any) -> Any:
    """Open the level and make a call under its watcher. A signal that ends it stays on the run."""
    watcher, level.run.settings = Watcher(level), settings.current()
    try:
        result = levels.opened(level, watcher.call, function, args)
    except BaseException as error:
        if not end(plan, watcher, error):
            raise
        return None
    end(plan, watcher, None)
    return result


def end(plan: Plan, watcher: Watcher, error: BaseException | None) -> bool:
    """Note on the run what has to follow it. False if its error is to be passed on."""
    level, run = watcher.level, watcher.level.run
    watcher.is_over = True
    if run.copies is not None:
        run.copies.close()
    was_seeded = level.draws is not None and level.draws.dismiss_seed_detector()
    if isinstance(error, Signal) and error.level is level:
        run.signal = run.signal or error
    elif error is None or isinstance(error, Exception):
        run.signal = watcher.outcome(error)
    elif isinstance(error, Signal) and _may_rejoin_with(plan, error.level):
        # The examples of an outer map disagree, and may yet rejoin together with these.
        error.level.run.signal, run.signal = None, Retry(level, error.cause, "", error.place)
    else:
        return False
    if was_seeded and error is None and run.signal is None:
        run.signal = Refusal(level, seeding.CAUSE, seeding.CURE)
    if run.signal is not None and run.settings is not None:
        settings.restore(run.settings)
    return run.signal is not None


def _may_rejoin_with(plan: Plan, outer: Level) -> bool:
    return plan.options.owner == "vmap" and outer.run.questions > 0 and plan.start_rejoining()


def conclude(
    plan: Plan, level: Level, result: list[Any], leaves: list[Any], dims: Sequence[int | None]
) -> Outcome:
    """The outcome of a call. Its result comes in a list to be emptied, so that we alone hold it."""
    run = level.run
    if run.signal is not None:
        # Its traceback holds the tensors of the whole run.
        run.signal.__traceback__ = run.signal.__context__ = None
        return run.signal
    piece = outputs.read(level.options, result.pop())
    for leaf in piece.leaves if run.transaction is not None and run.transaction.hiding else ():
        if type(leaf) in unread.STAND_INS:
            unread.read(leaf)
    if run.members is not None or outputs.Objects in map(type, piece.leaves):
        run.signal = items.separate(plan, level, piece)
        if run.signal is not None:
            return run.signal
    try:
        outputs.detach(level.options, piece, level.number, level.size)
    except outputs.NotShared:
        if not any(is_wide(need) for need in run.needs):
            raise
        cause = "the function writes examples into many new tensors, and returns one as shared"
        run.signal = Refusal(level, cause, "Make the shared one outside the function.")
        return run.signal
    # An example in a log becomes what each call of the loop would have put there.
    is_kept = run.keeps_examples or (run.transaction is not None and run.transaction.hiding)
    if leaves and not is_kept and max(map(sys.getrefcount, leaves)) > _HELD_BY_LIST:
        for leaf, dim in zip(leaves, dims):
            if dim is not None:
                retire(leaf)
    return Done(piece)


def retire(example: Tensor) -> None:
    """Move an example that the function has kept to a level that is never open.

    It would otherwise pass for one of the next map with the same number. Now using it fails.
    """
    native.relabel(example, _NO_LEVEL)
