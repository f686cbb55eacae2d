"""Tensors as an operator would get them, for code that goes around the modes."""

from collections.abc import Sequence

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from batching.core.internals import modes


def as_seen(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Cut down to the rows of a branch, or replaced by what stands in for them."""
    if not (modes.count() and tensors and has_torch_function(tensors)):
        return list(tensors)
    receiver = _Receiver()
    handle_torch_function(_hand_over, (), receiver, *tensors)
    return receiver.tensors


class _Receiver:
    """A result would be taken for a view or for a new tensor, so they come back this way."""

    tensors: list[Tensor]


def _hand_over(receiver: _Receiver, *tensors: Tensor) -> None:
    if modes.count():
        handle_torch_function(_hand_over, (), receiver, *tensors)
    else:
        receiver.tensors = list(tensors)
