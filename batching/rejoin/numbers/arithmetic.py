"""Python's arithmetic on Numbers.

A tensor operator does the work where it is sure to give Python's answer. Python itself decides the
rest: division by zero, domain errors, ints beyond 64 bits, and functions that PyTorch lacks.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native
from batching.rejoin.groups.rows import Rows
from batching.rejoin.numbers import operands
from batching.rejoin.numbers.number import DTYPES, INT_LIMIT, Number, concrete, kind_of, magnitude

Function = Callable[..., Any]

# Up to here a float holds every int.
_EXACT_LIMIT = 2**53
_CHEAP_ROWS = 4096


def _named(module: object, names: str) -> list[Function]:
    return [getattr(module, name) for name in names.split()]


_COMPARISONS = {*_named(operator, "eq ne lt le gt ge")}
_BITWISE = {*_named(operator, "and_ or_ xor")}
_RAISING = {*_named(operator, "pow lshift rshift")}
_DIVISIONS = dict(
    zip(_named(operator, "truediv floordiv mod"), _named(torch, "div floor_divide remainder"))
)
# From limits on the magnitude of int operands to one on that of the result.
_GROWTH: dict[Function, Callable[..., int]] = {
    **dict.fromkeys(_named(operator, "add sub"), operator.add),
    **dict.fromkeys(_named(operator, "floordiv mod neg pos abs"), lambda *bounds: max(bounds)),
    **dict.fromkeys(_BITWISE, lambda *bounds: 2 * max(bounds)),
    operator.mul: operator.mul,
    operator.invert: lambda bound: bound + 1,
    operator.truediv: max,
}
_SAME_NAME = (
    "exp expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh erf erfc atan2 hypot copysign fmod pow isnan isinf isfinite"
)
# These give floats or bools. A result that is not finite may be an error in Python.
_ON_FLOATS: dict[Function, Function] = {
    **dict(zip(_named(math, _SAME_NAME), _named(torch, _SAME_NAME))),
    math.fabs: torch.abs,
    operator.pow: torch.pow,
}
_BINARY = {*_named(math, "atan2 hypot copysign fmod pow"), operator.pow}
_TO_INT: dict[Function, Function] = {
    **dict(zip(_named(math, "floor ceil trunc"), _named(torch, "floor ceil trunc"))),
    int: torch.trunc,
    round: torch.round,
}


def compute(function: Function, *values: Any) -> Any:
    """`function(*values)` for bools, ints and floats, of which at least one is a Number."""
    kinds = list(map(kind_of, values))
    numbers = [x for x in values if type(x) is Number]
    narrowing = numbers[0].narrowing
    if None in kinds or narrowing.is_over or {x.narrowing for x in numbers} != {narrowing}:
        return function(*concrete(values))
    rows = narrowing.rows
    with native.without_modes(), native.without_transforms():
        # Computing for rows that do not run has no effect, and costs less than picking them out.
        size = min([x.data.shape[0] for x in numbers])
        wider = rows.ancestor(size) if size <= max(_CHEAP_ROWS, 4 * rows.size) else None
        for each in (wider, rows) if wider not in (None, rows) else (rows,):
            if (result := _with_tensors(function, values, kinds, each)) is not None:
                return Number(result[0], narrowing, result[1])
        columns = [x.values().tolist() if type(x) is Number else [x] * rows.size for x in values]
    return _with_python(function, columns, narrowing)


def _with_tensors(
    function: Function, values: Sequence[Any], kinds: list[Any], rows: Rows
) -> tuple[Tensor, int | None] | None:
    """The result for these rows and a limit on its magnitude, unless Python's may differ."""
    has_float = float in kinds
    if function in _GROWTH or function in _COMPARISONS or function is min or function is max:
        return _by_operator(function, values, kinds, rows)
    if function is bool or function is float:
        return _data(values[0], function, rows), None
    if function in _TO_INT and len(values) == 1:
        if not has_float:
            return _data(values[0], int, rows), None
        whole = _TO_INT[function](values[0].values(rows))
        return (whole.long(), None) if whole.abs().max() < INT_LIMIT / 2 else None
    if function in _RAISING and not has_float:
        base, exponent = (_data(x, int, rows, as_tensor=True) for x in values)
        least, most = map(int, exponent.aminmax())
        if least < 0 or most > 62:
            return None
        bound = max(1, magnitude(base))
        bound = bound if function is operator.rshift else function(bound, most)
        return (function(base, exponent), bound) if bound < INT_LIMIT else None
    if function in _ON_FLOATS and len(values) == 1 + (function in _BINARY):
        result = _ON_FLOATS[function](*(_data(x, float, rows, as_tensor=True) for x in values))
        return (result, None) if result.dtype == torch.bool or math.isfinite(result.sum()) else None
    return None


def _by_operator(
    function: Function, values: Sequence[Any], kinds: list[Any], rows: Rows
) -> tuple[Tensor, int | None] | None:
    has_float, is_comparison, bound = float in kinds, function not in _GROWTH, None
    kind: type = float if has_float or function is operator.truediv else int
    if function in _BITWISE or function is operator.invert:
        if has_float:
            return None
        kind = bool if kinds == [bool, bool] else int
    if kind is int and not is_comparison:
        if (bound := _bound(_GROWTH[function], values, INT_LIMIT, rows)) is None:
            return None
    elif kind is float and int in kinds and (is_comparison or not has_float):
        ints = [x for x, each in zip(values, kinds) if each is int]
        if _bound(lambda *bounds: max(bounds), ints, _EXACT_LIMIT, rows) is None:
            return None
    if function is min or function is max:
        first, second = (_data(x, kinds[0], rows, as_tensor=True) for x in values)
        is_better = second < first if function is min else second > first
        return torch.where(is_better, second, first), None
    if function not in _DIVISIONS:
        return function(*[_data(x, kind, rows) for x in values]), bound
    # A tensor's reflected division multiplies by a reciprocal, which rounds differently.
    above, below = _data(values[0], kind, rows, as_tensor=True), _data(values[1], kind, rows)
    has_no_zero = below.all() if isinstance(below, Tensor) else below
    return (_DIVISIONS[function](above, below), bound) if has_no_zero else None


def _data(value: Any, kind: Any, rows: Rows, as_tensor: bool = False) -> Any:
    if type(value) is Number:
        data = value.values(rows)
        return data if value.kind is kind else data.to(DTYPES[kind])
    if as_tensor:
        return torch.scalar_tensor(value, dtype=DTYPES[kind], device="cpu")
    return kind(value)


def _bound(growth: Callable[..., int], values: Sequence[Any], limit: int, rows: Rows) -> int | None:
    """The limits that the operands carry may be far above their values."""
    bound = growth(*[x.bound() if type(x) is Number else abs(x) for x in values])
    if bound >= limit:
        bound = growth(
            *(magnitude(x.values(rows)) if type(x) is Number else abs(x) for x in values)
        )
    return bound if bound < limit else None


def _with_python(function: Function, columns: list[list[Any]], narrowing: Any) -> Any:
    results: list[Any] = []
    for row in zip(*columns):
        try:
            results.append(function(*row))
        except (ArithmeticError, ValueError, TypeError) as error:
            results.append(error)
    # The rows part by what they get: numbers of one kind, one error, or one other value.
    sorts: dict[object, int] = {}
    labels = [sorts.setdefault(kind_of(x) or repr(x), len(sorts)) for x in results]
    with native.without_modes(), native.without_transforms():
        sort = Number(torch.tensor(labels, device="cpu"), narrowing)
    sort.value()
    if isinstance(results[0], Exception):
        raise results[0]
    if (kind := kind_of(results[0])) is None:
        return results[0]
    with native.without_modes(), native.without_transforms():
        return Number(torch.tensor(results, dtype=DTYPES[kind], device="cpu"), narrowing)


def _method(function: Function, is_reflected: bool) -> Function:
    def method(number: Number, *others: Any) -> Any:
        values = (*others, number) if is_reflected else (number, *others)
        if others and isinstance(others[0], Tensor):
            return operands.combine(function, *values)
        if others and not isinstance(others[0], (int, float)) and not hasattr(others[0], "dtype"):
            # Its own method may take a Number. Otherwise it needs the value, as `[0] * n` does.
            if not is_reflected and _is_written_in_python(others[0], function):
                return NotImplemented
            if function in (operator.eq, operator.ne) and not hasattr(others[0], "__abs__"):
                return NotImplemented
        return compute(function if len(values) < 3 else pow, *values)

    return method


def _is_written_in_python(value: object, function: Function) -> bool:
    reflected = getattr(type(value), f"__r{function.__name__.strip('_')}__", None)
    return hasattr(reflected, "__code__")


_function: Any
for _function in [*_COMPARISONS, *_named(operator, "neg pos abs invert"), round]:
    setattr(Number, f"__{_function.__name__}__", _method(_function, False))
for _function in [*_BITWISE, *_DIVISIONS, *_named(operator, "add sub mul pow lshift rshift")]:
    setattr(Number, f"__{_function.__name__.strip('_')}__", _method(_function, False))
    setattr(Number, f"__r{_function.__name__.strip('_')}__", _method(_function, True))
Number.__divmod__ = lambda a, b: (a // b, a % b)  # type: ignore[operator]
Number.__rdivmod__ = lambda b, a: (a // b, a % b)  # type: ignore[attr-defined]
