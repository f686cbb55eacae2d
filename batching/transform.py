"""`vmap`: options in, mapped function out."""

import functools
import sys
import types
from typing import Any, Literal, ParamSpec

from torch.compiler import is_compiling

from batching.core.options import Options
from batching.schedule import calls, tracing
from batching.schedule.plan import Plan

P = ParamSpec("P")

Randomness = Literal["error", "same", "different"]
Fallback = Literal["warn", "error", "allow"]
Ragged = Literal["error", "pad", "list"]
Reduce = Literal["sum", "mean", "max", "min"]

_DECORATOR: Any = object()


class Mapped:
    """A function of a batch. It binds as a method and pickles, like the function it wraps."""

    def __init__(self, options: Options) -> None:
        self.__batching_plan__ = Plan(options)
        if not is_compiling():
            functools.update_wrapper(self, options.func, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return tracing.call(self.__batching_plan__, args, kwargs)
        return calls.call(self.__batching_plan__, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not hasattr(self.__batching_plan__.options.func, "__get__"):
            return self
        return types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        # As a decorator, we hold the name under which pickle would look for the function.
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (type(self), (self.__batching_plan__.options,))

    def __repr__(self) -> str:
        return f"<{self.__batching_plan__.options.name}>"


def vmap(
    func: Any = _DECORATOR,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | Literal["auto"] | None = None,
    kwarg_dims: Any = None,
    batch_size: int | None = None,
    fallback: Fallback = "warn",
    ragged: Ragged = "error",
    reduce: Reduce | None = None,
    max_memory: int | str | None = None,
    progress: bool = False,
    axis_name: str | None = None,
) -> Any:
    """Turn a function of one example into a function of a batch."""

    def decorate(func: Any) -> Mapped:
        options = Options(
            func,
            in_dims,
            out_dims,
            randomness,
            chunk_size,
            kwarg_dims,
            batch_size,
            fallback,
            ragged,
            reduce,
            max_memory,
            progress,
            axis_name,
        )
        options.check()
        return Mapped(options)

    return decorate if func is _DECORATOR else decorate(func)
