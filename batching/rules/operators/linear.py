"""Linear and bilinear layers, and the products that give each example's weight gradient."""

from typing import Any

import torch
from torch import Tensor

from batching.core import buffers
from batching.rules.arguments import batch_first, is_mapped
from batching.rules.operators.folding import without_autocast
from batching.rules.registry import Info, decomposition, rule

# In bytes. Smaller results gain nothing from huge pages.
_LARGE = 4 << 20


def _both_mapped(a: Tensor, b: Tensor) -> bool:
    return is_mapped(a) and is_mapped(b) and a.ndim == b.ndim == 2


@rule("mm", when=_both_mapped)
def mm(info: Info, in_dims: Any, a: Tensor, b: Tensor) -> Any:
    """Autograd gets a weight gradient from `mm`. One for each example is mostly page faults."""
    size = info.batch_size
    a, b = batch_first(a, in_dims[0], size), batch_first(b, in_dims[1], size)
    shape = size, a.shape[1], b.shape[2]
    ordinary = buffers.is_ordinary(a) and buffers.is_ordinary(b) and a.dtype == b.dtype
    if not ordinary or size * shape[1] * shape[2] * a.element_size() < _LARGE:
        return torch.bmm(a, b), 0
    if a.shape[2] == b.shape[1] == 1 and a.is_floating_point():
        return torch.mul(a, b, out=buffers.empty(shape, a)), 0
    return torch.bmm(a, b, out=buffers.empty(shape, a)), 0


@decomposition("_trilinear")
def trilinear(*args: Any) -> Tensor:
    """The product of three tensors, each unsqueezed at its own dims, summed over some dims."""
    tensors, missing, summed = args[:3], args[3:6], args[6]
    rank = tensors[0].ndim + len(missing[0])
    operands: list[Any] = []
    for tensor, dims in zip(tensors, missing):
        operands += tensor, _other_dims(dims, rank)
    with without_autocast():
        return torch.einsum(*operands, _other_dims(summed, rank))


def _other_dims(dims: list[int], rank: int) -> list[int]:
    return sorted(set(range(rank)) - {dim % rank for dim in dims})
