"""Pooling, unpooling and upsampling. They treat each plane alone, so examples are more planes."""

from typing import Any

from torch import Tensor

from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.folding import fold, fold_all, unfold
from batching.rules.registry import Info, rule

_UPSAMPLING = [f"_upsample_nearest_exact{space}d" for space in (1, 2, 3)]


@rule(
    [f"{name}.default" for name in _UPSAMPLING],
    ["max_unpool2d", "max_unpool3d", "max_pool2d_backward"],
    ["fractional_max_pool2d_backward", "fractional_max_pool3d_backward"],
)
def by_plane(info: Info, in_dims: Any, *args: Any) -> Any:
    size = info.batch_size
    return unfold(info.op(*fold_all(args, in_dims, size)), size), 0


@rule([f"{name}_backward" for name in _UPSAMPLING])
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
