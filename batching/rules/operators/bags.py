"""Embedding bags: the examples' bags become more bags of one call."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native, operators
from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.annotations import Dims, Results
from batching.rules.operators.checks import is_index, require
from batching.rules.operators.embedding import in_stacked_tables, sparse_backward
from batching.rules.operators.folding import fold, needs_grad, unfold
from batching.rules.registry import Info, decomposition, rule

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)


@decomposition("_embedding_bag_forward_only", when=lambda *args: needs_grad(args))
def bags_with_hidden_grad(*args: object) -> tuple[Tensor, ...]:
    """PyTorch picks this operator because a mapped tensor does not show that it requires grad."""
    return operators.embedding_bag(*args)


@rule("_embedding_bag", "_embedding_bag_forward_only")
def bags(
    info: Info,
    in_dims: Dims,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_count: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_end: bool,
    padding: int,
) -> Results:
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
    divisors = _divisors(indices) if by_count and mode != _MAX and needs_grad(table) else None
    if in_dims[0] is not None:
        table, indices = fold(table, in_dims[0], size), in_stacked_tables(indices, rows, padding)
        sparse = False
    if divisors is not None and not sparse:
        # The kernel would count over all examples, so each entry gets a row of its own.
        rows_used = aten.embedding(table, indices.flatten())
        table = _DivideGradient.apply(rows_used, divisors.view(-1, 1))
        places = torch.arange(size * length, device=indices.device).view(size, length)
        if padding >= 0:
            table = torch.cat([table.new_zeros(1, table.shape[1]), table])
            places, padding = torch.where(indices == padding, 0, places + 1), 0
        indices, by_count = places, False
    if weights is not None:
        weights = fold(weights, in_dims[6], size)
    starts = offsets[:, :count] + torch.arange(size, device=offsets.device).unsqueeze(1) * length
    # The kernel ignores the strides of the indices.
    flat = indices.contiguous().view(-1)[: None if count else 0].long(), starts.flatten()
    output, _, sizes, best = info.op(table, *flat, by_count, mode, sparse, weights, False, padding)
    sizes = sizes.view(size, count)
    best = unfold(best, size) % max(rows, 1) if mode == _MAX else torch.zeros_like(sizes)
    return (unfold(output, size), _bag_of_each(offsets, length), sizes, best), 0


def _bag_of_each(offsets: Tensor, length: int) -> Tensor:
    starts = offsets.new_zeros(*offsets.shape[:-1], length + 1)
    starts = starts.scatter_add(-1, offsets.long(), torch.ones_like(offsets))
    return starts[..., :-1].cumsum(-1) - 1


@decomposition(operators.embedding_bag_backward)
def bags_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of_each: Tensor,
    sizes: Tensor,
    best: Tensor,
    rows: int,
    by_count: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int,
) -> Tensor:
    if sparse:
        sparse_backward()
    sizes = sizes[: len(grad)].unsqueeze(1)
    if mode == _MAX:
        winners = grad.masked_fill(sizes == 0, 0)
        return grad.new_zeros(rows, grad.shape[1]).scatter_add(0, best.long().clamp_min(0), winners)
    if mode == _MEAN:
        grad = grad / sizes.clamp_min(1)
    spread = grad.index_select(0, _bag_of_each(offsets[: len(grad)], len(indices)))
    if weights is not None:
        spread = spread * weights.unsqueeze(1)
    if by_count:
        spread = spread / _divisors(indices).unsqueeze(1)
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


def _divisors(indices: Tensor) -> Tensor:
    """What `scale_grad_by_freq` divides each entry's gradient by. An example is the last dim."""
    indices = indices.contiguous()
    ordered = indices.sort().values
    if indices.is_cpu and _cpu_counts_other_indices():
        steps = (ordered != ordered.roll(1, -1)).cumsum(-1)
        ranks = (steps - steps[..., :1]).gather(-1, torch.searchsorted(ordered, indices))
        indices = ordered.gather(-1, ranks)
    return torch.searchsorted(ordered, indices, right=True) - torch.searchsorted(ordered, indices)


@cache
def _cpu_counts_other_indices() -> bool:
    """Whether the kernel takes, for the n-th distinct index, the count of the n-th sorted one.

    That is a fault of PyTorch's, but it is what the loop computes for as long as it lasts.
    """
    with native.without_transforms(), torch.device("cpu"):
        indices, zero = torch.tensor([0, 0, 1]), torch.tensor([0])
        bags = indices, zero, zero.repeat(3), zero + 3, zero
        grad = operators.embedding_bag_backward(torch.ones(1, 1), *bags, 2, True, _SUM, False, None)
        return bool(grad[1] != 1)


class _DivideGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, divisors: Tensor) -> Tensor:
        return rows.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.saved_tensors[0], None
