"""Models of the functions that take a Number where PyTorch expects one of Python's."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.compiler.arrays import Index, wrap
from batching.compiler.ir.graph import Unsupported
from batching.compiler.ir.values import DOUBLE, INT, Value, lift, select
from batching.compiler.lowerings.kinds import names
from batching.compiler.staging.functions import Functions, Models, has_numbers
from batching.compiler.staging.state import Staged
from batching.core.internals.autograd import CLAMP_SHARES_TIES
from batching.kernels import clamps
from batching.python.values import Number, kind_of

_OPERATORS = names("add sub mul truediv floordiv mod pow and or xor lshift rshift")
# They take a tensor wherever they take a number, and compute in the dtype of all their operands.
_PROMOTING = {side + name for name in _OPERATORS for side in ("", "i")} | names(
    "div true_divide floor_divide remainder fmod subtract multiply divide lt le gt ge eq ne clamp "
    "clip clamp_min clamp_max where lerp copysign xlogy"
)
_OPERANDS = names("input other exponent min max end weight")
_MOST_LISTED = 256


def _sample(value: Any) -> Any:
    """A real value that PyTorch would take in the same way."""
    if isinstance(value, (tuple, list)):
        return [_sample(x) for x in value]
    if type(value) is Staged:
        return torch.zeros(value.shape, dtype=value.dtype)
    return value.kind(1) if type(value) is Number else value


def flat(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list)):
        return [x for item in value for x in flat(item)]
    return [value]


def _common_dtype(operands: list[Any]) -> torch.dtype:
    found, *others = sorted(map(_sample, operands), key=lambda x: not isinstance(x, Tensor))
    for other in others:
        has_dims = any(getattr(x, "ndim", 0) for x in (found, other))
        found = torch.zeros((1,) * has_dims, dtype=torch.result_type(found, other))
    return found.dtype  # type: ignore[no-any-return]


def _needs_grad(f: Functions, args: Any) -> bool:
    return any(type(x) is Staged and f.machine.array(x).is_tracked for x in args)


def _promoted(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    def settled(x: Any) -> Any:
        return f.machine.value_of(x) if type(x) is Number and x.kind is bool else x

    if not has_numbers([*args, *kwargs.values()]):
        return NotImplemented
    is_clamp = function.__name__.startswith(("clamp", "clip"))
    if is_clamp and CLAMP_SHARES_TIES and _needs_grad(f, args):
        if (bounds := clamps.bounds_of(function.__name__, args, kwargs)) is None:
            return NotImplemented
        held = (f.scalar(x, args[0].dtype) if type(x) is Number else x for x in bounds)
        return f.plain(clamps.at_numbers, args[0], *held)
    args, kwargs = tuple(map(settled, args)), {key: settled(x) for key, x in kwargs.items()}
    if type(kwargs.get("alpha")) is Number:
        if [*map(type, args)] != [Staged] * 2 or args[0].dtype != args[1].dtype:
            return NotImplemented
        return f.call(
            function, args[0], f.call(operator.mul, args[1], kwargs.pop("alpha")), **kwargs
        )
    condition = {torch.where: 0, Tensor.where: 1}.get(function)
    operands = [x for n, x in enumerate(args) if n != condition]
    operands = [x for x in operands + [kwargs.get(x) for x in _OPERANDS] if x is not None]
    if len(operands) < 2 or not all(type(x) is Staged or kind_of(x) for x in operands):
        return NotImplemented
    if function is operator.truediv and type(args[0]) is Number:  # with PyTorch's own rounding
        return f.call(operator.mul, f.plain(args[1].reciprocal), args[0])
    dtype = _common_dtype(operands)
    if "pow" in function.__name__ and type(operands[0]) is Staged and dtype.is_floating_point:
        _require(f, operands[0], lambda x: x != -math.inf)  # a number, if it is 0.5, takes a root

    def tensor(x: Any) -> Any:
        return f.scalar(x, dtype) if kind_of(x) else x

    kwargs = {key: tensor(x) if key in _OPERANDS else x for key, x in kwargs.items()}
    return f.plain(function, *map(tensor, args), **kwargs)


def _fill(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or type(args[-1]) is not Number:
        return NotImplemented
    return f.plain(function, *args[:-1], f.scalar(args[-1], args[0].dtype))


def _full(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_named, e = "fill_value" in kwargs, f.machine.emitter
    value = kwargs["fill_value"] if is_named else args[-1] if args else None
    if type(value) is Staged and value.numel() == 1:
        value = f.item(value)
    if type(value) is not Number:
        return NotImplemented
    if is_named:
        out = f.plain(function, *args, **{**kwargs, "fill_value": _sample(value)})
    else:
        out = f.plain(function, *args[:-1], _sample(value), **kwargs)
    filled = e.new(out.shape, out.dtype, out.stride())
    e.copy(filled, f.machine.array(f.scalar(value, out.dtype)))
    return f.machine.tensor(filled)


def _linspace(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    ends = [f.item(x) if type(x) is Staged else x for x in args[:2]]
    if len(ends) < 2 or not has_numbers(ends) or not all(map(kind_of, ends)):
        return NotImplemented
    like, e = f.plain(function, 0.0, 1.0, *args[2:], **kwargs), f.machine.emitter
    if not like.is_floating_point() or (last := len(like) - 1) < 1:
        return NotImplemented
    low, high = (wrap(f.machine.lift(x), like.dtype) for x in ends)
    step, out = (high - low) / last, e.new(like.shape, like.dtype)

    def element(index: Index) -> Value:
        n = lift(index[0], INT)
        return select(
            2 * n < last, low + step * n.to(out.type), high - step * (last - n).to(out.type)
        )

    e.fill(out, element)
    return f.machine.tensor(out)


def _to_list(f: Functions, function: Any, tensor: Tensor) -> Any:
    if (array := f.machine.array(tensor)).size > _MOST_LISTED:
        raise Unsupported("a long tensor is made a list")

    def build(index: Index) -> Any:
        if len(index) == len(array.shape):
            return f.element(array, index)
        return f.machine.heap.add([build((*index, n)) for n in range(array.shape[len(index)])])

    return build(())


def _tensor(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = (*args, kwargs.pop("data")) if "data" in kwargs else args
    is_method = function is Tensor.new_tensor
    data, e = args[is_method], f.machine.emitter
    if not any(type(x) in (Staged, Number) for x in flat(data)):
        return f.plain(function, *args, **kwargs)
    if is_method and kwargs.get("dtype") is None:
        kwargs["dtype"] = args[0].dtype
    if not (like := torch.as_tensor(*_sample(args[is_method:]), **kwargs)).is_cpu:
        raise Unsupported("a kernel runs on the CPU alone")
    if type(data) is Staged and function is torch.as_tensor:
        return f.plain(data.to, like.dtype)
    if type(data) is Staged:
        return f.plain(lambda: data.detach().to(like.dtype, copy=True))
    items = [f.item(x) if type(x) is Staged and x.numel() == 1 else x for x in flat(data)]
    if len(items) != like.numel() or not all(map(kind_of, items)):
        raise Unsupported("a tensor is made of other things than numbers")
    out = e.new(like.shape, like.dtype)
    for n, item in enumerate(items):
        e.write_at(out.storage, n, e.read(f.machine.array(f.scalar(item, like.dtype))))
    return f.machine.tensor(out)


def _new(f: Functions, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    is_size = [*map(type, args)] == [torch.Size]
    if kwargs or not (is_size or {*map(type, args)} <= {int}):
        raise Unsupported("a kernel has no new")
    return f.plain(Tensor.new_empty, tensor, args[0] if is_size else args or (0,))


# Draws whose parameters are Numbers are the standard ones, with a shift and a scale.


def _require(f: Functions, value: Any, holds: Callable[[Any], Any]) -> None:
    if type(value) is Staged:
        condition = f.machine.lift(f.item(f.plain(lambda: holds(value).all())))
    else:
        condition = holds(f.machine.lift(value).to(DOUBLE))
    f.machine.emitter.guard(condition)


def _affine(f: Functions, drawn: Tensor, scale: Any, shift: Any) -> Tensor:
    for change, value in (Tensor.mul_, scale), (Tensor.add_, shift):
        f.call(change, drawn, f.plain(value.detach) if type(value) is Staged else value)
    return drawn


def _normal(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_method = function is Tensor.normal_
    keys = ("self", "mean", "std") if is_method else ("mean", "std", "size")
    given = dict(zip(keys, args)) | kwargs
    mean, std = given.pop("mean", 0.0), given.pop("std", 1.0)
    if not has_numbers([mean, std]) or not (is_method or function is torch.normal):
        return NotImplemented
    if is_method:
        drawn = f.plain(function, given.pop("self"), **given)
    else:
        like = mean if type(mean) is Staged else std
        zero = f.plain(lambda: like.clone().zero_()) if type(like) is Staged else 0.0
        drawn = f.plain(function, zero, 1.0, **given)
    _require(f, std, lambda x: x >= 0)
    return _affine(f, drawn, std, mean)


def _uniform(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 3 or not has_numbers(args) or function is not Tensor.uniform_:
        return NotImplemented
    low, high = (f.machine.lift(x).to(DOUBLE) for x in args[1:])
    f.machine.emitter.guard(low <= high)
    return _affine(f, f.plain(function, args[0], **kwargs), f.machine.number(high - low), args[1])


def _exponential(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not has_numbers(args):
        return NotImplemented
    _require(f, args[1], lambda x: x > 0)
    return f.call(Tensor.div_, f.plain(function, args[0], **kwargs), args[1])


def _bernoulli(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not has_numbers(args) or function is not Tensor.bernoulli_:
        return NotImplemented
    return f.plain(function, args[0], f.scalar(args[1], torch.float64), **kwargs)


def _integers(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    *bounds, size = (*args, kwargs.pop("size")) if "size" in kwargs else args or (None,)
    if not has_numbers(bounds) or {*map(kind_of, bounds)} != {int} or "dtype" in kwargs:
        return NotImplemented
    low, high = (f.machine.lift(x) for x in [0, *bounds][-2:])
    f.machine.emitter.guard((low < high) & (high - low <= 2**32) & (high - low > 0))
    drawn = f.plain(torch.rand, size, dtype=torch.float64, **kwargs)
    scaled = f.call(operator.mul, drawn, f.machine.number(high - low))
    return f.call(operator.add, f.plain(scaled.long), f.machine.number(low))


def _one_hot(f: Functions, function: Any, tensor: Tensor, num_classes: Any = -1) -> Any:
    """PyTorch checks the classes only of a tensor that has data."""
    count = f.machine.value_of(num_classes) if type(num_classes) is Number else num_classes
    _require(f, tensor, lambda x: (x >= 0) & ((x < count) | (count == -1)))
    return NotImplemented


def _all_close(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return f.item(f.plain(f.plain(torch.isclose, *args, **kwargs).all))


def _equal(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or [*map(type, args)] != [Staged] * 2:
        return NotImplemented
    return args[0].shape == args[1].shape and f.item(f.plain(lambda: (args[0] == args[1]).all()))


MODELS: Models = {
    "equal": _equal,
    "one_hot": _one_hot,
    "allclose": _all_close,
    **dict.fromkeys(_PROMOTING, _promoted),
    **dict.fromkeys(names("fill masked_fill index_fill"), _fill),
    **dict.fromkeys(names("full full_like new_full scalar_tensor"), _full),
    **dict.fromkeys(names("tensor as_tensor new_tensor"), _tensor),
    "linspace": _linspace,
    "tolist": _to_list,
    "new": _new,
    "normal": _normal,
    "uniform": _uniform,
    "exponential": _exponential,
    "bernoulli": _bernoulli,
    "randint": _integers,
}
