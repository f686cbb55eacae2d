"""Selecting and writing by a boolean mask. Only a result with one entry for each hit splits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from batching.rules.arguments import aligned, batch_first, example_shape
from batching.rules.operators.annotations import Dims, Result
from batching.rules.operators.checks import agreed_size, checked_rule, fails, flattened
from batching.rules.registry import Info, decomposition

aten = torch.ops.aten


def count_hits(mask: Tensor) -> int:
    """From a rule, the number of true entries that all examples along dim 0 have."""
    return agreed_size(
        flattened(mask).sum(1),
        "the number of true entries in a mask",
        "Keep the full shape, with torch.where or masked_fill.",
    )


def hits(mask: Tensor) -> Tensor:
    """From a rule, the positions of the true entries, as [example, hit, dim]."""
    count = count_hits(mask)
    return mask.nonzero().view(mask.shape[0], count, mask.ndim)[..., 1:]


@checked_rule("nonzero")
def nonzero(info: Info, in_dims: Dims, x: Tensor) -> Result:
    return hits(batch_first(x, in_dims[0], info.batch_size).bool()), 0


@decomposition("where.default")
def where(condition: Tensor) -> Sequence[Tensor]:
    return aten.nonzero_numpy(condition)


@checked_rule("nonzero_static")
def nonzero_static(info: Info, in_dims: Dims, x: Tensor, size: int, fill_value: int) -> Result:
    if size < 0:
        return NotImplemented
    x = batch_first(x, in_dims[0], info.batch_size)
    if x.ndim == 1 or x.numel() == 0:
        return x.new_full((x.shape[0], size, x.ndim - 1), fill_value, dtype=torch.int64), 0
    seen = flattened(x).bool().cumsum(1)
    wanted = torch.arange(1, size + 1, device=x.device).expand(x.shape[0], size)
    flat = torch.searchsorted(seen, wanted.contiguous())
    columns = [flat // math.prod(x.shape[n + 1 :]) % x.shape[n] for n in range(1, x.ndim)]
    return torch.stack(columns, 2).masked_fill((flat == seen.shape[1])[..., None], fill_value), 0


@checked_rule("masked_select")
def masked_select(info: Info, in_dims: Dims, x: Tensor, mask: Tensor) -> Result:
    if mask.dtype != torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(*aligned((x, mask), in_dims, info.batch_size))
    count = count_hits(mask)
    return x.masked_select(mask).view(x.shape[0], count), 0


@decomposition("masked_select_backward")
def masked_select_backward(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    return grad.new_zeros(torch.broadcast_tensors(x, mask)[0].shape).masked_scatter(mask, grad)


@checked_rule("masked_scatter")
def masked_scatter(info: Info, in_dims: Dims, x: Tensor, mask: Tensor, source: Tensor) -> Result:
    if mask.dtype != torch.bool or source.dtype != x.dtype:
        return NotImplemented
    size = info.batch_size
    x, mask = torch.broadcast_tensors(*aligned((x, mask), in_dims[:2], size))
    seen = flattened(mask).cumsum(1)
    if fails(seen[:, -1:] > math.prod(example_shape(source, in_dims[2]))):
        return NotImplemented
    # Entries before the first hit read the padding.
    if in_dims[2] is None:
        values = torch.cat([source.new_zeros(1), source.reshape(-1)])[seen]
    else:
        source = flattened(batch_first(source, in_dims[2], size))
        values = torch.cat([source.new_zeros(size, 1), source], 1).gather(1, seen)
    return torch.where(mask, values.reshape(x.shape), x), 0


@checked_rule("masked_scatter_backward")
def masked_scatter_backward(
    info: Info, in_dims: Dims, grad: Tensor, mask: Tensor, sizes: list[int]
) -> Result:
    size = info.batch_size
    grad, mask = map(flattened, torch.broadcast_tensors(*aligned((grad, mask), in_dims[:2], size)))
    # Entries that are not hit go to a padding column.
    slots = mask.cumsum(1) * mask
    padded = grad.new_zeros(size, math.prod(sizes) + 1).scatter_add(1, slots, grad)
    return padded[:, 1:].reshape(size, *sizes), 0


@checked_rule("masked_fill.Tensor")
def masked_fill(info: Info, in_dims: Dims, x: Tensor, mask: Tensor, value: Tensor) -> Result:
    if mask.dtype != torch.bool or example_shape(value, in_dims[2]):
        return NotImplemented
    if value.is_complex() and not x.is_complex():
        return NotImplemented
    x, mask, value = aligned((x, mask, value.to(x.device, x.dtype)), in_dims, info.batch_size)
    return torch.where(mask, value, x), 0
