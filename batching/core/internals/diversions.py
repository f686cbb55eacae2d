"""Our way into the few calls of PyTorch that refuse a transform before any mode sees them.

Each keeps its identity, so a reference that was taken before we were imported is diverted too.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function
from torch.autograd import function as function_module

from batching.core.internals import native

_APPLY = vars(Function)["apply"]


def divert(
    function: Any, other: Callable[..., Any], when: Callable[[], bool]
) -> Callable[..., Any]:
    """Send the calls of a Python function to `other` while `when()`. Returns the old function."""
    if "undiverted" not in vars(function):
        function.undiverted = types.FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        function.undiverted.__kwdefaults__ = function.__kwdefaults__
        function.__signature__ = inspect.signature(function)
    plain: Callable[..., Any] = function.undiverted
    code = plain.__code__

    @native.never_compiled
    def choose() -> Callable[..., Any]:
        return other if when() else plain

    def entry(*args: Any, _choose: Any, **kwargs: Any) -> Any:
        return _choose()(*args, **kwargs)

    def entry_with_closure(*args: Any, _choose: Any, **kwargs: Any) -> Any:
        if False:  # new code must have as many free variables as the old
            return plain
        return _choose()(*args, **kwargs)

    function.__kwdefaults__ = {"_choose": choose}
    # torch.compile goes by the file name to leave PyTorch's own frames alone.
    function.__code__ = (entry_with_closure if code.co_freevars else entry).__code__.replace(
        co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=code.co_firstlineno
    )
    return plain


def is_apply(function: object) -> bool:
    """Whether this is PyTorch's `apply`, bound to an autograd.Function."""
    owner = getattr(function, "__self__", None)
    return isinstance(owner, function_module.FunctionMeta) and function == _APPLY.__get__(
        None, owner
    )


def divert_apply(other: Callable[..., Any], when: Callable[[], bool]) -> Callable[..., Any]:
    """`divert` for `Function.apply`, which `other` gets with the class as its first argument.

    `when()` must imply that a transform is open. The result is for classes with `setup_context`.
    """
    if isinstance(_APPLY, classmethod):
        return divert(_APPLY.__func__, other, when)

    # From release 2.14 it is in C++, and calls two helpers for a class that has a `setup_context`.
    @native.never_compiled
    def unbound(forward: object, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs or {}

    @native.never_compiled
    def to_other(function: type[Function], args: Any, kwargs: Any) -> Any:
        return other(function, *args, **(kwargs or {}))

    helpers: Any = function_module
    bind = divert(helpers._bind_default_args, unbound, when)
    call = divert(helpers._call_custom_function_call, to_other, when)
    Function.setup_context = _SeemsDefined(when)  # type: ignore[method-assign, assignment]

    def plain(function: type[Function], /, *args: object, **kwargs: object) -> Any:
        return call(function, *bind(function.forward, args, kwargs))

    return plain


class _SeemsDefined:
    """What a Function inherits as its `setup_context`. While `when()`, it passes for its own."""

    def __init__(self, when: Callable[[], bool]) -> None:
        self.when = when
        self.undefined = Function.__base__.setup_context  # type: ignore[union-attr]
        self.defined = functools.partial(self.undefined)

    @native.never_compiled
    def __get__(self, instance: object, owner: type) -> Any:
        return self.defined if self.when() and not torch.compiler.is_compiling() else self.undefined
