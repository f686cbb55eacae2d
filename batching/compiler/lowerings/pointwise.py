"""Operators that compute each element from the elements at the same index."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from batching.compiler.arrays import Array, Emitter, Index, type_for, wrap
from batching.compiler.ir import slopes
from batching.compiler.ir.elementary import FUNCTIONS
from batching.compiler.ir.graph import Unsupported
from batching.compiler.ir.values import (
    BOOL,
    DOUBLE,
    FALSE,
    INT,
    WHERE,
    Value,
    constant,
    derive,
    is_nan,
    make,
    select,
)
from batching.compiler.lowerings.kinds import Lowering, Table
from batching.core.internals.autograd import CLAMP_SHARES_TIES

TABLE = Table()

_CONDITIONS = "condition", "mask"
_NOT_OPERANDS = (
    "decimals",
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "non_blocking",
    "memory_format",
)


def _common_dtype(*operands: Any) -> torch.dtype:
    likes = [
        torch.empty((1,) * bool(x.shape), dtype=x.dtype) if isinstance(x, Array) else x
        for x in operands
    ]
    return likes[0].dtype if len(likes) == 1 else torch.result_type(*likes)


def _define(name: str, function: Callable[..., Value], operands: str = "result") -> None:
    """`operands` says what they are converted to: the "result", their "common" dtype, or "bool".

    Arithmetic on bools is that on ints, unless it says "bits". With "checked" the function gets the
    emitter first.
    """

    def emit(e: Emitter, out: Array, /, **given: Any) -> None:
        given = {key: x for key, x in given.items() if key not in _NOT_OPERANDS or name == "round"}
        dtype = out.dtype
        if operands in ("common", "bool"):
            dtype = torch.bool if operands == "bool" else _common_dtype(*given.values())

        def operand(key: str, x: Any, index: Index) -> Any:
            if x is None or isinstance(x, str) or key == "decimals":
                return x
            if isinstance(x, Array):
                value = e.read(x, index)
            elif isinstance(x, complex):
                raise Unsupported("a kernel has no complex numbers")
            else:
                value = constant(
                    x, type_for(torch.float64 if isinstance(x, float) else torch.int64)
                )
            if key in _CONDITIONS:
                return value.to(BOOL)
            value = e.convert(value, dtype)
            return (
                value.to(INT) if dtype is torch.bool and operands not in ("bool", "bits") else value
            )

        first = (e,) if operands == "checked" else ()
        e.fill(
            out, lambda index: function(*first, *(operand(*pair, index) for pair in given.items()))
        )

    TABLE[name] = Lowering(emit)


def _defined(names: str, operands: str = "result") -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        for name in names.split():
            _define(name, function, operands)
        return function

    return register


def _function(name: str) -> Callable[..., Value]:
    return functools.partial(make, name)


exp, log, log1p, sqrt, tanh = map(_function, ("exp", "log", "log1p", "sqrt", "tanh"))

for _name in *FUNCTIONS - {"pow", "fmod"}, "sqrt", "copysign":
    _define(_name, _function(_name))
for _name in "floor", "ceil", "trunc":
    _define(_name, lambda x, name=_name: make(name, x) if x.type.is_float else x)
for _name in "lt", "le", "gt", "ge":
    _define(_name, getattr(operator, _name), "common")
for _name in "and", "or", "xor":
    _define(f"bitwise_{_name}", _function(_name), "bits")
    _define(f"logical_{_name}", _function(_name), "bool")


def _is_infinite(x: Value, sign: int) -> Value:
    return x.eq(sign * math.inf) if x.type.is_float else FALSE


def _sigmoid(x: Value) -> Value:
    y = 1 / (1 + exp(-x))
    # Its slope has to be written in terms of itself, or a large x gives 0 * inf.
    return derive(y, (x, (1 - (twin := derive(y, (x, (1 - y) * y)))) * twin))


def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return select(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _logaddexp(a: Value, b: Value) -> Value:
    larger = select(a < b, b, a)
    value = select(a.eq(b) & _is_infinite(abs(a), 1), a, larger + log1p(exp(-abs(a - b))))
    return derive(value, (a, _sigmoid(a - b)), (b, _sigmoid(b - a)))


def _xlogy(x: Value, argument: Value, logarithm: Value) -> Value:
    slope = select(argument <= 0, 0.0, logarithm)
    zero = derive(constant(0, x.type), (x, slope), (argument, x / argument))
    return select(x.eq(0) & argument.eq(argument), zero, x * logarithm)


def _lerp(a: Value, b: Value, weight: Value) -> Value:
    return select(abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + make("erf", x * math.sqrt(0.5)))


def _where(condition: Value, yes: Value, no: Value) -> Value:
    return make("select", condition, yes, no, detail=WHERE)


def _extreme(a: Value, b: Value, name: str) -> Value:
    """A NaN wins, and a tie shares the gradient."""
    if not a.type.is_float:
        return make(name, a, b)
    first, second = (a < b, b < a) if name == "min" else (b < a, a < b)
    return select(first, a, select(second, b, derive(select(is_nan(a), a, b), (a, 0.5), (b, 0.5))))


def _clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if CLAMP_SHARES_TIES:  # the bounds are numbers
        x = x if low is None else select(x <= low, derive(x), x)
        x = x if high is None else select(x >= high, derive(x), x)
    if low is not None:
        # Between equal bounds, PyTorch gives neither of them the gradient of a smaller element.
        bound = low if high is None else select(low.eq(high), derive(low), low)
        x = select((x < low) | is_nan(low), bound, x)
    return x if high is None else select((x > high) | is_nan(high), high, x)


def _clamp_by_tensors(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if not CLAMP_SHARES_TIES:
        return _clamp(x, low, high)
    y = x if low is None else _extreme(x, low, "max")
    y = y if high is None else _extreme(y, high, "min")
    if low is None or high is None:
        return y
    at_one_point = select(x < low, low, select(x > high, high, x))
    return select(low.eq(high), at_one_point, y)


def _extreme_of_numbers(a: Value, b: Value, name: str) -> Value:
    """A NaN loses."""
    if CLAMP_SHARES_TIES:
        return select(is_nan(b), a, select(is_nan(a), b, _extreme(a, b, name)))
    return select((a >= b if name == "max" else a <= b) | is_nan(b), a, b)


def _logit(x: Value, eps: Value | None) -> Value:
    if eps is not None:
        x = select(eps < 0, x, select(x < eps, eps, select(x > 1 - eps, 1 - eps, x)))
    return derive(log(x / (1 - x)), (x, 1 / (x * (1 - x))))


def _nan_to_num(x: Value, nan: Value | None, above: Value | None, below: Value | None) -> Value:
    if not x.type.is_float:
        return x
    most = torch.finfo(torch.float64 if x.type.bits == 64 else torch.float32).max
    y = select(x.eq(math.inf), most if above is None else above, x)
    y = select(x.eq(-math.inf), -most if below is None else below, y)
    return select(is_nan(x), 0.0 if nan is None else nan, y)


for _name, _entry in {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "frac": lambda x: x - make("trunc", x),
    "sign": slopes.sign,
    "sgn": slopes.sign,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "addcmul": lambda a, b, c, value: a + value * b * c,
    "addcdiv": lambda a, b, c, value: a + value * b / c,
    "lerp": _lerp,
    "maximum": lambda a, b: _extreme(a, b, "max"),
    "minimum": lambda a, b: _extreme(a, b, "min"),
    "fmax": lambda a, b: _extreme_of_numbers(a, b, "max"),
    "fmin": lambda a, b: _extreme_of_numbers(a, b, "min"),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "clamp by tensors": _clamp_by_tensors,
    "clamp_min by tensors": _clamp_by_tensors,
    "clamp_max by tensors": lambda x, high: _clamp_by_tensors(x, None, high),
    "relu": lambda x: select(x <= 0, 0, x),
    "threshold": lambda x, edge, value: select(x <= edge, value, x),
    "leaky_relu": lambda x, slope: select(x > 0, x, x * slope),
    "hardtanh": lambda x, low, high: select(x <= low, low, select(x >= high, high, x)),
    "elu": lambda x, alpha, scale, inner: (
        scale * select(x > 0, x, alpha * make("expm1", x * inner))
    ),
    "hardswish": lambda x: select(x <= -3, 0, select(x >= 3, x, x * (x + 3) / 6)),
    "hardsigmoid": lambda x: select(x <= -3, 0, select(x >= 3, 1, (x + 3) / 6)),
    "mish": lambda x: x * tanh(log1p(exp(select(x > 20, 20.0, x)))),
    "sinc": lambda x: select(x.eq(0), 1.0, make("sin", x * math.pi) / (x * math.pi)),
    "logit": _logit,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": _softplus,
    "gelu": _gelu,
    "logaddexp": _logaddexp,
    "xlogy": lambda x, y: _xlogy(x, y, log(y)),
    "special_xlog1py": lambda x, y: _xlogy(x, y + 1, log1p(y)),
    "nan_to_num": _nan_to_num,
}.items():
    _define(_name, _entry)  # type: ignore[arg-type]
for _name, _entry in {
    "eq": Value.eq,
    "ne": Value.ne,
    "isnan": is_nan,
    "isinf": lambda x: _is_infinite(abs(x), 1),
    "isposinf": lambda x: _is_infinite(x, 1),
    "isneginf": lambda x: _is_infinite(x, -1),
    "signbit": lambda x: (make("copysign", constant(1, x.type), x) if x.type.is_float else x) < 0,
}.items():
    _define(_name, _entry, "common")  # type: ignore[arg-type]
_define("logical_not", operator.invert, "bool")
_define("bitwise_not", operator.invert, "bits")
_define("where", _where, "bits")
_define("masked_fill", lambda x, mask, value: _where(mask, value, x), "bits")
_define("fill", lambda x, value: value, "bits")


@TABLE.lowering("clone _to_copy lift_fresh_copy")
def _copy(e: Emitter, out: Array, /, self: Array, **options: Any) -> None:
    e.copy(out, self)


@TABLE.lowering("copy_")
def _copy_into(e: Emitter, out: Array, /, self: Array, src: Any, **options: Any) -> None:
    e.copy(out, src if isinstance(src, Array) else e.constant(torch.tensor(src, dtype=out.dtype)))


@_defined("round")
def _round(x: Value, decimals: int = 0) -> Value:
    if not x.type.is_float:
        return x
    scale = 10.0 ** abs(decimals)
    return make("round", x * scale) / scale if decimals >= 0 else make("round", x / scale) * scale


def remainder(a: Value, b: Value) -> Value:
    """With the sign of the divisor."""
    if not a.type.is_float:
        return a % b
    rest = make("fmod", a.to(DOUBLE), b.to(DOUBLE)).to(a.type)
    return select(rest.ne(0) & (rest < 0).ne(b < 0), rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    """For floats it agrees with the remainder, which the floor of the quotient need not."""
    if not a.type.is_float:
        return a // b
    rest = make("fmod", a.to(DOUBLE), b.to(DOUBLE)).to(a.type)
    near = (a - rest) / b - (rest.ne(0) & (rest < 0).ne(b < 0)).to(a.type)
    floor = make("floor", near)
    floor = select(
        near.eq(0), make("copysign", near, a / b), floor + (near - floor > 0.5).to(a.type)
    )
    return derive(select(b.eq(0), a / b, floor))


def _divisor(e: Emitter, b: Value) -> Value:
    if not b.type.is_float:
        e.guard(b.ne(0))
    return b


@_defined("div", "checked")
def _divide(e: Emitter, a: Value, b: Value, rounding: str | None = None) -> Value:
    if rounding == "floor":
        return floor_divide(a, _divisor(e, b))
    if a.type.is_float:
        return a / b if rounding is None else derive(make("trunc", a / b))
    return (a - _fmod(e, a, b)) // b


@_defined("fmod", "checked")
def _fmod(e: Emitter, a: Value, b: Value) -> Value:
    if a.type.is_float:
        rest = make("fmod", a.to(DOUBLE), b.to(DOUBLE)).to(a.type)
        return derive(rest, (a, 1.0), (b, -derive(make("trunc", a / b))))
    rest = a % _divisor(e, b)
    return select(rest.ne(0) & (a < 0).ne(b < 0), rest - b, rest)


_define("floor_divide", lambda e, a, b: floor_divide(a, _divisor(e, b)), "checked")
_define("remainder", lambda e, a, b: remainder(a, _divisor(e, b)), "checked")


def _shift(op: str) -> Callable[..., Value]:
    def shift(e: Emitter, a: Value, b: Value) -> Value:
        e.guard((b >= 0) & (b < 64))
        return make(op, a, b)

    return shift


_defined("bitwise_left_shift __lshift__", "checked")(_shift("shl"))
_defined("bitwise_right_shift __rshift__", "checked")(_shift("shr"))


def whole_power(
    x: Value, n: int, multiply: Callable[[Value, Value], Value] = operator.mul
) -> Value:
    if n < 2:
        return x if n else constant(1, x.type)
    half = whole_power(x, n // 2, multiply)
    return multiply(multiply(half, half), x) if n % 2 else multiply(half, half)


@_defined("pow", "checked")
def _pow(e: Emitter, x: Value, y: Value) -> Value:
    n = y.detail if y.is_constant else math.nan
    if x.type.is_float:
        if n in range(-2, 9):
            return whole_power(x, int(n)) if n >= 0 else 1 / whole_power(x, -int(n))
        return make("pow", x, y)
    if n >= 0:
        return whole_power(x, int(n))
    e.guard((y >= 0) & (y < 64))
    result = constant(1, INT)
    for bit in range(6):
        result, x = select((y & (1 << bit)).ne(0), result * x, result), x * x
    return result


_on_any_power: Any = TABLE["pow"]


@TABLE.lowering("pow")
def _pow_or_root(e: Emitter, out: Array, /, self: Any, exponent: Any) -> None:
    """A root differs from a power at -0 and -inf, and PyTorch takes it only for a number."""
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        root = lambda index: sqrt(wrap(e.read(self, index), out.dtype))  # noqa: E731
        return e.fill(out, root if exponent > 0 else lambda index: 1 / root(index))
    _on_any_power.emit(e, out, self=self, exponent=exponent)
