"""Elementwise operators whose native kernels promote, broadcast or write unlike a plain call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Op
from batching.rules import registry
from batching.rules.arguments import aligned
from batching.rules.generic import pointwise, twins
from batching.rules.operators.annotations import Dims, Number, Result
from batching.rules.registry import Info, decomposition, rule

aten = torch.ops.aten

# Their native kernels take a 0-d example for the vector that holds all examples.
_PROMOTING = [f"{name}.Tensor" for name in ("eq", "ne", "lt", "le", "gt", "ge", "clamp")]
_PROMOTING += ["where.self", "addcmul", "addcdiv", "bucketize.Tensor", "searchsorted.Tensor"]
_PROMOTING += ["mse_loss", "smooth_l1_loss", "elu_backward", "softplus_backward"]


def _promoted(op: Op, *args: object, **kwargs: object) -> Tensor:
    # The third tensor of searchsorted holds indices.
    count = 2 if dispatcher.base_name(op) == "searchsorted" else len(args)
    cast = pointwise.promote(args[:count])
    if all(new is old for new, old in zip(cast, args)):
        return NotImplemented
    return op(*cast, *args[count:], **kwargs)


for _op in registry.overloads(_PROMOTING):
    decomposition(_op, when=pointwise.promotes_wrongly)(partial(_promoted, _op))


@decomposition("lerp.Tensor", when=pointwise.promotes_wrongly)
def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """Only a 0-d weight may have a dtype of its own, and a complex one makes the result complex."""
    if start.dtype != end.dtype or weight.ndim:
        return NotImplemented
    dtype = pointwise.common_dtype([start, end, weight])
    return torch.lerp(start.to(dtype), end.to(dtype), weight.to(dtype))


# These compute in place, so one of their arguments sets the dtype.
_DTYPE_FROM = {
    "binary_cross_entropy": 0,
    "binary_cross_entropy_with_logits": 1,
    "huber_loss": 0,
    "soft_margin_loss": 0,
}


def _mixes_floats(*args: object) -> bool:
    return len({x.dtype for x in args if isinstance(x, Tensor) and x.is_floating_point()}) > 1


def _in_dtype_of(slot: int, op: Op, *args: Any) -> Tensor:
    if not args[slot].is_floating_point():
        return NotImplemented
    return op(*(x.to(args[slot].dtype) if isinstance(x, Tensor) else x for x in args))


for _op in registry.overloads(_DTYPE_FROM):
    decomposition(_op, when=_mixes_floats)(
        partial(_in_dtype_of, _DTYPE_FROM[dispatcher.base_name(_op)], _op)
    )


def _broadcast_first(op: Op, x: Tensor, target: Tensor, *args: object) -> Tensor:
    """The native kernels flatten both tensors, which an inner map may have left unequal."""
    return op(*torch.broadcast_tensors(x, target), *args)


for _op in registry.overloads(["mse_loss", "huber_loss", "smooth_l1_loss"]):
    decomposition(_op, when=lambda x, y, *_: x.shape != y.shape)(partial(_broadcast_first, _op))


@rule("clamp.Tensor", when=lambda x, low, high: low is not None and high is not None)
def clamp(info: Info, in_dims: Dims, *tensors: Tensor) -> Result:
    """PyTorch's derivative fails if one bound has the dim of the examples and nothing else has."""
    return torch.clamp(*torch.broadcast_tensors(*aligned(tensors, in_dims, info.batch_size))), 0


def _writes_wrongly(target: Tensor, other: Tensor, *args: object, **kwargs: object) -> bool:
    """The native kernels drop leading dims of size 1, and may write to a promoted copy."""
    rank = other.ndim
    return rank > target.ndim or (rank == 0 and other.dtype != target.dtype and _is_exact(target))


def _is_exact(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _through_twin(op: Op, *args: object, **kwargs: object) -> Tensor:
    return twins.run(op, args, kwargs)


_IN_PLACE = ["atan2_", "gcd_", "lcm_", "logical_and_", "logical_or_", "logical_xor_"]
_IN_PLACE += ["div_.Tensor_mode", "masked_fill_.Scalar"] + [
    f"{name}_.Tensor"
    for name in (
        *("add", "sub", "mul", "div", "clamp_max", "clamp_min", "copysign", "__ilshift_"),
        *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
        "__irshift_",
    )
]

for _op in registry.overloads(_IN_PLACE):
    if dispatcher.has_kernel(_op.name(), dispatcher.BATCHED):
        decomposition(_op, when=_writes_wrongly)(partial(_through_twin, _op))


@decomposition("polygamma_")
def polygamma_(x: Tensor, n: int) -> Tensor:
    return x.copy_(torch.polygamma(n, x.clone()))


@decomposition("addbmm_")
def addbmm_(x: Tensor, *args: Tensor, **kwargs: Number) -> Tensor:
    """Unlike its siblings, it resizes a tensor that was broadcast."""
    result = twins.compute(aten.addbmm.default, (x, *args), kwargs)
    if x.shape != result.shape and native.needs_grad(x):
        levels.refuse("addbmm_ resizes a tensor that requires grad", "Use addbmm.")
    return x.resize_(result.shape).copy_(result)


def _has_odd_factors(x: Tensor, *args: Tensor, beta: Number = 1, alpha: Number = 1) -> bool:
    return beta == 0 or (isinstance(beta * alpha, float) and _is_exact(x))


def _with_plain_factors(
    op: Op, x: Tensor, *args: Tensor, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """A plain call truncates the factors of integers, and with beta=0 never reads `x`."""
    if _is_exact(x):
        beta, alpha = int(beta.real), int(alpha.real)
    if beta == 0:
        x, beta = x.masked_fill(x.new_ones((), dtype=torch.bool), 0), 1
    return op(x, *args, beta=beta, alpha=alpha)


for _op in registry.overloads(["addmm.default", "addmv", "addbmm", "baddbmm.default"]):
    decomposition(_op, when=_has_odd_factors)(partial(_with_plain_factors, _op))


@decomposition("addbmm.default", when=lambda x, *args, **kwargs: _is_exact(x))
def addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """The native kernel adds small integers up as int64."""
    if not x.dtype == a.dtype == b.dtype:
        return NotImplemented
    total = torch.bmm(a, b).sum(0, dtype=x.dtype)
    return x.expand_as(total) * beta + total * alpha


@decomposition("addr", when=lambda x, a, b, **kwargs: not x.dtype == a.dtype == b.dtype)
def addr(x: Tensor, a: Tensor, b: Tensor, **kwargs: Number) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.promote_types(a.dtype, b.dtype))
    return aten.addr(x.to(dtype), a.to(dtype), b.to(dtype), **kwargs)


def _in_default_dtype(op: Op, *args: object, **kwargs: object) -> Tensor:
    dtype = torch.get_default_dtype()
    if any(x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex) for x in args[:2]):
        dtype = dtype.to_complex()
    return op(*args, **{**kwargs, "dtype": dtype})


for _op in registry.overloads(["linspace", "logspace"]):
    if _op is not _op.overloadpacket.default:
        _untyped = decomposition(_op, when=lambda *args, dtype=None, **kwargs: dtype is None)
        _untyped(partial(_in_default_dtype, _op))
