"""Keeps lengths symbolic through common operators whose batching kernels would fix them.

Any other such operator is recorded again for each length. A way returns NotImplemented for a call
that it does not cover.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import dispatcher, modes, native
from batching.rules.arguments import batch_first, tensors_of


class KeepsLengths(modes.Mode):
    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        way, result = _WAYS.get(func), NotImplemented
        if way and args and native.depth() == 1 and not dispatcher.inside_kernel():
            mapped = _mapped(args, kwargs)
            if "out" not in kwargs and any(torch.SymInt in map(type, x.shape) for x in mapped):
                result = way(func, *args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result


def _mapped(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return list(filter(native.is_batched, tensors_of((*args, *kwargs.values()))))


def _for_all(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Call a function on plain tensors with the examples in dim 0."""
    level = levels.current()
    assert level is not None
    parts = [native.detach(x, 1) for x in tensors]
    with native.innermost_lifted():
        result = function(*(batch_first(x, dim, level.size) for x, dim in parts))
    return modes.substitute(lambda x: native.attach(x, 0, 1), result)


def _join(func: Any, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> Any:
    dim, rank = dim if axis is None else axis, max(x.ndim for x in tensors)
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    # An empty vector goes with any shape.
    kept = [x for x in tensors if x.ndim == rank or x.numel()]
    return _for_all(lambda *parts: func(parts, dim + (dim >= 0)).to(dtype), *kept)


def _gather(func: Any, input: Tensor, dim: int, index: Tensor, **options: Any) -> Any:
    if not (input.ndim and index.ndim):
        return NotImplemented
    return _for_all(lambda x, index: func(x, dim + (dim >= 0), index), input, index)


def _by_sample(rank: int | None, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For a function that treats each sample of `rank` dims alone. None is all but the first."""
    if _mapped(args, kwargs):
        return NotImplemented
    if x.ndim == rank:
        return _for_all(lambda x: func(x, *args, **kwargs), x)

    def folded(x: Tensor) -> Any:
        result = func(x.flatten(0, 1), *args, **kwargs)
        return modes.substitute(lambda y: y.unflatten(0, x.shape[:2]), result)

    return _for_all(folded, x)


def _layer_norm(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _by_sample(x.ndim, func, x, *args, **kwargs)


def _pad(
    func: Any, x: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Any:
    rank = x.ndim if mode == "constant" else len(pad) // 2 + 1
    return _by_sample(rank, func, x, pad, mode, value)


def _of_classes(func: Any, x: Tensor, target: Tensor, **options: Any) -> Any:
    is_plain = options["size_average"] is options["reduce"] is None and not _mapped((), options)
    if not is_plain or x.ndim < 2 or target.is_floating_point():
        return NotImplemented
    reduction, weight = options.pop("reduction"), options["weight"]

    def unreduced(x: Tensor, target: Tensor) -> Tensor:
        losses = func(x.flatten(0, 1), target.flatten(0, 1), reduction="none", **options)
        return losses.view(target.shape)  # type: ignore[no-any-return]

    losses = _for_all(unreduced, x, target)
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    counts = target != options["ignore_index"]
    total = (counts if weight is None else counts * weight[target * counts]).sum()
    return (losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)) / total).to(
        losses.dtype
    )


_WAYS: dict[object, Callable[..., Any]] = {
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate, torch.stack), _join),
    **dict.fromkeys((torch.gather, Tensor.gather), _gather),
    **dict.fromkeys((F.cross_entropy, F.nll_loss), _of_classes),
    F.layer_norm: _layer_norm,
    F.pad: _pad,
    F.interpolate: functools.partial(_by_sample, None),
}
for _rank in 1, 2, 3:
    for _name in "conv", "conv_transpose", "avg_pool", "max_pool":
        _WAYS[getattr(F, f"{_name}{_rank}d")] = functools.partial(_by_sample, _rank + 1)
