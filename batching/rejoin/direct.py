"""The commonest tensor operators, called around the modes, which would cost more than they do.

All that the modes would do for such a call is to cut its operands down to the rows that run. Each
function returns None where that may not be so, and the call then takes the ordinary way.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import AnyFunction, Args
from batching.core.internals import native
from batching.core.internals.native import attach, detach, without_modes
from batching.python.syntax.program import At
from batching.python.values import Number
from batching.rejoin.context import Context
from batching.rejoin.numbers.storage import values_of
from batching.watch import effects

_COMPARISONS = {getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ARITHMETIC = {getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")}
_ELEMENTWISE = _COMPARISONS | _ARITHMETIC
OPERATORS = {getattr(operator, x) for x in ("matmul", "neg", "and_", "or_", "invert", "mod", "abs")}
OPERATORS |= _ELEMENTWISE
PURE = effects.pure_functions()

_TENSORS = {Tensor, torch.nn.Parameter}
_CONSTANTS = {int, float, bool, str, type(None), torch.dtype, torch.memory_format}
_SCALARS = (int, float)
_WIDE = (torch.float32, torch.float64)


def call(
    context: Context, at: At, function: AnyFunction, args: Args, kwargs: dict[str, Any]
) -> Tensor | None:
    """Call a function that changes nothing, and gives a new tensor."""
    if not context.is_unobserved():
        return None
    if kwargs and not _CONSTANTS.issuperset(map(type, kwargs.values())):
        return None
    with without_modes():
        if (operands := _operands(context, function, args)) is None:
            return None
        context.count_call()
        try:
            is_pair = function in _ELEMENTWISE and len(operands) == 2 and not _has_grad(context)
            result = _elementwise(context.number, function, *operands) if is_pair else None
            return at(function, *operands, **kwargs) if result is None else result
        except Exception:
            # The watcher has to see the error, since only some examples may have caused it.
            return None


def _has_grad(context: Context) -> bool:
    return native.depth() > context.number


def _operands(context: Context, function: Any, values: Any) -> list[Any] | None:
    """Those for the rows that run. None unless one is mapped, since the watcher notes the rest."""
    number, size, operands, is_mapped = context.number, context.rows.size, [], False
    stand_in = context.level.run.stand_in if _has_grad(context) else None
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            if stand_in is None:
                inner, dim = detach(value, number)
            elif -1 <= (level := native.level_of(value)) <= number + 1:
                value = value if level > number else stand_in(value)
                inner, dim = detach(native.unwrapped(value), number)
            else:
                return None
            if dim is not None:
                is_mapped = True
                if inner.shape[dim] != size:
                    value = context.cut(value)
            elif stand_in is not None and value.requires_grad:
                value = context.cut(value)
            elif native.level_of(inner) == -1:
                context.weigh(inner)
        elif kind is Number:
            if (value := _as_operand(context, function, value, values)) is None:
                return None
            is_mapped = True
        elif kind is list or kind is tuple:
            if (value := _operands(context, None, value)) is None:
                return None
            is_mapped = True
        elif kind not in _CONSTANTS:
            return None
        operands.append(value)
    return operands if is_mapped else None


def _as_operand(
    context: Context, function: AnyFunction, number: Number, pair: Any
) -> Tensor | None:
    """Beside a tensor of floats, a Python number takes its dtype."""
    if function not in _ELEMENTWISE or (function is operator.pow and number.kind is not float):
        return None
    other = pair[pair[0] is number]
    if type(other) is not Tensor or other.dtype not in _WIDE or not other.is_cpu:
        return None
    data = values_of(context, number)
    return attach(data if data.dtype is other.dtype else data.to(other.dtype), 0, context.number)


def _elementwise(number: int, function: AnyFunction, left: object, right: object) -> Tensor | None:
    """Operands of one dtype and rank have no need of the rule that aligns and promotes them."""
    if type(left) is Tensor:
        left, dim = detach(left, number)
        if type(right) is Tensor:
            right, other_dim = detach(right, number)
            is_plain = other_dim == 0 and left.dtype is right.dtype and left.ndim == right.ndim
        else:
            is_plain = type(right) in _SCALARS and left.dtype in _WIDE
    elif type(left) in _SCALARS and type(right) is Tensor:
        right, dim = detach(right, number)
        is_plain = right.dtype in _WIDE
    else:
        return None
    if dim != 0 or not is_plain:
        return None
    return attach(function(left, right), 0, number)


def view(context: Context, at: At, tensor: Tensor, key: object) -> Tensor | None:
    """`tensor[key]`, with all the rows that the tensor has, for a key of ints and slices."""
    if native.level_of(tensor) != native.depth() or not context.is_unobserved():
        return None
    if not native.is_mapped_at(tensor, context.number):
        return None
    if type(key) is not int and not effects.is_constant_key(key):
        return None
    context.count_call()
    with without_modes():
        try:
            result: Tensor = at(operator.getitem, tensor, key)
            return result
        except IndexError:
            return None
