"""The rules that need no knowledge of the operator, tried when it has no kernel of its own."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs
from batching.core.errors import CannotRunAgain, FallbackError
from batching.core.internals import dispatcher, messages, native
from batching.core.internals.dispatcher import Op
from batching.core.internals.messages import Message
from batching.core.levels import Refusal, Retry
from batching.rules import arguments, registry
from batching.rules.generic import fallback, pointwise, table, twins

Way = Callable[[Op, Any, dict[str, Any]], Any]

# What PyTorch says when an operator's definition does something that no batch allows.
_CANNOT_BATCH = (Message.NO_MEMORY, Message.MEMORY_FORMAT, Message.CANNOT_BATCH)
_EXPLICIT_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


class _Running(threading.local):
    def __init__(self) -> None:
        self.ways: set[tuple[Way, Op, int]] = set()


_running = _Running()


def ways_for(op: Op) -> list[Way]:
    """The generic rules that may run an operator, best first."""
    ways: list[Way] = []
    composite = dispatcher.has_kernel(op.name(), dispatcher.COMPOSITE)
    if dispatcher.is_mutable(op) and (twin := twins.functional(op)) is not None:
        if pointwise.applies(twin) and not registry.has_out(op):
            ways.append(pointwise.run_in_place)
        ways.append(twins.run)
    if composite:
        # An in-place composite may spare the copy that its twin needs.
        ways.insert(0 if dispatcher.base_name(op).endswith("_") else len(ways), _composite)
        if not dispatcher.is_mutable(op) and not op.is_view:
            ways.append(_composite_all_mapped)
    if pointwise.applies(op):
        ways.append(pointwise.run)
    if op.namespace == "aten" and (
        torch.Tag.view_copy in op.tags or dispatcher.base_name(op).startswith("_foreach_")
    ):
        ways.append(_portable_definition)
    if op.namespace == "prims" and hasattr(op, "impl_aten"):
        ways.append(_as_aten)
    if op in table.defaults():
        ways.append(_from_table)
    return ways


def run(op: Op, ways: list[Way], args: Args, kwargs: Kwargs) -> Any:
    for way in ways:
        result = attempt(way, op, args, kwargs)
        if result is not NotImplemented:
            return result
    return fallback.run(op, args, kwargs)


def once(way: Way, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """NotImplemented if this way has led back to itself."""
    key, running = (way, op, native.depth()), _running.ways
    if key in running:
        return NotImplemented
    try:
        running.add(key)
        return way(op, args, kwargs)
    finally:
        running.discard(key)


def attempt(way: Way, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Like `once`, and NotImplemented too if this way cannot be taken with a batch."""
    # An operator that writes may have written a part by then.
    if dispatcher.is_mutable(op):
        return once(way, op, args, kwargs)
    try:
        return once(way, op, args, kwargs)
    except (Refusal, Retry) as signal:
        if isinstance(signal, Retry) and signal.need is None:
            raise
        if signal.level.run.signal is signal:
            signal.level.run.signal = None
    except CannotRunAgain:
        pass
    except RuntimeError as error:
        if isinstance(error, FallbackError) or messages.identify(error) not in _CANNOT_BATCH:
            raise
    return NotImplemented


def _composite(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return dispatcher.decompose(op, *args, **kwargs)


def _composite_all_mapped(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Temporaries are mostly made from the arguments, and can then take an example."""
    size = arguments.info_for(op, (*args, *kwargs.values()), native.depth()).batch_size
    shared = [isinstance(x, Tensor) and x.is_floating_point() for x in args]
    shared = [is_float and not arguments.is_mapped(x) for x, is_float in zip(args, shared)]
    if not any(shared) or any(x.layout != torch.strided for x in arguments.tensors_of(args)):
        return NotImplemented
    args = [arguments.as_mapped(x, size) if spread else x for x, spread in zip(args, shared)]
    return _composite(op, args, kwargs)


def _portable_definition(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """A view and a clone for `*_copy`; one operator for each tensor of a list for `_foreach_*`."""
    for key in _EXPLICIT_KEYS:
        if dispatcher.has_kernel(op.name(), key):
            return dispatcher.call_kernel(op, key, *args, **kwargs)
    return NotImplemented


def _as_aten(op: Any, args: Args, kwargs: Kwargs) -> Any:
    return op.impl_aten(*args, **kwargs)


def _from_table(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return table.defaults()[op](*args, **kwargs)
