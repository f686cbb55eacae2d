"""Evenly spaced values between ends that are mapped tensors."""

from typing import Any

import torch
from torch import Tensor

from batching.core.internals import dispatcher
from batching.kernels import precision
from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.annotations import Dims, Number, Result
from batching.rules.operators.checks import checked_rule
from batching.rules.registry import Info


def evenly_spaced(start: Tensor, end: Tensor, steps: int) -> Tensor:
    """A row for each pair of ends. As in `torch.linspace`, each half is measured from its end."""
    start, end = start[:, None], end[:, None]
    if steps < 2:
        return start[:, :steps].clone()
    step = (end - start) / (steps - 1)
    counts = torch.arange(steps, device=start.device)
    is_first_half = counts < steps // 2
    counts = torch.where(is_first_half, counts, counts - (steps - 1)).to(start.dtype)
    # One fused operation, so that it rounds as the plain kernel does.
    return torch.addcmul(torch.where(is_first_half, start, end), step, counts)


@checked_rule(
    [
        f"{name}.{ends}"
        for name in ("linspace", "logspace")
        for ends in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
    ]
)
def spaced(
    info: Info,
    in_dims: Dims,
    start: Tensor | Number,
    end: Tensor | Number,
    steps: int,
    *options: Any,
) -> Result:
    *base, dtype, _, device, _ = options
    tensors = [(x, dim) for x, dim in zip((start, end), in_dims) if isinstance(x, Tensor)]
    if steps < 0 or any(example_shape(x, dim) for x, dim in tensors):
        return NotImplemented
    # The plain operator settles the dtype and the device, and rejects what it cannot do.
    samples = [(0j if x.is_complex() else 0) if isinstance(x, Tensor) else x for x in (start, end)]
    like = getattr(torch, dispatcher.base_name(info.op))(
        *samples, 2, *base, dtype=dtype, device=device
    )
    is_integer = not (like.is_floating_point() or like.is_complex())
    working = precision.widest(like.device) if is_integer else precision.accumulator(like.dtype)
    ends = []
    for x, dim in zip((start, end), in_dims):
        x = x.detach() if isinstance(x, Tensor) else torch.full((), x, dtype=working)
        x = x.to(like) if steps > 1 else x.to(like.device)
        ends.append(batch_first(x.to(working), dim, info.batch_size))
    values = evenly_spaced(ends[0], ends[1], steps)
    return (base[0] ** values if base else values).to(like.dtype), 0
