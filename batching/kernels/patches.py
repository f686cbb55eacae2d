"""Each example's gradient of a convolution's weight, from plain tensors.

Tensors are `[examples, images, channels, *space]`. The window slides over `wide`, and each of its
positions is one of `narrow`: the input and the output's gradient, or in a transposed convolution
the other way round.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core.internals import symbols
from batching.core.values import buffers
from batching.kernels import precision


class Window(NamedTuple):
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


def write_gradients(out: Tensor, wide: Tensor, narrow: Tensor, window: Window) -> None:
    """Fill a contiguous `[examples, *weight.shape]`."""
    if _suits_onednn(out, wide, narrow, window):
        return _write_as_groups(out, wide, narrow, window)
    for rows, left, right in unfolded(wide, narrow, window):
        target = out[rows].view(len(left), left.shape[1], -1)
        # A product is fastest when the rows of its result fill whole vector registers.
        if right.shape[1] < left.shape[1] < symbols.guess(left.shape[2]) and right.shape[1] % 8:
            target.copy_(precision.batched_product(right, left.mT, out.dtype).mT)
        else:
            precision.batched_product(left, right.mT, out.dtype, target)


def unfolded(
    wide: Tensor, narrow: Tensor, window: Window
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Blocks of examples, each with two factors `[examples * groups, rows or columns, steps]`."""
    images, channels, space = wide.shape[1], wide.shape[2], narrow.shape[3:]
    steps, taps = images * math.prod(space), math.prod(window.kernel)
    margins = [margin for margin in reversed(window.padding) for _ in range(2)]
    # A strided copy is slow when its innermost runs are short or have gaps.
    gathers = wide.is_cpu and taps > 1 and (symbols.guess(space[-1]) <= 8 or window.stride[-1] > 1)
    places = None
    for rows in buffers.blocks(wide, steps * channels * taps):
        padded = (F.pad(wide[rows], margins) if any(margins) else wide[rows]).transpose(1, 2)
        if not gathers:
            patches = _windows(padded, window, space)
        else:
            if places is None:
                numbers = torch.arange(math.prod(padded.shape[2:]), device=wide.device)
                places = _windows(numbers.view(1, 1, *padded.shape[2:]), window, space).flatten()
            flat = padded.flatten(2)
            patches = flat.gather(2, places.expand(*flat.shape[:2], -1))
        right = patches.reshape(-1, channels // window.groups * taps, steps)
        yield rows, narrow[rows].transpose(1, 2).reshape(len(right), -1, steps), right


def gram_of_patches(wide: Tensor, window: Window, space: torch.Size, dtype: torch.dtype) -> Tensor:
    """The products of all pairs of patches, as `[steps, steps, examples * groups]`.

    Each is a sum of products of pixels, one for each tap, so the patches need not be formed.
    """
    rank, grid = len(space), (wide.shape[1], *wide.shape[3:])
    pixels = wide.transpose(1, 2).reshape(-1, wide.shape[2] // window.groups, math.prod(grid))
    products = precision.batched_product(pixels.mT, pixels, dtype)
    # With the examples innermost, the sums below run over long stretches of memory.
    gram = products.flatten(1).T.contiguous().view(*grid, *grid, -1)
    for dim, (count, taps, stride, padding, gap) in enumerate(zip(space, *window[:4]), 1):
        length, shape = gram.shape[dim], list(gram.shape)
        shape[dim] = shape[dim + rank + 1] = count
        summed = gram.new_zeros(shape)
        for offset in range(-padding, taps * gap - padding, gap):
            first, end = (
                max(0, -(offset // stride)),
                min(count, (length - 1 - offset) // stride + 1),
            )
            if first < end:
                read = slice(first * stride + offset, (end - 1) * stride + offset + 1, stride)
                summed[_twice(slice(first, end), dim, rank)].add_(gram[_twice(read, dim, rank)])
        gram = summed
    steps = grid[0] * math.prod(space)
    return gram.view(steps, steps, -1)


def _twice(span: slice, dim: int, rank: int) -> tuple[slice, ...]:
    """The index that takes a span of one dim from both pixels of a pair."""
    return 2 * (*[slice(None)] * dim, span, *[slice(None)] * (rank - dim))


def _windows(padded: Tensor, window: Window, space: torch.Size) -> Tensor:
    """A view `[examples, channels, *kernel, images, *space]`, of images that come third."""
    example, channel, image, *inner = padded.stride()
    taps = [a * b for a, b in zip(inner, window.dilation)]
    moves = [a * b for a, b in zip(inner, window.stride)]
    shape = (*padded.shape[:2], *window.kernel, padded.shape[2], *space)
    return padded.as_strided(shape, (example, channel, *taps, image, *moves))


def _suits_onednn(out: Tensor, wide: Tensor, narrow: Tensor, window: Window) -> bool:
    """It copies no patches, but works on blocks of channels, and reorders each gradient."""
    rows, columns = out.shape[1] // window.groups, out.shape[2]
    steps, taps = (
        symbols.guess(narrow.shape[1] * math.prod(narrow.shape[3:])),
        math.prod(window.kernel),
    )
    pays = min(rows, columns) >= 8 and steps >= max(64, rows * columns * taps / 2048)
    sizes = zip(wide.shape[3:], narrow.shape[3:], *window[:4])
    return (
        (pays or rows == columns == 1)
        and taps > 1
        and out.is_cpu
        and out.dtype == wide.dtype == narrow.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        # The output padding of a transposed convolution can leave room for one more position.
        and all((n + 2 * p - d * (k - 1) - 1) // s + 1 == m for n, m, k, s, p, d in sizes)
    )


def _write_as_groups(out: Tensor, wide: Tensor, narrow: Tensor, window: Window) -> None:
    """One convolution for a block of examples, in which each has groups of its own."""
    _, stride, padding, dilation, groups = window
    for rows in buffers.blocks(out, max(out[0].numel(), symbols.guess(narrow[0].numel()) // 2)):
        target, count = out[rows].flatten(0, 1), rows.stop - rows.start
        grad, x = (each[rows].transpose(0, 1).flatten(1, 2) for each in (narrow, wide))
        layout = stride, padding, dilation, False, [0] * len(stride), count * groups
        wanted = False, True, False
        target.copy_(torch.ops.aten.convolution_backward(grad, x, target, None, *layout, wanted)[1])
