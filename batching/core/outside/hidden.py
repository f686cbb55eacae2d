"""State that Python does not show as attributes: that of random generators, and of arrays."""

import array
import contextlib
import ctypes
import functools
import importlib
import io
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.core.internals import modules, native
from batching.core.outside.journal import Journal
from batching.core.values.selections import versions

# The position, and 624 words.
_TWISTER_BYTES = 625 * 4
# A larger array is compared at so many places, as a copy for each call would cost too much.
MOST_ITEMS = 1 << 20
CACHE = "a cache"


class Hidden(NamedTuple):
    name: str
    # Gives what is equal for equal states.
    mark: Callable[[], object]
    before: object
    put_back: Callable[[], object]
    is_generator: bool = True


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))


def _body(value: object, kind: type) -> memoryview:
    """The memory of an object that is written in C."""
    return _view(id(value) + object.__basicsize__, kind.__basicsize__ - object.__basicsize__)


class _Global:
    """Reading a global generator's state takes as long as a small layer, so the last is kept."""

    def __init__(self, name: str, mark: Callable[[], object], read: Any, write: Any) -> None:
        self.name, self.mark, self.read, self.write = name, mark, read, write
        self.last: Hidden | None = None

    def now(self) -> Hidden:
        mark, last = self.mark(), self.last
        if last is None or last.before != mark:
            state = self.read()
            last = self.last = Hidden(self.name, self.mark, mark, lambda: self.write(state))
        return last


def _python() -> _Global:
    own: Any = random.random.__self__  # type: ignore[attr-defined]
    body = _body(own, random.Random.__mro__[1])
    return _Global(
        "Python's random", lambda: (body.tobytes(), own.gauss_next), own.getstate, own.setstate
    )


def _numpy() -> _Global:
    # NumPy loads this module on first use, which may be the very draw.
    module = importlib.import_module("numpy.random")
    own = module.random.__self__

    body, views = _body(own, type(own)), dict[Any, memoryview]()

    def mark() -> object:
        if type(bits := module.get_bit_generator()) is not module.MT19937:
            return pickle.dumps(own.get_state(legacy=False))
        if bits not in views:
            views.clear()
            views[bits] = _view(bits.ctypes.state_address, _TWISTER_BYTES)
        return views[bits].tobytes(), body.tobytes()

    return _Global(
        "NumPy's global generator", mark, lambda: own.get_state(legacy=False), own.set_state
    )


_globals = [_python()]


def global_generators() -> list[Hidden]:
    if len(_globals) == 1 and "numpy" in sys.modules:
        _globals[1:] = [_numpy()]
    return [each.now() for each in _globals]


def reader_for(kind: type) -> Callable[[Any], Hidden | None] | None:
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _of_random
    if issubclass(kind, io.IOBase):
        return _of_file
    if issubclass(kind, (bytearray, array.array)):
        return _of_buffer
    if (numpy := sys.modules.get("numpy")) is None:
        return None
    if kind is numpy.ndarray:
        return _of_array
    sorts = numpy.random.Generator, numpy.random.RandomState, numpy.random.BitGenerator
    return _of_numpy if issubclass(kind, sorts) else None


def _of_random(source: random.Random) -> Hidden:
    state = source.getstate()
    return Hidden("a generator of Python's", source.getstate, state, lambda: source.setstate(state))


def _of_numpy(source: Any) -> Hidden:
    if hasattr(source, "get_state"):
        read, write = lambda: source.get_state(legacy=False), source.set_state
    else:
        bits = getattr(source, "bit_generator", source)
        read, write = lambda: bits.state, lambda state: setattr(bits, "state", state)
    state = read()
    name = "a generator of NumPy's"
    return Hidden(name, lambda: pickle.dumps(read()), pickle.dumps(state), lambda: write(state))


def _of_file(file: Any) -> Hidden | None:
    """What is left to read. Writing at the end leaves that as it is."""

    def rest() -> object:
        if file.closed:
            return None
        here = file.tell()
        return file.seek(0, io.SEEK_END) - file.seek(here)

    try:
        if not (file.readable() and file.seekable()):
            return None
        start = file.tell()
    except (OSError, ValueError):
        return None
    return Hidden("a file", _or_none(rest), rest(), lambda: file.seek(start), False)


def _or_none(function: Callable[[], object]) -> Callable[[], object]:
    """A text file does not tell its position once a loop has read from it."""

    def mark() -> object:
        with contextlib.suppress(OSError):
            return function()
        return None

    return mark


def of_scripted(module: Any) -> Hidden:
    """Its code passes no watcher, so its buffers are copied."""

    def mark() -> object:
        found = modules.scripted_state(module).values()
        with native.without_modes():
            return [
                (native.storage_id(x), *versions([x])) if isinstance(x, Tensor) else repr(x)
                for x in found
            ]

    def put_back() -> None:
        with native.without_modes():
            journal.undo()
            for name, value in state.items():
                modules.set_scripted(module, name, value)
            note()

    def note() -> None:
        for tensor in (x for x in state.values() if isinstance(x, Tensor)):
            journal.note(tensor, True)

    state, journal = modules.scripted_state(module), Journal()
    with native.without_modes():
        note()
    return Hidden("a scripted module", mark, mark(), put_back, False)


def _setting(name: str, read: Callable[[], Any], write: Callable[[Any], object]) -> Hidden:
    before = read()
    return Hidden(name, read, before, lambda: write(before), False)


def _flag(owner: object, name: str) -> tuple[Any, Any]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _set_environment(values: dict[str, str]) -> None:
    for name in os.environ.keys() - values.keys():
        del os.environ[name]
    os.environ.update(values)


# By a name that code needs in order to change them, how to read and set settings of the process.
_SETTINGS: dict[str, list[tuple[Any, Any]]] = {
    "use_deterministic_algorithms": [
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms)
    ],
    "set_float32_matmul_precision": [
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    ],
    "set_num_threads": [(torch.get_num_threads, torch.set_num_threads)],
    "mkldnn": [_flag(torch.backends.mkldnn, "enabled")],
    "cudnn": [_flag(torch.backends.cudnn, x) for x in ("enabled", "benchmark", "deterministic")],
    "seterr": [
        (lambda: sys.modules["numpy"].geterr(), lambda old: sys.modules["numpy"].seterr(**old))
    ],
    "environ": [(lambda: dict(os.environ), _set_environment)],
}
SETTING_NAMES = frozenset(_SETTINGS)


def settings(names: Iterable[str]) -> list[Hidden]:
    return [
        _setting("a setting of the process", *pair) for name in names for pair in _SETTINGS[name]
    ]


def of_cache(function: Any) -> Hidden:
    """Its entries cannot be taken out one by one."""
    size = function.cache_info().currsize
    put_back = (lambda: None) if size else function.cache_clear
    return Hidden(CACHE, lambda: function.cache_info().currsize, size, put_back, False)


def _of_buffer(items: Any) -> Hidden:
    before = items[:]
    return Hidden(
        "an array",
        lambda: bytes(items),
        bytes(before),
        lambda: items.__setitem__(slice(None), before),
        False,
    )


def _of_array(items: Any) -> Hidden | None:
    if not items.flags.writeable:
        return None
    if items.size > MOST_ITEMS:
        places = slice(None, None, items.size // (MOST_ITEMS >> 6) + 1)
        return Hidden(
            "an array",
            lambda: items.flat[places].tobytes(),
            items.flat[places].tobytes(),
            _refuse,
            False,
        )
    before = items.copy()
    return Hidden(
        "an array", items.tobytes, before.tobytes(), lambda: items.__setitem__(..., before), False
    )


def _refuse() -> None:
    raise RuntimeError(
        "The mapped function changes a large NumPy array from outside it, which cannot be undone "
        "for the examples to take their turns. Copy the array inside the function, or use a loop."
    )


def any_moved(*states: Hidden) -> bool:
    return any(each.mark() != each.before for each in states)
