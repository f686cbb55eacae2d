"""The derivative of each pure operation, with PyTorch's formula where that decides an infinity."""

import math
from collections.abc import Callable, Sequence

from batching.compiler.ir.graph import Unsupported
from batching.compiler.ir.values import Value, constant, make, select

_ERF = 2 / math.sqrt(math.pi)


def sign(x: Value) -> Value:
    return (x > 0).to(x.type) - (x < 0).to(x.type)


def _pow(g: Value, y: Value, a: Value, b: Value) -> Sequence[Value]:
    by_base = select(b.eq(0), 0.0, g * (b * make("pow", a, b - 1)))
    return by_base, g * select(a.eq(0) & (b >= 0), 0.0, y * make("log", a))


def _step(g: Value, *_: Value) -> Sequence[Value]:
    return [constant(0, g.type)]


# From the result's gradient, the result and the operands, to the gradient of each operand.
_RULES: dict[str, Callable[..., Sequence[Value]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (y / b)),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "neg": lambda g, y, a: [-g],
    "abs": lambda g, y, a: [g * sign(a)],
    "cast": lambda g, y, a: [g.to(a.type)],
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), _step),
    "copysign": lambda g, y, a, b: (g * select(a.eq(0), 0.0, y / a), *_step(g)),
    "sqrt": lambda g, y, a: [g / (2 * y)],
    "exp": lambda g, y, a: [g * y],
    "exp2": lambda g, y, a: [g * y * math.log(2)],
    "expm1": lambda g, y, a: [g * (y + 1)],
    "log": lambda g, y, a: [g / a],
    "log2": lambda g, y, a: [g / (a * math.log(2))],
    "log10": lambda g, y, a: [g / (a * math.log(10))],
    "log1p": lambda g, y, a: [g / (a + 1)],
    "sin": lambda g, y, a: [g * make("cos", a)],
    "cos": lambda g, y, a: [g * -make("sin", a)],
    "tan": lambda g, y, a: [g * (1 + y * y)],
    "asin": lambda g, y, a: [g / make("sqrt", 1 - a * a)],
    "acos": lambda g, y, a: [-g / make("sqrt", 1 - a * a)],
    "atan": lambda g, y, a: [g / (a * a + 1)],
    "sinh": lambda g, y, a: [g * make("cosh", a)],
    "cosh": lambda g, y, a: [g * make("sinh", a)],
    "tanh": lambda g, y, a: [g * (1 - y * y)],
    "asinh": lambda g, y, a: [g / make("sqrt", a * a + 1)],
    "acosh": lambda g, y, a: [g / make("sqrt", a * a - 1)],
    "atanh": lambda g, y, a: [g / (1 - a * a)],
    "erf": lambda g, y, a: [_ERF * make("exp", -(a * a)) * g],
    "erfc": lambda g, y, a: [-_ERF * make("exp", -(a * a)) * g],
    "atan2": lambda g, y, a, b: [
        select((a * a + b * b).eq(0), 0.0, g * x / (a * a + b * b)) for x in (b, -a)
    ],
    "hypot": lambda g, y, a, b: (g * (a / y), g * (b / y)),
    "fmod": lambda g, y, a, b: (g, -g * make("trunc", a / b)),
    "nextafter": lambda g, y, a, b: (select(a.ne(b), g, 0.0), *_step(g)),
    "pow": _pow,
}


def sources(value: Value) -> Sequence[Value]:
    """The operands of a pure float to which its gradient flows."""
    if value.op == "derive":
        return value.args[1::2]
    return [x for x in value.args if x.type.is_float]


def pull_back(value: Value, gradient: Value) -> Sequence[Value]:
    """The gradient of each of its `sources`."""
    if value.op == "derive":
        return [gradient.to(slope.type) * slope for slope in value.args[2::2]]
    if value.op == "select":
        return select(value.args[0], gradient, 0.0), select(value.args[0], 0.0, gradient)
    if value.op not in _RULES:
        raise Unsupported(f"the kernel has no derivative of {value.op}")
    return _RULES[value.op](gradient, value, *value.args)
