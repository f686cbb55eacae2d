"""Tensor methods whose look at the layout the mapped dim would upset."""

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import native
from batching.core.levels import Level
from batching.rules.aliasing import copies
from batching.rules.arguments import tensors_of

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def is_contiguous(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> bool:
    x, rank = args[0], _RANKS.get(kwargs.get("memory_format"))  # type: ignore[arg-type]
    if rank is None or not native.is_mapped(x):
        return NotImplemented
    return x.ndim == rank and example_of(x).is_contiguous(**kwargs)


def describe(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """`stride` and `is_contiguous`, as the tensor of one example would answer."""
    x, found = args[0], copies.find(args[0])
    if found is not None and found[1].model is not None and x is found[1].whole():
        source, key = found[1].model
        example = _as_in_loop(level, source)
        with native.without_transforms():
            example = example[key]
        if example.shape == args[0].shape:
            return func(example, *args[1:], **kwargs)
    if copies.breaks_layout(level, x):
        return func(example_of(x), *args[1:], **kwargs)
    return is_contiguous(level, func, args, kwargs)


def _as_in_loop(level: Level, x: Tensor) -> Tensor:
    if copies.breaks_layout(level, x):
        return example_of(x)
    with native.without_transforms():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def refuse_bookkeeping(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """`_base` and `_version`, which PyTorch keeps for all the examples together."""
    if native.is_mapped_at(args[0], level.number):
        cause = "the base or the version of a mapped tensor is read"
        levels.refuse(cause, "Move that part into batching.per_example.", level=level)
    return NotImplemented


def contiguous(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    if len(args) == 1 and not kwargs and level.run.copies is None:
        if args[0].is_contiguous():
            return args[0]
        data, dim = native.detach(args[0], level.number)
        if dim == 0 and native.depth() == 1 and data.stride(0) == max(data.stride()):
            # The copy that one example would make too, without the gate on `clone`.
            with native.innermost_lifted():
                return native.attach(data.contiguous(), 0, level.number)
    already = is_contiguous(level, func, args, kwargs)
    if already is NotImplemented:
        return reshape(level, func, args, kwargs)
    return args[0] if already else args[0].clone(**kwargs)


def reshape(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    """The strides decide between a view and a copy, and ours may not be those of one example."""
    x = args[0] if args else next(tensors_of(kwargs.values()))
    record = found[1] if (found := copies.find(x)) else None
    is_broken = copies.breaks_layout(level, x)
    if record is None and not is_broken:
        return NotImplemented
    result = func(*args, **kwargs)
    is_view = native.storage_id(result) == native.storage_id(x)
    if record is not None and record.model is not None:
        source, key = record.model
        example = example_of(source)
        with native.without_transforms():
            example = example[key]
        if x is record.whole():
            if not _is_view(func, example, result.shape):
                return result.clone() if is_view else result
        elif is_view and not example.is_contiguous():
            record.unlink()
    if is_broken and not is_view and _is_view(func, example_of(x), result.shape):
        copies.note(level, x, result, copies.LAYOUT)
    return result


def _is_view(func: TorchFunction, example: Tensor, shape: torch.Size) -> bool:
    with native.without_transforms():
        dense = func in (Tensor.contiguous, Tensor.ravel, torch.ravel)
        result = example.contiguous() if dense else example.reshape(shape)
    return native.storage_id(result) == native.storage_id(example)


def view(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    """The dim of the examples may lie between two dims that the view merges. A copy then serves."""
    x = args[0]
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        found = (levels.find(native.level_of(layer)) for layer in native.layers(x))
        owner = next(filter(None, found), None)
        given = [*args[1:], *kwargs.values()]
        if owner is None or not given or isinstance(given[0], torch.dtype):
            raise
    size = given[0].shape if func is Tensor.view_as else given[0] if len(given) == 1 else given
    example = example_of(x)
    with native.without_transforms():
        shape = example.view(size).shape
    copy = x.reshape(shape)
    copies.note(owner, x, copy, copies.LAYOUT)
    return copy


def as_strided(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    """The strides that a user gives count on an example without gaps."""
    if copies.breaks_layout(level, next(tensors_of((*args, *kwargs.values())))):
        cause = "as_strided reads a tensor that has the mapped dim between its own in memory"
        levels.refuse(cause, "Call .contiguous() first.", level=level)
    return NotImplemented


def squeeze(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    """The native kernel refuses dim -1 of a scalar. A gate would slow every other squeeze."""
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    if args and args[0].ndim == 0 and dim in (-1, (-1,), [-1]) and "out" not in kwargs:
        return func(args[0], 0)
    return NotImplemented


def example_of(x: Tensor) -> Tensor:
    """A meta tensor with the strides of `x`, less the gaps that the dims of maps leave in them."""
    strides = list(x.stride())
    gaps = [
        (native.unwrapped(layer).stride(dim), native.unwrapped(layer).shape[dim])
        for layer in native.layers(x)
        if (dim := native.batch_dim_of(layer)) >= 0
    ]
    for step, count in sorted(gaps, reverse=True):
        if step and count:
            strides = [s // count if s % (step * count) == 0 else s for s in strides]
    with native.without_transforms():
        return torch.empty_strided(x.shape, strides, dtype=x.dtype, device="meta")
