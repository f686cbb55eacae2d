"""Scaled dot-product attention. The examples become more rows of one plain call."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core.internals import native, operators
from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators import dropout, random
from batching.rules.operators.annotations import Dims, Result
from batching.rules.operators.folding import GRID_LIMIT, in_blocks, needs_grad
from batching.rules.registry import Info, decomposition, rule

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


def weights_of(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, **options: object
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
    nothing = value.detach()[..., :0]
    return operators.attention_by_steps(query, key, nothing, mask, 0.0, causal, **options)[1]


def weigh(weights: Tensor, value: Tensor, enable_gqa: object = False, **options: object) -> Tensor:
    if enable_gqa:
        value = value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3)
    return weights @ value


@decomposition(ATTENTION, front=True)
def of_single_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    causal: bool,
    **options: Any,
) -> Tensor:
    """The short way for a model whose every example is a batch of one, in half the host time."""
    level = dropout.only_level()
    if level is None or operators.in_forward_ad() or type(level.size) is not int:
        return NotImplemented
    if not 0 < level.size <= GRID_LIMIT:
        return NotImplemented
    if p > 0 and not dropout.draws_freely(level):
        return NotImplemented
    rows = []
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        data, dim = native.detach(x, level.number)
        if dim == 0 and data.ndim == 5 and data.shape[1] == 1:
            rows.append(data)
        elif not (x is mask and dim is None and x.ndim <= 4 and x.shape[:-3].numel() == 1):
            return NotImplemented
    if p > 0:
        random.note(level, None, rows[0].device)
    with native.innermost_lifted():
        query, key, value, *own_mask = [x.squeeze(1) for x in rows]
        mask = own_mask[0] if own_mask else mask
        output = F.scaled_dot_product_attention(query, key, value, mask, p, causal, **options)
        output = output.unsqueeze(1)
    if p > 0:
        random.conclude(
            level, has_drawn=p < 1 and output.is_cpu and output.numel() > 0 and key.numel() > 0
        )
    return native.attach(output, 0, level.number)


def _needs_tangents(*args: object, **options: object) -> bool:
    return operators.in_forward_ad() and bool(native.open_vmaps())


@decomposition(ATTENTION, when=_needs_tangents, front=True)
def step_by_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    causal: bool,
    **options: object,
) -> Tensor:
    """The fused kernels have no forward derivative, and keep their dropout mask to themselves."""
    weights = weights_of(query, key, value, mask, causal, **options)
    return weigh(torch.dropout(weights, p, True), value, **options)


@rule(ATTENTION, when=lambda q, k, v, mask, p, *_, **__: p == 0, front=True)
def attention(
    info: Info,
    in_dims: Dims,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *settings: object,
    **options: object,
) -> Result:
    tensors = [query, key, value] if mask is None else [query, key, value, mask]
    shapes = [example_shape(x, dim) for x, dim in zip(tensors, in_dims)]
    rank = max(map(len, shapes[:3]))
    if min(map(len, shapes[:3])) < 2 or len(shapes[-1]) > rank or query.is_nested:
        return NotImplemented
    fronts = [_front(x, dim, info.batch_size, rank) for x, dim in zip(tensors[:3], in_dims)]
    if mask is not None:
        mask = _front(mask, in_dims[3], 1, rank)
    # Fused kernels have no second derivative, so where one may be asked for, they are used only
    # if a plain call would use them.
    if needs_grad(tensors):
        fuses = _plain_call_fuses(shapes, fronts)
    else:
        fuses = all(shape[:-3] == shapes[0][:-3] for shape in shapes[:3])
    # No fused kernel takes five dims.
    padding = (slice(None),) + (None,) * (4 - rank)
    if rank < 4:
        fronts, mask = [x[padding] for x in fronts], None if mask is None else mask[padding]
    if type(info.batch_size) is int and not info.batch_size:
        # On empty tensors PyTorch takes the result's shape from the query, without broadcasting.
        end = -3 if options.get("enable_gqa") else -2
        rows = torch.broadcast_shapes(*(x.shape[:end] for x in fronts))
        fronts[0] = fronts[0].expand(*rows, *fronts[0].shape[end:])
    if fuses:
        dims = 0, 0, 0, None if in_dims[3] is None else 0, *in_dims[4:]
        most = GRID_LIMIT // max(math.prod(fronts[0].shape[1:-3]), 1)
        output = in_blocks(most, _folded, info, dims, *fronts, mask, *settings, **options)[0]
    else:
        output = info.op(*fronts, mask, *settings, **options)
    return output.flatten(0, 4 - rank) if rank < 4 else output, 0


def _front(tensor: Tensor, dim: int | None, size: int, rank: int) -> Tensor:
    """The examples in dim 0, before `rank` other dims."""
    tensor = batch_first(tensor, dim, size)
    missing = rank + 1 - tensor.ndim
    return tensor[(slice(None),) + (None,) * missing] if missing else tensor


def _plain_call_fuses(shapes: list[torch.Size], fronts: list[Tensor]) -> bool:
    return (
        all(len(shape) == 4 and shape[0] == shapes[0][0] for shape in shapes[:3])
        and all(len(shape) in (2, 4) for shape in shapes[3:])
        and all(x.stride(-1) == 1 for x in fronts)
    )


def _folded(
    info: Info,
    in_dims: Dims,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *settings: object,
    **options: object,
) -> Result:
    """All tensors are `[examples, *rows, heads, length, width]`, with 1 where the mask repeats."""
    shape, tensors = query.shape[:-2], (query, key, value)
    as_heads = mask is not None and in_dims[3] is None and rows_become_heads(mask, shape)
    if not options.get("enable_gqa") and not shape[-1] == key.shape[-3] == value.shape[-3]:
        as_heads = False  # heads that broadcast
    merged = (1, -3) if as_heads else (0, -4)
    if mask is not None:
        mask = fold_mask(mask, shape, as_heads)
    output = info.op(*(x.flatten(*merged) for x in tensors), mask, *settings, **options)
    return output.unflatten(1, shape[1:]) if as_heads else output.unflatten(0, shape[:-1]), 0


def rows_become_heads(mask: Tensor, shape: torch.Size) -> bool:
    """Whether a shared mask differs between an example's rows, and so cannot repeat along all.

    The kernel's rows are then the examples alone. `shape` is `[examples, *rows, heads]`.
    """
    varies = any(mask.shape[n] > 1 and mask.stride(n) != 0 for n in range(1, len(shape) - 1))
    return varies and math.prod(shape[1:]) <= GRID_LIMIT


def fold_mask(mask: Tensor, shape: torch.Size, as_heads: bool) -> Tensor:
    """The mask in four dims, with a size of 1 wherever it can be broadcast."""
    if not (needs_grad(mask) or operators.in_forward_ad()):
        repeats = [step == 0 for step in mask.stride()[:-1]]
        if any(repeats):
            mask = mask[tuple(slice(1 if each else None) for each in repeats)]
    if as_heads:
        return mask.expand(-1, *shape[1:], -1, -1).flatten(1, -3)
    if math.prod(mask.shape[:-3]) != 1:
        mask = mask.expand(*shape[:-1], -1, -1, -1)
    return mask.flatten(0, -4)
