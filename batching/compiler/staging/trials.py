"""An operator's run on real tensors of the right shapes.

That gives the shape, the dtype and the strides of its result, and raises what the loop would raise.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from batching.compiler import schemas
from batching.compiler.arrays import Array, dense_strides
from batching.compiler.lowerings.draws import DRAWS
from batching.compiler.lowerings.kinds import names
from batching.core.internals import dispatcher
from batching.core.internals.dispatcher import Op

# Their ints must not be 0, which is what an index has to be.
_NEED_ONES = names("div floor_divide remainder fmod pow _assert_async")
_LARGEST_FILLED = 1 << 16


def map_arrays(function: Callable[[Array], Any], value: Any) -> Any:
    """In lists, tuples and dicts too."""
    if type(value) is Array:
        return function(value)
    if type(value) is dict:
        return {key: map_arrays(function, x) for key, x in value.items()}
    return [map_arrays(function, x) for x in value] if type(value) in (list, tuple) else value


def arrays_in(value: Any) -> list[Array]:
    found: list[Array] = []
    map_arrays(found.append, value)
    return found


def _described(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind is Array:
        return value.shape, value.strides, value.dtype
    return tuple(map(_described, value)) if kind is list or kind is tuple else (kind, value)


def _like(array: Array, op: Op) -> Tensor:
    shape, strides, dtype = array.shape, array.strides, array.dtype
    span = 1 + sum((n - 1) * step for n, step in zip(shape, strides)) if array.size else 0
    if schemas.is_view(op):
        return torch.empty(span, dtype=dtype).as_strided(shape, strides)
    if span > _LARGEST_FILLED:
        span, strides = array.size, dense_strides(shape, strides)
    if span > _LARGEST_FILLED and array.type.is_float:
        return torch.empty_strided(shape, strides, dtype=dtype)
    fill = array.type.is_float or dispatcher.base_name(op).rstrip("_") in _NEED_ONES
    return torch.full((span,), fill, dtype=dtype).as_strided(shape, strides)


class Trials:
    def __init__(self) -> None:
        self.results: dict[Hashable, Any] = {}

    def __call__(self, op: Op, given: dict[str, Any]) -> Any:
        if (key := (op, *map(_described, given.values()))) not in self.results:
            tried = map_arrays(lambda x: _like(x, op), given)
            if "check_errors" in tried:
                tried["check_errors"] = False
            call = schemas.try_draw if dispatcher.base_name(op) in DRAWS else schemas.call
            self.results[key] = call(op, tried)
        return self.results[key]
