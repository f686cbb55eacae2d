"""Reading and writing the state of Python objects, without running any of their code.

A *part* is what holds state: a list, a dict, a set, a deque, a cell, the slots of an object, or a
class. An object's attributes are in a dict, which is a part of its own.
"""

import enum
import functools
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")

CONTAINERS = (list, dict, set, deque)
TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
# These never change, hold no other object, and have no method that is written in Python.
ATOMS = frozenset(
    {bool, int, float, complex, str, bytes, range, type(None), type(...), type(NotImplemented)}
    | {torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, types.CodeType}
)


def by_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Remember the results for the latest classes."""
    return functools.lru_cache(512)(function)


class _Absence(enum.Enum):
    MISSING = enum.auto()


# What a slot holds when there is no such key, item or attribute.
MISSING: Any = _Absence.MISSING


class State(NamedTuple):
    keys: tuple[Any, ...]
    values: tuple[Any, ...]


def parts_of(value: object) -> list[Any]:
    kind: type = type(value)
    if kind is list or kind is dict or kind is types.CellType:
        return [value]
    parts = [value] if issubclass(kind, (*CONTAINERS, type)) or slots_of(kind) else []
    return parts if (found := attributes_of(value)) is None else [*parts, found]


def attributes_of(value: object) -> dict[str, Any] | None:
    if not type(value).__dictoffset__:
        return None
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


@by_class
def slots_of(kind: Any) -> tuple[Any, ...]:
    """The descriptors of the slots that classes written in Python have declared."""
    owners = (base for base in kind.__mro__ if "__slots__" in vars(base))
    found = (x for base in owners for x in vars(base).values())
    return tuple(x for x in found if type(x) is types.MemberDescriptorType)


@by_class
def base_of(kind: Any) -> Any:
    """The built-in class whose methods reach the items, whatever a subclass does with them."""
    bases = OrderedDict, *CONTAINERS, types.CellType, type, object
    return next(base for base in bases if issubclass(kind, base))


def get(part: Any, key: Any) -> Any:
    """One slot: by an index, a key, the name in a class, a slot's descriptor, or None in a cell."""
    if (base := base_of(type(part))) is list:
        return list.__getitem__(part, key) if key < list.__len__(part) else MISSING
    if base is dict or base is OrderedDict:
        return dict.get(part, key, MISSING)
    if base is type:
        return vars(part).get(key, MISSING)
    try:
        return part.cell_contents if key is None else key.__get__(part)
    except (ValueError, AttributeError):
        return MISSING


def put(part: Any, key: Any, value: Any) -> None:
    """In a list, a missing item ends the list, and a new one has to be the next."""
    if (base := base_of(type(part))) is list:
        if value is MISSING:
            list.__delitem__(part, slice(key, None))
        else:
            list.__setitem__(part, slice(key, key + 1), (value,))
    elif value is not MISSING:
        if base is type:
            type.__setattr__(part, key, value)
        elif base is object:
            key.__set__(part, value)
        elif base is types.CellType:
            part.cell_contents = value
        else:
            base.__setitem__(part, key, value)
    elif get(part, key) is not MISSING:
        if base is type:
            type.__delattr__(part, key)
        elif base is object:
            key.__delete__(part)
        elif base is types.CellType:
            del part.cell_contents
        else:
            base.__delitem__(part, key)


def read(part: Any) -> State:
    if (base := base_of(type(part))) is dict:
        return State(tuple(dict.keys(part)), tuple(dict.values(part)))
    if base is types.CellType:
        return State((None,), (get(part, None),))
    if base is type:
        return State(tuple(vars(part)), tuple(vars(part).values()))
    if base is object:
        slots = slots_of(type(part))
        return State(slots, tuple(get(part, slot) for slot in slots))
    items = tuple(base.__iter__(part))
    if base is OrderedDict:
        return State(items, tuple(dict.__getitem__(part, key) for key in items))
    return State(items, ()) if base is set else State((), items)


def write(part: Any, state: State) -> None:
    """Afterwards `read` gives this state, but for the order of a set."""
    if (base := base_of(type(part))) is set:
        set.intersection_update(part, state.keys)
        set.update(part, state.keys)
    elif base is list or base is deque:
        base.clear(part)
        base.extend(part, state.values)
    else:
        now = read(part).keys
        # As little as possible is taken out, since another thread may be reading it.
        if are_identical(now[: len(state.keys)], state.keys):
            surplus = now[len(state.keys) :]
        else:
            surplus = tuple({*now} - {*state.keys}) if base is type else now
        for key in surplus:
            put(part, key, MISSING)
        for key, value in zip(*state):
            if get(part, key) is not value:
                put(part, key, value)


def are_identical(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))
