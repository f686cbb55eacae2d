"""Convolution, and each example's gradient of a shared weight."""

from typing import Any

import torch
from torch import Tensor

from batching.core.internals import dispatcher, native
from batching.core.values import buffers
from batching.kernels import patches
from batching.rules.arguments import batch_first, is_mapped
from batching.rules.operators.annotations import Dims, Result, Results
from batching.rules.operators.folding import (
    fold,
    fold_all,
    has_unusual_size,
    unfold,
)
from batching.rules.registry import Info, rule


@rule("convolution", when=has_unusual_size)
def convolution(
    info: Info, in_dims: Dims, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> Result:
    size = info.batch_size
    if in_dims[1] is None and in_dims[2] is None:
        return unfold(info.op(fold(x, in_dims[0], size), weight, bias, *rest), size), 0
    tensors = fold(x, in_dims[0], size, 1), *fold_all([weight, bias], in_dims[1:], size)
    return unfold(info.op(*tensors, *rest[:-1], size * rest[-1]), size, 1), 1


def _wants_weight_gradients(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> bool:
    transposed, wanted = options[4], options[7]
    return (
        wanted[1]
        and not transposed
        and not is_mapped(weight)
        and x.is_cpu
        and x.dtype in (torch.float32, torch.float64)
        and x.dtype == grad.dtype
        and type(native.plain(grad)) is Tensor
    )


@rule("convolution_backward", when=_wants_weight_gradients)
def convolution_backward(
    info: Info, in_dims: Dims, grad: Tensor, x: Tensor, weight: Tensor, *options: Any
) -> Results:
    """The native kernel makes one group of each example, which suits only some shapes."""
    size = info.batch_size
    if not all(buffers.is_ordinary(t) and t.numel() for t in (grad, x, weight)):
        return NotImplemented
    _, stride, padding, dilation, _, _, groups, wanted = options
    grad, x = batch_first(grad, in_dims[0], size), batch_first(x, in_dims[1], size)
    of_input = of_bias = None
    with dispatcher.without_autocast():
        if wanted[0]:
            folded = fold(grad, 0, size), fold(x, 0, size)
            of_input = info.op(*folded, weight, *options[:-1], [True, False, False])[0]
        if wanted[2]:
            of_bias = grad.sum([1, *range(3, grad.ndim)])
        of_weight, rank = buffers.empty((size, *weight.shape), x), weight.ndim - 2
        stride, padding, dilation = (v * (rank // len(v)) for v in (stride, padding, dilation))
        window = patches.Window(weight.shape[2:], stride, padding, dilation, groups)
        patches.write_gradients(of_weight, x, grad, window)
    return (unfold(of_input, size), of_weight, of_bias), 0
