"""Operators that treat each element alone, and the type promotion of an example."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs
from batching.core.internals import dispatcher
from batching.core.internals.dispatcher import Op
from batching.rules import arguments
from batching.rules.registry import Info

# PyTorch does not tag these.
_UNTAGGED = {
    *("_add_relu", "_dirichlet_grad", "_masked_scale", "_neg_view", "_standard_gamma_grad"),
    *("fake_quantize_per_tensor_affine_cachemask", "rrelu_with_noise_backward", "lift_fresh"),
}


def applies(op: Op) -> bool:
    returns = dispatcher.schema(op).returns
    return (
        (
            torch.Tag.pointwise in op.tags
            or (op.namespace == "aten" and dispatcher.base_name(op) in _UNTAGGED)
        )
        and not dispatcher.is_mutable(op)
        and all(isinstance(value.type, torch.TensorType) for value in returns)
        and not any(
            isinstance(value.type, torch.ListType) for value in dispatcher.schema(op).arguments
        )
    )


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """From a kernel or a decomposition, broadcast the examples like one more dim."""
    return arguments.run_rule(_broadcast, op, promote(args), kwargs)


def run_in_place(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Spares the copy that the functional twin needs, if the target is the widest argument."""
    if promotes_wrongly(*args) or any(x.ndim > args[0].ndim for x in arguments.tensors_of(args)):
        return NotImplemented
    arguments.run_rule(_broadcast, op, args, kwargs)
    return args[0]


def _broadcast(info: Info, in_dims: Any, *args: Any, **kwargs: Any) -> Any:
    pairs = list(zip(args, in_dims))
    rank = max(x.ndim - (dim is not None) for x, dim in pairs if isinstance(x, Tensor))
    values = []
    for x, dim in pairs:
        if dim is not None:
            x = arguments.batch_first(x, dim, info.batch_size)
            x = x if x.ndim > rank else x[(slice(None),) + (None,) * (rank + 1 - x.ndim)]
        values.append(x)
    return info.op(*values, **kwargs), 0


def promotes_wrongly(*args: object, **kwargs: object) -> bool:
    """Whether the batch dim would give a 0-d example more say in the dtype than it has."""
    for x in args:
        if isinstance(x, Tensor) and x.ndim == 0:
            return len({y.dtype for y in args if isinstance(y, Tensor)} - {torch.bool}) > 1
    return False


def promote(args: Sequence[Any]) -> Sequence[Any]:
    """The arguments as one example sees them, with 0-d tensors cast to the common dtype."""
    if not promotes_wrongly(*args):
        return args
    dtype = common_dtype([x for x in args if isinstance(x, Tensor)])
    return [
        x.to(dtype) if isinstance(x, Tensor) and x.ndim == 0 and x.dtype != torch.bool else x
        for x in args
    ]


def common_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """`torch.result_type` for any number of tensors."""
    groups = [[x.dtype for x in tensors if bool(x.ndim) == sized] for sized in (True, False)]
    dtypes = [reduce(torch.promote_types, group) for group in groups if group]
    if len(dtypes) == 1:
        return dtypes[0]
    sized, scalar = dtypes
    if _category(scalar) <= _category(sized):
        return sized
    if sized.is_floating_point:
        return torch.complex64 if sized == torch.bfloat16 else sized.to_complex()
    return scalar


def _category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)
