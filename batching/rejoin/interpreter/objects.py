"""Reading and writing the whole state of a list, a dict or another Python object."""

import functools
import gc
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from batching.rejoin.numbers.number import Number
from batching.rejoin.syntax.program import Label, Mark

CONTAINERS = (list, dict, set, deque)
# These hold no object that a branch could change.
ATOMS = {
    *(bool, int, float, complex, str, bytes, range, slice, type(None), type(...), type),
    *(torch.Tensor, torch.nn.Parameter, torch.Size, torch.dtype, torch.device, Number),
    *(types.ModuleType, types.CodeType, Mark, Label),
}
_WRAPPERS: tuple[type, ...] = (
    *(tuple, types.MethodType, types.BuiltinMethodType, functools.partial),
    *(types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
)


class State(NamedTuple):
    keys: tuple[Any, ...]
    values: tuple[Any, ...]


def parts_of(value: object) -> list[Any]:
    """What has a state in an object: its items or slots, and its dict of attributes."""
    kind: type = type(value)
    if kind is list or kind is dict or kind is types.CellType:
        return [value]
    parts = [value] if isinstance(value, CONTAINERS) or _slots(kind) else []
    attributes = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
    return [*parts, attributes] if type(attributes) is dict else parts


@functools.lru_cache(512)
def _slots(kind: Any) -> list[Any]:
    owners = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [
        x for base in owners for x in vars(base).values() if type(x) is types.MemberDescriptorType
    ]


def _base(part: Any) -> Any:
    """The built-in class whose methods reach the items, whatever a subclass does with them."""
    return next(kind for kind in (OrderedDict, *CONTAINERS, object) if isinstance(part, kind))


def read(part: Any) -> State:
    if type(part) is list:
        return State((), tuple(part))
    if type(part) is dict:
        return State(tuple(part), tuple(part.values()))
    if type(part) is types.CellType:
        return State((), (_content(lambda: part.cell_contents),))
    if (base := _base(part)) is object:
        slots = _slots(part.__class__)
        return State((), tuple(_content(functools.partial(x.__get__, part)) for x in slots))
    items = tuple(base.__iter__(part))
    if issubclass(base, dict):
        return State(items, tuple(dict.__getitem__(part, key) for key in items))
    return State(items, ()) if base is set else State((), items)


def _content(get: Callable[[], object]) -> object:
    try:
        return get()
    except (ValueError, AttributeError):
        return Mark.UNBOUND


def write(part: Any, state: State) -> None:
    if type(part) is types.CellType:
        fill(part, state.values[0])
    elif (base := _base(part)) is object:
        for slot, value in zip(_slots(part.__class__), state.values):
            slot.__set__(part, value)
            if value is Mark.UNBOUND:
                slot.__delete__(part)
    elif base is dict and are_identical(tuple(base.keys(part)), state.keys):
        base.update(part, zip(*state))  # another thread may be reading it
    else:
        base.clear(part)
        if base is OrderedDict:
            for key, value in zip(*state):
                base.__setitem__(part, key, value)
        elif base is dict:
            base.update(part, zip(*state))
        else:
            base.update(part, state.keys) if base is set else base.extend(part, state.values)


def fill(cell: types.CellType, value: object) -> None:
    cell.cell_contents = value
    if value is Mark.UNBOUND:
        del cell.cell_contents


def are_identical(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    return len(one) == len(other) and all(a is b for a, b in zip(one, other))


def reachable(roots: Any, is_made: Callable[[int], bool]) -> Iterator[Any]:
    """The objects that the function made and that code could get to from these roots."""
    pending, seen = list(roots), set()
    while pending:
        value = pending.pop()
        if type(value) in ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if made := is_made(id(value)):
            yield value
        if type(value) is types.FunctionType:
            pending += [*(value.__closure__ or ()), *(value.__defaults__ or ())]
        elif made or isinstance(value, _WRAPPERS) or hasattr(type(value), "__next__"):
            pending += gc.get_referents(value)
