"""Fake quantisation, as quantisation-aware training uses it."""

from typing import Any

from torch import Tensor

from batching.core import devices
from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.annotations import Dims, Result
from batching.rules.registry import Info, rule


@rule(
    "fake_quantize_per_channel_affine_cachemask",
    "_fake_quantize_learnable_per_channel_affine",
    "_fake_quantize_learnable_per_channel_affine_backward",
)
def per_channel(info: Info, in_dims: Dims, *args: Any) -> Any:
    """Each channel of each example is a channel. A scale and a zero point follow the data."""
    count = sum(isinstance(x, Tensor) for x in args)
    size, axis = info.batch_size, args[count]
    if not 0 <= axis < len(example_shape(args[0], in_dims[0])):
        return NotImplemented
    fronts = [batch_first(x, dim, size) for x, dim in zip(args[:count], in_dims)]
    axes = [axis + 1] * (count - 2) + [1, 1]
    folded = [x.movedim(dim, 1).flatten(0, 1).contiguous() for x, dim in zip(fronts, axes)]
    found = info.op(*folded, 0, *args[count + 1 :])
    if isinstance(found, Tensor):
        return found.unflatten(0, (size, -1)).movedim(1, axis + 1), 0
    # Of the backward pass, only the first result is shaped like the data.
    dims = [axis + 1, 1, 1] if len(found) == 3 else [axis + 1] * 2
    return tuple(x.unflatten(0, (size, -1)).movedim(1, dim) for x, dim in zip(found, dims)), 0


@rule(
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    "_fake_quantize_learnable_per_tensor_affine",
)
def per_tensor(info: Info, in_dims: Dims, x: Tensor, *rest: Any) -> Result:
    if any(dim is not None for dim in in_dims[1:]):
        return NotImplemented
    return info.op(x, *rest), in_dims[0]


@rule("_fused_moving_avg_obs_fq_helper", "fused_moving_avg_obs_fake_quant", shared_writes=True)
def without_observer(info: Info, in_dims: Dims, x: Tensor, observes: Tensor, *rest: Any) -> Result:
    """An observer that is on moves its range with each example, which takes the loop."""
    if any(dim is not None for dim in in_dims[1:]) or not devices.may_read_values() or observes:
        return NotImplemented
    return info.op(batch_first(x, in_dims[0], info.batch_size).movedim(0, -1), observes, *rest), -1
