"""Scaled dot-product attention: the composite operator and the fused kernels behind it."""

import math
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native
from batching.core.internals.dispatcher import Op
from batching.rules import arguments, registry
from batching.rules.arguments import aligned, batch_first, example_shape
from batching.rules.generic import fallback
from batching.rules.operators.folding import (
    fold,
    in_forward_ad,
    needs_grad,
    unfold,
    with_aligned_rows,
)
from batching.rules.registry import Info, decomposition, rule

aten = torch.ops.aten


def _needs_steps(
    query: Tensor, key: Any, value: Any, mask: Any, p: float, *_: Any, **__: Any
) -> bool:
    return (p > 0 or in_forward_ad()) and bool(native.open_vmaps())


@decomposition("scaled_dot_product_attention", when=_needs_steps, front=True)
def step_by_step(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any) -> Tensor:
    """PyTorch's own has no forward derivative, and draws where `randomness` cannot apply."""
    mask, p, causal = rest
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    nothing = value.detach()[..., :0]
    by_steps = aten._scaled_dot_product_attention_math
    weights = by_steps(query, key, nothing, mask, 0.0, causal, **kwargs)[1]
    if kwargs.get("enable_gqa"):
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    return torch.dropout(weights, p, True) @ value


@rule("scaled_dot_product_attention", when=lambda q, k, v, mask, p, *_, **__: p == 0)
def attention(info: Info, in_dims: Any, *args: Any, **kwargs: Any) -> Any:
    size, mask, options = info.batch_size, args[3], args[4:]
    tensors = args[: 3 if mask is None else 4]
    shapes = [example_shape(x, dim) for x, dim in zip(tensors, in_dims)]
    rank = max(map(len, shapes[:3]))
    if min(map(len, shapes[:3])) < 2 or len(shapes[-1]) > rank:
        return NotImplemented
    fronts = aligned(tensors, in_dims, size)
    # Fused kernels have no second derivative, so where one may be asked for, they are used only
    # if a plain call would use them.
    if needs_grad(tensors):
        fused = _plain_call_fuses(shapes, fronts)
    else:
        fused = all(shape[:-3] == shapes[0][:-3] for shape in shapes[:3])
    if not fused:
        # No fused kernel takes five dims.
        lifted = [x[(None,) * (5 - x.ndim)] for x in fronts]
        output = info.op(*lifted, *args[len(lifted) : 4], *options, **kwargs)
        return output[(0,) * (4 - rank)], 0
    if rank == 2:
        fronts = [x.unsqueeze(1) for x in fronts]
    leading = fronts[0].shape[:-3]
    folded = [x.flatten(0, -4) for x in fronts[:3]]
    if mask is not None:
        same = in_dims[3] is None and all(length == 1 for length in shapes[3][:-3])
        mask = fronts[3][:1] if same else fronts[3].expand(*leading, -1, -1, -1)
        mask = mask.flatten(0, -4)
    output = info.op(*folded, mask, *options, **kwargs).unflatten(0, leading)
    return output.squeeze(1) if rank == 2 else output, 0


def _plain_call_fuses(shapes: list[torch.Size], fronts: list[Tensor]) -> bool:
    return (
        all(len(shape) == 4 and shape[0] == shapes[0][0] for shape in shapes[:3])
        and all(len(shape) in (2, 4) for shape in shapes[3:])
        and all(x.stride(-1) == 1 for x in fronts[:3])
    )


# Only the first pair has been run. The others are CUDA's, and are untested on a GPU.
_KERNELS = [
    f"_scaled_dot_product_{kernel}{direction}"
    for kernel in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
    for direction in ("", "_backward")
]
# The arguments and results that begin with the operator's own batch dim.
_ROWS = {
    "query",
    "key",
    "value",
    "out",
    "output",
    "logsumexp",
    "log_sumexp",
    "grad_out",
    "grad_out_",
}
_ROWS |= {"grad_query", "grad_key", "grad_value", ""}
_MASKS = {"attn_mask", "attn_bias"}


def _register_kernel(op: Op) -> None:
    names = [argument.name for argument in op._schema.arguments]

    @decomposition(op)
    def by_name(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args)), **kwargs}
        if given["dropout_p"] > 0 or given.get("return_debug_mask"):
            return fallback.run(op, args, kwargs, f"{op.name()} draws its own dropout mask")
        return arguments.run_rule(_fused, op, list(given.values()), {"names": list(given)})


def _fused(info: Info, in_dims: Any, *values: Any, names: list[str]) -> Any:
    size, given, dims = info.batch_size, dict(zip(names, values)), dict(zip(names, in_dims))
    if size == 0:
        raise RuntimeError(f"{info.op.name()} needs at least one example.")
    rows = example_shape(given["query"], dims["query"])[0]
    for name, value in given.items():
        if not isinstance(value, Tensor):
            continue
        if name in _MASKS:
            given[name] = _fold_mask(value, dims[name], size, rows, name == "attn_mask")
        elif name in _ROWS:
            folded = fold(value, dims[name], size)
            given[name] = (
                folded if folded.stride(-1) == 1 or folded.ndim < 4 else folded.contiguous()
            )
        elif dims[name] is not None:
            # Seeds, which are not read without dropout.
            given[name] = value.select(dims[name], 0)
    results = list(info.op(**given))
    out_dims: list[int | None] = [None] * len(results)
    for n, returned in enumerate(info.op._schema.returns):
        if returned.name in _ROWS and results[n] is not None:
            results[n], out_dims[n] = unfold(results[n], size), 0
    return tuple(results), out_dims


def _fold_mask(mask: Tensor, dim: int | None, size: int, rows: int, broadcasts: bool) -> Tensor:
    if broadcasts and dim is None and (mask.ndim < 4 or mask.shape[0] == 1):
        return mask
    mask = batch_first(mask, dim, size)
    mask = mask[(slice(None),) + (None,) * (5 - mask.ndim)]
    mask = mask.expand(-1, rows, -1, -1, -1).flatten(0, 1)
    if broadcasts:
        return mask if mask.stride(-1) == 1 else mask.contiguous()
    return with_aligned_rows(mask)


for _op in registry.overloads(_KERNELS):
    _register_kernel(_op)
