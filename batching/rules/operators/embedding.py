"""Embedding tables: looking rows up, and the gradient of that."""

from typing import NoReturn

import torch
from torch import Tensor

from batching.core import levels
from batching.core.values import buffers
from batching.rules.arguments import batch_first, is_mapped
from batching.rules.operators.annotations import Dims, Result
from batching.rules.operators.checks import flattened, is_index
from batching.rules.operators.folding import needs_grad, unfold
from batching.rules.registry import Info, decomposition, rule

aten = torch.ops.aten


def in_stacked_tables(indices: Tensor, rows: int, padding: int = -1) -> Tensor:
    """Each example's indices into one long table that holds theirs one after another.

    An index out of range stays so. Padding points at the first table's padding row.
    """
    size = indices.shape[0]
    starts = torch.arange(size, device=indices.device).view(-1, *[1] * (indices.ndim - 1)) * rows
    moved = (indices + starts).masked_fill((indices < 0) | (indices >= rows), size * rows)
    return moved if padding < 0 else moved.masked_fill(indices == padding, padding)


def _needs_rule(table: Tensor, indices: Tensor, padding: int, by_count: bool, sparse: bool) -> bool:
    return (by_count or is_mapped(table)) and table.ndim == 2 and is_index(indices)


def _is_sparse_member(
    table: Tensor, indices: Tensor, padding: int, by_count: bool, sparse: bool
) -> bool:
    """The rule would give the table of an item of `each` a dense gradient."""
    level = levels.state.top
    return sparse and is_mapped(table) and needs_grad(table) and bool(level and level.run.members)


@decomposition("embedding", when=_is_sparse_member)
@decomposition("embedding_sparse_backward", "_embedding_bag_sparse_backward")
def sparse_backward(*args: object) -> NoReturn:
    levels.refuse("an embedding has sparse gradients", "Make it with sparse=False.")


@rule("embedding", when=_needs_rule)
def embedding(
    info: Info,
    in_dims: Dims,
    table: Tensor,
    indices: Tensor,
    padding: int,
    by_count: bool,
    sparse: bool,
) -> Result:
    size = info.batch_size
    indices = batch_first(indices, in_dims[1], size)
    if in_dims[0] is None:
        found = info.op(table, indices, padding, False, sparse)
        return _scaled_by_count(found, indices) if needs_grad(table) else found, 0
    tables = batch_first(table, in_dims[0], size)
    _, rows, width = tables.shape
    found = info.op(tables.flatten(0, 1), in_stacked_tables(indices, rows), -1, by_count)
    if 0 <= padding < rows and needs_grad(table):
        # Looked up as padding, these rows get no gradient but keep their forward derivative.
        first = indices.new_zeros(1)
        fillers = info.op(tables[:, padding].reshape(1, size * width), first, 0)
        fillers = fillers.view(size, *[1] * (indices.ndim - 1), width)
        found = torch.where((indices == padding).unsqueeze(-1), fillers, found)
    return found, 0


def _scaled_by_count(found: Tensor, indices: Tensor) -> Tensor:
    """The same rows, with gradients divided by how often the index occurs in its own example."""
    flat = flattened(indices).contiguous()
    ordered, order = flat.sort()
    first = in_stacked_tables(order.gather(1, torch.searchsorted(ordered, flat)), flat.shape[1])
    again: Tensor = aten.embedding(found.flatten(0, -2), first.view(indices.shape), -1, True)
    return again


@rule("embedding_dense_backward")
def embedding_dense_backward(
    info: Info,
    in_dims: Dims,
    grad: Tensor,
    indices: Tensor,
    rows: int,
    padding: int,
    by_count: bool,
) -> Result:
    size = info.batch_size
    grad = batch_first(grad, in_dims[0], size)
    indices = in_stacked_tables(batch_first(indices, in_dims[1], size), rows, padding)
    if by_count or not (grad.is_cpu and buffers.is_ordinary(grad) and buffers.is_ordinary(indices)):
        return unfold(info.op(grad, indices, size * rows, padding, by_count), size), 0
    width = grad.shape[-1]
    tables = buffers.empty((size * rows, width), grad).zero_()
    tables.index_add_(0, indices.flatten(), grad.reshape(indices.numel(), width))
    if 0 <= padding < rows:
        tables[padding] = 0
    return tables.view(size, rows, width), 0


@rule("embedding_renorm_", shared_writes=True)
def embedding_renorm_(
    info: Info, in_dims: Dims, table: Tensor, indices: Tensor, limit: float, p: float
) -> Result:
    """Shortening a row twice changes nothing, so a shared table takes all examples at once."""
    if in_dims[0] is None:
        info.op(table, indices, limit, p)
        return table, None
    tables = batch_first(table, in_dims[0], info.batch_size)
    indices = batch_first(indices, in_dims[1], info.batch_size).reshape(info.batch_size, -1)
    norms = torch.linalg.vector_norm(tables, p, dim=-1)
    used = torch.zeros_like(norms, dtype=torch.bool).scatter(1, indices.long(), True)
    tables.mul_(torch.where(used & (norms > limit), limit / (norms + 1e-7), 1).unsqueeze(-1))
    return table, in_dims[0]
