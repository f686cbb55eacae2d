"""`vmap`: options in, mapped function out."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypedDict, TypeVar, overload

import torch
from torch.compiler import is_compiling

from batching import rejoin
from batching.core import objects, pickles
from batching.core.errors import name_of
from batching.core.options import Options
from batching.core.values.inputs import Batch
from batching.entry import shortcut, tracing
from batching.schedule.plan import COMPILED_FROM, Plan

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
R = TypeVar("R")

Randomness = Literal["error", "same", "different"]
Fallback = Literal["warn", "error", "allow"]
Ragged = Literal["error", "pad", "list"]
Reduce = Literal["sum", "mean", "max", "min"]

_DECORATOR: Any = object()


def _is_small_nest(options: Options, batch: Batch) -> bool:
    """Whether it is `vmap(vmap(f))` on arguments that cannot hold enough examples for a kernel."""
    count, func = batch.size, options.func
    if options.compile is True or type(func) is not Mapped or batch.kwargs:
        return False
    if not all(type(x) is torch.Tensor and not x.is_nested for x in batch.leaves):
        return False
    longest = max((n for x in batch.leaves for n in x.shape), default=1)
    while type(func) is Mapped and (inner := func.__batching_plan__.options).compile is not True:
        count, func = count * (inner.batch_size or longest), inner.func
    return count < COMPILED_FROM["auto"] and not _may_map(func)


def _compiled(plan: Plan, batch: Batch) -> Any:
    if _is_small_nest(plan.options, batch):
        return NotImplemented
    from batching.compiler import entry  # most programs never need it

    return entry.call(plan, batch)


def _may_map(func: Any) -> bool:
    """Whether it is a mapped function, or has one or `vmap` at hand."""
    if type(func) is not types.FunctionType:
        return type(func) is Mapped
    found = [func.__globals__.get(name) for name in func.__code__.co_names]
    found += [objects.get(cell, None) for cell in func.__closure__ or ()]
    if "vmap" in func.__code__.co_names:
        found += [vars(x).get("vmap") for x in found if type(x) is types.ModuleType]
    return any(x is vmap or type(x) is Mapped for x in found)


class Mapped:
    """A function of a batch. It binds as a method and pickles, like the function it wraps."""

    def __init__(self, options: Options) -> None:
        self.__batching_plan__ = Plan(options, rejoin.interpreted, _compiled)
        if not is_compiling():
            functools.update_wrapper(self, options.func, updated=())
            if options.compile == "auto" and _may_map(options.func):
                self.__batching_plan__.compiled_from = 1  # the inner examples count too

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        # Looking at `func` ties the compiled frame to it. Else one mapped function that breaks the
        # graph would keep all later ones from being compiled.
        if is_compiling() and callable(self.__batching_plan__.options.func):
            return tracing.call(self.__batching_plan__, args, kwargs)
        return shortcut.call(self.__batching_plan__, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        options = self.__batching_plan__.options
        if not options.is_method:
            self.__set_name__(owner, "")
        return (
            types.MethodType(self, instance) if options.is_method and instance is not None else self
        )

    def __set_name__(self, owner: type | None, name: str) -> None:
        options = self.__batching_plan__.options
        if isinstance(options.func, Mapped):
            options.func.__set_name__(owner, name)
            options.is_method = options.func.__batching_plan__.options.is_method
        else:
            options.is_method = isinstance(options.func, types.FunctionType)

    def __reduce__(self) -> Any:
        options = self.__batching_plan__.options
        arguments = {name: getattr(options, name) for name in inspect.signature(vmap).parameters}
        return pickles.name_taken(self) or pickles.made_by(vmap, arguments)

    def __repr__(self) -> str:
        return f"<{self.__batching_plan__.options.name}>"


def plan_of(caller: str, mapped: Any, args: tuple[Any, ...] = ()) -> tuple[Plan, tuple[Any, ...]]:
    """The plan of a mapped function, and the arguments with a method's `self` put first."""
    if isinstance(mapped, types.MethodType):
        mapped, args = mapped.__func__, (mapped.__self__, *args)
    plan = getattr(mapped, "__batching_plan__", None)
    if plan is None:
        raise TypeError(
            f"{caller}: {name_of(mapped)} is not a mapped function of this package. Pass what "
            f"batching.vmap returns, as in {caller}(vmap(f), ...)."
        )
    return plan, args


class _Keywords(TypedDict, total=False):
    chunk_size: int | Literal["auto"] | None
    kwarg_dims: int | Mapping[str, Any] | None
    batch_size: int | None
    fallback: Fallback
    ragged: Ragged
    reduce: Reduce | None
    max_memory: int | str | None
    progress: bool
    axis_name: str | None
    compile: bool | Literal["auto"]


@overload
def vmap(
    func: Callable[P, R],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    **options: "Unpack[_Keywords]",
) -> Callable[P, R]: ...


@overload
def vmap(
    *,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    **options: "Unpack[_Keywords]",
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


@pickles.public  # type: ignore[misc]
def vmap(
    func: Callable[..., Any] = _DECORATOR,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | Literal["auto"] | None = None,
    kwarg_dims: int | Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    fallback: Fallback = "warn",
    ragged: Ragged = "error",
    reduce: Reduce | None = None,
    max_memory: int | str | None = None,
    progress: bool = False,
    axis_name: str | None = None,
    compile: bool | Literal["auto"] = "auto",
) -> Any:
    """Turn a function of one example into a function of a batch.

    `vmap(f)(xs)` equals `torch.stack([f(x) for x in xs])`. Use it as `vmap(f)`, `@vmap` or
    `@vmap(in_dims=...)`. The function may run more than once, and does not run once per example.

    Args:
        func: A function or module. It takes and returns tensors, or containers of them.
        in_dims: The dim that holds the examples, or None for a value that they share. Give one int
            for all positional arguments, or a tuple with an entry for each. An entry may be a
            container that matches the argument's.
        out_dims: Where the examples go in the outputs, in the same form. None returns once an
            output that does not depend on the example.
        randomness: Whether draws are an "error", the "same" for all examples, or "different".
        chunk_size: How many examples run at once: a number, "auto", or None for all.
        kwarg_dims: Maps keyword arguments: an int for all, or a dict by name. The rest are shared.
        batch_size: The number of examples, for a map with no mapped argument.
        fallback: Whether to "warn", raise an "error" or "allow" it when something has to be looped.
        ragged: Whether outputs whose shapes differ are an "error", get zeros to "pad" them, or come
            back as a "list".
        reduce: Fold the examples with "sum", "mean", "max" or "min" instead of stacking them.
        max_memory: The limit for "auto" chunks and their output: bytes, or text such as "2 GiB".
        progress: Show a tqdm bar that advances with each chunk.
        axis_name: A name for `psum` and the other collectives to refer to.
        compile: Whether to make one kernel of the whole function. "auto" does where it pays: for
            small examples with branches or long loops, from 1,000 on. True does at any size, or
            raises an error that says why it cannot.

    >>> import torch
    >>> from batching import vmap
    >>> @vmap(in_dims=(0, None))
    ... def total_above(values, floor):
    ...     kept = values[values > floor]
    ...     return kept.sum() if len(kept) > 1 else -floor
    >>> total_above(torch.tensor([[1.0, 2.0, 3.0], [0.0, 0.0, 5.0]]), torch.tensor(1.0))
    tensor([ 5., -1.])
    """

    def decorate(func: Callable[..., Any]) -> Mapped:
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
            compile=compile,
        )
        options.check()
        return Mapped(options)

    return decorate if func is _DECORATOR else decorate(func)


vars(vmap)["__batching_makes_maps__"] = True
