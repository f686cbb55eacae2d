"""Copies that stand in for tensors.

Where paths meet, a copy takes the place of the tensors that they bring. That is exact unless
another name still has one of those, and something is then written through either. Such a write is
found at the end, and staging starts over without that copy.
"""

import gc
import math
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor

from batching.compiler.arrays import Array, Storage
from batching.compiler.ir.graph import Unsupported
from batching.compiler.ir.values import Value
from batching.compiler.staging.state import State
from batching.python.syntax.program import Program
from batching.python.values import ATOMS, TENSORS, Number

# They hold none of the function's tensors.
_ENDS = (
    *(Number, Value, Array, State, Program, type),
    *(types.ModuleType, types.FrameType, types.TracebackType),
)


def _held(machine: State, roots: Iterable[Any]) -> Iterator[Any]:
    """What these hold by way of the function's own objects. A tensor comes once for each holder."""
    seen, stack = set(), list(roots)
    while stack:
        kind = type(value := stack.pop())
        if kind in ATOMS or issubclass(kind, _ENDS):
            continue
        yield value
        if kind in TENSORS or id(value) in machine.reader.numbers:
            continue
        if issubclass(kind, tuple):
            stack += tuple.__iter__(value)
        elif id(value) not in seen and not (kind is dict and "__builtins__" in value):
            seen.add(id(value))
            stack += gc.get_referents(value)


def live_tensors(machine: State, registers: Iterator[Any]) -> list[Tensor]:
    """Those that the world which runs may still read, by these registers or by the open calls."""
    found = [x for x in _held(machine, machine.frames(registers)) if type(x) in TENSORS]
    return found + [tensor for tensor, _, _ in machine.inputs.values()]


def forbid_outside_objects(machine: State, value: Any) -> None:
    """Native code is about to take it apart, and would read such an object unseen."""
    for each in _held(machine, [value]):
        has_attributes = hasattr(each, "__dict__") or hasattr(type(each), "__slots__")
        is_whole = type(each) in TENSORS or isinstance(each, (tuple, types.FunctionType))
        if id(each) in machine.reader.numbers and has_attributes and not is_whole:
            raise Unsupported(f"a {type(each).__name__} from outside is taken apart")


def split(machine: State, storage: Storage, cause: Hashable) -> None:
    """From now on no write may reach it. In a loop that it has outlived, from that loop's start."""
    starts = (loop.start for loop in machine.loops if loop.start > storage.born)
    storage.split_at = min(storage.split_at, next(starts, next(machine.ledger.clock)))
    storage.causes.add(cause)


def stand_in(
    machine: State, copy: Storage, source: Storage, cause: Hashable, is_shared: bool
) -> None:
    copy.sources.append(source)
    copy.causes.add(cause)
    if is_shared or source.is_outside:
        copy.split_at = -1
        split(machine, source, cause)


def conflicts(storages: list[Storage]) -> set[Any]:
    """The causes of the copies that a write has made wrong."""
    causes: set[Hashable] = set()
    for storage in (x for x in storages if x.written_at >= 0):
        ancestors, stack = set(), list(storage.sources)
        while stack:
            if (source := stack.pop()) not in ancestors:
                ancestors.add(source)
                stack += source.sources
        if storage.split_at <= storage.written_at:
            causes |= storage.causes
        for source in ancestors:
            causes |= source.causes if source.split_at < math.inf else set()
    return causes
