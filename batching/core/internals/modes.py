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


class Mode(torch.overrides.TorchFunctionMode):
    """A mode that can hand a call to the one below it without the cost of a second dispatch."""

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Deal with a call, usually by way of `self.proceed`."""
        raise NotImplementedError

    def proceed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.handle(func, args, kwargs or {})


def call_over(mode: Mode, function: Callable[..., T], *args: Any) -> T:
    """Like `call_under`, but takes the place of the top mode if that is a `Mode`.

    That one then sees only what `mode` passes to `proceed`, which may be any Python function.
    """
    C: Any = torch._C
    height = C._len_torch_function_stack()
    below = C._get_function_stack_at(height - 1) if height else None
    if not isinstance(below, Mode):
        vars(mode).pop("proceed", None)
        return call_under(mode, function, *args)
    mode.proceed = below.handle  # type: ignore[method-assign]
    try:
        C._pop_torch_function_stack()
        return call_under(mode, function, *args)
    finally:
        if C._len_torch_function_stack() < height:
            C._push_on_torch_function_stack(below)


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
