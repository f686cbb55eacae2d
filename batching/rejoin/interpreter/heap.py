"""The objects that the function has made, of which each group sees its own version.

The objects themselves hold the version of the group that runs. So they stay ordinary lists, dicts
and instances, which keep their identity and can be passed to any code.
"""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from batching.rejoin.groups.narrowing import Narrowing
from batching.rejoin.groups.rows import Rows
from batching.rejoin.interpreter import objects
from batching.rejoin.interpreter.objects import ATOMS, State
from batching.rejoin.numbers.number import holds_number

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


def _holders(table: dict[int, Any], key: int) -> int:
    return sys.getrefcount(table[key])


_ONLY_THE_TABLE = _holders({0: []}, 0)


class Heap:
    def __init__(self, narrowing: Narrowing, refuse_change: Callable[[], NoReturn]) -> None:
        self.narrowing = narrowing
        self.refuse_change = refuse_change
        # By id, the objects and the rows that made them. No other rows can see them.
        self.made: dict[int, Any] = {}
        self.homes: dict[int, Rows] = {}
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
            self.made[id(part)], self.homes[id(part)] = part, home or self.narrowing.rows
        return value

    def add_all(self, value: Any) -> Any:
        """Note nested lists that are all new."""
        if type(value) is list:
            for item in self.add(value):
                self.add_all(item)
        return value

    def adopt(self, value: T) -> T:
        """Note what is new in a result that is passed straight in: what nothing else holds."""
        if type(value) in ATOMS or sys.getrefcount(value) > _ONLY_THE_CALL:
            return value
        fresh, held = [value], Counter[int]()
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
        return value

    def _count(self, value: object) -> int:
        return sys.getrefcount(value)

    def sweep(self) -> None:
        """Forget the objects that nothing else holds."""
        while dead := [key for key in self.made if _holders(self.made, key) == _ONLY_THE_TABLE]:
            for key in dead:
                del self.made[key], self.homes[key]
                self.unsaved.discard(self.entries.pop(key, None))  # type: ignore[arg-type]
        self.sweep_at = 64 + 2 * len(self.made)

    def change(self, value: object, stored: object = None) -> None:
        """Call before the object is changed, with what will be stored in it."""
        rows = self.narrowing.rows
        if (home := self.homes.get(id(value))) is rows or self.is_abandoned:
            return
        if home is None and rows.parent is None and not holds_number(stored):
            return
        if home is None or not (parts := objects.parts_of(value)):
            self.refuse_change()
        for part in parts:
            self._touch(part, home)

    def expose(self, roots: Iterable[object]) -> None:
        """Call before code that we do not see gets these values, and may change what they hold."""
        for value in list(self.reachable(roots)):
            self.expose_one(value)

    def expose_one(self, value: object) -> None:
        if (home := self.homes.get(id(value))) not in (None, self.narrowing.rows):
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
        self.version, rows = version, self.narrowing.rows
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


_ONLY_THE_CALL = Heap._count(None, [])  # type: ignore[arg-type]
