"""State that Python does not show as attributes: that of random generators, and of arrays."""

import array
import ctypes
import importlib
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

# The position, and 624 words.
_TWISTER_BYTES = 625 * 4
# A larger array is compared at so many places, as a copy for each call would cost too much.
_MOST_ITEMS = 1 << 20


class Hidden(NamedTuple):
    name: str
    # Gives what is equal for equal states.
    mark: Callable[[], object]
    before: object
    put_back: Callable[[], object]
    is_generator: bool = True


def _body(value: object, kind: type) -> bytes:
    """The memory of an object that is written in C."""
    return ctypes.string_at(
        id(value) + object.__basicsize__, kind.__basicsize__ - object.__basicsize__
    )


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
    base: Any = random.Random.__base__
    return _Global(
        "Python's random", lambda: (_body(own, base), own.gauss_next), own.getstate, own.setstate
    )


def _numpy() -> _Global:
    # NumPy loads this module on first use, which may be the very draw.
    module = importlib.import_module("numpy.random")
    own = module.random.__self__

    def mark() -> object:
        if type(bits := module.get_bit_generator()) is not module.MT19937:
            return pickle.dumps(own.get_state(legacy=False))
        return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES), _body(own, type(own))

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
    if not items.flags.writeable or items.dtype.hasobject:
        return None
    if items.size > _MOST_ITEMS:
        places = slice(None, None, items.size // (_MOST_ITEMS >> 6) + 1)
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
