"""Batch, group and layer norm.

PyTorch's batching kernels apply the weight apart, which is slower and promotes a low-precision
input. Here the examples become more channels of one call.
"""

from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native, operators
from batching.rules.arguments import aligned, batch_first, tensors_of
from batching.rules.generic import twins
from batching.rules.operators.annotations import Dims, Results
from batching.rules.operators.folding import (
    GRID_LIMIT,
    fold,
    fold_all,
    has_unusual_size,
    in_blocks,
    mapped_anywhere,
    unfold,
    unfold_all,
)
from batching.rules.operators.running_statistics import moves_none
from batching.rules.registry import Info, decomposition, rule

aten = torch.ops.aten

Gradients = tuple[Tensor | None, ...]


@rule("native_batch_norm", when=moves_none)
def batch_norm(info: Info, in_dims: Dims, x: Tensor, *rest: object) -> Results:
    size, training = info.batch_size, rest[4]
    if not training and all(dim is None for dim in in_dims[1:]):
        output, *saved = info.op(fold(x, in_dims[0], size), *rest)
        return (unfold(output, size), *saved), (0, None, None)
    output, *saved = info.op(fold(x, in_dims[0], size, 1), *fold_all(rest, in_dims[1:], size))
    return (unfold(output, size, 1), *unfold_all(saved, size)), (1, 0, 0)


@rule("native_batch_norm_backward")
def batch_norm_backward(info: Info, in_dims: Dims, *args: object) -> Results:
    size = info.batch_size
    data = fold_all(args[:2], in_dims, size, 1)
    of_input, *of_affine = info.op(*data, *fold_all(args[2:], in_dims[2:], size))
    return (unfold(of_input, size, 1), *unfold_all(of_affine, size)), (1, 0, 0)


@decomposition("cudnn_batch_norm", when=mapped_anywhere)
def cudnn_batch_norm(x: Tensor, *rest: object) -> tuple[Tensor, ...]:
    """The native rule passes cuDNN a weight of the input's dtype, which it rejects for halves."""
    reserve = torch.empty(0, dtype=torch.uint8, device=x.device)
    return *aten.native_batch_norm(x, *rest), reserve


@decomposition("miopen_batch_norm")
def miopen_batch_norm(*args: object) -> tuple[Tensor, ...]:
    return aten.native_batch_norm(*args)


@decomposition("cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def vendor_batch_norm_backward(x: Tensor, grad: Tensor, *rest: object) -> Gradients:
    """These serve only training. They save the inverse deviation, as the native kernel does."""
    tensors, eps = rest[:5], rest[5]
    return aten.native_batch_norm_backward(grad, x, *tensors, True, eps, [True] * 3)


@decomposition("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: object
) -> tuple[Tensor, ...]:
    return aten.native_batch_norm(x, weight, bias, None, None, *options)


@decomposition(operators.batch_norm_into, shared_writes=True)
def batch_norm_into(*args: object, **outs: Tensor) -> tuple[Tensor, ...]:
    """It has no functional twin, since it also moves the statistics."""
    return twins.to_out(operators.batch_norm_into, aten.native_batch_norm.default, args, outs)


@decomposition("batch_norm_backward")
def batch_norm_with_update_backward(*args: object) -> Gradients:
    return aten.native_batch_norm_backward(*args[:-1])


@rule("native_group_norm")
def group_norm(
    info: Info,
    in_dims: Dims,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rows: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> Results:
    size = info.batch_size
    if in_dims[1] is None and in_dims[2] is None:
        into, sizes = 0, (size * rows, channels, places, groups)
    else:
        into, sizes = 1, (rows, size * channels, places, size * groups)
        if isinstance(size, int) and size > (most := GRID_LIMIT // groups) > 0:
            args = x, weight, bias, rows, channels, places, groups, eps
            return in_blocks(most, group_norm, info, in_dims, *args)
        weight, bias = fold_all([weight, bias], in_dims[1:], size)
    results = info.op(fold(x, in_dims[0], size, into).contiguous(), weight, bias, *sizes, eps)
    results = unfold_all(results, size, into)
    if into and operators.in_forward_ad():
        # Its formula merges the dims on either side of the examples.
        return tuple(result.movedim(1, 0).contiguous() for result in results), 0
    return results, into


@rule("native_group_norm_backward")
def group_norm_backward(info: Info, in_dims: Dims, *args: Any) -> Results:
    """CUDA's kernel gives each group a place in the grid."""
    return in_blocks(GRID_LIMIT // args[8], _group_norm_backward, info, in_dims, *args)


def _group_norm_backward(info: Info, in_dims: Dims, *args: Any) -> Results:
    size, (rows, channels, places, groups, wanted) = info.batch_size, args[5:]
    tensors = fold_all(args[:4], in_dims, size, 1) + fold_all(args[4:5], in_dims[4:], size)
    tensors = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    of_input, *of_affine = info.op(*tensors, rows, size * channels, places, size * groups, wanted)
    return (unfold(of_input, size, 1), *unfold_all(of_affine, size)), (1, 0, 0)


def _mixes_dtypes(x: Tensor, *rest: object) -> bool:
    """Whether a low-precision input meets float32 parameters, as it does under autocast."""
    return x.dtype.itemsize == 2 and {y.dtype for y in tensors_of(rest)} - {x.dtype} == {
        torch.float32
    }


@decomposition("native_layer_norm", when=_mixes_dtypes)
def layer_norm(x: Tensor, *rest: object) -> tuple[Tensor, ...]:
    output, *saved = aten.native_layer_norm(x.float(), *rest)
    return output.to(x.dtype), *saved


@rule("native_layer_norm", when=has_unusual_size)
def layer_norm_of_any_size(
    info: Info,
    in_dims: Dims,
    x: Tensor,
    shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Results:
    size = info.batch_size
    output, *saved = info.op(batch_first(x, in_dims[0], size), shape, None, None, eps)
    for step, value, dim in (torch.mul, weight, in_dims[2]), (torch.add, bias, in_dims[3]):
        if value is not None:
            output = step(*aligned([output, value], [0, dim], size))
    return (output, *saved), 0


@decomposition("native_layer_norm_backward", when=_mixes_dtypes)
def layer_norm_backward(*args: object) -> Gradients:
    grads = aten.native_layer_norm_backward(
        *(x.float() if isinstance(x, Tensor) else x for x in args)
    )
    like = args[1], args[5], args[6]
    return tuple(None if grad is None else grad.to(x) for grad, x in zip(grads, like))


@decomposition("_weight_norm_interface_backward")
def weight_norm_backward(
    grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit, others = direction / norms, [n for n in range(direction.ndim) if n != dim]
    along = (grad * unit).sum(others, keepdim=True) if others else grad * unit
    return (length / norms * (grad - unit * along)).to(direction.dtype), along.to(length.dtype)


def _is_differentiated_again(grad: Tensor, x: Tensor, *rest: Any) -> bool:
    is_followed = operators.in_forward_ad() or (torch.is_grad_enabled() and native.needs_grad(x))
    return is_followed and rest[3] is not None and rest[5][1]


@decomposition("native_layer_norm_backward", when=_is_differentiated_again)
def layer_norm_backward_with_statistics(
    grad: Tensor, x: Tensor, shape: list[int], mean: Tensor, scale: Tensor, *rest: Any
) -> Gradients:
    """In the weight's gradient, PyTorch's batching kernel holds mean and deviation constant."""
    weight, bias, wanted = rest
    masks = [wanted[0], False, wanted[2]]
    found = aten.native_layer_norm_backward(grad, x, shape, mean, scale, weight, bias, masks)
    dims = tuple(range(-len(shape), 0))
    centred = x - x.mean(dims, keepdim=True)
    variance = centred.square().mean(dims, keepdim=True)
    # The saved value, with the derivatives of `(variance + eps) ** -0.5`.
    scale = scale.detach()
    scale = scale * (1 + (variance - variance.detach()) * scale.square()).rsqrt()
    return found[0], (grad * centred * scale).sum_to_size(shape).to(weight.dtype), found[2]
