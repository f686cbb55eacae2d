"""TorchScript inside a map or a Jacobian.

Its executor specialises a graph to the first tensors that it meets, and a mapped tensor says that
it needs no gradient. An optimised graph also drops tangents. So we run an unoptimised copy, and
leave the executor as it was.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from batching.autograd import functions
from batching.autograd.operands import as_seen
from batching.core import levels
from batching.core.internals import native, patches, torchscript


def _is_inside() -> bool:
    return (levels.state.top is not None or functions.state.in_jacobian) and native.depth() > 0


@native.never_compiled
def _call(script: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    level = levels.state.top
    while level is not None:
        stand_in = level.run.stand_in
        if stand_in and any(stand_in(x) is not x for x in torchscript.trainable(script)):
            cause = "a TorchScript module hides its parameters from each example's gradient"
            levels.refuse(cause, "Use the module that it was made from.", level=level)
        level = level.parent
    given = [
        as_seen([x])[0] if isinstance(x, Tensor) else x
        for x in torchscript.in_order(script, args, kwargs)
    ]
    return torchscript.call_unoptimised(script, given)


patches.divert_scripts(_call, _is_inside)
