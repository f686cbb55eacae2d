"""Fresh memory for large results, and the size of scratch memory."""

import ctypes
import itertools
import math
import mmap
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import dispatcher, native, operators, symbols

_HUGE_PAGE = 2 << 20
_LARGEST_NOTED = 31 << 20
_WORTH_TRIMMING = 128 << 20
_TRIM_STEPS = 16
# The elements of scratch memory for one block of examples: on a CPU, what stays in its cache.
_BLOCK_ON_CPU = 1 << 20
_BLOCK_ELSEWHERE = 1 << 24


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised tensor, on huge pages where that saves most of its page faults."""
    buffer = like.new_empty(shape)
    size = math.prod(shape) * buffer.element_size()
    is_memory = type(buffer) is Tensor and buffer.is_cpu and not native.is_wrapped(buffer)
    if is_memory and size >= 2 * _HUGE_PAGE and (libc := _libc()) is not None:
        start = -(-buffer.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (buffer.data_ptr() + size - start) // _HUGE_PAGE * _HUGE_PAGE
        libc.madvise(start, length, mmap.MADV_HUGEPAGE)
    return buffer


def expect_scratch(amount: float) -> None:
    """Have malloc keep about this many freed bytes, which it would hand back and fault in again.

    glibc keeps twice the largest block that it has seen freed, up to a limit. We show it one.
    """
    size = min(1 << int(2 * amount).bit_length(), _LARGEST_NOTED)
    if size >= _HUGE_PAGE:
        _allocate_and_free(size)


def note_filled(buffer: Tensor, before: int, after: int) -> None:
    """A buffer that had `before` rows now has `after`. Near its end, hand freed memory back.

    glibc cannot serve an aligned request from a freed block of the same size, so the scratch memory
    of up to ten chunks stays resident, and would add to the peak that the full buffer makes.
    """
    steps = [_TRIM_STEPS * rows // len(buffer) for rows in (before, after)]
    is_due = steps[0] < steps[1] and _TRIM_STEPS // 2 < steps[1] < _TRIM_STEPS
    if is_due and buffer.is_cpu and buffer.nbytes >= _WORTH_TRIMMING:
        trim = getattr(_libc(), "malloc_trim", None)
        if trim is not None:
            trim(0)


@cache
def _allocate_and_free(size: int) -> None:
    if (libc := _libc()) is not None:
        libc.free(libc.malloc(size))


@cache
def _libc() -> Any:
    if sys.platform != "linux" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.malloc.argtypes, libc.malloc.restype = (ctypes.c_size_t,), ctypes.c_void_p
    libc.free.argtypes, libc.free.restype = (ctypes.c_void_p,), None
    return libc


def blocks(like: Tensor, scratch: int) -> Iterator[slice]:
    """Even runs of the examples of `like`, given how many elements of scratch each one needs."""
    size, room = len(like), _BLOCK_ON_CPU if like.is_cpu else _BLOCK_ELSEWHERE
    most = max(1, room // max(1, symbols.guess(scratch)))
    step = math.ceil(size / math.ceil(size / most))
    # A batched product gives each thread whole examples.
    step += -step % min(step, torch.get_num_threads())
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def is_ordinary(tensor: Tensor) -> bool:
    """Whether nothing records what is done to the tensor, so that `out=` and copies are safe."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not native.depth()
        and not dispatcher.is_tracing()
        and not operators.in_forward_ad()
    )


def overlap(tensors: Iterable[Tensor]) -> bool:
    """Whether any two of these tensors lie in the same stretch of memory."""
    by_storage: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        by_storage.setdefault(native.storage_id(tensor), []).append(tensor)
    for views in by_storage.values():
        if len(views) > 1 and views[0].layout == torch.strided:
            extents = sorted(map(_extent, views))
            if any(start < end for (_, end), (start, _) in itertools.pairwise(extents)):
                return True
    return False


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage between which a tensor lies."""
    x = native.plain(tensor)
    start = int(x.storage_offset())
    length = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return start * x.element_size(), (start + length * bool(x.numel())) * x.element_size()
