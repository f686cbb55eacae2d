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
from batching.rejoin.numbers import operands
from batching.rejoin.numbers.number import DTYPES, INT_LIMIT, Number, concrete, kind_of

Function = Callable[..., Any]

# Up to here a float holds every int.
_EXACT_LIMIT = 2**53


def _named(module: object, names: str) -> list[Function]:
    return [getattr(module, name) for name in names.split()]


_COMPARISONS = _named(operator, "eq ne lt le gt ge")
_BITWISE = _named(operator, "and_ or_ xor")
_DIVISIONS = _named(operator, "truediv floordiv mod")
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
    kinds = [kind_of(value) for value in values]
    narrowing = next(value for value in values if type(value) is Number).narrowing
    is_foreign = any(type(x) is Number and x.narrowing is not narrowing for x in values)
    if None in kinds or is_foreign or narrowing.is_over:
        return function(*concrete(values))
    with native.without_modes(), native.without_transforms():
        result = _with_tensors(function, values, kinds)
        if result is not None:
            return Number(result[0], narrowing, result[1])
        size = narrowing.rows.size
        columns = [x.values().tolist() if type(x) is Number else [x] * size for x in values]
    return _with_python(function, columns, narrowing)


def _with_tensors(
    function: Function, values: Sequence[Any], kinds: list[Any]
) -> tuple[Tensor, int | None] | None:
    """The result and a limit on its magnitude, unless Python's may differ."""
    has_float = float in kinds
    if function is bool or function is float:
        return _data(values[0], function), None
    if function in _TO_INT and len(values) == 1:
        if not has_float:
            return _data(values[0], int), None
        whole = _TO_INT[function](values[0].values())
        return (whole.long(), None) if whole.abs().max() < INT_LIMIT / 2 else None
    if function in _ON_FLOATS and (has_float or function is not operator.pow):
        if len(values) != 1 + (function in _BINARY):
            return None
        result = _ON_FLOATS[function](*(_data(x, float, as_tensor=True) for x in values))
        return (result, None) if result.dtype == torch.bool or math.isfinite(result.sum()) else None
    if function in (operator.pow, operator.lshift, operator.rshift):
        return None if has_float else _raised(function, *values)
    is_comparison = function in _COMPARISONS or function in (min, max)
    if not (is_comparison or function in _GROWTH):
        return None
    kind: type = float if has_float or function is operator.truediv else int
    if function in _BITWISE or function is operator.invert:
        if has_float:
            return None
        kind = bool if kinds == [bool, bool] else int
    bound = None
    if kind is int and not is_comparison:
        if (bound := _bound(_GROWTH[function], values, INT_LIMIT)) is None:
            return None
    elif kind is float and (is_comparison or not has_float):
        ints = [x for x, each in zip(values, kinds) if each is int]
        if ints and _bound(lambda *bounds: max(bounds), ints, _EXACT_LIMIT) is None:
            return None
    if function in (min, max):
        first, second = (_data(x, kinds[0], as_tensor=True) for x in values)
        return torch.where(
            second < first if function is min else second > first, second, first
        ), None
    # A tensor's reflected division multiplies by a reciprocal, which rounds differently.
    data = [_data(x, kind, n == 0 and function in _DIVISIONS) for n, x in enumerate(values)]
    if function in _DIVISIONS and not (data[1].all() if isinstance(data[1], Tensor) else data[1]):
        return None
    return function(*data), bound


def _raised(function: Function, base: Any, exponent: Any) -> tuple[Tensor, int] | None:
    """A power or a shift of ints, if it is an int of 64 bits."""
    data = [_data(x, int, as_tensor=True) for x in (base, exponent)]
    least, most = map(int, data[1].aminmax())
    if least < 0 or most > 62:
        return None
    size = max(1, *(abs(int(end)) for end in data[0].aminmax()))
    bound = size if function is operator.rshift else function(size, most)
    return (function(*data), bound) if bound < INT_LIMIT else None


def _data(value: Any, kind: Any, as_tensor: bool = False) -> Any:
    if type(value) is Number:
        data = value.values()
        return data if value.kind is kind else data.to(DTYPES[kind])
    return torch.scalar_tensor(value, dtype=DTYPES[kind]) if as_tensor else kind(value)


def _bound(growth: Callable[..., int], values: Sequence[Any], limit: int) -> int | None:
    for exact in False, True:
        bounds = (x.bound(exact) if type(x) is Number else abs(x) for x in values)
        if (bound := growth(*bounds)) < limit:
            return bound
    return None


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
        sort = Number(torch.tensor(labels), narrowing)
    sort.value()
    if isinstance(results[0], Exception):
        raise results[0]
    if (kind := kind_of(results[0])) is None:
        return results[0]
    with native.without_modes(), native.without_transforms():
        return Number(torch.tensor(results, dtype=DTYPES[kind]), narrowing)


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
