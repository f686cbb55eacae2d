"""The operations of a program. Each takes the machine, the user's frame, and its operands.

One that asks the examples a question may be started again, so it asks before it changes anything.
"""

import builtins
import inspect
import operator
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from batching.core.annotations import AnyFunction
from batching.core.internals import native
from batching.rejoin.interpreter import calls, direct, natives, objects, prelude, substitutes
from batching.rejoin.interpreter.iteration import COLLECTIONS, SEQUENCES, Generator, Span
from batching.rejoin.interpreter.objects import ATOMS
from batching.rejoin.numbers import readings
from batching.rejoin.numbers.number import DTYPES, Number, concrete, kind_of, stacked
from batching.rejoin.syntax.program import At, Mark

if TYPE_CHECKING:
    from batching.rejoin.interpreter.machine import Machine

OPERATIONS: dict[str, Callable[..., Any]] = {}

_PLAIN = {*ATOMS, tuple, list, dict, set}
_VIEWS: Any = type({}.values()), type({}.items())


def operation(function: Callable[..., Any]) -> Callable[..., Any]:
    OPERATIONS[function.__name__] = function
    return function


def _throw(error: BaseException) -> NoReturn:
    raise error


def _throw_from(error: BaseException, cause: BaseException | None) -> NoReturn:
    raise error from cause


def _method(value: object, name: str) -> types.FunctionType | None:
    """A special method of the value's class, if the user has written it."""
    method = getattr(type(value), name, None)
    return method if calls.is_users(method) else None


@operation
def apply(machine: "Machine", at: At, function: AnyFunction, *values: Any) -> Any:
    has_tensor = False
    for value in values:
        if (kind := type(value)) is Tensor or kind is torch.nn.Parameter:
            has_tensor = True
        elif kind not in _PLAIN:
            return natives.call(machine, at, function, values, {}, True)
    if has_tensor and function in direct.OPERATORS:
        result = direct.call(machine, at, function, values, {})
        if result is not None:
            return result
    return machine.heap.adopt([at(function, *values)])


@operation
def update(machine: "Machine", at: At, function: AnyFunction, target: object, value: object) -> Any:
    """An augmented assignment."""
    if type(target) not in ATOMS and not isinstance(target, Tensor):
        name = f"__{function.__name__}__"
        if method := _method(target, name):
            return calls.call(machine, at, method, (target, value), {})
        if hasattr(target, name):
            if hasattr(type(value), "__next__"):
                return calls.call(machine, at, prelude.update, (function, target, value), {})
            machine.heap.change(target, value)
    return apply(machine, at, function, target, value)


@operation
def negate(machine: "Machine", at: At, value: object) -> Any:
    if value is True or value is False:
        return not value
    if (number := readings.read(machine, value, bool)) is None:
        return apply(machine, at, operator.not_, value)
    machine.has_numbers = True
    return number ^ True  # type: ignore[operator]


@operation
def identical(machine: "Machine", at: At, left: object, right: object) -> bool:
    if left is right or right is Mark.EXHAUSTED or right is None:
        return left is right
    if Number in (type(left), type(right)) and kind_of(left) is kind_of(right):
        return at(concrete, left) is at(concrete, right)
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        places = machine.aliases.places_of(left)
        if places and places is machine.aliases.places_of(right):
            at(machine.keep_apart, places)
    return False


@operation
def contains(machine: "Machine", at: At, item: Any, items: Any) -> Any:
    if hasattr(type(items), "__next__"):
        return calls.call(machine, at, prelude.contains, (items, item), {})
    if type(item) is Number and type(items) in (tuple, list) and all(map(kind_of, items)):
        return sum(item is other or item == other for other in items) > 0
    if isinstance(item, Tensor):  # a container looks for the very object first
        at(machine.as_key, item)
    return apply(machine, at, operator.contains, items, item)


@operation
def make_tuple(machine: "Machine", at: At, *values: Any) -> tuple[Any, ...]:
    return values


@operation
def make_slice(machine: "Machine", at: At, *values: Any) -> slice:
    return slice(*values)


@operation
def pick(machine: "Machine", at: At, values: Any, index: int) -> Any:
    return values[index]


@operation
def append(machine: "Machine", at: At, items: list[Any], item: object) -> None:
    machine.heap.change(items)
    items.append(item)


@operation
def unpack(machine: "Machine", at: At, items: object, count: int, star: int | None) -> Any:
    if hasattr(type(items), "__next__") or type(items) is Span:
        most = count + 1 if star is None else None
        return calls.call(machine, at, prelude.unpack, (_unpack, items, most, count, star), {})
    values = items if type(items) is tuple else apply(machine, at, tuple, items)
    if star is None and len(values) == count:
        return values
    return machine.heap.adopt([at(_unpack, values, count, star)])


def _unpack(values: Any, count: int, star: int | None) -> tuple[Any, ...]:
    if len(values) < count - (star is not None):
        least = count if star is None else f"at least {count - 1}"
        raise ValueError(f"not enough values to unpack (expected {least}, got {len(values)})")
    if star is None and len(values) > count:
        raise ValueError(f"too many values to unpack (expected {count})")
    if star is None:
        return tuple(values)
    end = len(values) - (count - star - 1)
    return *values[:star], list(values[star:end]), *values[end:]


@operation
def load_global(machine: "Machine", at: At, namespace: dict[str, Any], name: str) -> Any:
    if name in namespace:
        return namespace[name]
    if name in vars(builtins):
        return vars(builtins)[name]
    at(_throw, NameError(f"name {name!r} is not defined", name=name))


@operation
def load_checked(machine: "Machine", at: At, value: object, name: str) -> Any:
    if value is Mark.UNBOUND:
        at(_throw, UnboundLocalError(f"the variable {name!r} has no value yet"))
    return value


@operation
def load_import(machine: "Machine", at: At, module: Any, name: str) -> Any:
    found = getattr(module, name, sys.modules.get(f"{module.__name__}.{name}", Mark.UNBOUND))
    if found is Mark.UNBOUND:
        at(_throw, ImportError(f"cannot import name {name!r} from {module.__name__!r}"))
    return found


@operation
def make_cell(machine: "Machine", at: At, value: object) -> types.CellType:
    return machine.heap.add(types.CellType() if value is Mark.UNBOUND else types.CellType(value))


@operation
def load_cell(machine: "Machine", at: At, cell: types.CellType, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        pass
    return load_checked(machine, at, Mark.UNBOUND, name)


@operation
def store_cell(machine: "Machine", at: At, cell: types.CellType, value: object) -> None:
    at(machine.heap.change, cell, value, True)
    objects.fill(cell, value)


@operation
def load_attribute(machine: "Machine", at: At, owner: Any, name: str) -> Any:
    if type(owner) not in _PLAIN:
        found = getattr(type(owner), name, None)
        getter = found.fget if type(found) is property else None
        # A `__getattr__` would have to catch the property's AttributeError.
        if calls.is_users(getter) and not hasattr(type(owner), "__getattr__"):
            return calls.call(machine, at, getter, (owner,), {})
        if hasattr(found, "__get__") and not callable(found) and type(found) is not property:
            machine.heap.expose_one(owner)  # it may keep what it computes
    return at(getattr, owner, name)


@operation
def store_attribute(machine: "Machine", at: At, owner: Any, name: str, value: Any) -> Any:
    found = getattr(type(owner), name, None)
    if method := _method(owner, "__setattr__"):
        return calls.call(machine, at, method, (owner, name, value), {})
    if type(found) is property and calls.is_users(found.fset):
        return calls.call(machine, at, found.fset, (owner, value), {})
    if not (isinstance(owner, Tensor) and inspect.isdatadescriptor(found)):
        at(machine.heap.change, owner, value, True)
    if isinstance(owner, torch.nn.Module):
        return natives.call(machine, at, setattr, (owner, name, value), {})
    return at(setattr, owner, name, value)


@operation
def load_item(machine: "Machine", at: At, owner: Any, key: Any) -> Any:
    kind = type(owner)
    if kind is Tensor:
        view = direct.view(machine, at, owner, key)
        return at(operator.getitem, owner, key) if view is None else view
    if type(key) is int and (kind is list or kind is tuple):
        return at(operator.getitem, owner, key)
    if kind in (list, tuple) and type(key) in (Number, Tensor):
        if (found := _look_up(machine, owner, key)) is not None:
            return found
    elif isinstance(owner, dict):
        key = at(machine.as_key, key)
        if hasattr(kind, "__missing__") and key not in owner:
            machine.heap.change(owner)
    if kind not in _PLAIN and (method := _method(owner, "__getitem__")):
        return calls.call(machine, at, method, (owner, key), {})
    if isinstance(owner, (Tensor, torch.nn.Module)):
        return at(operator.getitem, owner, key)
    return apply(machine, at, operator.getitem, owner, key if kind in _PLAIN else concrete(key))


def _look_up(machine: "Machine", table: Any, key: object) -> Number | None:
    """`table[key]` without parting the examples, where the table holds numbers of one kind."""
    index, kinds = readings.read(machine, key), set(map(kind_of, table))
    if index is None or index.kind is float or len(kinds) != 1 or None in kinds:
        return None
    if any(x.narrowing is not machine for x in table if type(x) is Number):
        return None
    with native.without_modes(), native.without_transforms():
        rows = index.values().long()
        if not -len(table) <= rows.min() <= rows.max() < len(table):
            return None
        if Number in map(type, table):
            data = stacked(table, machine).gather(1, (rows % len(table))[:, None])[:, 0]
        else:
            data = torch.tensor(table, dtype=DTYPES[type(table[0])], device="cpu")[rows]
    machine.has_numbers = True
    return Number(data, machine)


@operation
def store_item(machine: "Machine", at: At, owner: object, key: object, value: object) -> Any:
    if isinstance(owner, Tensor):
        return at(operator.setitem, owner, key, value)
    if method := _method(owner, "__setitem__"):
        return calls.call(machine, at, method, (owner, key, value), {})
    if type(key) is slice and hasattr(type(value), "__next__"):
        return calls.call(machine, at, prelude.store_all, (owner, key, value), {})
    key = at(machine.as_key if isinstance(owner, dict) else concrete, key)
    at(machine.heap.change, owner, value, True)
    if type(owner) in _PLAIN:
        return at(operator.setitem, owner, key, value)
    value = value if isinstance(owner, objects.CONTAINERS) else at(concrete, value)
    return natives.call(machine, at, operator.setitem, (owner, key, value), {}, True)


@operation
def call(
    machine: "Machine", at: At, function: AnyFunction, names: tuple[str, ...], *values: Any
) -> Any:
    if not names:
        return calls.call(machine, at, function, values, {})
    count = len(values) - len(names)
    return calls.call(machine, at, function, values[:count], dict(zip(names, values[count:])))


@operation
def call_spread(
    machine: "Machine", at: At, function: Any, args: Any, names: Any, *values: Any
) -> Any:
    kwargs: dict[str, Any] = {}
    for name, value in zip(names, values):
        kwargs = at(lambda more: dict(**kwargs, **more), value if name is None else {name: value})  # noqa: B023
    return calls.call(machine, at, function, args, kwargs)


@operation
def call_bare(
    machine: "Machine", at: At, function: AnyFunction, kind: Any, is_cell: bool, *first: Any
) -> Any:
    """A call without arguments, in a method. It may be that of `super`."""
    if function is not super:
        return calls.call(machine, at, function, (), {})
    return at(super, kind.cell_contents, *(x.cell_contents if is_cell else x for x in first))


@operation
def make_function(
    machine: "Machine",
    at: At,
    code: types.CodeType,
    namespace: dict[str, Any],
    defaults: Any,
    keyword_defaults: Any,
    *cells: types.CellType,
) -> types.FunctionType:
    function = types.FunctionType(code, namespace, None, defaults or None, cells)
    function.__kwdefaults__ = keyword_defaults or None
    return machine.heap.add(function)


@operation
def make_generator(machine: "Machine", at: At, function: AnyFunction, items: object) -> Any:
    program = natives.program_of(function.__code__, function.__globals__)
    if isinstance(program, str):
        at(machine.give_up, f"a generator expression {program}", "Use a list comprehension.")
    return calls.start(machine, at, program, function, (items,), {})  # type: ignore[arg-type]


@operation
def iterate(machine: "Machine", at: At, items: object) -> Any:
    """What a loop reads: a sequence, or an iterator."""
    kind = type(items)
    if kind in SEQUENCES or kind is Span or kind is Generator:
        return items
    if method := _method(items, "__iter__"):
        return calls.call(machine, at, method, (items,), {})
    if isinstance(items, _VIEWS):
        with_keys = isinstance(items, _VIEWS[1])
        return calls.call(machine, at, prelude.entries, (items.mapping, with_keys), {})
    if isinstance(items, (tuple, *COLLECTIONS)):
        return at(tuple, items)
    return natives.call(machine, at, iter, (items,), {})


@operation
def fetch(machine: "Machine", at: At, items: Any, index: Any) -> Any:
    kind = type(items)
    if kind in SEQUENCES:
        index = at(concrete, index) if type(index) is Number else index
        return items[index] if index < len(items) else Mark.EXHAUSTED
    if kind is Span:
        return at(items.item, index)
    if kind is Generator:
        return items.resumed()
    if method := _method(items, "__next__"):
        return calls.call(machine, at, prelude.step, (method, items, Mark.EXHAUSTED), {})
    return machine.streams.fetch(at, items)


@operation
def suspend(machine: "Machine", at: At, generator: Generator, item: object, label: Any) -> Any:
    generator.suspend(label, machine.stack[-1].group.registers)
    return item


@operation
def throw(machine: "Machine", at: At, error: BaseException) -> NoReturn:
    at(_throw, error)
    raise AssertionError


@operation
def raise_from(machine: "Machine", at: At, error: Any, cause: Any) -> None:
    at(_throw_from, error, cause)


# They register themselves with `calls`.
del substitutes
