"""Taking an operator's arguments out of a level and its results back in; helpers for rules."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Op
from batching.rules.registry import Info


def tensors_of(values: Iterable[object]) -> Iterator[Tensor]:
    """The tensors among an operator's arguments or results, also those in lists."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_of(value)


def is_mapped(value: object) -> bool:
    """From a decomposition or a `when`, whether the value is mapped at the operator's level."""
    return isinstance(value, Tensor) and native.level_of(value) == native.depth()


def as_mapped(tensor: Tensor, size: int) -> Tensor:
    """From a decomposition, a shared tensor as a mapped one that is equal in all examples."""
    return native.attach(tensor.expand(size, *tensor.shape), 0, native.depth())


def detach_all(values: Sequence[Any], number: int) -> tuple[list[Any], list[Any]]:
    """The values outside a level, and their batch dims. A list has a list of dims."""
    inner, dims = [], []
    for value in values:
        dim: Any = None
        if isinstance(value, Tensor):
            value, dim = native.detach(value, number)
        elif isinstance(value, (list, tuple)):
            value, dim = detach_all(value, number)
        inner.append(value)
        dims.append(dim)
    return inner, dims


def attach_all(value: Any, dims: Any, number: int) -> Any:
    if isinstance(value, Tensor):
        return value if dims is None else native.attach(value, dims % value.ndim, number)
    if isinstance(value, (list, tuple)):
        if not isinstance(dims, (list, tuple)):
            dims = [dims] * len(value)
        attached = [attach_all(x, dim, number) for x, dim in zip(value, dims, strict=True)]
        return attached if isinstance(value, list) else tuple(attached)
    return value


def info_for(op: Op, values: Iterable[object], number: int) -> Info:
    level = levels.find(number)
    randomness = native.innermost_randomness() if level is None else level.options.randomness
    # Inside `cond`, the tensors know the number of examples better than the level does.
    for tensor in tensors_of(values):
        if native.level_of(tensor) == number:
            return Info(native.mapped_size(tensor, number) or 0, randomness, op, level)
    return Info(native.innermost_size() if level is None else level.size, randomness, op, level)


def run_rule(function: Callable[..., Any], op: Op, args: Args, kwargs: Kwargs) -> Any:
    """From a kernel or a decomposition, call a rule on arguments as one example sees them."""
    number = native.depth()
    info = info_for(op, args, number)
    inner, dims = detach_all(args, number)
    result = dispatcher.lowered(function, info, tuple(dims), *inner, **kwargs)
    if result is NotImplemented:
        return result
    outputs, out_dims = result
    if dispatcher.is_mutable(op):
        # What was written in place goes back as the object that came in.
        for arg, value in zip(args, inner):
            if value is outputs:
                return arg
    return attach_all(outputs, out_dims, number)


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """The tensor with the examples in dim 0. A shared one is expanded, not copied."""
    if dim is None:
        return tensor.expand(size, *tensor.shape)
    return tensor if dim == 0 else tensor.movedim(dim, 0)


def example_shape(tensor: Tensor, dim: int | None) -> torch.Size:
    shape = tensor.shape
    return shape if dim is None else shape[:dim] + shape[dim + 1 :]


def aligned(tensors: Sequence[Tensor], dims: Sequence[int | None], size: int) -> list[Tensor]:
    """The tensors with the examples in dim 0, padded to one rank so that they broadcast."""
    fronts = [batch_first(tensor, dim, size) for tensor, dim in zip(tensors, dims)]
    rank = max(front.ndim for front in fronts)
    return [front[(slice(None),) + (None,) * (rank - front.ndim)] for front in fronts]
