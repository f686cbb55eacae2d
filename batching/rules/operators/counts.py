"""Operators that read integers as counts or classes, which can set the size of their result."""

import torch
from torch import Tensor

from batching.core import questions
from batching.core.internals import native
from batching.rules.arguments import batch_first
from batching.rules.operators.annotations import Dims, Result
from batching.rules.operators.checks import (
    agreed_size,
    anywhere,
    checked_rule,
    fails,
    is_index,
)
from batching.rules.registry import Info, decomposition

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@checked_rule("repeat_interleave.Tensor")
def repeat_interleave(info: Info, in_dims: Dims, repeats: Tensor, total: int | None) -> Result:
    repeats = batch_first(repeats, in_dims[0], info.batch_size)
    if repeats.ndim != 2 or not is_index(repeats) or fails(repeats < 0):
        return NotImplemented
    size, length = repeats.shape
    if total is None:
        total = agreed_size(repeats.sum(1), "the sum of `repeats`", "Give all the same sum.")
    elif fails(repeats.sum(1) != total):
        return NotImplemented
    flat = torch.repeat_interleave(repeats.flatten().long(), output_size=size * total)
    offsets = torch.arange(size, device=repeats.device)[:, None] * length
    return (flat.view(size, total) - offsets).to(repeats.dtype), 0


@checked_rule("bincount")
def bincount(info: Info, in_dims: Dims, x: Tensor, weights: Tensor | None, length: int) -> Result:
    size = info.batch_size
    x = batch_first(x, in_dims[0], size)
    if x.ndim != 2 or x.dtype not in _INTEGERS or length < 0:
        return NotImplemented
    if x.shape[1] == 0:
        return x.new_zeros(size, length, dtype=torch.int64), 0
    x = x.long()
    if weights is None:
        weights = x.new_ones(()).expand(x.shape)
    else:
        weights = batch_first(weights, in_dims[1], size)
        if weights.shape != x.shape or weights.is_complex():
            return NotImplemented
        weights = weights if weights.dtype == torch.float32 else weights.double()
    if length == 0 or not _all_below(x, length):
        if fails(x < 0):
            return NotImplemented
        lengths = (x.amax(1) + 1).clamp_min(length)
        length = agreed_size(lengths, "the number of bins", "Pass a minlength that covers all.")
    return weights.new_zeros(size, length).scatter_add(1, x, weights), 0


def _all_below(x: Tensor, limit: int) -> bool:
    """Whether all entries, at all levels, lie in range(limit)."""
    with native.without_transforms():
        data = native.plain(x)
        if data.numel() == 0:
            return True
        low, high = data.aminmax()
        return not anywhere((low < 0) | (high >= limit))


@decomposition("one_hot", when=lambda x, classes: native.is_mapped(x), front=True)
def one_hot(x: Tensor, classes: int) -> Tensor:
    """In front, because PyTorch's definition reads the labels, which would split by value."""
    if x.dtype != torch.int64:
        raise RuntimeError(f"one_hot takes int64 labels, but got {x.dtype}. Use .long().")
    if classes == -1 and x.numel():
        cause = "the number of classes depends on the example"
        largest = questions.agree(x.max(), cause, "Pass num_classes.")
        with native.without_transforms():
            classes = largest.clamp_min(0).item() + 1  # type: ignore[assignment]
    if classes < 1:
        raise RuntimeError(f"one_hot needs a positive num_classes here, but got {classes}.")
    # Other devices check the labels in `scatter`, without a wait, as in a plain call.
    if x.is_cpu and not _all_below(x, classes) and ((x < 0) | (x >= classes)).any():
        raise RuntimeError(
            f"one_hot got a label outside the range 0 to {classes - 1}. Raise num_classes, or "
            f"clamp the labels."
        )
    return x.new_zeros(*x.shape, classes).scatter(-1, x.unsqueeze(-1), 1)
