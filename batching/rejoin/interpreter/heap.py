"""The objects that the function makes or changes, of which each group sees its own version.

The objects themselves hold the version of the group that runs. So they stay ordinary lists, dicts
and instances, which keep their identity and can be passed to any code.
"""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from torch import Tensor
from torch.nn import Module

from batching.core.errors import describe
from batching.rejoin.groups.rows import Rows
from batching.rejoin.interpreter import objects, opaque
from batching.rejoin.interpreter.objects import ATOMS, State
from batching.rejoin.numbers.number import substitute

if TYPE_CHECKING:
    from batching.rejoin.interpreter.context import Context

T = TypeVar("T")


class Entry:
    """A part of an object that some groups have changed while others can see it."""

    __slots__ = ("before", "home", "key", "shown")

    def __init__(self, part: object, home: Rows) -> None:
        self.key = id(part)
        self.home = home
        # Its state for the groups that have not changed it, and the state that it has now.
        self.before = self.shown = objects.read(part)


# What one group has made of each entry.
Version = dict[Entry, State]


def _holders(table: dict[int, Any] | list[Any], key: int) -> int:
    return sys.getrefcount(table[key])


_ONLY_THE_TABLE = _holders({0: []}, 0)


class Heap:
    def __init__(self, context: "Context") -> None:
        self.context = context
        # By id, the objects and the rows that made them. No other rows can see them.
        self.made: dict[int, Any] = {}
        self.homes: dict[int, Rows] = {}
        # Those among them that are from outside the function, and so must never be copied.
        self.foreign: set[int] = set()
        # For those that are opaque, their state when a group last ran.
        self.fingerprints: dict[int, bytes] = {}
        self.entries: dict[int, Entry] = {}
        self.version: Version = {}
        self.unsaved: set[Entry] = set()
        self.sweep_at = 64
        # Whether the run has ended, and only cleans up.
        self.is_abandoned = False

    def add(self, value: T, home: Rows | None = None) -> T:
        """Note an object that the function has made."""
        if len(self.made) > self.sweep_at:
            self.sweep()
        for part in (value, *objects.parts_of(value)):
            self.made[id(part)], self.homes[id(part)] = part, home or self.context.rows
        if opaque.is_opaque(value):
            self.fingerprints[id(value)] = b""
        return value

    def add_all(self, value: object) -> Any:
        """Note nested lists that are all new."""
        if type(value) is list:
            for item in self.add(value):
                self.add_all(item)
        return value

    def adopt(self, result: list[T]) -> T:
        """Note what is new in a result: what nothing else holds.

        It comes in a list, since an argument has one more holder once PyTorch's compiler has run.
        """
        if type(result[0]) in ATOMS or _holders(result, 0) > _ONLY_THE_TABLE:
            return result[0]
        fresh, held = result.copy(), Counter[int]()
        while fresh:
            if not isinstance(fresh[-1], tuple):
                self.add(fresh[-1])
            found = [x for x in gc.get_referents(fresh.pop()) if type(x) not in ATOMS]
            if found:
                held.update(map(id, found))
                table = {id(x): x for x in found}
                del found
                for key in table:
                    owners = held[key] + (key in self.made)
                    if _holders(table, key) - _ONLY_THE_TABLE == owners:
                        fresh.append(table[key])
                del table
        return result[0]

    def sweep(self) -> None:
        """Forget the objects that nothing else holds."""
        while dead := [key for key in self.made if _holders(self.made, key) == _ONLY_THE_TABLE]:
            for key in dead:
                del self.made[key], self.homes[key]
                self.foreign.discard(key)
                self.fingerprints.pop(key, None)
                self.unsaved.discard(self.entries.pop(key, None))  # type: ignore[arg-type]
        self.sweep_at = 64 + 2 * len(self.made)

    def change(self, value: object, stored: object = None, overwrites: bool = False) -> None:
        """Call before the object is changed, with what will be stored in it."""
        rows, home = self.context.rows, self.homes.get(id(value))
        if self.is_abandoned:
            return
        if home is None or id(value) in self.foreign:
            # What is collected outside has to come from every example. A counter need not.
            if self._kinds_in(stored) - ({int, bool} if overwrites else set()):
                self.refuse_change()
            if home is None and rows.parent is not None:
                home = self._take_over(value)
        if home is not None and home is not rows:
            if not (parts := objects.parts_of(value)):
                self.refuse_change()
            for part in parts:
                self._touch(part, home)

    def refuse_change(self) -> NoReturn:
        context = self.context
        if not context.lessons.is_thorough:
            context.lessons.is_thorough = True
            context.retry("a branch changes an object that a helper may have made")
        context.give_up(
            "the examples change in different ways an object that is not their own",
            "Use a list, a dict or a plain object that the function makes, and return the value.",
        )

    def _kinds_in(self, stored: object) -> set[type]:
        """Those of the Numbers that it holds, at any depth."""
        holders = [
            stored,
            *(objects.read(x) for y in self.reachable([stored]) for x in objects.parts_of(y)),
        ]
        kinds: set[type] = set()
        for holder in holders:
            substitute(
                lambda x: kinds.add(x.kind), holder.values if type(holder) is State else holder
            )
        return kinds

    def _take_over(self, value: object) -> Rows:
        """Give each group its own version of an object from outside, until the run ends."""
        if not self.context.lessons.is_thorough or isinstance(value, Tensor):
            self.refuse_change()
        if opaque.is_opaque(value) and not isinstance(value, ModuleType):
            self.refuse_change()
        # A module keeps its parameters and buffers in dicts of their own.
        inner = vars(value).values() if isinstance(value, Module) else ()
        for each in (value, *(x for x in inner if type(x) is dict)):
            self.add(each, self.context.all)
            self.foreign.update(map(id, (each, *objects.parts_of(each))))
        return self.context.all

    def check_opaque(self) -> None:
        """Call before another group runs."""
        for key, before in list(self.fingerprints.items()):
            self.fingerprints[key] = now = opaque.fingerprint(self.made[key])
            if before and now != before and self.homes[key] is not self.context.rows:
                cause = f"a branch changes {describe(self.made[key])} that was made before it"
                self.context.give_up(cause, "Use a tensor or a list in its place.")

    def expose(self, roots: Iterable[object]) -> None:
        """Call before code that we do not see gets these values, and may change what they hold."""
        for value in list(self.reachable(roots)):
            self.expose_one(value)

    def expose_one(self, value: object) -> None:
        if (home := self.homes.get(id(value))) not in (None, self.context.rows):
            for part in objects.parts_of(value):
                self._touch(part, home)

    def reachable(self, roots: Iterable[object]) -> Iterator[object]:
        return objects.reachable(roots, self.made.__contains__)

    def _touch(self, part: object, home: Rows) -> None:
        if (entry := self.entries.get(id(part))) is None:
            self.made[id(part)], self.homes[id(part)] = part, home
            entry = self.entries[id(part)] = Entry(part, home)
        self.unsaved.add(entry)

    def save(self) -> None:
        """Bring the version that is shown up to date with the objects."""
        for entry in self.unsaved:
            state = objects.read(self.made[entry.key])
            if not all(map(objects.are_identical, state, entry.shown)):
                self.version[entry] = entry.shown = state
        self.unsaved.clear()

    def show(self, version: Version) -> None:
        """Give the objects the states of a version. The last one must have been saved."""
        self.version, rows = version, self.context.rows
        for entry in list(self.entries.values()):
            state = version.get(entry, entry.before)
            if state is not entry.shown and rows.is_within(entry.home):
                objects.write(self.made[entry.key], state)
                entry.shown = state
            if entry.home is rows or rows.parent is None:  # no other group can see it
                del self.entries[entry.key]
                version.pop(entry, None)

    def state(self, part: object, version: Version) -> State:
        entry = self.entries.get(id(part))
        return objects.read(part) if entry is None else version.get(entry, entry.before)

    def prune(self, version: Version) -> Version:
        return {entry: x for entry, x in version.items() if self.entries.get(entry.key) is entry}

    def differing(self, versions: Sequence[Version], parts: Sequence[Rows]) -> list[Entry]:
        """The entries that all these groups can see, but not in the same state."""
        first = versions[0]
        return [
            entry
            for entry in self.entries.values()
            if any(version.get(entry) is not first.get(entry) for version in versions)
            and all(rows.is_within(entry.home) for rows in parts)
        ]
