"""The grouped product of a mixture of experts: runs of rows, each with its own matrix."""

from typing import Any

import torch
from torch import Tensor

from batching.rules.arguments import batch_first
from batching.rules.registry import Info, rule


def groups_of_rows(ends: Tensor, rows: int) -> Tensor:
    """The group of each row, from where each example's groups end. Spare rows get one more."""
    return (torch.arange(rows, device=ends.device)[:, None] >= ends[:, None]).sum(2)


def _rows_by_matrices(a: Tensor, b: Tensor, ends: Tensor | None, bias: Any, dtype: Any) -> bool:
    return (a.ndim, b.ndim) == (2, 3) and ends is not None and ends.ndim == 1 and bias is None


@rule("_grouped_mm", when=_rows_by_matrices)
def grouped_mm(info: Info, in_dims: Any, a: Tensor, b: Tensor, ends: Tensor, *options: Any) -> Any:
    """The rows of all examples are sorted by their matrix, and go through one product."""
    size = info.batch_size
    a, ends = batch_first(a, in_dims[0], size), batch_first(ends, in_dims[2], size)
    groups = groups_of_rows(ends, a.shape[1])
    spare = groups == ends.shape[1]
    if in_dims[1] is not None:
        groups = groups + torch.arange(size, device=a.device)[:, None] * ends.shape[1]
        b = batch_first(b, in_dims[1], size)
        # The kernel asks for aligned rows or aligned columns, so the layout has to stay.
        b = b.mT.flatten(0, 1).mT if b.stride(2) == 1 else b.flatten(0, 1)
    groups, order = groups.masked_fill(spare, b.shape[0]).flatten().sort(stable=True)
    numbers = torch.arange(b.shape[0], device=a.device)
    ends = torch.searchsorted(groups, numbers, right=True).to(ends.dtype)
    # The kernel leaves spare rows unwritten, in its result and in the gradient of `a`.
    rows = a.masked_fill(spare[..., None], 0).flatten(0, 1).index_select(0, order)
    result = info.op(rows, b, ends, *options).index_select(0, order.argsort())
    return result.unflatten(0, a.shape[:2]).masked_fill(spare[..., None], 0), 0
