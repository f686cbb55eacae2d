"""What a function has read from outside while it was staged, so that no kernel is ever stale.

Each read is a step from an object that an earlier step has given. Taking the steps again tells
whether the kernel still fits, and finds the tensors and the floats that it is to be run with. What
the function has not read, such as a log that grows, may change at will.
"""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.core import objects
from batching.core.internals import callers
from batching.core.objects import MISSING
from batching.python.classes import lookup


class Step(NamedTuple):
    parent: int
    read: Callable[[Any, Any], Any]
    key: Any
    # What matters of the value, and what that has to equal.
    view: Callable[[Any], Any]
    expected: Any

    @property
    def is_of_int(self) -> bool:
        return self.view is of_atom and self.expected[0] is int


class Reads:
    """Value 0 is the function with its arguments and keywords. Step n gives value n + 1."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        # The numbers of values: pairs that are one object, those that differ, and those of a kind.
        self.same: list[tuple[int, int]] = []
        self.distinct: list[int] = []
        self.floats: list[int] = []
        self.ints: list[int] = []
        # For each mapped leaf that the function has got to, its number and its place in the batch.
        self.mapped: list[tuple[int, int]] = []
        # The objects that are known by their ids.
        self.kept: list[object] = []

    def again(self, call: object, leaves: Any) -> list[Any] | int:
        """The values, or else the number of the first that no longer fits, or -1."""
        values = [call]
        for parent, read, key, view, expected in self.steps:
            if view(value := read(values[parent], key)) != expected:
                return len(values)
            values.append(value)
        if len({id(values[n]) for n in self.distinct}) < len(self.distinct):
            return -1
        if self.same and any(values[n] is not values[m] for n, m in self.same):
            return -1
        return -1 if any(values[n] is not leaves[m] for n, m in self.mapped) else values

    @contextlib.contextmanager
    def restored(self, values: list[Any]) -> Iterator[None]:
        """For a while, put back in each slot what it had when these values were read."""
        undo: list[tuple[Any, objects.State]] = []
        try:
            for (parent, read, key, _, _), value in zip(self.steps, values[1:]):
                owner = values[parent]
                if read is entries and not isinstance(owner, (tuple, frozenset)):
                    if not objects.are_identical(entries(owner, None), value):
                        undo.append((owner, objects.read(owner)))
                        objects.write(owner, _state(owner, value))
                elif (read is slot or read is attribute) and read(owner, key) is not value:
                    part, key = (owner, key) if read is slot else _place_of(owner, key)
                    undo.append((part, objects.read(part)))
                    objects.put(part, key, value)
            yield
        finally:
            for part, state in reversed(undo):
                objects.write(part, state)


# The ways to read.

slot = objects.get


def itself(value: Any, _: object) -> Any:
    return value


def given(_: object, value: Any) -> Any:
    return value


def asked(_: object, call: tuple[Any, ...]) -> Any:
    return call[0](*call[1:])


def entries(container: Any, _: object) -> tuple[Any, ...]:
    """The items, or a dict's keys and then its values."""
    if isinstance(container, (tuple, frozenset)):
        return tuple((tuple if isinstance(container, tuple) else frozenset).__iter__(container))  # type: ignore[arg-type]
    keys, values = objects.read(container)
    return keys + values


def _state(container: object, items: tuple[Any, ...]) -> objects.State:
    keys = (
        len(items) // 2 if isinstance(container, dict) else len(items) * isinstance(container, set)
    )
    return objects.State(items[:keys], items[keys:])


def _place_of(owner: Any, name: str) -> tuple[Any, Any]:
    found = lookup(kind := type(owner), name)
    if type(found) is types.MemberDescriptorType and found in objects.slots_of(kind):
        return owner, found
    own = objects.attributes_of(owner) or {}
    if name not in own and isinstance(owner, torch.nn.Module):
        return next((x for x in callers.registries(own) if name in x), own), name
    return own, name


def attribute(owner: Any, name: str) -> Any:
    """What an instance itself has under a name."""
    return objects.get(*_place_of(owner, name))


def inherited(kind: type, name: str) -> tuple[Any, ...]:
    """What each of the bases has under a name."""
    return tuple([found[name] for base in kind.__mro__ if name in (found := base.__dict__)])


def of_tensors(_: object, name: str) -> Any:
    return _OF_TENSORS.get(name)


_OF_TENSORS = vars(Tensor)


def forwards(module: torch.nn.Module, _: object) -> bool:
    return callers.only_forwards(module)


# What matters of a value.


def exactly(value: Any) -> Any:
    """The text of a float tells -0.0 from 0.0, and finds a NaN again."""
    return type(value), repr(value) if isinstance(value, (float, complex, range)) else value


def of_atom(value: Any) -> Any:
    return exactly(value) if isinstance(value, ATOMS) else MISSING


ATOMS = int, float, complex, str, bytes, range, torch.Size, torch.device


def of_int(value: Any) -> bool:
    return type(value) is int and abs(value) < 2**63


def of_tensor(value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.is_cpu or value.layout is not torch.strided:
        return MISSING
    if value.is_nested or value.is_neg():
        return MISSING
    return type(value), value.dtype, value.shape, value.stride(), value.requires_grad, value.is_leaf


def of_function(value: Any) -> Any:
    if type(value) is not types.FunctionType:
        return MISSING
    return (
        id(value.__code__),
        id(value.__globals__),
        not (value.__defaults__ or value.__kwdefaults__),
    )


def of_array(value: Any) -> Any:
    """One of NumPy's."""
    is_array = type(value).__module__ == "numpy" and hasattr(value, "tobytes")
    return (type(value), value.dtype, value.shape, value.tobytes()) if is_array else MISSING


def methods_of(kind: type) -> list[Any]:
    """The special ones, which are found without a read of their names."""
    return [x for name, x in kind.__dict__.items() if name[-2:] == "__" and callable(x)]
