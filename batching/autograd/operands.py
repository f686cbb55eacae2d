"""Tensors as an operator would get them, for code that goes around the modes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from batching.core import levels
from batching.core.internals import modes, native
from batching.core.needs import Need


def as_seen(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Cut down to the rows of a branch, or replaced by what stands in for them."""
    if not (modes.count() and tensors and has_torch_function(tensors)):
        return list(tensors)
    receiver = _Receiver()
    handle_torch_function(_hand_over, (), receiver, *tensors)
    return receiver.tensors


def any_needs_grad(values: Sequence[object]) -> bool:
    """As in the loop, where a parameter that a gradient function leaves out requires grad too."""
    if any(isinstance(x, Tensor) and native.needs_grad(x) for x in values):
        return True
    level = levels.state.top if torch.is_grad_enabled() else None
    while level is not None:
        if level.run.omits_graph:
            cause = "a Function or a checkpoint asks whether its inputs need a gradient"
            cure = "Freeze the parameters that `parameters` leaves out."
            levels.retry(cause, cure, Need.WHOLE_GRAPH, level=level)
        level = level.parent
    return False


class _Receiver:
    """A result would be taken for a view or for a new tensor, so they come back this way."""

    tensors: list[Tensor]


def _hand_over(receiver: _Receiver, *tensors: Tensor) -> None:
    if modes.count():
        handle_torch_function(_hand_over, (), receiver, *tensors)
    else:
        receiver.tensors = list(tensors)
