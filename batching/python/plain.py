"""Plain values: those on which a pure function of Python's runs none of the user's code."""

import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from batching.core import objects
from batching.core.annotations import AnyFunction
from batching.python import classes
from batching.python.classes import lookup
from batching.python.machine import Machine
from batching.python.syntax.program import At
from batching.python.values import ATOMS, TENSORS, Generator, Number, Span, Uncovered

VIEWS: dict[type, str] = {
    type(getattr(kind(), name)()): name
    for kind in (dict, OrderedDict)
    for name in ("keys", "values", "items")
}
_HOLDERS = {tuple, list, deque, set, frozenset, dict, OrderedDict, *VIEWS}


def replaced(machine: Machine, value: Any, replace: Callable[[Number], Any]) -> Any:
    """A plain value with its Numbers replaced, in copies of the containers that hold any."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is Number:
        return replace(value)
    if kind is Span or kind is slice:
        bounds = replaced(machine, (value.start, value.stop, value.step), replace)
        is_span = kind is Span and Number in map(type, bounds)
        return value if is_span else (range if kind is Span else slice)(*bounds)
    if kind in _HOLDERS:
        check_order(machine, value)
        items = tuple(value.items() if isinstance(value, dict) else value)
        if ATOMS.issuperset(map(type, items)):
            return value
        found = [replaced(machine, item, replace) for item in items]
        if objects.are_identical(found, items):
            return value
        if kind in (tuple, list, dict):
            return kind(found)
    elif kind is not Generator and kind not in TENSORS and classes.is_inert(value):
        return value
    raise Uncovered


def settled(machine: Machine, value: Any) -> Any:
    """The plain value on which the examples agree. Those that differ part, and start again."""
    return value if type(value) in ATOMS else replaced(machine, value, machine.value_of)


def numbers_in(machine: Machine, value: Any) -> list[Number]:
    """Those in a value that is otherwise plain."""
    found: dict[int, Number] = {}
    replaced(machine, value, lambda number: found.setdefault(id(number), number))
    return list(found.values())


def pure(machine: Machine, at: At, function: AnyFunction, /, *args: Any, **kwargs: Any) -> Any:
    """The model of a function that only reads its arguments, and returns none that can change."""
    if not (numbers := numbers_in(machine, (args, tuple(kwargs.values())))):
        return machine.heap.adopt([at(function, *args, **kwargs)])
    if not kwargs and {Number, bool, int, float}.issuperset(map(type, args)):
        return machine.compute(at, function, args)

    def with_values(*values: Any) -> Any:
        table = dict(zip(map(id, numbers), values))
        given, named = replaced(machine, (args, kwargs), lambda number: table[id(number)])
        return function(*given, **named)

    return machine.compute(at, with_values, tuple(numbers))


def as_key(machine: Machine, key: Any) -> Any:
    """What a dict or a set can look up natively."""
    kind = type(key)
    if kind in ATOMS:
        return key
    if kind in TENSORS:
        machine.identify(key)
        return key
    compares = lookup(kind, "__hash__"), lookup(kind, "__eq__")
    if kind is not Span and compares == (tuple.__hash__, tuple.__eq__):
        items = [as_key(machine, item) for item in tuple.__iter__(key)]
        if objects.are_identical(items, tuple(tuple.__iter__(key))):
            return key
        if kind is tuple or not kind.__dictoffset__:
            return tuple.__new__(kind, items)
    elif compares == (object.__hash__, object.__eq__) or compares[0] is None:
        pin(machine, key)
        return key
    elif kind is types.MethodType:
        pin(machine, key.__self__)
        return key
    value = settled(machine, key)
    if kind is Number and value != value:
        machine.decline("a NaN is a key, which only the very same object would match")
    return value


def pin(machine: Machine, value: object) -> None:
    """From now on, no copy takes the place of this object."""
    if id(value) in machine.heap.made:
        machine.heap.pinned.add(id(value))


def as_index(machine: Machine, at: At, index: Any) -> Any:
    """An index, a count or a slice as Python's own sequences take it."""
    if type(index) is slice:
        return slice(*(as_index(machine, at, x) for x in (index.start, index.stop, index.step)))
    return settled(machine, as_int(machine, at, index))


def as_int(machine: Machine, at: At, value: Any) -> Any:
    """`__index__` of a tensor. Anything else stays as it is."""
    if type(value) not in TENSORS:
        return value
    dtype = machine.call_torch(at, getattr, (value, "dtype"), {})
    if dtype.is_floating_point or dtype.is_complex:
        raise Uncovered
    return machine.as_number(at, value, int)


def check_order(machine: Machine, items: object) -> None:
    """Call before the order of a container's items shows."""
    if id(items) in machine.heap.scrambled and len(items) > 1:  # type: ignore[arg-type]
        machine.decline("the order of a set shows after a branch has changed it", "Sort it.")
