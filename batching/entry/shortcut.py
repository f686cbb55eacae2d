"""The commonest call, without a Batch or a Piece: dense tensors over dim 0, outside any transform.

On small tensors those two would cost more than the work. The run is the ordinary one, and whatever
it meets beyond a single mapped result is handed to the scheduler.
"""

from sys import getrefcount
from typing import Any

from torch import Tensor, strided

from batching.core.internals import native
from batching.core.internals.native import attach, depth, detach, saved_tensor_hooks
from batching.core.internals.tensors import version
from batching.core.levels import state
from batching.core.values import inputs
from batching.rules.dispatch.loader import load
from batching.schedule import calls, runner, steps
from batching.schedule.arguments import Changes
from batching.schedule.plan import Plan


@native.never_compiled
def call(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    load()
    is_observed = state.events is not None or state.only_loops or saved_tensor_hooks(False)
    if kwargs or not plan.is_plain or depth() or is_observed:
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
    if not size:
        return calls.call(plan, args, kwargs)
    level = runner.new_level(plan, size)
    run = level.run
    run.inputs = args
    result = runner.call(plan, level, plan.options.func, leaves)
    if type(result) is Tensor and not (run.signal or run.updates or run.when_done):
        inner, dim = detach(result, 1)
        if dim == 0 and inner.shape[0] == size:
            del result
            for leaf in leaves:
                if getrefcount(leaf) > _HELD_BY_LOOP and not run.keeps_examples:
                    runner.retire(leaf)
            return inner
    held = [result]
    del result
    batch = inputs.read(plan.options, args, kwargs)
    outcome = runner.conclude(level, held, leaves, batch.dims)
    results = steps.Schedule(plan, batch).resume(level, outcome, Changes(list(args), before))
    return calls.result_of(plan, batch, results)


def _count_in_loop() -> int:
    for leaf in [object()]:
        count = getrefcount(leaf)
    return count


_HELD_BY_LOOP = _count_in_loop()
