"""The built-in functions that meet mapped numbers, iterators or their caller's frame."""

import functools
import math
import operator
from collections import deque
from collections.abc import Callable
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from batching.core.annotations import AnyFunction
from batching.core.internals import native
from batching.rejoin.interpreter import calls, direct, prelude
from batching.rejoin.interpreter.calls import SUBSTITUTES
from batching.rejoin.interpreter.iteration import LAYERS, SEQUENCES, Span
from batching.rejoin.numbers import arithmetic, readings
from batching.rejoin.numbers.number import Number, concrete, kind_of
from batching.rejoin.syntax.program import At

if TYPE_CHECKING:
    from batching.rejoin.interpreter.machine import Machine

Substitute = Callable[..., Any]


def _for(*functions: object) -> Callable[[Substitute], Substitute]:
    """The substitute gets the function that it stands for as its first argument."""

    def register(substitute: Substitute) -> Substitute:
        SUBSTITUTES.update({each: functools.partial(substitute, each) for each in functions})
        return substitute

    return register


def _is_mapped(value: object) -> bool:
    return type(value) is Number or (isinstance(value, Tensor) and native.is_mapped(value))


def _is_fixed(items: object) -> bool:
    """Whether its items cannot change while it is read."""
    return type(items) in (tuple, range, str) or isinstance(items, (Tensor, *LAYERS))


def _as_number(machine: "Machine", value: object, kind: type | None) -> object:
    if (number := readings.read(machine, value, kind)) is None:
        return value
    machine.has_numbers = True
    return number


@_for(bool, int, float)
def _convert(kind: type, machine: "Machine", at: At, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or not _is_mapped(args[0]):
        return NotImplemented
    number = at(_as_number, machine, args[0], kind)
    return at(kind, number) if isinstance(number, Tensor) else number


@_for(*(x for x in vars(math).values() if callable(x) and not isinstance(x, type)), round, pow)
def _mathematics(
    function: AnyFunction, machine: "Machine", at: At, *args: Any, **kwargs: Any
) -> Any:
    if args and hasattr(type(args[0]), "__next__"):
        return calls.call(machine, at, prelude.drained, (function, *args), kwargs)
    if function is math.prod:
        return calls.call(machine, at, prelude.prod, args, kwargs)
    if function is math.fsum and args and not kwargs and type(args[0]) in SEQUENCES:
        function, args = (lambda *terms: math.fsum(terms)), tuple(args[0])
    elif function not in (round, pow):
        args = tuple(_as_number(machine, x, None) for x in args)
    if Number not in map(type, args) or not all(map(kind_of, args)):
        return NotImplemented
    function = functools.partial(function, **concrete(kwargs)) if kwargs else function
    return at(arithmetic.compute, function, *args)


@_for(min, max)
def _extreme(function: AnyFunction, machine: "Machine", at: At, *args: Any, **kwargs: Any) -> Any:
    items = args[0] if len(args) == 1 else args
    if not args or not kwargs.keys() <= ({"key", "default"} if len(args) == 1 else {"key"}):
        return NotImplemented
    if type(items) in (tuple, list) and not kwargs:
        if not any(map(_is_mapped, items)) and all(map(kind_of, items)):
            return at(function, items)
        if len(kinds := set(map(kind_of, items))) == 1 and None not in kinds:
            return functools.reduce(functools.partial(_better, function), items)
    beats = operator.lt if function is min else operator.gt
    return calls.call(machine, at, prelude.extreme, (function, beats, items), kwargs)


def _better(function: AnyFunction, *pair: Any) -> Any:
    return arithmetic.compute(function, *pair) if Number in map(type, pair) else function(pair)


@_for(range)
def _range(_: Any, machine: "Machine", at: At, *args: Any) -> Any:
    bounds = [_as_number(machine, x, None) for x in args]
    if Number not in map(type, bounds) or not {*map(kind_of, bounds)} <= {int, bool}:
        return at(range, *args)
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    return Span(start, stop, at(range, 0, 0, step).step) if len(bounds) <= 3 else NotImplemented


@_for(type)
def _type(_: Any, machine: "Machine", at: At, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1:
        return NotImplemented
    return args[0].__class__ if type(args[0]) in (Number, Span) else type(args[0])


@_for(id)
def _id(_: Any, machine: "Machine", at: At, value: object) -> int:
    return id(at(machine.as_key, value) if isinstance(value, Tensor) else value)


@_for(abs, operator.lt, operator.gt)
def _operator(function: AnyFunction, machine: "Machine", at: At, *args: Any) -> Any:
    result = direct.call(machine, at, function, args, {})
    return at(function, *args) if result is None else result


@_for(len, isinstance, issubclass, callable, hasattr, divmod, super)
def _read(function: AnyFunction, machine: "Machine", at: At, *args: Any, **kwargs: Any) -> Any:
    return at(function, *args, **kwargs)


@_for(locals, globals, vars, dir, eval, exec)
def _inspect(function: AnyFunction, machine: "Machine", at: At, *args: Any, **kwargs: Any) -> Any:
    if len(args) > (function in (eval, exec)):
        return NotImplemented
    at(machine.give_up, f"the function looks at its frame with {function.__name__}", "")


@_for(list, tuple, set, frozenset, dict, deque, sorted)
def _collect(function: AnyFunction, machine: "Machine", at: At, *args: Any, **kwargs: Any) -> Any:
    if args and (hasattr(type(args[0]), "__next__") or type(args[0]) is Span):
        return calls.call(machine, at, prelude.drained, (function, *args), kwargs)
    if function is sorted and hasattr(kwargs.get("key"), "__code__"):
        return calls.call(machine, at, prelude.sorted_, args, kwargs)
    if function in (list, tuple) and len(args) == 1 and type(args[0]) in SEQUENCES:
        return machine.heap.adopt([function(args[0])])
    return NotImplemented


@_for(zip, enumerate, reversed, iter)
def _iterator(function: AnyFunction, machine: "Machine", at: At, *args: Any, **kwargs: Any) -> Any:
    sources = args if function is zip else args[:1]
    if all(map(_is_fixed, sources)) and not any(map(_is_mapped, args[len(sources) :])):
        return NotImplemented
    if function is iter and hasattr(type(args[0]), "__next__"):
        return args[0]
    if function is reversed and type(args[0]) is Span and args[0].step == 1:
        return calls.call(
            machine, at, prelude.iter_, (Span(args[0].stop - 1, args[0].start - 1, -1),), {}
        )
    is_odd = (function is reversed and type(args[0]) is not list) or (
        function is iter and len(args) > 1
    )
    if is_odd or not all(hasattr(x, "__iter__") for x in sources):
        return NotImplemented
    return _interpret(function, machine, at, *args, **kwargs)


@_for(any, all, sum, map, filter, next, functools.reduce)
def _interpret(function: AnyFunction, machine: "Machine", at: At, *args: Any, **kwargs: Any) -> Any:
    if function is next and not (args and hasattr(type(args[0]), "__next__")):
        return NotImplemented
    if (
        function is next
        and type(args[0]) is GeneratorType
        and not machine.streams.is_shared(args[0])
    ):
        return NotImplemented  # its StopIteration may have a value
    if function is sum and args and type(args[0]) in SEQUENCES:
        return machine.heap.adopt([at(sum, *args, **kwargs)])
    return calls.call(machine, at, getattr(prelude, f"{function.__name__}_"), args, kwargs)
