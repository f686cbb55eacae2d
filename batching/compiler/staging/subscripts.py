"""An index that differs between the examples gives a view whose offset does."""

from typing import Any

import torch
from torch import Tensor

from batching.compiler.arrays import Position, type_for
from batching.compiler.ir.graph import Unsupported
from batching.compiler.ir.values import INT, Value, lift, make, select
from batching.compiler.staging.functions import Functions, Models, has_numbers
from batching.compiler.staging.scalars import flat
from batching.compiler.staging.state import Staged
from batching.python.values import Number, kind_of


def _key(f: Functions, key: Any) -> Any:
    """With a Number for each tensor that stands for an int, and a tensor for a list of those."""
    if type(key) is slice:
        return slice(*(_key(f, x) for x in (key.start, key.stop, key.step)))
    if type(key) is Staged:
        is_int = not key.ndim and type_for(key.dtype) is INT and key.dtype is not torch.uint8
        return f.item(key) if is_int else key
    if isinstance(key, (list, tuple)) and any(type(x) in (Staged, Number) for x in flat(key)):
        if not all(kind_of(x) or (type(x) is Staged and not x.ndim) for x in flat(key)):
            raise Unsupported("an index is a list of tensors")
        return f.call(torch.tensor, key)
    return key


def _dims_used(key: Any) -> int:
    if type(key) is Staged and key.dtype in (torch.bool, torch.uint8):
        return key.ndim
    if isinstance(key, (list, tuple)) and {*map(type, flat(key))} == {bool}:
        return torch.tensor(key).ndim
    return int(key is not None and key is not ... and kind_of(key) is not bool)


def _subscript(f: Functions, function: Any, tensor: Tensor, key: Any, /, *value: Any) -> Any:
    if type(key) is list and any(type(x) is Staged for x in key):
        raise Unsupported("an index is a list of tensors")  # PyTorch takes it for a tuple
    array, keys = (
        f.machine.array(tensor),
        [_key(f, x) for x in (key if type(key) is tuple else [key])],
    )
    dim, offset, used = 0, array.offset, list(map(_dims_used, keys))
    for n, (each, count) in enumerate(zip(keys, used)):
        if count and dim < len(array.shape) and has_numbers(each):
            keys[n], start = _shifted(f, each, array.shape[dim])
            offset = offset + start * array.strides[dim]
        dim += max(0, len(array.shape) - sum(used)) if each is ... else count
    if offset is not array.offset:
        tensor = f.machine.tensor(array._replace(offset=offset))
    given = [f.scalar(x, array.dtype) if type(x) is Number else x for x in value]
    if any(isinstance(x, (list, tuple)) for x in value):
        raise Unsupported("a list is written into a tensor")
    return f.plain(function, tensor, tuple(keys) if type(key) is tuple else keys[0], *given)


def _base_and_constant(value: Value) -> tuple[Value | None, int]:
    if value.is_constant:
        return None, value.detail
    if value.op == "add" and value.args[1].is_constant:
        return value.args[0], value.args[1].detail
    return value, 0


def _shifted(f: Functions, key: Any, size: int) -> tuple[Any, Position]:
    """A fixed key that picks as much, and from where on it has to."""
    machine, e = f.machine, f.machine.emitter
    if type(key) is Number:
        return (0, e.checked(key.data, size)) if key.kind is int and size else (key, 0)
    is_plain = key.step is None or (type(key.step) is int and key.step == 1)
    if not is_plain or not all(x is None or kind_of(x) is int for x in (key.start, key.stop)):
        return key, 0
    ends = [machine.lift(y if x is None else x) for x, y in ((key.start, 0), (key.stop, size))]
    (base, low), (other, high) = map(_base_and_constant, ends)
    if base is other and 0 < high - low <= size:  # an example leaves whose window is cut short
        return slice(0, high - low), e.checked(ends[0], size - (high - low) + 1, False)
    zero, last = lift(0, INT), lift(size, INT)
    start, stop = (make("min", make("max", select(x < 0, x + size, x), zero), last) for x in ends)
    length = machine.settle(make("max", stop - start, zero))
    return slice(0, length), e.checked(start, size - length + 1, False) if length else 0


def _select(f: Functions, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Also `narrow`, which has a length."""
    if kwargs or len(args) < 3:
        return NotImplemented
    tensor, dim, index, *length = args
    if type(dim) is not int or not -tensor.ndim <= dim < tensor.ndim or has_numbers(length):
        return NotImplemented
    array, index = f.machine.array(tensor), _key(f, index)
    size = array.shape[dim] - (length[0] - 1 if length else 0)
    if type(index) is not Number or index.kind is not int or size < 1:
        return NotImplemented
    offset = (
        array.offset + f.machine.emitter.checked(index.data, size, not length) * array.strides[dim]
    )
    return f.plain(function, f.machine.tensor(array._replace(offset=offset)), dim, 0, *length)


MODELS: Models = {
    "getitem": _subscript,
    "setitem": _subscript,
    "select": _select,
    "narrow": _select,
}
