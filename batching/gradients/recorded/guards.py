"""Tells whether all that the loss can read is as it was when it was recorded.

A loss often reaches much that it never reads, such as its trainer's count of steps. What has
been seen to change is hidden behind stand-ins while the loss is recorded. If none of them is used,
it may go on changing.
"""

import contextlib
import functools
import inspect
import sys
import threading
import time
import types
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from batching.core import objects
from batching.core.internals import modules
from batching.core.outside import code, unread
from batching.core.outside.hidden import MOST_ITEMS
from batching.core.outside.hiding import Hiding, can_hide
from batching.core.outside.records import Record
from batching.core.outside.snapshot import Change, Snapshot
from batching.core.outside.unread import Watched
from batching.core.outside.verdicts import are_equal

# Slots, as the id of a part and a key, and the ids of objects.
Suspects = frozenset[Hashable]

# Their objects change where no snapshot looks.
_VOLATILE = {"configparser", "ctypes", "multiprocessing", "tqdm"}


class Hidden(Hiding):
    """Notes the suspects that are read, and lets each read through."""

    logs_tensors = False

    def __init__(self, roots: list[Any]) -> None:
        self.roots, self.were_read = roots, list[Watched]()
        super().__init__(
            Snapshot(roots), functools.partial(Record, ()), bool, self.were_read.append
        )

    def unread(self, suspects: Suspects) -> Suspects:
        read = set(map(id, self.were_read))
        slots = {
            place
            for place, slot in self.slots.items()
            if type(slot.stand_in) is unread.Unread and id(unread.watched_by(slot.stand_in)) in read
        }
        return suspects - slots - {id(watched.real) for watched in self.were_read}


@contextlib.contextmanager
def hidden(roots: list[Any], suspects: Suspects) -> Iterator[Hidden]:
    """What the loss adds to its counts and logs meanwhile is carried out afterwards."""
    hiding = Hidden(roots)
    try:
        hiding.hide(suspects, ())
        yield hiding
        hiding.collect(lambda value: value)
        hiding.logs_tensors = bool(Snapshot([x.box for x in hiding.watched]).tensors)
        writes = [] if hiding.logs_tensors else hiding.writes(1)
    finally:
        hiding.undo()
        hiding.reveal()
    for write in writes:
        write()


class Guard:
    """Make it while the stand-ins are in place, so that it sees nothing behind them."""

    def __init__(self, hiding: Hidden) -> None:
        hiding.collect(lambda value: value)
        self.snapshot = Snapshot(hiding.roots)
        self.free = [(x.part, x.key, type(x.real)) for x in hiding.slots.values()]
        self.last = [object()] * len(self.free)
        self.variables = [x for x in self.snapshot.found.values() if type(x) is ContextVar]
        kinds = {type(x) for x in self.snapshot.found.values()}
        self.layers = [
            x for x in kinds if issubclass(x, nn.Module) and not issubclass(x, ScriptModule)
        ]
        self.helpers = [
            (forward.__globals__, name)
            for forward in {inspect.unwrap(x.forward) for x in self.layers}
            if type(forward) is types.FunctionType
            for name in code.mentions(forward.__code__).globals
        ]
        self.beside = self._beside()

    def holds(self, is_seen: Callable[[Tensor], bool]) -> bool:
        """A tensor that no recording has seen may give way to another."""
        for n, (part, key, kind) in enumerate(self.free):
            if (value := objects.get(part, key)) is not self.last[n]:
                if type(value) is not kind:
                    return False
                self.snapshot.accept(part, key, value)
                self.last[n] = value
        if not objects.are_identical(self._beside(), self.beside):
            return False
        changes = self.snapshot.changes()
        if not all(self._accept_if_alike(change, is_seen) for change in changes):
            return False
        return all(each.is_generator for each in self.snapshot.moved())

    def _beside(self) -> list[object]:
        """What a snapshot does not compare.

        A notebook's reloading swaps the code of functions, and a patch that of installed layers.
        """
        found: list[object] = [x.__code__ for x in self.snapshot.functions]
        found += [x.forward for x in self.layers]
        found += [x for space, name in self.helpers if callable(x := space.get(name))]
        return found + [x.get(None) for x in self.variables]

    def _accept_if_alike(self, change: Change, is_seen: Callable[[Tensor], bool]) -> bool:
        """A setting is often set again to the value that it has, and a trainer keeps its losses."""
        part, before, after = change
        if len(before.values) != len(after.values) or not before.values:
            return False
        if not objects.are_identical(before.keys, after.keys):
            return False
        for n, (old, new) in enumerate(zip(before.values, after.values)):
            if old is not new:
                key = before.keys[n] if before.keys else n
                is_bare = type(old) is type(new) is Tensor and not (vars(old) or vars(new))
                is_unread = is_bare and not is_seen(old)
                if not (is_unread or key in modules.CACHES or are_equal(old, new)):
                    return False
                self.snapshot.accept(part, key, new)
        return True

    def suspects(self) -> Suspects:
        return suspects_in(self.snapshot) | {(id(part), key) for part, key, _ in self.free}


def volatile_in(snapshot: Snapshot) -> Suspects:
    """What may change unseen, and so must not be read by a recorded loss."""
    return frozenset(key for key, value in snapshot.found.items() if _is_volatile(value))


def _is_volatile(value: object) -> bool:
    kind = type(value)
    if "numpy" in sys.modules and kind is sys.modules["numpy"].ndarray:
        return value.size > MOST_ITEMS  # type: ignore[attr-defined, no-any-return]
    package = str(kind.__module__).partition(".")[0]
    return value is time or kind is threading.Event or package in _VOLATILE


def suspects_in(snapshot: Snapshot) -> Suspects:
    """What has changed since a snapshot, and the objects in which it lies."""
    found: set[Hashable] = set()
    changes = snapshot.changes()
    for part, before, after in changes:
        if len(before.values) != len(after.values) or not objects.are_identical(
            before.keys, after.keys
        ):
            found.add(id(part))
            continue
        for n, (old, new) in enumerate(zip(before.values, after.values)):
            if old is not new and _is_plain_data(old) and _is_plain_data(new):
                found.add((id(part), before.keys[n] if before.keys else n))
    for value in snapshot.found.values() if changes else ():
        if _is_plain_data(value) and objects.attributes_of(value) is not None:
            inside = Snapshot([value])
            if any(inside.covers(change.part) for change in changes):
                found.add(id(value))
    return frozenset(found)


def _is_plain_data(value: object) -> bool:
    """PyTorch's own code would take a stand-in for a tensor."""
    return can_hide(value) and not issubclass(type(value), (Tensor, unread.Unread))
