"""Linear, grouped and bilinear layers, and each example's weight gradient."""

from typing import Any

import torch
from torch import Tensor

from batching.core import buffers, native
from batching.rules.arguments import batch_first, example_shape, is_mapped
from batching.rules.operators.folding import (
    fold,
    fold_all,
    unfold,
    with_aligned_rows,
    without_autocast,
)
from batching.rules.registry import Info, decomposition, rule

# In bytes. Smaller results gain nothing from huge pages.
_LARGE = 4 << 20


def _has_large_result(a: Tensor, b: Tensor) -> bool:
    if not (is_mapped(a) and is_mapped(b) and type(native.plain(a)) is Tensor):
        return False
    size = native.mapped_size(a, native.depth()) or 0
    return a.ndim == b.ndim == 2 and size * a.shape[0] * b.shape[1] * a.element_size() >= _LARGE


@rule("mm", when=_has_large_result)
def mm(info: Info, in_dims: Any, a: Tensor, b: Tensor) -> Any:
    """Autograd gets a weight gradient from `mm`. One for each example is mostly page faults."""
    if not (buffers.is_ordinary(a) and buffers.is_ordinary(b) and a.dtype == b.dtype):
        return NotImplemented
    a, b = a.movedim(in_dims[0], 0), b.movedim(in_dims[1], 0)
    outer = a.shape[2] == b.shape[1] == 1 and a.is_floating_point()
    result = buffers.empty((*a.shape[:2], b.shape[2]), a)
    return (torch.mul if outer else torch.bmm)(a, b, out=result), 0


def _is_well_formed(a: Tensor, b: Tensor, ends: Any, bias: Any, dtype: Any) -> bool:
    ranks = {a.ndim, b.ndim}
    return bias is None and ranks <= {2, 3} and (ends is None) == (ranks == {3})


@rule("_grouped_mm", when=_is_well_formed)
def grouped_mm(info: Info, in_dims: Any, a: Tensor, b: Tensor, ends: Any, *options: Any) -> Any:
    """The experts of a mixture. `ends` cuts a matrix into one run of rows or columns for each."""
    size, ranks = info.batch_size, [len(example_shape(*pair)) for pair in zip((a, b), in_dims)]
    if ends is None:
        folded = map(with_aligned_rows, fold_all([a, b], in_dims, size))
        return unfold(info.op(*folded, None, *options), size), 0
    ends, dims = (
        batch_first(ends, in_dims[2], size),
        [None if dim is None else 0 for dim in in_dims],
    )
    a, b = (x if dim is None else x.movedim(dim, 0) for x, dim in zip((a, b), in_dims))
    if ranks == [2, 2]:
        order, ends = _by_group(ends, a.shape[-1], apart=True)
        a, b = (fold(x, dim, size).index_select(0, order) for x, dim in zip((a.mT, b), dims))
        product = info.op(with_aligned_rows(a).mT, with_aligned_rows(b), ends, *options)
        return unfold(product, size), 0
    if ranks == [3, 2]:
        product = grouped_mm(info, (dims[1], dims[0], 0), b.mT, a.mT, ends, *options)[0]
        return product.mT, 0
    order, ends = _by_group(ends, a.shape[-2], apart=dims[1] is not None)
    rows = with_aligned_rows(fold(a, dims[0], size).index_select(0, order))
    product = info.op(
        rows, b if dims[1] is None else with_aligned_rows(b.flatten(0, 1)), ends, *options
    )
    return unfold(product.index_select(0, order.argsort()), size), 0


def _by_group(ends: Tensor, length: int, apart: bool) -> tuple[Tensor, Tensor]:
    """The order that sorts all examples' rows by group, and where the groups then end.

    With `apart`, each example has groups of its own. Rows that are in no group come last.
    """
    size, count = ends.shape
    groups = (torch.arange(length, device=ends.device)[:, None] >= ends[:, None]).sum(-1)
    if apart:
        firsts = torch.arange(size, device=ends.device)[:, None] * count
        groups, count = (groups + firsts).masked_fill(groups == count, size * count), size * count
    groups = groups.flatten()
    sizes = groups.new_zeros(count + 1).scatter_add(0, groups, torch.ones_like(groups))
    return groups.argsort(stable=True), sizes[:-1].cumsum(0, dtype=ends.dtype)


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
