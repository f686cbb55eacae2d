"""Convolution, and each example's gradient of a shared weight."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core import buffers, native
from batching.rules.arguments import batch_first, is_mapped
from batching.rules.operators.folding import (
    fold,
    fold_all,
    has_unusual_size,
    unfold,
    without_autocast,
)
from batching.rules.registry import Info, rule

# The patches of as many examples as fit in this many bytes are multiplied while still in cache.
_GROUP_BYTES = 2 << 20


@rule("convolution", when=has_unusual_size)
def convolution(info: Info, in_dims: Any, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
    size = info.batch_size
    if in_dims[1] is None and in_dims[2] is None:
        return unfold(info.op(fold(x, in_dims[0], size), weight, bias, *rest), size), 0
    tensors = fold(x, in_dims[0], size, 1), *fold_all([weight, bias], in_dims[1:], size)
    return unfold(info.op(*tensors, *rest[:-1], size * rest[-1]), size, 1), 1


def _weight_gradients(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Gradients `[B, *shape]` of a weight, from ordinary `[B, N, channels, *space]` tensors."""
    size, rows, space = x.shape[0], x.shape[1], len(shape) - 2
    stride, padding, dilation = (list(v) * (space // len(v)) for v in (stride, padding, dilation))
    places, width = rows * math.prod(grad.shape[3:]), math.prod(shape[1:])
    step = min(size, max(1, _GROUP_BYTES // (groups * width * places * x.element_size())))
    result = buffers.empty((size, *shape), x)
    patches = x.new_empty(step, x.shape[2], *shape[2:], rows, *grad.shape[3:])
    margins = [margin for margin in reversed(padding) for _ in range(2)]
    for start in range(0, size, step):
        part = slice(start, start + step)
        padded = F.pad(x[part], margins) if any(margins) else x[part]
        count, (example, row, channel, *inner) = len(padded), padded.stride()
        taps = [a * b for a, b in zip(inner, dilation)]
        moves = [a * b for a, b in zip(inner, stride)]
        used = patches[:count]
        used.copy_(padded.as_strided(used.shape, (example, channel, *taps, row, *moves)))
        torch.bmm(
            grad[part].transpose(1, 2).reshape(count * groups, -1, places),
            used.view(count * groups, width, places).mT,
            out=result[part].view(count * groups, -1, width),
        )
    return result


def _patches_pay(channels: int, grad: Tensor) -> bool:
    """The copy needs many output channels to share it, unless the images are small."""
    if type(native.plain(grad)) is not Tensor:
        return False
    return channels >= 64 or (
        channels >= 8 and grad.shape[0] * grad.shape[2:].numel() <= 4 * channels
    )


def _wants_weight_gradients(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> bool:
    transposed, groups, wanted = options[4], options[6], options[7]
    return (
        wanted[1]
        and not transposed
        and not is_mapped(weight)
        and x.is_cpu
        and x.dtype in (torch.float32, torch.float64)
        and x.dtype == grad.dtype
        and _patches_pay(weight.shape[0] // groups, grad)
    )


@rule("convolution_backward", when=_wants_weight_gradients)
def convolution_backward(
    info: Info, in_dims: Any, grad: Tensor, x: Tensor, weight: Tensor, *options: Any
) -> Any:
    """The native kernel makes a group of each example, which the backends are slow at."""
    size = info.batch_size
    if not all(buffers.is_ordinary(t) and t.numel() for t in (grad, x, weight)):
        return NotImplemented
    _, stride, padding, dilation, _, _, groups, wanted = options
    grad, x = batch_first(grad, in_dims[0], size), batch_first(x, in_dims[1], size)
    of_input = of_bias = None
    with without_autocast():
        if wanted[0]:
            folded = fold(grad, 0, size), fold(x, 0, size)
            of_input = info.op(*folded, weight, *options[:-1], [True, False, False])[0]
        if wanted[2]:
            of_bias = grad.sum([1, *range(3, grad.ndim)])
        of_weight = _weight_gradients(grad, x, weight.shape, stride, padding, dilation, groups)
    return (unfold(of_input, size), of_weight, of_bias), 0
