"""Finding values in a sorted sequence or in a set."""

import math

import torch
from torch import Tensor

from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.annotations import Dims, Number, Result
from batching.rules.operators.checks import checked_rule, flattened
from batching.rules.registry import Info, decomposition

# Up to this many candidates, comparing with each is faster than sorting them.
_FEW = 16


def _common_dtype(in_dims: Dims, *values: Tensor | Number) -> torch.dtype:
    """The dtype that one example's values promote to, in which a 0-d tensor counts for less."""
    first, second = (
        torch.empty((0,) if example_shape(x, dim) else (), dtype=x.dtype, device="meta")
        if isinstance(x, Tensor)
        else x
        for x, dim in zip(values, in_dims)
    )
    return torch.result_type(first, second)


def _as_tensor(value: Tensor | Number, like: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype)
    return torch.full((), value, dtype=dtype, device=like.device)


@checked_rule("searchsorted")
def searchsorted(
    info: Info,
    in_dims: Dims,
    sequence: Tensor,
    values: Tensor | Number,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
) -> Result:
    size, shape = info.batch_size, example_shape(sequence, in_dims[0])
    dtype = _common_dtype(in_dims, sequence, values)
    values = batch_first(_as_tensor(values, sequence, dtype), in_dims[1], size)
    if not shape or (len(shape) > 1 and shape[:-1] != values.shape[1:-1]):
        return NotImplemented
    sequence, rows = sequence.to(dtype), values
    if len(shape) > 1 or in_dims[0] is not None or in_dims[5] is not None:
        sequence = batch_first(sequence, in_dims[0], size)
        sorter = None if sorter is None else batch_first(sorter, in_dims[5], size).contiguous()
        rows = flattened(values) if len(shape) == 1 else values
    found = torch.searchsorted(
        sequence.contiguous(),
        rows.contiguous(),
        out_int32=out_int32,
        right=right,
        side=side,
        sorter=sorter,
    )
    return found.view(values.shape), 0


@decomposition("bucketize", when=lambda values, boundaries, **options: boundaries.ndim == 1)
def bucketize(values: Tensor | Number, boundaries: Tensor, **options: bool) -> Tensor:
    return torch.searchsorted(boundaries, values, **options)  # type: ignore[call-overload]


@checked_rule("isin")
def isin(
    info: Info,
    in_dims: Dims,
    x: Tensor | Number,
    candidates: Tensor | Number,
    unique: bool,
    invert: bool,
) -> Result:
    tensors = [value for value in (x, candidates) if isinstance(value, Tensor)]
    if any(tensor.dtype == torch.bool or tensor.is_complex() for tensor in tensors):
        return NotImplemented
    size, dtype = info.batch_size, _common_dtype(in_dims, x, candidates)
    x = batch_first(_as_tensor(x, tensors[0], dtype), in_dims[0], size)
    candidates = _as_tensor(candidates, x, dtype)
    if in_dims[1] is None:
        # Values that are unique in each example are not unique in the batch.
        return torch.isin(x, candidates, invert=invert), 0
    rows, candidates = flattened(x), flattened(batch_first(candidates, in_dims[1], info.batch_size))
    if candidates.shape[1] <= _FEW:
        found = (rows[:, None] == candidates[..., None]).any(1)
    else:
        ordered = candidates.contiguous().sort(1).values
        # NaN is sorted last, but would mislead the search.
        keys = ordered.masked_fill(ordered.isnan(), math.inf) if x.is_floating_point() else ordered
        places = torch.searchsorted(keys, rows.contiguous()).clamp_max(keys.shape[1] - 1)
        found = ordered.gather(1, places) == rows
    return (~found if invert else found).reshape(x.shape), 0
