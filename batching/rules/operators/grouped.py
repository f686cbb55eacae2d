"""The grouped product of a mixture of experts: runs of rows, each with its own matrix."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from batching.core.internals import operators
from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.annotations import Dims, Result
from batching.rules.operators.folding import in_blocks, unfold, with_aligned_rows
from batching.rules.registry import Info, decomposition, rule

# CUDA's kernel takes fewer than 1,024 groups.
MOST_GROUPS = 1023


def groups_of_rows(ends: Tensor, rows: int) -> Tensor:
    """The group of each row, from where each example's groups end. Spare rows get one more."""
    return (torch.arange(rows, device=ends.device)[:, None] >= ends[:, None]).sum(2)


def _ranks_are(*ranks: int | None) -> Callable[..., bool]:
    def when(a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, *_: object) -> bool:
        return (a.ndim, b.ndim, None if ends is None else ends.ndim) == ranks and bias is None

    return when


def _rows_by_matrices(
    info: Info, in_dims: Dims, a: Tensor, b: Tensor, ends: Tensor, *options: object
) -> Result:
    """The rows of all examples are sorted by their matrix, and go through one product."""
    size = info.batch_size
    a, ends = batch_first(a, in_dims[0], size), batch_first(ends, in_dims[2], size)
    order, ends, spare = _by_group(ends, a.shape[1], apart=in_dims[1] is not None)
    if in_dims[1] is not None:
        b = _fold_matrices(b, in_dims[1], size)
    # The kernel leaves spare rows unwritten, in its result and in the gradient of `a`.
    rows = a.masked_fill(spare[..., None], 0).flatten(0, 1).index_select(0, order)
    result = info.op(rows, b, ends, *options).index_select(0, order.argsort())
    return result.unflatten(0, a.shape[:2]).masked_fill(spare[..., None], 0), 0


def _fold_matrices(matrices: Tensor, dim: int | None, size: int) -> Tensor:
    """The kernel asks for aligned rows or aligned columns, so the layout has to stay."""
    matrices = batch_first(matrices, dim, size)
    return matrices.mT.flatten(0, 1).mT if matrices.stride(2) == 1 else matrices.flatten(0, 1)


def _by_group(ends: Tensor, rows: int, apart: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The order that sorts all examples' rows by group, where the groups then end, and spare rows.

    With `apart`, each example has groups of its own.
    """
    size, count = ends.shape
    groups = groups_of_rows(ends, rows)
    spare = groups == count
    if apart:
        groups = groups + torch.arange(size, device=ends.device)[:, None] * count
        count = size * count
    groups, order = groups.masked_fill(spare, count).flatten().sort(stable=True)
    numbers = torch.arange(count, device=ends.device)
    return order, torch.searchsorted(groups, numbers, right=True).to(ends.dtype), spare


@decomposition(operators.grouped_mm, when=_ranks_are(3, 2, 1))
def matrices_by_columns(a: Tensor, b: Tensor, *rest: object) -> Tensor:
    return operators.grouped_mm(b.mT, a.mT, *rest).mT


def _columns_by_rows(
    info: Info, in_dims: Dims, a: Tensor, b: Tensor, ends: Tensor, *rest: object
) -> Result:
    """One product for each group, as in the gradient of the experts' weights."""
    size = info.batch_size
    a, b = batch_first(a, in_dims[0], size).mT, batch_first(b, in_dims[1], size)
    order, ends, _ = _by_group(batch_first(ends, in_dims[2], size), b.shape[1], apart=True)
    a, b = (with_aligned_rows(x.flatten(0, 1).index_select(0, order)) for x in (a, b))
    return unfold(info.op(a.mT, b, ends, *rest), size), 0


def _matrices_by_matrices(info: Info, in_dims: Dims, a: Tensor, b: Tensor, *rest: object) -> Result:
    folded = (_fold_matrices(x, dim, info.batch_size) for x, dim in zip((a, b), in_dims))
    return unfold(info.op(*folded, *rest), info.batch_size), 0


def _within_limit(
    rule: Callable[..., Result],
    info: Info,
    in_dims: Dims,
    a: Tensor,
    b: Tensor,
    ends: Tensor | None,
    *rest: object,
) -> Result:
    """Each example adds its own groups, unless all multiply by the same matrices."""
    if rule is _rows_by_matrices and in_dims[1] is None:
        return rule(info, in_dims, a, b, ends, *rest)
    groups = example_shape(a, in_dims[0]) if ends is None else example_shape(ends, in_dims[2])
    return in_blocks(MOST_GROUPS // max(groups[0], 1), rule, info, in_dims, a, b, ends, *rest)


rule(operators.grouped_mm, when=_ranks_are(2, 3, 1))(partial(_within_limit, _rows_by_matrices))
rule(operators.grouped_mm, when=_ranks_are(2, 2, 1))(partial(_within_limit, _columns_by_rows))
rule(operators.grouped_mm, when=_ranks_are(3, 3, None))(
    partial(_within_limit, _matrices_by_matrices)
)
