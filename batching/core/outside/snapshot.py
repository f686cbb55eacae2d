"""All that some functions and values can reach, as it is now: to compare later, and to put back."""

import gc
import types
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, compress, filterfalse, repeat
from operator import is_
from typing import Any, NamedTuple

from batching.core import objects
from batching.core.objects import ATOMS, MISSING, State
from batching.core.outside import hidden
from batching.core.outside.walk import UNSET, Walk

_flat = chain.from_iterable


class Change(NamedTuple):
    """A part that differs, and its state then and now. For globals, those are of the named ones."""

    part: Any
    before: State
    after: State


class Snapshot(Walk):
    def _are_flat_parts_unchanged(self) -> bool:
        dicts, copies, lists = self.dicts, self.dict_copies, self.lists
        return (
            not any(self.empty)
            and list(map(len, chain(dicts, lists)))
            == list(map(len, chain(copies, self.list_copies)))
            and all(map(is_, _flat(map(dict.values, dicts)), _flat(map(dict.values, copies))))
            and all(map(is_, _flat(chain(dicts, lists)), _flat(chain(copies, self.list_copies))))
        )

    def flat_parts(self) -> Iterator[tuple[Any, State]]:
        yield from zip(self.empty, repeat(State((), ())))
        copies = map(objects.read, chain(self.dict_copies, self.list_copies))
        yield from zip(chain(self.dicts, self.lists), copies)

    def changes(self) -> list[Change]:
        """Those of objects. The values of tensors are not kept, and `hidden` is apart."""
        found = {}
        flat = () if self._are_flat_parts_unchanged() else self.flat_parts()
        for part, before in chain(flat, self.others):
            if not _holds(part, before) and not _is_same_set(part, before):
                found[id(part)] = Change(part, before, objects.read(part))
        changes = list(found.values())
        for part, before in self.named:
            namespace = part if type(part) is dict else vars(part)
            if not all(map(is_, map(namespace.get, before.keys, repeat(MISSING)), before.values)):
                values = tuple(map(namespace.get, before.keys, repeat(MISSING)))
                changes.append(Change(part, before, State(before.keys, values)))
        return changes

    def serves(self, roots: list[object]) -> bool:
        """Whether a new one of these roots would be the same. Comparing is faster than walking."""
        if self.streams or self.has_variables or any(x.name != hidden.CACHE for x in self.hidden):
            return False
        if self.moved():
            return False
        return objects.are_identical(_holders(roots), _holders(self.roots)) and not self.changes()

    def moved(self) -> list[hidden.Hidden]:
        return [each for each in self.hidden if each.mark() != each.before]

    def covers(self, part: object) -> bool:
        """Whether a change of it would be seen. Of some objects, only the identity is."""
        if id(part) in self.found and not isinstance(part, type):
            return True
        return any(x is part for x in (*self.empty, *(x for x, _ in self.named + self.others)))

    def restore(self) -> None:
        self.restore_objects(lambda change: False)
        for each in self.moved():
            each.put_back()

    def restore_objects(self, skips: Callable[[Change], bool]) -> None:
        for part, before, after in filterfalse(skips, self.changes()):
            if before.keys and objects.are_identical(before.keys, after.keys):
                for key, old, new in zip(before.keys, before.values, after.values):
                    if old is not new:
                        objects.put(part, key, old)
            else:
                objects.write(part, before)

    def slots_holding(self, test: Callable[[Any], bool]) -> Iterator[tuple[Any, Any, Any]]:
        """The parts, keys and values of the slots whose value passes a test."""
        for part, (keys, values) in chain(self.flat_parts(), self.others, self.named):
            for n in (
                () if isinstance(part, deque) else compress(range(len(values)), map(test, values))
            ):
                yield part, keys[n] if keys else n, values[n]

    def accept(self, part: Any, key: Any, value: object) -> None:
        """Take a new value in one slot for the old one."""
        for parts, copies in (self.dicts, self.dict_copies), (self.lists, self.list_copies):
            for copy in compress(copies, map(is_, parts, repeat(part))):
                objects.put(copy, key, value)
        for table in self.others, self.named:
            for n, (other, (keys, values)) in enumerate(table):
                if other is part and (key in keys or (not keys and type(key) is int)):
                    place = keys.index(key) if keys else key
                    table[n] = part, State(keys, (*values[:place], value, *values[place + 1 :]))


def _holders(values: list[object]) -> list[object]:
    return [x for x in values if type(x) not in ATOMS]


def _holds(part: Any, state: State) -> bool:
    if type(part) is types.CellType:
        return (gc.get_referents(part) or UNSET)[0] is state.values[0]
    keys, values = objects.read(part)
    return objects.are_identical(keys, state.keys) and objects.are_identical(values, state.values)


def _is_same_set(part: object, before: State) -> bool:
    return isinstance(part, set) and set(map(id, set.__iter__(part))) == set(map(id, before.keys))
