"""Embedding tables: looking rows up, one at a time or in bags, and the gradients of that."""

from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.values import buffers
from batching.rules.arguments import batch_first, example_shape, is_mapped
from batching.rules.generic import fallback
from batching.rules.operators.checks import flattened, is_index, require
from batching.rules.operators.folding import fold, needs_grad, unfold
from batching.rules.registry import Info, decomposition, rule

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)


def _in_stacked_tables(indices: Tensor, rows: int, padding: int = -1) -> Tensor:
    """Each example's indices into one long table that holds theirs one after another.

    An index out of range stays so. Padding points at the first table's padding row.
    """
    size = indices.shape[0]
    starts = torch.arange(size, device=indices.device).view(-1, *[1] * (indices.ndim - 1)) * rows
    moved = (indices + starts).masked_fill((indices < 0) | (indices >= rows), size * rows)
    return moved if padding < 0 else moved.masked_fill(indices == padding, padding)


def _needs_rule(table: Tensor, indices: Tensor, padding: int, by_count: bool, sparse: bool) -> bool:
    return (by_count or is_mapped(table)) and table.ndim == 2 and is_index(indices)


@rule("embedding", when=_needs_rule)
def embedding(
    info: Info,
    in_dims: Any,
    table: Tensor,
    indices: Tensor,
    padding: int,
    by_count: bool,
    sparse: bool,
) -> Any:
    size = info.batch_size
    indices = batch_first(indices, in_dims[1], size)
    if in_dims[0] is None:
        found = info.op(table, indices, padding, False, sparse)
        return _scaled_by_count(found, indices) if needs_grad(table) else found, 0
    tables = batch_first(table, in_dims[0], size)
    _, rows, width = tables.shape
    found = info.op(tables.flatten(0, 1), _in_stacked_tables(indices, rows), -1, by_count)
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
    first = _in_stacked_tables(order.gather(1, torch.searchsorted(ordered, flat)), flat.shape[1])
    again: Tensor = aten.embedding(found.flatten(0, -2), first.view(indices.shape), -1, True)
    return again


@rule("embedding_dense_backward")
def embedding_dense_backward(
    info: Info, in_dims: Any, grad: Tensor, indices: Tensor, rows: int, padding: int, by_count: bool
) -> Any:
    size = info.batch_size
    grad = batch_first(grad, in_dims[0], size)
    indices = _in_stacked_tables(batch_first(indices, in_dims[1], size), rows, padding)
    if by_count or not (grad.is_cpu and buffers.is_ordinary(grad) and buffers.is_ordinary(indices)):
        return unfold(info.op(grad, indices, size * rows, padding, by_count), size), 0
    width = grad.shape[-1]
    tables = buffers.empty((size * rows, width), grad).zero_()
    tables.index_add_(0, indices.flatten(), grad.reshape(indices.numel(), width))
    if 0 <= padding < rows:
        tables[padding] = 0
    return tables.view(size, rows, width), 0


@decomposition("embedding_sparse_backward", "_embedding_bag_sparse_backward")
def sparse_backward(*args: Any) -> Any:
    levels.refuse("an embedding has sparse gradients", "Make it with sparse=False.")


@rule("embedding_renorm_", shared_writes=True)
def embedding_renorm_(
    info: Info, in_dims: Any, table: Tensor, indices: Tensor, limit: float, p: float
) -> Any:
    """Shortening a row twice changes nothing, so a shared table takes all examples at once."""
    if in_dims[0] is None:
        info.op(table, indices, limit, p)
        return table, None
    tables = table.movedim(in_dims[0], 0)
    indices = batch_first(indices, in_dims[1], info.batch_size).reshape(info.batch_size, -1)
    norms = torch.linalg.vector_norm(tables, p, dim=-1)
    used = torch.zeros_like(norms, dtype=torch.bool).scatter(1, indices.long(), True)
    tables.mul_(torch.where(used & (norms > limit), limit / (norms + 1e-7), 1).unsqueeze(-1))
    return table, in_dims[0]


# PyTorch's kernel for bags divides by the counts of other indices, which only it can repeat.
_BY_COUNT = "embedding_bag has scale_grad_by_freq=True"


@decomposition("_embedding_bag", when=lambda table, *rest: rest[2] and needs_grad(table))
def bags_by_count(*args: Any) -> Any:
    return fallback.run(aten._embedding_bag.default, args, {}, _BY_COUNT)


@decomposition("_embedding_bag_forward_only", when=lambda *args: needs_grad(args))
def bags_with_hidden_grad(*args: Any) -> Any:
    """PyTorch picks this operator because a mapped tensor does not show that it requires grad."""
    return aten._embedding_bag(*args)


@rule("_embedding_bag", "_embedding_bag_forward_only")
def bags(
    info: Info, in_dims: Any, table: Tensor, indices: Tensor, offsets: Tensor, *options: Any
) -> Any:
    by_count, mode, sparse, weights, has_end, padding = options
    size, (rows, _) = info.batch_size, example_shape(table, in_dims[0])
    indices, offsets = (
        batch_first(indices, in_dims[1], size),
        batch_first(offsets, in_dims[2], size),
    )
    if not (is_index(indices) and is_index(offsets)) or indices.ndim != 2 or offsets.ndim != 2:
        return NotImplemented
    length, count = indices.shape[1], offsets.shape[1] - has_end
    require(
        (offsets[:, :1] == 0) & (offsets >= 0) & (offsets <= length),
        "embedding_bag: in every example, offsets must start at 0 and stay within the input.",
    )
    if has_end:
        require(
            offsets[:, -1] == length,
            "embedding_bag: with include_last_offset, offsets must end at the input's length.",
        )
    if in_dims[0] is not None:
        table, indices = fold(table, in_dims[0], size), _in_stacked_tables(indices, rows, padding)
        sparse = False
    if weights is not None:
        weights = fold(weights, in_dims[6], size)
    starts = offsets[:, :count] + torch.arange(size, device=offsets.device).unsqueeze(1) * length
    flat = indices.flatten()[: None if count else 0].long(), starts.flatten()
    output, _, sizes, best = info.op(table, *flat, by_count, mode, sparse, weights, False, padding)
    sizes = sizes.view(size, count)
    best = unfold(best, size) % max(rows, 1) if mode == _MAX else torch.zeros_like(sizes)
    return (unfold(output, size), _bag_of_each(offsets, length), sizes, best), 0


def _bag_of_each(offsets: Tensor, length: int) -> Tensor:
    starts = offsets.new_zeros(*offsets.shape[:-1], length + 1)
    starts = starts.scatter_add(-1, offsets.long(), torch.ones_like(offsets))
    return starts[..., :-1].cumsum(-1) - 1


@decomposition("_embedding_bag_backward")
def bags_backward(*args: Any) -> Any:
    grad, indices, offsets, _, sizes, best, rows, by_count, mode, sparse, weights, padding = args
    if sparse:
        sparse_backward()
    if by_count:
        return fallback.run(aten._embedding_bag_backward.default, args, {}, _BY_COUNT)
    sizes = sizes[: len(grad)].unsqueeze(1)
    if mode == _MAX:
        winners = grad.masked_fill(sizes == 0, 0)
        return grad.new_zeros(rows, grad.shape[1]).scatter_add(0, best.long().clamp_min(0), winners)
    if mode == _MEAN:
        grad = grad / sizes.clamp_min(1)
    spread = grad.index_select(0, _bag_of_each(offsets[: len(grad)], len(indices)))
    if weights is not None:
        spread = spread * weights.unsqueeze(1)
    return aten.embedding_dense_backward(spread, indices, rows, padding, False)


@decomposition("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    grad: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: Tensor,
    mode: int,
    padding: int,
) -> Tensor:
    spread = grad.index_select(0, _bag_of_each(offsets[: len(grad)], len(indices)))
    products: Tensor = (spread * aten.embedding(table, indices)).sum(1)
    return products.masked_fill(indices == padding, 0)
