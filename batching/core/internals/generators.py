"""A mark on the CPU's default generator that changes no draw, and is lost when its state is set.

The mark lies in the generator's cache for a normal number of single precision. PyTorch's kernels
only use the cache for double precision.
"""

import ctypes
import itertools
import struct
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from batching.core.internals import native

_CACHE, _STATE_SIZE = 5048, 5056
_WORDS, _WORDS_SIZE = 24, 624 * 8
_CACHE_FORMAT = struct.Struct("f?")

_lock = threading.Lock()
_serial = itertools.count(1)


def as_bytes(state: Tensor) -> bytes:
    with native.without_modes():
        return ctypes.string_at(state.data_ptr(), state.numel())


def _state() -> Tensor:
    with native.without_modes(), native.without_transforms():
        return torch.default_generator.get_state()


def fill_default(source: Callable[[int], bytes]) -> None:
    """Set all the words of the CPU's default generator, whose own seeding keeps only 32 bits."""
    with native.without_modes(), native.without_transforms():
        if (state := _state()).numel() == _STATE_SIZE:
            ctypes.memmove(state.data_ptr() + _WORDS, source(_WORDS_SIZE), _WORDS_SIZE)
            torch.default_generator.set_state(state)


def _cache_of(state: bytes) -> bytes:
    return state[_CACHE : _CACHE + _CACHE_FORMAT.size]


def _set_cache(state: Tensor, cache: bytes) -> None:
    with native.without_modes(), native.without_transforms():
        ctypes.memmove(state.data_ptr() + _CACHE, cache, len(cache))
        torch.default_generator.set_state(state)


class StateMark:
    """Runs that overlap, in one thread or several, share a mark. The last one removes it."""

    current: "StateMark | None" = None

    def __init__(self, replaced: bytes) -> None:
        self.replaced = replaced
        self.value = _CACHE_FORMAT.pack(next(_serial) % 2**23 / 2**23, True)
        self.holders = 0

    @classmethod
    def place(cls) -> "StateMark | None":
        """None if this release of PyTorch lays out the state in a way that we do not know."""
        with _lock:
            data = as_bytes(state := _state())
            if len(data) != _STATE_SIZE:
                return None
            if cls.current is None or not cls.current.is_on(data):
                cls.current = StateMark(_cache_of(data))
                _set_cache(state, cls.current.value)
            cls.current.holders += 1
            return cls.current

    def is_on(self, state: bytes) -> bool:
        return _cache_of(state) == self.value

    def release(self) -> None:
        with _lock:
            self.holders -= 1
            if not self.holders and self.is_on(as_bytes(state := _state())):
                _set_cache(state, self.replaced)

    def removed_from(self, state: Tensor) -> Tensor:
        """A saved state, as it would have been without the mark."""
        if self.is_on(as_bytes(state)):
            with native.without_modes():
                ctypes.memmove(state.data_ptr() + _CACHE, self.replaced, len(self.replaced))
        return state
