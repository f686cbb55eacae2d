"""The commonest call, without a Batch or a Piece: dense tensors over dim 0, outside any transform.

On small tensors those two would cost more than the work. The run is the ordinary direct one, and
whatever it meets beyond a single mapped result is handed to the ordinary steps.
"""

from sys import getrefcount
from typing import Any

from torch import Tensor, strided
from torch.utils.hooks import RemovableHandle

from batching.core.internals import native
from batching.core.internals.native import attach, depth, detach
from batching.core.levels import Signal, state
from batching.core.values import inputs
from batching.rules.dispatch.loader import load
from batching.schedule import calls, foresight, runner, steps
from batching.schedule.plan import Plan
from batching.schedule.runner import call_at


@native.never_compiled
def call(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    load()
    if plan.hooks_made != RemovableHandle.next_id:
        foresight.look(plan, args)
    if kwargs or not plan.is_plain or depth() or state.events is not None or state.only_loops:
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
            before.append(arg._version)
            leaves.append(attach(arg, 0, 1))
    except (IndexError, RuntimeError):  # a scalar, a nested tensor, or one from inference mode
        size = 0
    if not size:
        return calls.call(plan, args, kwargs)
    level, options = runner.new_level(plan, size), plan.options
    level.run.inputs = args
    try:
        result = call_at(level, options.func, leaves)
    except (Signal, Exception) as error:
        if not runner.is_signal(error, plan, level):
            raise
    if level.run.copies is not None:
        level.run.copies.close()
    if level.run.signal is None and type(result) is Tensor and not level.run.updates:
        inner, dim = detach(result, 1)
        if dim == 0 and inner.shape[0] == size:
            del result
            for leaf in leaves:
                if getrefcount(leaf) > _HELD_BY_LOOP:
                    runner.retire(leaf)
            return inner
    batch = inputs.read(plan.options, args, kwargs)
    piece = None
    if level.run.signal is None:
        piece = runner.finish(level, result)
        del result
        runner.retire_kept(leaves, batch.dims)
    return calls.result_of(
        plan, batch, steps.conclude(plan, batch, batch, None, level, piece, before)
    )


def _count_in_loop() -> int:
    for leaf in [object()]:
        count = getrefcount(leaf)
    return count


_HELD_BY_LOOP = _count_in_loop()
