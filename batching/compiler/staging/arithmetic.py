"""The primitives and the guards of `python/numbers.py`, in the IR."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from batching.compiler.arrays import Emitter
from batching.compiler.ir.elementary import FUNCTIONS
from batching.compiler.ir.values import (
    BOOL,
    DOUBLE,
    EXACT,
    INT,
    Value,
    constant,
    is_nan,
    make,
    select,
)
from batching.compiler.lowerings import pointwise
from batching.compiler.lowerings.kinds import names
from batching.compiler.staging.state import State
from batching.python import numbers, prelude
from batching.python.numbers import Entry, Guard
from batching.python.syntax.program import At
from batching.python.values import TENSORS, Number, kind_of

_TYPES = {bool: BOOL, int: INT, float: DOUBLE}
_ANGLES = {math.radians: math.pi / 180, math.degrees: 180 / math.pi}
_MOST_SORTED = 32


def _modulo(a: Value, b: Value) -> Value:
    rest = pointwise.remainder(a, b)
    return select(rest.eq(0), make("copysign", rest, b), rest) if a.type.is_float else rest


def _as_ints(compare: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: compare(a.to(INT), b.to(INT)) if a.type is BOOL else compare(a, b)


_less = _as_ints(operator.lt)
_PRIMITIVES: dict[str, Callable[..., Value]] = {
    **{x: getattr(operator, x) for x in names("add sub mul truediv neg abs lt le gt ge")},
    "lshift": operator.lshift,
    "rshift": operator.rshift,
    "eq": Value.eq,
    "ne": Value.ne,
    "same": lambda x: x,
    "not": operator.invert,
    "invert": operator.invert,
    "floordiv": pointwise.floor_divide,
    "mod": _modulo,
    "min": lambda a, b: select(_less(b, a), b, a),
    "max": lambda a, b: select(_less(a, b), b, a),
    "isnan": is_nan,
    "isinf": lambda x: abs(x).eq(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
}


def _fitting(e: Emitter, op: str, a: Value, b: Value) -> Value:
    e.guard(~make(f"{op}_overflows", a, b))
    return make(op, a, b)


def _apply(machine: State, entry: Entry, args: Sequence[Value]) -> Value:
    e, name, last = machine.emitter, entry.primitive, args[-1]
    if Guard.FITS in entry.guards and last.type is INT:
        if name in ("add", "sub", "mul"):
            return _fitting(e, name, *args)
        if name == "pow" and last.is_constant:
            return pointwise.whole_power(
                args[0], max(last.detail, 0), lambda a, b: _fitting(e, "mul", a, b)
            )
        if name == "pow":
            return _power(e, *args)
        if name == "lshift":
            e.guard(((args[0] << last) >> last).eq(args[0]))
        else:
            e.guard(args[0].ne(INT.limits[0]))
    if name in _PRIMITIVES:
        return _PRIMITIVES[name](*args)
    return make(name, *args, detail=EXACT if name in FUNCTIONS else None)


def _power(e: Emitter, x: Value, n: Value) -> Value:
    result = one = constant(1, INT)
    for bit in reversed(range(6)):
        result = _fitting(
            e, "mul", _fitting(e, "mul", result, result), select((n & (1 << bit)).ne(0), x, one)
        )
    return result


def _square(x: Value) -> tuple[Value, Value]:
    """The rounded square, and what rounding has lost (Dekker, 1971)."""
    scaled = x * (2.0**27 + 1)
    low = x - (high := scaled - (scaled - x))
    return x * x, (high * high - x * x + high * low * 2.0) + low * low


def _hypot(e: Emitter, a: Value, b: Value) -> Value:
    """Python's own rounds correctly except very near a tie, where the example leaves."""
    large, small, found = select(a < b, b, a), select(a < b, a, b), make("hypot", a, b)
    (first, lost), (second, more), (total, less) = map(_square, (large, small, found))
    rest = (first - total + second) + (lost + more - less)
    gap = found - make("nextafter", found, constant(0.0, DOUBLE))
    e.guard((found < 1e150) & ((found > 1e-140) | found.eq(0)))
    e.guard(abs(rest) <= found * gap * (1 - 1e-6))
    return found


def compute(machine: State, at: At, function: Any, values: Sequence[Any]) -> Any:
    """An example for which a guard fails leaves."""
    if (entry := numbers.entry_for(function, list(map(kind_of, values)))) is None:
        return _without_entry(machine, at, function, values)
    e, guards, given = machine.emitter, entry.guards, list(map(machine.lift, values))
    for value in given if Guard.EXACT in guards else ():
        if value.type is INT:
            e.guard((value <= 2**53) & (value >= -(2**53)))
    args = [value.to(_TYPES[entry.operands]) for value in given]
    if Guard.DIVISOR in guards:
        e.guard(args[-1].ne(0))
    if Guard.COUNT in guards:
        e.guard((args[-1] >= 0) & (args[-1] <= 62))
    result = _apply(machine, entry, args)
    if Guard.FINITE in guards:
        e.guard(abs(result) < math.inf)
    return machine.number(e.convert(result, torch.int64) if entry.result is int else result)


def _without_entry(machine: State, at: At, function: Any, values: Sequence[Any]) -> Any:
    if function is divmod:
        return tuple([compute(machine, at, x, values) for x in (operator.floordiv, operator.mod)])
    kinds, e = list(map(kind_of, values)), machine.emitter
    if function in _ANGLES and len(values) == 1:
        return compute(machine, at, operator.mul, (values[0], _ANGLES[function]))
    if function is math.hypot and len(values) == 2:
        return machine.number(_hypot(e, *(abs(machine.lift(x).to(DOUBLE)) for x in values)))
    if function is math.isqrt and kinds == [int]:
        e.guard(((n := machine.lift(values[0])) >= 0) & (n < 2**52))
        return machine.number(make("sqrt", n.to(DOUBLE)).to(INT))
    if function is math.gcd and kinds == [int] * 2:
        return machine.call_back(_common_divisor, *values)
    if function is pow and kinds == [int] * 3:
        e.guard((machine.lift(values[1]) >= 0) & (machine.lift(values[2]) > 0))
        return machine.call_back(_modular_power, *values)
    if function is numbers.total and {*map(kind_of, values[1:])} <= {float}:
        return (
            _total(machine, [machine.lift(x).to(DOUBLE) for x in values])
            if values[1:]
            else values[0]
        )
    return at(function, *[machine.value_of(x) if type(x) is Number else x for x in values])


def _common_divisor(a: int, b: int) -> int:
    """This and the next are interpreted."""
    while b:
        a, b = b, a % b
    return abs(a)


def _modular_power(base: int, exponent: int, modulus: int) -> int:
    result, base = 1 % modulus, base % modulus
    while exponent:
        if exponent & 1:
            result = result * base % modulus
        base, exponent = base * base % modulus, exponent >> 1
    return result


def _order(machine: State, at: At, ranks: Any, reverse: Any) -> Any:
    """What a sort needs. An item's place is the number of those that come before it."""
    are_tensors = all(type(x) in TENSORS and not machine.array(x).shape for x in ranks)
    if are_tensors and len({x.dtype for x in ranks}) == 1:
        ranks = [machine.as_number(at, x, None) for x in ranks]
    is_plain = {*map(kind_of, ranks)} in ({int}, {float}) and type(reverse) is bool
    if not is_plain or Number not in map(type, ranks) or len(ranks) > _MOST_SORTED:
        return NotImplemented
    values, zero = list(map(machine.lift, ranks)), constant(0, INT)
    machine.ledger.size += len(values) ** 2
    places = [zero] * len(values)
    for value in values:
        machine.emitter.guard(value.eq(value))
    for (m, a), (n, b) in itertools.combinations(enumerate(values), 2):
        swaps = a < b if reverse else b < a
        places[m], places[n] = places[m] + swaps.to(INT), places[n] + (~swaps).to(INT)

    def item_at(place: int) -> Any:
        found = zero
        for n, own in enumerate(places):
            found = select(own.eq(place), n, found)
        return machine.number(found)

    return tuple(map(item_at, range(len(places))))


MODELS = {prelude.order: _order}


def _total(machine: State, terms: list[Value]) -> Any:
    """Neumaier's sum."""
    total, lost = terms[0], constant(0, DOUBLE)
    for term in terms[1:]:
        rounded = total + term
        lost += select(abs(total) >= abs(term), (total - rounded) + term, (term - rounded) + total)
        total = rounded
    return machine.number(select(lost.ne(0) & (abs(lost) < math.inf), total + lost, total))
