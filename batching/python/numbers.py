"""Python's arithmetic on bools, ints of 64 bits and floats, as a table.

An entry says: convert the operands to one kind, apply a primitive, and the result is Python's for
every example for which the guards hold. For the others, and without an entry, only Python knows.
"""

import enum
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from batching.core.annotations import AnyFunction


class Guard(enum.Flag):
    NONE = 0
    # The result, an int, fits in 64 bits.
    FITS = enum.auto()
    # The last operand is not zero.
    DIVISOR = enum.auto()
    # The last operand lies between 0 and 62.
    COUNT = enum.auto()
    # Each int among the operands is at most 2**53 in magnitude, so that a float holds it.
    EXACT = enum.auto()
    # The result is finite. Otherwise Python may raise, or give a complex number.
    FINITE = enum.auto()


class Entry(NamedTuple):
    """The primitives have the names of `operator` and `math`, and their meaning.

    "same" is the conversion alone, "round" goes to the nearest even, and "min" and "max" give their
    first operand unless the second beats it. One with the guard FINITE, other than "sqrt", has to
    be the function of the C library that Python calls.
    """

    operands: type
    primitive: str
    result: type
    guards: Guard = Guard.NONE


def total(*terms: Any) -> Any:
    """`sum`, which from Python 3.12 on makes up for the rounding of floats."""
    return sum(terms[1:], terms[0])


def _entries(module: object, names: str, *entry: Any) -> dict[AnyFunction, Entry]:
    kind, *rest = entry
    return {getattr(module, x): Entry(kind, x.strip("_"), *rest) for x in names.split()}


_COMPARISONS = "eq ne lt le gt ge"
_LIBRARY = (
    "exp expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh erf erfc"
)
_TO_INT = {
    int: "trunc",
    round: "round",
    math.trunc: "trunc",
    math.floor: "floor",
    math.ceil: "ceil",
}

# By the number of operands, those that take ints and floats alike.
_ANY: dict[int, dict[Any, Entry]] = {
    1: {
        **_entries(math, _LIBRARY, float, float, Guard.FINITE),
        **_entries(math, "isnan isinf isfinite", float, bool),
        math.fabs: Entry(float, "abs", float),
        float: Entry(float, "same", float),
        bool: Entry(bool, "same", bool),
        operator.not_: Entry(bool, "not", bool),
    },
    2: {
        **_entries(math, "atan2 fmod pow", float, float, Guard.FINITE),
        math.copysign: Entry(float, "copysign", float),
    },
}
_ON_INTS: dict[int, dict[Any, Entry]] = {
    1: {
        **_ANY[1],
        **_entries(operator, "neg abs", int, int, Guard.FITS),
        **dict.fromkeys((*_TO_INT, operator.pos, operator.index), Entry(int, "same", int)),
    },
    2: {
        **_ANY[2],
        **_entries(operator, _COMPARISONS, int, bool),
        **_entries(operator, "add sub mul", int, int, Guard.FITS),
        **_entries(operator, "floordiv mod", int, int, Guard.FITS | Guard.DIVISOR),
        **_entries(operator, "pow lshift", int, int, Guard.FITS | Guard.COUNT),
        **_entries(operator, "and_ or_ xor", int, int),
        operator.rshift: Entry(int, "rshift", int, Guard.COUNT),
        operator.truediv: Entry(float, "truediv", float, Guard.DIVISOR | Guard.EXACT),
    },
}
_ON_FLOATS: dict[int, dict[Any, Entry]] = {
    1: {
        **_ANY[1],
        **_entries(operator, "neg abs", float, float),
        **{key: Entry(float, name, int, Guard.FITS) for key, name in _TO_INT.items()},
        operator.pos: Entry(float, "same", float),
    },
    2: {
        **_ANY[2],
        **_entries(operator, _COMPARISONS, float, bool, Guard.EXACT),
        **_entries(operator, "add sub mul", float, float),
        **_entries(operator, "truediv floordiv mod", float, float, Guard.DIVISOR),
        operator.pow: Entry(float, "pow", float, Guard.FINITE),
    },
}


def entry_for(function: AnyFunction, kinds: Sequence[type | None]) -> Entry | None:
    if (function is min or function is max) and len(kinds) == 2 and (kind := kinds[0]) is kinds[1]:
        return None if kind is None else Entry(kind, function.__name__, kind)
    if function is operator.invert and list(kinds) == [int]:
        return Entry(int, "invert", int)
    if None in kinds:
        return None
    entry = (_ON_FLOATS if float in kinds else _ON_INTS).get(len(kinds), {}).get(function)
    if entry is not None and entry.primitive in ("and", "or", "xor") and int not in kinds:
        return Entry(bool, entry.primitive, bool)
    return entry
