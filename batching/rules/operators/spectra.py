"""What the Fourier transforms need beyond their native kernels."""

from functools import partial

import torch
from torch import Tensor

from batching.core.internals import native
from batching.core.internals.dispatcher import Op
from batching.rules.operators.annotations import Dims, Result
from batching.rules.registry import Info, decomposition, overloads, rule


def _has_short_window(
    x: Tensor,
    size: int,
    hop: int | None,
    length: int | None,
    window: Tensor | None,
    *options: object,
) -> bool:
    is_aligned = options[-1]
    if window is None or is_aligned or not native.is_mapped(window):
        return False
    return length is not None and window.shape == (length,) and 0 < length < size


def _stft(
    op: Op, x: Tensor, size: int, hop: int | None, length: int, window: Tensor, *rest: object
) -> Tensor:
    """PyTorch would centre the window by writing it into a shared tensor of zeros."""
    before = (size - length) // 2
    window = torch.nn.functional.pad(window, (before, size - length - before))
    return op(x, size, hop, size, window, *rest)


for _op in overloads("stft"):
    decomposition(_op, when=_has_short_window, front=True)(partial(_stft, _op))


@rule("_conj_physical")
def conj_physical(info: Info, in_dims: Dims, x: Tensor) -> Result:
    """`ihfftn` ends in it, and release 2.11 does not mark it as pointwise."""
    return x.conj_physical(), in_dims[0]
