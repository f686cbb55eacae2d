"""The operations of a program. Each takes the machine, the user's frame, and its operands.

One that asks the examples a question may be started again, so it asks before it changes anything.
"""

import builtins
import importlib.util
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from batching.core import objects
from batching.core.annotations import AnyFunction
from batching.core.objects import MISSING
from batching.python import attributes, calls, classes, iteration, operators, prelude, protocols
from batching.python.machine import Machine
from batching.python.syntax.program import At, Mark
from batching.python.values import ATOMS, Uncovered, throw, type_of

Operation = Callable[..., Any]

OPERATIONS: dict[str, Operation] = {
    "apply": operators.apply,
    "update": operators.update,
    "test": operators.test,
    "branch": operators.branch,
    "negate": operators.negate,
    "identical": operators.identical,
    "contains": operators.contains,
    "load_item": operators.load_item,
    "iterate": iteration.iterate,
    "fetch": iteration.fetch,
    "call_for_loop": iteration.for_loop,
    "suspend": iteration.suspend,
    "finish": iteration.finish,
    "abort": iteration.abort,
    "returned": iteration.returned,
}


def _operation(function: Operation) -> Operation:
    OPERATIONS[function.__name__.lstrip("_")] = function
    return function


@_operation
def make_tuple(machine: Machine, at: At, *values: Any) -> tuple[Any, ...]:
    return values


@_operation
def concatenate(machine: Machine, at: At, *parts: tuple[Any, ...]) -> tuple[Any, ...]:
    return sum(parts, ())


@_operation
def make_list(machine: Machine, at: At, items: tuple[Any, ...]) -> list[Any]:
    return machine.heap.add(list(items))


@_operation
def make_dict(machine: Machine, at: At) -> dict[Any, Any]:
    return machine.heap.add({})


@_operation
def make_slice(machine: Machine, at: At, *values: Any) -> slice:
    return slice(*values)


@_operation
def merge(machine: Machine, at: At, target: Any, mapping: Any, are_keywords: bool) -> Any:
    if type(mapping) is not dict or not ATOMS.issuperset(map(type, (*mapping, *target))):
        return machine.call(at, prelude.merge, (target, mapping, are_keywords), {})
    if are_keywords and not target.keys().isdisjoint(mapping):
        machine.decline("a keyword is given twice")
    machine.heap.change(target)
    target.update(mapping)
    return None


@_operation
def pick(machine: Machine, at: At, values: Any, index: int) -> Any:
    return values[index]


@_operation
def append(machine: Machine, at: At, items: list[Any], item: object) -> None:
    machine.store(items, len(items), item)


@_operation
def unpack(machine: Machine, at: At, items: Any, count: int, star: int | None) -> Any:
    if type(items) is tuple and star is None and len(items) == count:
        return items
    if (values := iteration.items_now(machine, at, items)) is None:
        return machine.call(at, prelude.unpack, (classes.arrange, items, count, star), {})
    return machine.heap.adopt([at(classes.arrange, values, count, star)])


@_operation
def load_global(machine: Machine, at: At, namespace: dict[str, Any], name: str) -> Any:
    if type(namespace) is not dict:
        machine.decline("the function's globals are no plain dict")
    if name in namespace:
        return namespace[name]
    fallback = namespace.get("__builtins__", builtins)
    if name not in (fallback := fallback if type(fallback) is dict else vars(fallback)):
        at(throw, NameError(f"name {name!r} is not defined", name=name))
    return fallback[name]


@_operation
def store_global(
    machine: Machine, at: At, namespace: dict[str, Any], name: str, value: Any
) -> None:
    machine.store(namespace, name, value)


@_operation
def load_checked(machine: Machine, at: At, value: object, name: str) -> Any:
    if value is Mark.UNBOUND:
        at(throw, UnboundLocalError(f"the variable {name!r} has no value yet"))
    return value


@_operation
def make_cell(machine: Machine, at: At, value: object) -> types.CellType:
    return machine.heap.add(types.CellType() if value is Mark.UNBOUND else types.CellType(value))


@_operation
def load_cell(machine: Machine, at: At, cell: types.CellType, name: str, is_free: bool) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        pass
    kind = NameError if is_free else UnboundLocalError
    at(throw, kind(f"the variable {name!r} has no value yet"))


@_operation
def store_cell(machine: Machine, at: At, cell: types.CellType, value: object) -> None:
    machine.store(cell, None, MISSING if value is Mark.UNBOUND else value)


@_operation
def load_attribute(machine: Machine, at: At, owner: Any, name: str) -> Any:
    try:
        return attributes.load(machine, at, owner, name)
    except Uncovered:
        why = f"it reads {name} of a {type(owner).__name__}"
    return machine.call_unknown(at, getattr, (owner, name), {}, why)


@_operation
def store_attribute(machine: Machine, at: At, owner: Any, name: str, value: Any) -> Any:
    return attributes.store(machine, at, owner, name, value)


@_operation
def store_item(machine: Machine, at: At, owner: Any, key: Any, value: Any) -> Any:
    if type(owner) is dict and type(key) in ATOMS:
        return machine.store(owner, key, value)
    return machine.call(at, operator.setitem, (owner, key, value), {})


@_operation
def import_module(
    machine: Machine, at: At, namespace: dict[str, Any], name: str, names: Any, level: int
) -> Any:
    args = name, namespace, None, names, level
    full = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
    if (module := sys.modules.get(full)) is not None and all(x in vars(module) for x in names):
        return at(__import__, *args)
    return machine.call_unknown(at, lambda: __import__(*args), (), {}, f"it imports {full}")


@_operation
def load_import(machine: Machine, at: At, module: Any, name: str) -> Any:
    if (found := objects.get(vars(module), name)) is MISSING:
        if "__getattr__" not in vars(module) and not classes.defines(type(module), "__getattr__"):
            machine.decline(f"{name} cannot be imported")
        return machine.call(at, protocols.imported, (module, name), {})
    return found


@_operation
def call(machine: Machine, at: At, function: AnyFunction, names: Any, *values: Any) -> Any:
    if not names:
        return calls.call(machine, at, function, values, {})
    count = len(values) - len(names)
    return calls.call(machine, at, function, values[:count], dict(zip(names, values[count:])))


@_operation
def call_spread(machine: Machine, at: At, function: Any, args: Any, kwargs: Any) -> Any:
    if not {str}.issuperset(map(type, kwargs)):
        machine.decline("a keyword is no string")
    return calls.call(machine, at, function, args, kwargs.copy())


@_operation
def call_bare(
    machine: Machine, at: At, function: Any, kind: Any, is_cell: bool, *first: Any
) -> Any:
    """A call without arguments, in a method. It may be that of `super`."""
    if function is not super:
        return calls.call(machine, at, function, (), {})
    (owner,) = (x.cell_contents if is_cell else x for x in first)
    return calls.call(machine, at, super, (kind.cell_contents, owner), {})


@_operation
def make_function(
    machine: Machine,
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


@_operation
def make_generator(machine: Machine, at: At, function: types.FunctionType, source: Any) -> Any:
    if isinstance(program := calls.program_for(function), str):
        machine.decline(f"a generator expression {program}", "Use a list comprehension.")
    return calls.start(machine, at, program, function, (source,), {})


@_operation
def catches(machine: Machine, at: At, error: BaseException, kinds: Any) -> bool:
    if machine.is_unwinding and not isinstance(error, (Exception, GeneratorExit)):
        return False
    listed = kinds if type(kinds) is tuple else (kinds,)
    if not all(isinstance(x, type) and classes.is_subclass(x, BaseException) for x in listed):
        machine.decline("an `except` names something that is no class of exceptions")
    return any(classes.is_subclass(type(error), kind) for kind in listed)


@_operation
def instantiate(machine: Machine, at: At, error: Any) -> Any:
    if issubclass(type_of(error), type) and classes.is_subclass(error, BaseException):
        return machine.call(at, protocols.instance_of_error, (error,), {})
    return error


@_operation
def _throw(machine: Machine, at: At, *given: Any) -> None:
    if len(given) > 1 and machine.heap.is_apart and not machine.heap.is_private(given[0]):
        machine.decline("a branch gives a cause to an exception that was made before it")
    at(_raise, *given)


def _raise(*given: Any) -> NoReturn:
    try:
        if not given:
            raise
        if len(given) == 1:
            raise given[0]
        raise given[0] from given[1]
    finally:
        del given  # the traceback holds this frame
