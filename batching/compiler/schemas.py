"""The arguments of an operator by their names, for staging and for a second run's draws."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.compiler.lowerings.draws import DRAWS, Source
from batching.core.annotations import Args, Kwargs
from batching.core.internals import dispatcher, tensors
from batching.core.internals.dispatcher import Op


@functools.cache
def _parameters(op: Op) -> tuple[list[str], dict[str, Any]]:
    """The names of the positional ones, and each one's default."""
    listed = dispatcher.schema(op).arguments
    return [x.name for x in listed if not x.kwarg_only], {x.name: x.default_value for x in listed}


def bind(op: Op, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    names, defaults = _parameters(op)
    return {**defaults, **dict(zip(names, args)), **kwargs}


def call(op: Op, given: dict[str, Any], function: Callable[..., Any] | None = None) -> Any:
    """The operator, or a function with its signature."""
    names, defaults = _parameters(op)
    keywords = {key: x for key, x in given.items() if key not in names and x is not defaults[key]}
    return (function or op)(*[given[name] for name in names if name in given], **keywords)


@functools.cache
def is_composite(op: Op) -> bool:
    kinds = dispatcher.COMPOSITE, "CPU", "CompositeExplicitAutograd"
    found = [dispatcher.is_dispatched(op) and dispatcher.has_kernel(op.name(), x) for x in kinds]
    return found == [True, False, False]


def is_view(op: Op) -> bool:
    """Some give views, although their schemas hide that from autograd."""
    return op.is_view or dispatcher.base_name(op).startswith("unsafe_split")


def written(op: Op) -> list[str]:
    listed = dispatcher.schema(op).arguments
    return [x.name for x in listed if x.alias_info is not None and x.alias_info.is_write]


@functools.cache
def functional(op: Op) -> Op | None:
    """The overload that returns what this one writes in place, or into `out`."""

    def signature(each: Op) -> list[str]:
        return [f"{x.type} {x.name}" for x in dispatcher.schema(each).arguments if x.name != "out"]

    name = dispatcher.base_name(op)
    name = name.replace("__i", "__") if name.endswith("__") else name.rstrip("_")
    packet: Any = getattr(torch.ops.aten, name, None)
    others = [getattr(packet, x) for x in packet.overloads()] if packet else []
    return next((x for x in others if signature(x) == signature(op) and not written(x)), None)


def try_draw(op: Op, given: dict[str, Any]) -> Tensor:
    """A result like that of a random operator, which leaves every generator as it was."""
    if "generator" in given:
        return call(op, {**given, "generator": torch.Generator()})  # type: ignore[no-any-return]
    # To rewind the default generator repeats the draws that other threads have made meanwhile.
    if (seeded := _with_generator(op)) is not None:
        return call(op, given, functools.partial(seeded, generator=torch.Generator()))  # type: ignore[no-any-return]
    state = torch.default_generator.get_state()
    try:
        return call(op, given)  # type: ignore[no-any-return]
    finally:
        torch.default_generator.set_state(state)


@functools.cache
def _with_generator(op: Op) -> Op | None:
    def signature(each: Op) -> set[str]:
        return {f"{x.type} {x.name}" for x in dispatcher.schema(each).arguments}

    wanted = {*signature(op), "Optional[Generator] generator"}
    forms = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((x for x in forms if signature(x) == wanted), None)


def draw(name: str, source: Source, like: Tensor, given: dict[str, Any]) -> Tensor:
    wanted = {key: x for key, x in given.items() if key != "generator"}
    return DRAWS[name](source, like, **wanted).to(like.dtype)


def is_generator(value: object, generator: torch.Generator | None) -> bool:
    """The dispatcher hands on a new object for the same generator."""
    is_one = isinstance(value, torch.Generator) and generator is not None
    return is_one and tensors.identity(value) == tensors.identity(generator)  # type: ignore[arg-type]
