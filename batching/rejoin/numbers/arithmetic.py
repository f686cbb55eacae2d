"""Python's arithmetic on Numbers, bit for bit.

A tensor operator does the work where IEEE 754 or the ints leave it no choice. Python does the rest,
row by row: PyTorch's roots, powers and logarithms differ from the C library's in the last bit.
"""

import array
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import AnyFunction
from batching.core.internals import native
from batching.python import numbers
from batching.python.numbers import Entry, Guard
from batching.python.syntax.program import At
from batching.python.values import INT_LIMIT, Number, kind_of, throw
from batching.rejoin.context import Context
from batching.rejoin.groups.rows import Rows
from batching.rejoin.numbers import storage
from batching.rejoin.numbers.storage import DTYPES, number_of, values_of

# Up to here a float holds every int.
_EXACT_LIMIT = 2**53
_CHEAP_ROWS = 4096

# These take a Python number in place of either operand, and the others need tensors.
_OPERATORS = {
    x: getattr(operator, f"__{x}__")
    for x in [
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "add",
        "sub",
        "mul",
        "neg",
        "abs",
        "and",
        "or",
        "xor",
        "invert",
    ]
}
_ON_ANY: dict[str, Callable[..., Tensor]] = {
    **{
        x: getattr(torch, x)
        for x in ["isnan", "isinf", "isfinite", "copysign", "trunc", "floor", "ceil", "round"]
    },
    "same": lambda x: x,
    "not": torch.logical_not,
    "truediv": torch.div,
    "min": lambda first, second: torch.where(second < first, second, first),
    "max": lambda first, second: torch.where(second > first, second, first),
}
_ON_INTS = {x: getattr(operator, x) for x in ["floordiv", "mod", "pow", "lshift", "rshift"]}
# From limits on the magnitude of int operands to one on that of the result.
_GROWTH: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("add", "sub"), operator.add),
    **dict.fromkeys(("floordiv", "mod", "neg", "abs"), lambda *bounds: max(bounds)),
    "mul": operator.mul,
    "pow": lambda base, count: max(1, base) ** min(count, 64),
    "lshift": lambda base, count: base << min(count, 64),
}


def compute(context: Context, at: At, function: AnyFunction, values: Sequence[Any]) -> Any:
    entry, rows = numbers.entry_for(function, list(map(kind_of, values))), context.rows
    context.tally.leaves += 1
    with native.without_modes(), native.without_transforms():
        if entry is not None and (primitive := _primitive(entry)) is not None:
            # Computing for rows that do not run has no effect, and is cheaper than a cut.
            size = min([x.data.tensor.shape[0] for x in values if type(x) is Number])
            wider = rows.ancestor(size) if size <= max(_CHEAP_ROWS, 4 * rows.size) else None
            for each in (wider, rows) if wider not in (None, rows) else (rows,):
                if (result := _with_tensors(context, entry, primitive, values, each)) is not None:
                    return result
        columns = [
            values_of(context, x).tolist() if type(x) is Number else itertools.repeat(x)
            for x in values
        ]
    return _with_python(context, at, function, values, columns)


def _primitive(entry: Entry) -> Callable[..., Tensor] | None:
    name = entry.primitive
    return (
        _OPERATORS.get(name)
        or _ON_ANY.get(name)
        or (_ON_INTS.get(name) if entry.operands is int else None)
    )


def _with_tensors(
    context: Context,
    entry: Entry,
    primitive: Callable[..., Tensor],
    values: Sequence[Any],
    rows: Rows,
) -> Number | None:
    """The result for these rows, unless a guard fails for one of them."""
    kind, name, guards, bound = entry.operands, entry.primitive, entry.guards, None
    dtype, operands = DTYPES[kind], []
    for value in values:
        if type(value) is Number:
            data = values_of(context, value, rows)
            operands.append(data if value.kind is kind else data.to(dtype))
        elif name in _OPERATORS:
            operands.append(kind(value))
        else:
            operands.append(torch.scalar_tensor(kind(value), dtype=dtype, device="cpu"))
    if guards is not Guard.NONE:
        last = operands[-1]
        if Guard.DIVISOR in guards and not last.all():
            return None
        if Guard.COUNT in guards and not 0 <= last.min() <= last.max() <= 62:
            return None
        if (
            Guard.EXACT in guards
            and (ints := [x for x in values if kind_of(x) is int])
            and _bound(context, _GROWTH["abs"], ints, _EXACT_LIMIT, rows) is None
        ):
            return None
        if (
            Guard.FITS in guards
            and kind is int
            and (bound := _bound(context, _GROWTH[name], values, INT_LIMIT, rows)) is None
        ):
            return None
    result = primitive(*operands)
    if kind is float and entry.result is int:
        return number_of(context, result.long()) if result.abs().max() < INT_LIMIT / 2 else None
    return number_of(context, result, bound)


def _bound(
    context: Context, growth: Any, values: Sequence[Any], limit: int, rows: Rows
) -> int | None:
    """The limits that the operands carry may be far above their values."""
    bound: int = growth(*[storage.bound_of(x) if type(x) is Number else abs(x) for x in values])
    if bound >= limit:
        found = (values_of(context, x, rows) if type(x) is Number else x for x in values)
        bound = growth(*(storage.magnitude(x) if type(x) is Tensor else abs(x) for x in found))
    return bound if bound < limit else None


def _with_python(
    context: Context, at: At, function: AnyFunction, values: Sequence[Any], columns: list[Any]
) -> Any:
    results: list[Any] = []
    rows = map(function, *columns)
    context.tally.references += 4 * context.rows.size * len(columns)
    while len(results) < context.rows.size:
        try:
            results.extend(rows)
        except Exception as error:
            results.append(error.with_traceback(None))
    if (number := _packed(context, results)) is not None:
        return number
    first = results[0]
    context.tally.references += 12 * len(results) * (len(first) if type(first) is tuple else 1)
    sorts: dict[object, int] = {}
    labels = [sorts.setdefault(_sort_of(x), len(sorts)) for x in results]
    is_shown = type(first) is str and float in map(kind_of, values)
    storage.value_of(context, _packed(context, labels), float if is_shown else int)
    if isinstance(first, Exception):
        at(throw, first)
    if type(first) is tuple and _sort_of(first) is not None:
        return tuple([_packed(context, list(column)) for column in zip(*results)])
    if type(first) in (str, bytes, int, complex):
        return first
    given = [storage.value_of(context, x) if type(x) is Number else x for x in values]
    return context.heap.adopt([at(function, *given)])


def _sort_of(result: Any) -> object:
    """The rows part by what they get: numbers of the same kinds, one error, or one other value."""
    if (kind := kind_of(result)) is not None:
        return kind
    if type(result) is tuple:
        return None if None in (kinds := tuple(map(kind_of, result))) else kinds
    if type(result) is int:
        return result
    is_shown_whole = type(result) in (str, bytes, complex) or isinstance(result, Exception)
    return repr(result) if is_shown_whole else None


def _packed(context: Context, results: list[Any]) -> Any:
    kind, *others = set(map(type, results))
    if others or kind not in DTYPES:
        return None
    try:
        items = array.array({bool: "b", int: "q", float: "d"}[kind], results)
    except OverflowError:
        return None
    with native.without_modes(), native.without_transforms():
        return number_of(context, torch.frombuffer(items, dtype=DTYPES[kind]))
