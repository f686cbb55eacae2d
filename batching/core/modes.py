"""Running code under a TorchFunctionMode, and rewriting the tensors that a mode sees."""

from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_HANDED_ON = ("__torch_function__", "handle_torch_function")


def call_under(
    mode: torch.overrides.TorchFunctionMode, function: Callable[..., T], *args: Any
) -> T:
    """Like `with mode:`, but Ctrl-C cannot leave the mode behind."""
    C: Any = torch._C
    height, enabled = C._len_torch_function_stack(), C._get_torch_function_state()
    try:
        with mode:
            return function(*args)
    finally:
        # In Python 3.14 it can land between `__enter__` and the block of any `with` inside.
        C._set_torch_function_state(enabled)
        while C._len_torch_function_stack() > height:
            C._pop_torch_function_stack()


def caller(frame: FrameType) -> FrameType:
    """From a mode's frame, the frame that made the call, past any other modes."""
    while frame.f_back is not None and (
        frame.f_code.co_name in _HANDED_ON or frame.f_code.co_name == "<genexpr>"
    ):
        frame = frame.f_back
    return frame


def substitute(replace: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The arguments of a torch function with each tensor replaced, also in lists and slices."""
    if isinstance(value, Tensor):
        return replace(value)
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([substitute(replace, inner) for inner in value])
    if kind is dict:
        return {key: substitute(replace, inner) for key, inner in value.items()}
    if kind is slice:
        return slice(*substitute(replace, (value.start, value.stop, value.step)))
    if isinstance(value, tuple) and any(isinstance(inner, Tensor) for inner in value):
        items = [substitute(replace, inner) for inner in value]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    return value
