"""Batch, group and layer norm.

PyTorch's batching kernels apply the weight apart, which is slower and promotes a low-precision
input. Here the examples become more channels of one call.
"""

from typing import Any

import torch
from torch import Tensor

from batching.core.internals.operators import in_forward_ad
from batching.rules.arguments import aligned, batch_first, tensors_of
from batching.rules.generic import twins
from batching.rules.operators.folding import fold, fold_all, has_unusual_size, unfold
from batching.rules.operators.running_statistics import moves_none
from batching.rules.registry import Info, decomposition, rule

aten = torch.ops.aten


@rule("native_batch_norm", when=moves_none)
def batch_norm(info: Info, in_dims: Any, x: Tensor, *rest: Any) -> Any:
    size, training = info.batch_size, rest[4]
    if not training and all(dim is None for dim in in_dims[1:]):
        output, *saved = info.op(fold(x, in_dims[0], size), *rest)
        return (unfold(output, size), *saved), (0, None, None)
    output, *saved = info.op(fold(x, in_dims[0], size, 1), *fold_all(rest, in_dims[1:], size))
    return (unfold(output, size, 1), *(unfold(each, size) for each in saved)), (1, 0, 0)


@rule("native_batch_norm_backward")
def batch_norm_backward(info: Info, in_dims: Any, *args: Any) -> Any:
    size = info.batch_size
    data = fold_all(args[:2], in_dims, size, 1)
    of_input, *of_affine = info.op(*data, *fold_all(args[2:], in_dims[2:], size))
    return (unfold(of_input, size, 1), *(unfold(grad, size) for grad in of_affine)), (1, 0, 0)


@decomposition("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return aten.native_batch_norm(x, weight, bias, None, None, *options)


@decomposition("_native_batch_norm_legit.out", shared_writes=True)
def batch_norm_into(*args: Any, **outs: Tensor) -> Any:
    """It has no functional twin, since it also moves the statistics."""
    return twins.to_out(
        aten._native_batch_norm_legit.out, aten.native_batch_norm.default, args, outs
    )


@decomposition("batch_norm_backward")
def batch_norm_with_update_backward(*args: Any) -> Any:
    return aten.native_batch_norm_backward(*args[:-1])


@rule("native_group_norm")
def group_norm(info: Info, in_dims: Any, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    size, (rows, channels, places, groups, eps) = info.batch_size, rest
    if in_dims[1] is None and in_dims[2] is None:
        into, sizes = 0, (size * rows, channels, places, groups)
    else:
        into, sizes = 1, (rows, size * channels, places, size * groups)
        weight, bias = _packed(fold_all([weight, bias], in_dims[1:], size))
    results = info.op(fold(x, in_dims[0], size, into).contiguous(), weight, bias, *sizes, eps)
    results = [unfold(result, size, into) for result in results]
    if into and in_forward_ad():  # its formula merges the dims on either side of the examples
        return tuple(result.movedim(1, 0).contiguous() for result in results), 0
    return tuple(results), into


@rule("native_group_norm_backward")
def group_norm_backward(info: Info, in_dims: Any, *args: Any) -> Any:
    size, (rows, channels, places, groups, wanted) = info.batch_size, args[5:]
    tensors = fold_all(args[:4], in_dims, size, 1) + fold_all(args[4:5], in_dims[4:], size)
    sizes = rows, size * channels, places, size * groups
    of_input, *of_affine = info.op(*_packed(tensors), *sizes, wanted)
    return (unfold(of_input, size, 1), *(unfold(grad, size) for grad in of_affine)), (1, 0, 0)


def _packed(tensors: list[Any]) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _mixes_dtypes(*args: Any) -> bool:
    """Whether a low-precision input meets float32 parameters, as it does under autocast."""
    dtype = args[0].dtype
    return dtype.itemsize == 2 and {x.dtype for x in tensors_of(args)} == {dtype, torch.float32}


@decomposition("native_layer_norm", when=_mixes_dtypes)
def layer_norm(x: Tensor, *rest: Any) -> Any:
    output, *saved = aten.native_layer_norm(x.float(), *rest)
    return output.to(x.dtype), *saved


@rule("native_layer_norm", when=has_unusual_size)
def layer_norm_of_any_size(info: Info, in_dims: Any, x: Tensor, shape: Any, *rest: Any) -> Any:
    size, (weight, bias, eps) = info.batch_size, rest
    output, *saved = info.op(batch_first(x, in_dims[0], size), shape, None, None, eps)
    for step, value, dim in (torch.mul, weight, in_dims[2]), (torch.add, bias, in_dims[3]):
        if value is not None:
            output = step(*aligned([output, value], [0, dim], size))
    return (output, *saved), 0


@decomposition("native_layer_norm_backward", when=_mixes_dtypes)
def layer_norm_backward(*args: Any) -> Any:
    grads = aten.native_layer_norm_backward(
        *(x.float() if isinstance(x, Tensor) else x for x in args)
    )
    like = args[1], args[5], args[6]
    return tuple(None if grad is None else grad.to(x.dtype) for grad, x in zip(grads, like))
