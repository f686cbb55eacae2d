"""Running code under a TorchFunctionMode, and rewriting the tensors that a mode sees."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import native

T = TypeVar("T")

_C: Any = torch._C

count: Callable[[], int] = _C._len_torch_function_stack
push_mode: Callable[[TorchFunctionMode], None] = _C._push_on_torch_function_stack
pop_mode = _C._pop_torch_function_stack
_are_enabled: Callable[[], bool] = _C._is_torch_function_enabled


def is_alone(mode: TorchFunctionMode) -> bool:
    """Whether it is the only mode on the stack."""
    return count() == 1 and _C._get_function_stack_at(0) is mode


def remove(mode: TorchFunctionMode | None) -> None:
    """Take a mode off the stack if it is there, with any that were left above it."""
    while any(_C._get_function_stack_at(n) is mode for n in range(count())):
        pop_mode()


def recover(interrupt: KeyboardInterrupt, mode: TorchFunctionMode | None, enable: bool) -> None:
    """Remove a mode after Ctrl-C, which can land between a `with` and its block."""
    # PyTorch lifts a mode in a generator, which would put it back when the traceback is freed.
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_globals is vars(contextlib):
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()
    remove(mode)
    if enable:
        _C._set_torch_function_state(_C._TorchFunctionState.ENABLED)


@contextlib.contextmanager
def only_new_modes() -> Iterator[None]:
    """A context without the modes that are on the stack now, in which others can be entered."""
    stack, state = [pop_mode() for _ in range(count())], _C._get_torch_function_state()
    try:
        _C._set_torch_function_state(_C._TorchFunctionState.ENABLED)
        yield
    finally:
        _C._set_torch_function_state(state)
        for mode in reversed(stack):
            push_mode(mode)


def call_under(mode: TorchFunctionMode, function: Callable[..., T], *args: object) -> T:
    """Like `with mode:`, but Ctrl-C cannot leave the mode behind."""
    were_enabled = _are_enabled()
    try:
        try:
            push_mode(mode)
            result = function(*args)
            pop_mode()
            return result
        except BaseException:
            remove(mode)
            raise
    except KeyboardInterrupt as interrupt:
        recover(interrupt, mode, were_enabled)
        raise


class Mode(TorchFunctionMode):
    """A mode that can hand a call to the one below it without the cost of a second dispatch."""

    # The mode whose place this one has taken.
    below: "Mode | None" = None

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        """Deal with a call, usually by way of `self.proceed`."""
        raise NotImplementedError

    def proceed(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)

    @native.never_compiled
    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Args = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if types:
            args, kwargs = with_real_operands(types, args, kwargs)
        return self.handle(func, args, kwargs or {})


def with_real_operands(types: Any, args: Args, kwargs: Any) -> tuple[Args, Any]:
    """Let a class among the operands, which would come after the modes, replace its instances."""
    for kind in types:
        if hasattr(kind, "before_modes"):
            args, kwargs = kind.before_modes(args, kwargs)
    return args, kwargs


def call_over(mode: Mode, function: Callable[..., T], *args: object) -> T:
    """Like `call_under`, but takes the place of the top mode if that is a `Mode`.

    That one then sees only what `mode` passes to `proceed`, which may be any Python function.
    """
    height = count()
    below = _C._get_function_stack_at(height - 1) if height else None
    if not isinstance(below, Mode):
        vars(mode).pop("proceed", None)
        mode.below = None
        return call_under(mode, function, *args)
    mode.below = below
    mode.proceed = below.handle  # type: ignore[method-assign]
    try:
        pop_mode()
        return call_under(mode, function, *args)
    finally:
        if count() < height:
            push_mode(below)


def substitute(replace: Callable[[Tensor], object], value: Any) -> Any:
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
