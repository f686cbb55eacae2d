"""Reductions, where the native kernels miss a case."""

from functools import partial

import torch
from torch import Tensor

from batching.core.internals import native
from batching.core.internals.dispatcher import Op
from batching.rules import registry
from batching.rules.operators.annotations import Dims
from batching.rules.registry import Info, decomposition, rule


def _keeps_all_dims(x: Tensor, dim: int | None = None, keepdim: bool = False) -> bool:
    return keepdim and dim is None


def _over_all_dims(
    op: Op, x: Tensor, *args: object, **kwargs: object
) -> Tensor | tuple[Tensor, ...]:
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


def _shared_among_ties(op: Op, x: Tensor) -> Tensor:
    """The native kernels reduce along a dim, which gives the whole gradient to one element."""
    value = op(x.detach())
    ties = (x == value) | (x.isnan() & value.isnan())
    result = (torch.where(ties, x, 0).sum() / ties.sum()).clone()
    result.detach().copy_(value)
    return result


def _is_differentiated(x: Tensor) -> bool:
    return x.numel() > 1 and native.needs_grad(x) and torch.is_grad_enabled()


for _op in registry.overloads(f"{x}.default" for x in ("max", "min", "median", "nanmedian")):
    decomposition(_op, when=_is_differentiated)(partial(_shared_among_ties, _op))


@rule("_assert_async")
def assert_async(info: Info, in_dims: Dims, x: Tensor, *message: str) -> tuple[None, None]:
    return info.op(x.all() if x.numel() == info.batch_size else x, *message), None
