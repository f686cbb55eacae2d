"""Running code under a TorchFunctionMode, and rewriting the tensors that a mode sees."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from batching.core.internals import native

T = TypeVar("T")

_C: Any = torch._C

count: Callable[[], int] = _C._len_torch_function_stack
push: Callable[[torch.overrides.TorchFunctionMode], None] = _C._push_on_torch_function_stack
_get_state, _set_state = _C._get_torch_function_state, _C._set_torch_function_state


def pop_to(height: int) -> None:
    while count() > height:
        _C._pop_torch_function_stack()


def call_under(
    mode: torch.overrides.TorchFunctionMode, function: Callable[..., T], *args: Any
) -> T:
    """Like `with mode:`, but Ctrl-C cannot leave the mode behind."""
    height, enabled = count(), _get_state()
    try:
        try:
            push(mode)
            return function(*args)
        finally:
            pop_to(height)
    except KeyboardInterrupt:
        # It may have landed in `pop_to`, or between `__enter__` and the block of a `with`.
        _set_state(enabled)
        pop_to(height)
        raise


class Mode(torch.overrides.TorchFunctionMode):
    """A mode that can hand a call to the one below it without the cost of a second dispatch."""

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Deal with a call, usually by way of `self.proceed`."""
        raise NotImplementedError

    def proceed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    @native.never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self.handle(func, args, kwargs or {})


def call_over(mode: Mode, function: Callable[..., T], *args: Any) -> T:
    """Like `call_under`, but takes the place of the top mode if that is a `Mode`.

    That one then sees only what `mode` passes to `proceed`, which may be any Python function.
    """
    height = count()
    below = _C._get_function_stack_at(height - 1) if height else None
    if not isinstance(below, Mode):
        vars(mode).pop("proceed", None)
        return call_under(mode, function, *args)
    mode.proceed = below.handle  # type: ignore[method-assign]
    try:
        pop_to(height - 1)
        return call_under(mode, function, *args)
    finally:
        if count() < height:
            push(below)


class _Overrides(ModuleType):
    """`torch.overrides`, with a `has_torch_function` that overlooks our modes while one is open.

    PyTorch's attention layers ask it before their fused path, whose results differ from the other
    path's at masked positions. Anywhere else the attribute is PyTorch's own function, which is what
    TorchScript and the compiler expect to find.
    """

    @property
    def has_torch_function(self) -> Callable[[Sequence[object]], bool]:
        is_ours = (isinstance(_C._get_function_stack_at(n), Mode) for n in range(count()))
        hides = count() and all(is_ours) and not torch.compiler.is_compiling()
        return _has_overrides if hides else vars(self)["has_torch_function"]

    @has_torch_function.setter
    def has_torch_function(self, function: Callable[[Sequence[object]], bool]) -> None:
        vars(self)["has_torch_function"] = function


def _has_overrides(values: Sequence[object]) -> bool:
    # A higher-order operator asks too, about arguments that include its function. We must see it.
    if not all(value is None or isinstance(value, Tensor) for value in values):
        return bool(_C._has_torch_function(values))
    stack = [_C._pop_torch_function_stack() for _ in range(count())]
    try:
        return bool(_C._has_torch_function(values))
    finally:
        for mode in reversed(stack):
            push(mode)


def hide_from_layers() -> None:
    torch.overrides.__class__ = _Overrides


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
