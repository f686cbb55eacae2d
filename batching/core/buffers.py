"""Fresh memory for large results."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from batching.core import dispatcher, native

_HUGE_PAGE = 2 << 20


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised tensor, on huge pages where that saves most of its page faults."""
    buffer = like.new_empty(shape)
    size = math.prod(shape) * buffer.element_size()
    is_memory = type(buffer) is Tensor and buffer.is_cpu and not native.is_wrapped(buffer)
    if is_memory and size >= 2 * _HUGE_PAGE and (madvise := _madvise()) is not None:
        start = -(-buffer.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (buffer.data_ptr() + size - start) // _HUGE_PAGE * _HUGE_PAGE
        madvise(start, length, mmap.MADV_HUGEPAGE)
    return buffer


@cache
def _madvise() -> Any:
    if sys.platform != "linux" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise


def is_ordinary(tensor: Tensor) -> bool:
    """Whether nothing records what is done to the tensor, so that `out=` and copies are safe."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not native.depth()
        and not dispatcher.is_tracing()
        and torch.autograd.forward_ad._current_level < 0
    )
