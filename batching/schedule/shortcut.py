"""The commonest call, without a Batch or a Piece: dense tensors over dim 0, outside any transform.

On small tensors those two would cost more than the work. The run is the ordinary direct one, and
whatever it meets beyond a single mapped result is handed to the ordinary steps.
"""

from sys import getrefcount
from typing import Any

from torch import Tensor, strided
from torch.utils.hooks import RemovableHandle

from batching.core import inputs, native
from batching.core.levels import Signal, state
from batching.core.native import attach, depth, detach
from batching.rules.loader import load
from batching.schedule import calls, foresight, runner, steps
from batching.schedule.plan import Plan


@native.never_compiled
def call(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    load()
    if plan.hooks_made != RemovableHandle.next_id:
        foresight.look(plan, args)
    if kwargs or not plan.is_plain or depth() or state.events is not None or state.only_loops:
        return calls.call(plan, args, kwargs)
    size, leaves, before = 0, [], []
    try:
        for arg in args:
            if type(arg) is not Tensor or arg.layout is not strided:
                break
            found = arg.shape[0]
            if not found or (size and found != size):
                break
            size = found
            before.append(arg._version)
            leaves.append(attach(arg, 0, 1))
    except (IndexError, RuntimeError):  # a scalar, a nested tensor, or one from inference mode
        pass
    if not size or len(leaves) != len(args):
        return calls.call(plan, args, kwargs)
    level = runner.Run(plan, size)
    level.inputs = args
    try:
        result = runner.call_at(level, plan.options.func, leaves)
    except (Signal, Exception) as error:
        if not runner.is_signal(error, plan, level):
            raise
    if level.signal is None and type(result) is Tensor and not level.updates:
        inner, dim = detach(result, 1)
        if dim == 0 and inner.shape[0] == size:
            del result
            for leaf in leaves:
                if getrefcount(leaf) > _HELD_BY_LOOP:
                    runner.retire(leaf)
            return inner
    batch = inputs.read(plan.options, args, kwargs)
    piece = None
    if level.signal is None:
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
