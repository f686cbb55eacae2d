"""Pooling, padding and resampling. They treat each plane alone, so examples are more planes."""

from typing import Any

from torch import Tensor

from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.folding import fold, fold_all, has_unusual_size, unfold
from batching.rules.registry import Info, rule

_EXACT = [f"_upsample_nearest_exact{space}d" for space in (1, 2, 3)]
_OTHERS = ["max_unpool2d", "max_unpool3d", "max_pool2d_backward"]
_OTHERS += ["fractional_max_pool2d_backward", "fractional_max_pool3d_backward"]

# These have native kernels.
_POOLS = [
    "avg_pool{}d",
    "_adaptive_avg_pool{}d",
    "adaptive_max_pool{}d",
    "max_pool{}d_with_indices",
]
_NATIVE = [name.format(space) for name in [*_POOLS, "grid_sampler_{}d"] for space in (2, 3)]
_NATIVE += [f"{kind}_pad{space}d" for kind in ("reflection", "replication") for space in (1, 2, 3)]
_NATIVE += [f"{name}_backward" for name in _NATIVE]
_NATIVE += ["im2col", "col2im", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"]
_UPSAMPLING = [f"upsample_nearest{space}d" for space in (1, 2, 3)]
_UPSAMPLING += [
    f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")
]
_UPSAMPLING += ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]


@rule(_OTHERS, _EXACT)
@rule(_NATIVE, _UPSAMPLING, when=has_unusual_size)
def by_plane(info: Info, in_dims: Any, *args: Any) -> Any:
    size = info.batch_size
    result = info.op(*fold_all(args, in_dims, size))
    if isinstance(result, Tensor):
        return unfold(result, size), 0
    return tuple(unfold(each, size) for each in result), 0


@rule([f"{name}_backward" for name in _EXACT])
def upsample_backward(info: Info, in_dims: Any, grad: Tensor, *options: Any) -> Any:
    size, (output_size, (rows, *rest), *scales) = info.batch_size, options
    found = info.op(fold(grad, in_dims[0], size), output_size, [size * rows, *rest], *scales)
    return unfold(found, size), 0


@rule("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(info: Info, in_dims: Any, x: Tensor, *rest: Any) -> Any:
    size, (kernel, output_size, samples) = info.batch_size, rest
    has_rows = len(example_shape(x, in_dims[0])) == len(kernel) + 2
    x = batch_first(x, in_dims[0], size)
    rows = x.shape[1] if has_rows else 1
    # The kernel accepts samples for more rows than there are.
    samples = batch_first(samples, in_dims[3], size)[:, :rows].flatten(0, 1).contiguous()
    results = info.op(x.flatten(0, 1) if has_rows else x, kernel, output_size, samples)
    return tuple(unfold(result, size) if has_rows else result for result in results), 0
