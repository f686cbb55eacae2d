"""The functions that a back end takes from a library, and faster forms of the commonest.

A faster form is for float64 on a processor that fuses "fma". It has no branch, and gives a value
together with whether that can be used. Each is within 3 units in the last place.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from batching.compiler.ir.values import DOUBLE, EXACT, INT, Value, lift, make, select

# Adding it leaves a small number rounded to a whole one, which the low bits then hold.
_ROUNDER = 1.5 * 2**52
# Each as a sum of floats.
_LN2 = 0.6931471805599453, 2.3190468138462996e-17
_HALF_PI = 1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33

Form = tuple[Value, Value]


def _fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return make("fma", a, lift(b, DOUBLE), lift(c, DOUBLE))


def _bits(x: Value) -> Value:
    return make("bitcast", x, type=INT)


def _float(bits: Value) -> Value:
    return make("bitcast", bits, type=DOUBLE)


def _polynomial(x: Value, series: Sequence[Fraction], low: float, high: float, terms: int) -> Value:
    """A power series, cut to so many terms by Chebyshev's economisation on an interval."""
    coefficients, middle, radius = list(series), Fraction(high + low) / 2, Fraction(high - low) / 2
    chebyshev = [[Fraction(1)], [-middle / radius, 1 / radius]]
    while len(chebyshev) < len(series):
        before, last = chebyshev[-2:]
        columns: Any = zip([0, *last], [*last, 0], [*before, 0, 0])
        chebyshev.append([2 * (a - middle * b) / radius - c for a, b, c in columns])
    while len(coefficients) > terms:
        last = chebyshev[len(coefficients) - 1]
        share = coefficients.pop() / last[-1]
        coefficients = [a - share * b for a, b in zip(coefficients, last)]
    result = lift(float(coefficients.pop()), DOUBLE)
    for coefficient in reversed(coefficients):
        result = _fma(result, x, float(coefficient))
    return result


def _exponential(x: Value) -> tuple[Value, Value]:
    """`exp(x)` is `scale * (1 + rest)`, with a power of 2 as the scale."""
    rounded = _fma(x, 1 / _LN2[0], _ROUNDER)
    n = rounded - _ROUNDER
    r = _fma(n, -_LN2[1], _fma(n, -_LN2[0], x))
    series = [Fraction(1, math.factorial(k)) for k in range(2, 16)]
    rest = _fma(r * r, _polynomial(r, series, -0.35, 0.35, 11), r)
    return _float((_bits(rounded) + 1023) << 52), rest


def _exp(x: Value) -> Form:
    # Below this the result is 0, which is too common to leave to the library.
    is_zero = x < -746
    scale, rest = _exponential(x)
    return select(is_zero, 0.0, _fma(scale, rest, scale)), (abs(x) < 708) | is_zero


def _less_one(x: Value) -> Value:
    scale, rest = _exponential(x)
    return _fma(scale, rest, scale - 1)


def _cosh(x: Value) -> Form:
    scale, rest = _exponential(abs(x))
    whole = _fma(scale, rest, scale)
    return _fma(whole, 0.5, 0.5 / whole), abs(x) < 708


def _sinh(x: Value) -> Form:
    less = _less_one(abs(x))
    return make("copysign", 0.5 * (less + less / (less + 1)), x), abs(x) < 708


def _tanh(x: Value) -> Form:
    less = _less_one(2 * select(abs(x) > 20, 20.0, abs(x)))
    return make("copysign", less / (less + 2), x), x.eq(x)


def _log(x: Value) -> Form:
    """With `x = 2**n * (1 + f)` and `s = f / (2 + f)`, `log(1 + f)` is `2 * atanh(s)`."""
    exponent = (_bits(x) - 0x3FE6A09E667F3BCD) >> 52
    f = _float(_bits(x) - (exponent << 52)) - 1
    n = _float(exponent + 0x4338000000000000) - _ROUNDER
    s = f / (2 + f)
    series = [Fraction(2, 2 * k + 3) for k in range(11)]
    tail = s * s * _polynomial(s * s, series, 0, 0.0295, 7)
    small = _fma(s, tail - f, n * _LN2[1])
    return _fma(n, _LN2[0], f + small), (x >= 2.3e-308) & (x < math.inf)


def _sine(x: Value, quarters: int) -> Form:
    rounded = _fma(x, 1 / _HALF_PI[0], _ROUNDER)
    n, r = rounded - _ROUNDER, x
    for part in _HALF_PI:
        r = _fma(n, -part, r)
    square, quadrant = r * r, _bits(rounded) + quarters
    odd, even = (
        [Fraction((-1) ** (k + 1), math.factorial(2 * k + first)) for k in range(9)]
        for first in (3, 2)
    )
    sine = _fma(r * square, _polynomial(square, odd, 0, 0.62, 7), r)
    cosine = _fma(square, _polynomial(square, even, 0, 0.62, 7), 1.0)
    size = select((quadrant & 1).eq(0), sine, cosine)
    result = _float(_bits(size) ^ ((quadrant & 2) << 62))
    return result if quarters else select(x.eq(0), x, result), abs(x) < 1e6


def _fmod(a: Value, b: Value) -> Form:
    """It is exact."""
    quotient = make("trunc", a / b)
    rest = _fma(-quotient, b, a)
    is_right = (
        (abs(quotient) < 2.0**52) & (abs(rest) < abs(b)) & (rest.eq(0) | (rest < 0).eq(a < 0))
    )
    return make("copysign", rest, a), is_right


def _rounded_power(x: Value, exponent: float) -> Form:
    """Far enough from halfway between two floats, the C library too gives the nearer one."""
    if exponent == 0.5:
        high = make("sqrt", x)
        low = _fma(-high, high, x) / (2 * high)
    else:
        high, low = x * x, _fma(x, x, -(x * x))
        for _ in range(int(exponent) - 2):
            product = high * x
            lost = _fma(low, x, _fma(high, x, -product))
            high, low = product + lost, lost - ((product + lost) - product)
    is_clear = _fma(low, 1.12, high).eq(high) & (abs(high) > 1e-140) & (abs(high) < 1e140)
    return high, is_clear


def faster_form(value: Value) -> tuple[str, Callable[..., Form]] | None:
    """A name for it, and the function of the value's operands."""
    last = value.args[-1]
    if value.type is not DOUBLE:
        return None
    if value.op == "pow" and last.is_constant and last.detail in (0.5, *range(2, 9)):
        return f"pow{last.detail}", lambda x, _: _rounded_power(x, last.detail)
    if value.op in _FORMS and (value.detail != EXACT or value.op == "fmod"):
        return value.op, _FORMS[value.op]
    return None


_FORMS: dict[str, Callable[..., Form]] = {
    "fmod": _fmod,
    "exp": _exp,
    "log": _log,
    "cosh": _cosh,
    "sinh": _sinh,
    "tanh": _tanh,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
}
FUNCTIONS = {
    *(*_FORMS, "exp2", "expm1", "log2", "log10", "log1p", "tan", "asin", "acos", "atan", "asinh"),
    *("acosh", "atanh", "erf", "erfc", "lgamma", "pow", "atan2", "hypot", "nextafter"),
}
