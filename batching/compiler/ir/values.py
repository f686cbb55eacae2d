"""Scalar values. A pure one belongs to no block, and exists once for its operation and operands.

So common subexpressions are shared as they are built, and a value that nothing uses is simply gone.
Every pure operation is safe on any operands, which lets `flow.py` place it wherever it is cheapest.
"""

import enum
import math
import operator
import struct
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any


class Type(enum.Enum):
    BOOL = "bool", 1
    INT = "int64", 64
    FLOAT = "float32", 32
    DOUBLE = "float64", 64

    def __init__(self, label: str, bits: int) -> None:
        self.label = label
        self.bits = bits
        self.is_float = label.startswith("float")
        self.limits = (0, 1) if bits == 1 else (-(1 << bits - 1), (1 << bits - 1) - 1)

    __hash__ = object.__hash__


BOOL, INT, FLOAT, DOUBLE = Type

Scalar = bool | int | float

OVERFLOWS: dict[str, Callable[[int, int], int]] = {
    "add_overflows": operator.add,
    "sub_overflows": operator.sub,
    "mul_overflows": operator.mul,
}
PREDICATES = {"lt", "le", "eq", "ne", *OVERFLOWS}
# The `detail` of a function's value that has to equal the C library's, bit for bit.
EXACT = "exact"
# The `detail` of a "select" whose other side gets a gradient of zero, and not none at all.
WHERE = "where"

_interned: weakref.WeakValueDictionary[tuple[Any, ...], "Value"] = weakref.WeakValueDictionary()


def _operator(op: str, swaps: bool = False) -> Callable[["Value", "Value | Scalar"], "Value"]:
    def method(self: "Value", other: "Value | Scalar") -> "Value":
        other = lift(other, self.type)
        return make(op, other, self) if swaps else make(op, self, other)

    return method


class Value:
    """A parameter of a block, an effect, or a pure operation. `==` is identity: use `eq`."""

    __slots__ = ("__weakref__", "args", "bounds", "detail", "is_pure", "op", "type")

    def __init__(
        self, op: str, type: Type, args: tuple["Value", ...] = (), detail: Any = None
    ) -> None:
        self.op = op
        self.type = type
        self.args = args
        self.detail = detail
        self.is_pure = False
        # The least and the greatest that an int can be.
        self.bounds = type.limits

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> "Value":
        return make("neg", self)

    def __abs__(self) -> "Value":
        return make("abs", self)

    def __invert__(self) -> "Value":
        return make("not", self)

    def __bool__(self) -> bool:
        raise TypeError("A value of the kernel has no truth while it is compiled.")

    def to(self, type: Type) -> "Value":
        return self if type is self.type else make("cast", self, type=type)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"


def constant(number: Scalar, type: Type) -> Value:
    if type is BOOL:
        number = bool(number)
    elif type is DOUBLE:
        number = float(number)
    elif type is FLOAT:
        number = _single(number)
    else:
        number = (int(number) - type.limits[0]) % (1 << type.bits) + type.limits[0]
    # The text tells -0.0 from 0.0, and finds a NaN again.
    if (value := _interned.get(key := (type, repr(number)))) is None:
        value = _interned[key] = Value("constant", type, (), number)
        value.is_pure = True
        if not type.is_float:
            value.bounds = int(number), int(number)
    return value


def _single(number: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)


def lift(value: Value | Scalar, type: Type) -> Value:
    return value if isinstance(value, Value) else constant(value, type)


def make(op: str, *args: Value, type: Type | None = None, detail: Any = None) -> Value:
    """The pure value of an operation. Its type is by default that of the last operand."""
    type = type or (BOOL if op in PREDICATES else args[-1].type)
    if (value := _interned.get(key := (op, type, detail, *args))) is not None:
        return value
    if (value := _simpler(op, args, type)) is not None:
        return value
    value = Value(op, type, args, detail)
    value.is_pure = True
    if not type.is_float:
        value.bounds = low, high = _bounds(op, args, type)
        if low == high:
            return constant(low, type)
    _interned[key] = value
    return value


def select(condition: Value, yes: Value | Scalar, no: Value | Scalar) -> Value:
    type = next((x.type for x in (yes, no) if isinstance(x, Value)), INT)
    return make("select", condition, lift(yes, type), lift(no, type))


def derive(value: Value, *slopes: tuple[Value, Value | float]) -> Value:
    """The value, with these partial derivatives in place of its own. With none, it is detached."""
    flat = [x for source, slope in slopes for x in (source, lift(slope, source.type))]
    return make("derive", value, *flat, type=value.type) if value.type.is_float else value


def is_nan(x: Value) -> Value:
    return x.ne(x)


# What an operation gives for constants. An ArithmeticError or a ValueError leaves it to the kernel.
FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("floordiv", "mod", "lt", "le", "eq", "ne")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda a: not a if isinstance(a, bool) else ~a,
    "shl": lambda a, b: a << (b & 63),
    "shr": lambda a, b: a >> (b & 63),
    "lshr": lambda a, b: a % (1 << 64) >> (b & 63),
    **{op: lambda a, b, f=f: not -(1 << 63) <= f(a, b) < 1 << 63 for op, f in OVERFLOWS.items()},
    "copysign": math.copysign,
    "min": min,
    "max": max,
    "sqrt": math.sqrt,
    "floor": lambda a: math.copysign(math.floor(a), a),
    "ceil": lambda a: math.copysign(math.ceil(a), a),
    "trunc": lambda a: math.copysign(math.trunc(a), a),
    "round": lambda a: math.copysign(round(a), a),
    "cast": lambda a: a,
    "select": lambda condition, a, b: a if condition else b,
}

# The operand that leaves the other one as it is. A float plus zero may lose its sign.
_NEUTRAL = {"add": 0, "or": 0, "xor": 0, "mul": 1, "sub": 0, "shl": 0, "shr": 0, "floordiv": 1}
_COMMUTES = {"add", "or", "xor", "mul", "and"}


def _simpler(op: str, args: tuple[Value, ...], type: Type) -> Value | None:
    if op in FOLDS and all(x.op == "constant" for x in args):
        try:
            return constant(FOLDS[op](*(x.detail for x in args)), type)
        except (ArithmeticError, ValueError):
            return None
    if op == "select":
        return _simpler_select(*args)
    if len(args) == 1:
        (x,) = args
        if op == x.op and op in ("not", "neg"):
            return x.args[0]
        is_undone = op == "cast" == x.op and x.args[0].type is type and type in (BOOL, FLOAT)
        if is_undone and (type is BOOL or x.type is DOUBLE):
            return x.args[0]
        return x if op == "derive" and (x.is_constant or (x.op, len(x.args)) == (op, 1)) else None
    if len(args) != 2 or op == "derive":
        return None
    a, b = args[::-1] if op in _COMMUTES and args[0].is_constant else args
    if a is b and op in ("and", "or"):
        return a
    if a is b and op in ("eq", "ne", "lt", "le") and not a.type.is_float:
        return constant(op in ("eq", "le"), BOOL)
    return _with_constant(op, a, b.detail) if b.is_constant else None


def _with_constant(op: str, a: Value, b: Any) -> Value | None:
    if a.type.is_float:
        if op == "div" and abs(math.frexp(b)[0]) == 0.5 and 1e-30 < abs(b) < 1e30:
            return a * (1 / b)
        is_neutral = (op == "mul" and b == 1) or (op, repr(b)) in (("sub", "0.0"), ("add", "-0.0"))
        return a if is_neutral else None
    if _NEUTRAL.get(op) == b:
        return a
    if a.type is BOOL:
        return {"and": a if b else FALSE, "or": TRUE}.get(op)
    low, high = a.bounds
    if op == "and" and low >= 0 and b & (b + 1) == 0 and high <= b:
        return a
    if op == "mod" and 0 <= low <= high < b:
        return a
    if op in ("floordiv", "mod") and b > 0 and b & (b - 1) == 0:
        return a & (b - 1) if op == "mod" else a >> (b.bit_length() - 1)
    if op == "add" == a.op and a.args[1].is_constant:
        return a.args[0] + (a.args[1].detail + b)
    return None


def _simpler_select(condition: Value, yes: Value, no: Value) -> Value | None:
    if condition.is_constant or yes is no:
        return no if condition is FALSE else yes
    if condition.op == "not":
        return select(condition.args[0], no, yes)
    if yes.op == "select" and yes.args[0] is condition:
        return select(condition, yes.args[1], no)
    if no.op == "select" and no.args[0] is condition:
        return select(condition, yes, no.args[2])
    if yes.type is BOOL and yes.is_constant:
        return condition | no if yes is TRUE else ~condition & no
    if yes.type is BOOL and no.is_constant:
        return ~condition | yes if no is TRUE else condition & yes
    return None


def _corners(function: Callable[[int, int], int], a: Value, b: Value) -> tuple[int, int]:
    results = [function(x, y) for x in a.bounds for y in b.bounds]
    return min(results), max(results)


def _bounds(op: str, args: tuple[Value, ...], type: Type) -> tuple[int, int]:
    low, high = least, most = type.limits
    if not args or args[-1].type.is_float:
        return low, high
    a, b = args[-min(2, len(args))], args[-1]
    (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
    if (
        op in ("add", "sub", "mul", "min", "max")
        or (op == "floordiv" and b_low > 0)
        or (op in ("shl", "shr") and 0 <= b_low <= b_high < type.bits)
    ):
        low, high = _corners(FOLDS[op], a, b)
    elif op == "select":
        low, high = min(a_low, b_low), max(a_high, b_high)
    elif op == "cast":
        low, high = b_low, b_high
    elif op == "neg":
        low, high = -b_high, -b_low
    elif op == "abs":
        low, high = 0, max(-b_low, b_high)
    elif op == "mod" and b_low > 0:
        low, high = 0, b_high - 1
    elif op == "lshr" and 0 < b_low <= b_high < type.bits:
        low, high = 0, (a_high if a_low >= 0 else (1 << type.bits) - 1) >> b_low
    elif op == "and" and max(a_low, b_low) >= 0:
        low, high = 0, min(x.bounds[1] for x in args if x.bounds[0] >= 0)
    elif op in ("or", "xor") and min(a_low, b_low) >= 0:
        low, high = 0, (1 << max(a_high, b_high).bit_length()) - 1
    elif op in ("lt", "le"):
        low, high = _corners(FOLDS[op], a, b)
    elif op in ("eq", "ne") and (a_high < b_low or b_high < a_low):
        low = high = op == "ne"
    elif op in OVERFLOWS:
        smallest, largest = _corners(OVERFLOWS[op], a, b)
        high = smallest < a.type.limits[0] or largest > a.type.limits[1]
    return (int(low), int(high)) if least <= low and high <= most else (least, most)


def expression(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """The pure values that these need, operands first, but for those that are known."""
    found: list[Value] = []
    seen: set[Value] = set()
    stack: list[tuple[Any, Iterable[Value]]] = [(None, iter(roots))]
    while stack:
        for value in stack[-1][1]:
            if value.is_pure and value not in seen and value not in known:
                seen.add(value)
                stack.append((value, iter(value.args)))
                break
        else:
            found.append(stack.pop()[0])
    return found[:-1]


def leaves(roots: Sequence[Value]) -> list[Value]:
    """The parameters and effects that these are computed from."""
    used = [*roots, *(x for value in expression(roots) for x in value.args)]
    return [x for x in dict.fromkeys(used) if not x.is_pure]


Rewrite = Callable[[Value], Value]


def substitute(
    roots: list[Value], new: dict[Value, Value], rewrite: Rewrite | None = None
) -> list[Value]:
    """The values with some of their parts replaced. `new` also remembers what has been rebuilt."""
    for value in expression(roots, new):
        args = tuple([new.get(x, x) for x in value.args])
        rebuilt = value
        if args != value.args:
            rebuilt = make(value.op, *args, type=value.type, detail=value.detail)
        new[value] = rebuilt if rewrite is None else rewrite(rebuilt)
    return [new.get(x, x) for x in roots]
