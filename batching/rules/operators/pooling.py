"""Pooling, padding and resampling. They treat each plane alone, so examples are more planes."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.annotations import Dims, Result, Results
from batching.rules.operators.folding import (
    GRID_LIMIT,
    R,
    fold,
    fold_all,
    has_unusual_size,
    in_blocks,
    unfold,
    unfold_all,
)
from batching.rules.registry import Info, rule

_EXACT = [f"_upsample_nearest_exact{space}d" for space in (1, 2, 3)]
_OTHERS = ["max_unpool2d", "max_unpool3d", "max_pool2d_backward"]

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
def by_plane(info: Info, in_dims: Dims, *args: object) -> Result | Results:
    size = info.batch_size
    result = info.op(*fold_all(args, in_dims, size))
    return (
        (unfold(result, size), 0) if isinstance(result, Tensor) else (unfold_all(result, size), 0)
    )


@rule([f"{name}_backward" for name in _EXACT])
def upsample_backward(
    info: Info,
    in_dims: Dims,
    grad: Tensor,
    output_size: list[int],
    input_size: list[int],
    *scales: float | None,
) -> Result:
    size, (rows, *rest) = info.batch_size, input_size
    found = info.op(fold(grad, in_dims[0], size), output_size, [size * rows, *rest], *scales)
    return unfold(found, size), 0


def _in_grid(rule: Callable[..., R], info: Info, in_dims: Dims, x: Tensor, *rest: object) -> R:
    """CUDA's kernels for fractional pooling give each row a place in the grid."""
    rows = example_shape(x, in_dims[0])[0]
    return in_blocks(GRID_LIMIT // max(rows, 1), rule, info, in_dims, x, *rest)


def _fractional_max_pool(
    info: Info, in_dims: Dims, x: Tensor, kernel: list[int], output_size: list[int], samples: Tensor
) -> Results:
    size = info.batch_size
    has_rows = len(example_shape(x, in_dims[0])) == len(kernel) + 2
    x = batch_first(x, in_dims[0], size)
    rows = x.shape[1] if has_rows else 1
    # The kernel accepts samples for more rows than there are.
    samples = batch_first(samples, in_dims[3], size)[:, :rows].flatten(0, 1).contiguous()
    results = info.op(x.flatten(0, 1) if has_rows else x, kernel, output_size, samples)
    return unfold_all(results, size) if has_rows else results, 0


def _fractional_max_pool_backward(info: Info, in_dims: Dims, *args: object) -> Result:
    """The kernel reads the indices as if they were contiguous."""
    *values, indices = fold_all(args, in_dims, info.batch_size)
    return unfold(info.op(*values, indices.contiguous()), info.batch_size), 0


for _name in "fractional_max_pool2d", "fractional_max_pool3d":
    rule(_name)(partial(_in_grid, _fractional_max_pool))
    rule(f"{_name}_backward")(partial(_in_grid, _fractional_max_pool_backward))
