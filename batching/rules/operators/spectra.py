"""What the Fourier transforms need beyond their native kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native
from batching.core.internals.dispatcher import Op
from batching.rules.registry import Info, decomposition, overloads, rule


def _has_short_window(
    x: Tensor, size: int, hop: int | None, length: Any, window: Tensor | None, *options: Any
) -> bool:
    is_aligned = options[-1]
    if window is None or is_aligned or not native.is_mapped(window):
        return False
    return window.shape == (length,) and 0 < window.shape[0] < size


def _stft(op: Op, x: Tensor, size: int, hop: Any, length: int, window: Tensor, *rest: Any) -> Any:
    """PyTorch would centre the window by writing it into a shared tensor of zeros."""
    before = (size - length) // 2
    window = torch.nn.functional.pad(window, (before, size - length - before))
    return op(x, size, hop, size, window, *rest)


for _op in overloads("stft"):
    decomposition(_op, when=_has_short_window, front=True)(partial(_stft, _op))


@rule("_conj_physical")
def conj_physical(info: Info, in_dims: Any, x: Tensor) -> Any:
    """`ihfftn` ends in it, and release 2.11 does not mark it as pointwise."""
    return x.conj_physical(), in_dims[0]
