"""Reductions, where the native kernels miss a case."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.core.internals.dispatcher import Op
from batching.rules import registry
from batching.rules.arguments import batch_first
from batching.rules.registry import Info, decomposition, rule


def _keeps_all_dims(x: Tensor, dim: int | None = None, keepdim: bool = False) -> bool:
    return keepdim and dim is None


def _over_all_dims(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    result, shape = op(x), [1] * x.ndim
    return (
        result.view(shape) if isinstance(result, Tensor) else tuple(y.view(shape) for y in result)
    )


for _op in registry.overloads(["argmax", "argmin", "aminmax"]):
    decomposition(_op, when=_keeps_all_dims)(partial(_over_all_dims, _op))


@decomposition("any.dims", "all.dims", when=lambda x, dims, keepdim: dims == [])
def over_no_dims(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Unlike `sum`, these take an empty list at its word."""
    return x.unsqueeze(0).any(0)


@decomposition("median.default", "nanmedian.default", when=lambda x: x.numel() == 0)
def median_of_nothing(x: Tensor) -> Tensor:
    return (x.sum() + torch.nan).to(x.dtype)


@rule("hash_tensor")
def hash_tensor(info: Info, in_dims: Any, x: Tensor, dims: list[int], **kwargs: Any) -> Any:
    x = batch_first(x, in_dims[0], info.batch_size)
    rank = max(x.ndim - 1, 1)
    if not all(-rank <= dim < rank for dim in dims):
        raise IndexError(f"hash_tensor got dim={dims} for a tensor of rank {x.ndim - 1}.")
    if x.ndim == 1:
        return info.op(x.unsqueeze(1), [1], **{**kwargs, "keepdim": False}), 0
    return info.op(x, [dim % rank + 1 for dim in dims or range(rank)], **kwargs), 0


@rule("_assert_async")
def assert_async(info: Info, in_dims: Any, x: Tensor, *message: str) -> Any:
    return info.op(x.all() if x.numel() == info.batch_size else x, *message), None
