"""The fused kernels behind attention. A map meets them under `grad`, and in traced graphs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Op
from batching.rules import arguments
from batching.rules.arguments import batch_first, example_shape, is_mapped
from batching.rules.generic import fallback
from batching.rules.operators import random
from batching.rules.operators.annotations import Dims, Results
from batching.rules.operators.attention import fold_mask, rows_become_heads
from batching.rules.operators.folding import GRID_LIMIT, in_blocks, needs_grad, with_aligned_rows
from batching.rules.registry import Info, kernel

_FORWARD = [
    f"_scaled_dot_product_{name}"
    for name in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
]
# Arguments and results by their names in the schemas. These are `[rows, heads, ...]`.
_INPUTS = {"query", "key", "value"}
_STATISTICS = {"logsumexp", "log_sumexp"}
_OUTPUTS = {"out", "output", "grad_out", "grad_out_"}
_GRADIENTS = {"grad_query", "grad_key", "grad_value", ""}
_MASKS = {"attn_mask", "attn_bias"}
# From these the backward kernel draws the forward kernel's mask again.
_SEEDS = {"philox_seed", "philox_offset", "rng_state", "unused"}


@kernel([f"{name}.default" for name in _FORWARD], [f"{name}_backward" for name in _FORWARD])
def fused(op: Op, keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
    names = [argument.name for argument in dispatcher.schema(op).arguments]
    given: dict[str, Any] = {**dict(zip(names, args)), **kwargs}
    drops, is_forward = given["dropout_p"] > 0, "out" not in given
    if drops and is_forward and (loop := random.open_loop()) is not None:
        return random.draw_in_loop(loop, op, args, kwargs)
    if not dispatcher.at_vmap_level() or random.is_suspended(level := levels.current()):
        return NotImplemented
    if not ((drops and is_forward) or any(map(is_mapped, given.values()))):
        return NotImplemented
    if drops and is_forward:
        random.announce(level, op, args, kwargs)
    if given.get("return_debug_mask") or (drops and not _draws_by_row(op, given)):
        return fallback.run(op, args, kwargs, f"{op.name()} draws its own dropout mask")
    if "compute_log_sumexp" in given:
        # PyTorch set it by `requires_grad`, which shows only the innermost level.
        given["compute_log_sumexp"] |= needs_grad(*args)
    most = GRID_LIMIT // max(len(given["query"]), 1)
    folded = partial(in_blocks, most, partial(_folded, list(given)))
    results = arguments.run_rule(folded, op, list(given.values()), {})
    random.conclude(level)
    return results


def _draws_by_row(op: Op, given: dict[str, Any]) -> bool:
    """Whether all examples may go through one call with dropout, which draws anew for each row.

    A backward call may if its forward call did. That one returned its seeds as mapped.
    """
    info = arguments.info_for(op, given.values(), native.depth())
    if info.randomness != "different":
        return False
    return "out" not in given or any(is_mapped(given.get(name)) for name in _SEEDS)


def _folded(names: list[str], info: Info, in_dims: Dims, *values: object) -> Results:
    size, dims = info.batch_size, dict(zip(names, in_dims))
    given: dict[str, Any] = dict(zip(names, values))
    if size == 0:
        raise RuntimeError(f"{info.op.name()} needs at least one example.")
    shape = torch.Size((size, *example_shape(given["query"], dims["query"])[:2]))
    as_heads = False
    for name in _MASKS & given.keys():
        if given[name] is not None:
            mask = batch_first(given[name], dims[name], 1)
            mask = mask[(slice(None),) + (None,) * (5 - mask.ndim)]
            as_heads = dims[name] is None and rows_become_heads(mask, shape)
            given[name] = _for_kernel(mask, shape, as_heads, broadcasts=name == "attn_mask")
    for name, value in given.items():
        if name in _INPUTS | _STATISTICS | _OUTPUTS:
            rows = batch_first(value, dims[name], size).flatten(*((1, 2) if as_heads else (0, 1)))
            # The backward kernels ignore the strides of what the forward kernels wrote.
            if name == "out" and _writes_heads_last(info.op, given["query"]):
                rows = rows.transpose(1, 2).contiguous().transpose(1, 2)
            elif name == "out" or name in _STATISTICS or rows.stride(-1) != 1:
                rows = rows.contiguous()
            given[name] = rows
        elif name in _SEEDS and dims[name] is not None:
            given[name] = value.select(dims[name], 0)
    results = list(info.op(**given))
    out_dims: list[int | None] = [None] * len(results)
    for n, returned in enumerate(dispatcher.schema(info.op).returns):
        if results[n] is None:
            continue
        if returned.name in _STATISTICS | _OUTPUTS | _GRADIENTS:
            split = (1, (shape[1], -1)) if as_heads else (0, shape[:2])
            results[n], out_dims[n] = results[n].unflatten(*split), 0
        elif returned.name in _SEEDS and given["dropout_p"] > 0:
            results[n], out_dims[n] = batch_first(results[n], None, size), 0
    return tuple(results), out_dims


def _for_kernel(mask: Tensor, shape: torch.Size, as_heads: bool, broadcasts: bool) -> Tensor:
    """CUDA's kernels want aligned rows and the full shape, but take strides of 0."""
    folded = fold_mask(mask, shape, as_heads)
    if broadcasts:
        return folded if folded.stride(-1) == 1 else folded.contiguous()
    if folded.stride(-1) != 1 or any(step % 8 for step in folded.stride()[:-1]):
        folded = with_aligned_rows(folded)
    if as_heads:
        return folded.expand(shape[0], -1, *mask.shape[-2:])
    return folded.expand(shape[0] * shape[1], *mask.shape[-3:])


def _writes_heads_last(op: Op, query: Tensor) -> bool:
    """Whether the output lies in memory as `[rows, length, heads, width]`."""
    return "efficient" in op.name() or query.stride(1) < query.stride(2)
