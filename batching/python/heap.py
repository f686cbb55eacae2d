"""The objects that the function changes, of which each group sees its own version.

The objects themselves hold the version of the group that runs, so they stay ordinary lists, dicts
and instances. Versions form a tree. Each keeps only the slots in which it differs from its parent,
so the cost of a branch follows what the branch changes, and not the size of the objects.
"""

import gc
import math
import sys
import types
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any, TypeVar

from batching.core import objects
from batching.core.objects import MISSING, State
from batching.python.syntax.program import Program
from batching.python.values import ATOMS, TENSORS, Callback, Generator, Number

T = TypeVar("T")

_ENDS = {Number, Callback, Program, types.ModuleType, types.FrameType, types.TracebackType}


class Patch:
    """The other state of a part: that before a version while it is shown, and else its own."""

    __slots__ = ("part", "slots", "state")

    def __init__(self, part: object) -> None:
        self.part = part
        self.slots: dict[Any, Any] = {}
        # All of it, once more than single slots have changed. `slots` apply on top.
        self.state: State | None = None

    def swap(self) -> int:
        """Returns how many items that has moved."""
        part, slots, state = self.part, self.slots, self.state
        if state is None:
            self.slots = {key: objects.get(part, key) for key in slots}
        else:
            self.slots, self.state = {}, objects.read(part)
            objects.write(part, state)
        for key in sorted(slots) if isinstance(part, list) else slots:
            objects.put(part, key, slots[key])
        return len(slots) + (0 if state is None else sum(map(len, state)))

    def absorb(self, later: "Patch") -> None:
        """Take in the changes of a child, while both are shown."""
        if self.state is None:
            self.state = later.state
            for key, value in later.slots.items():
                self.slots.setdefault(key, value)


class Version:
    __slots__ = ("children", "forked", "parent", "patches", "start")

    def __init__(self, parent: "Version | None", start: int) -> None:
        self.parent = parent
        # What was made since then, no version outside this one can see.
        self.start = start
        self.forked = self.children = 0
        self.patches: dict[int, Patch] = {}


def _holders(table: dict[int, Any] | list[Any], key: int) -> int:
    return sys.getrefcount(table[key])


_ONLY_THE_TABLE = _holders({0: []}, 0)


class Heap:
    def __init__(self) -> None:
        self.version = Version(None, 0)
        self.clock = 0
        # By id, the objects that the function is known to have made, and when.
        self.made: dict[int, Any] = {}
        self.births: dict[int, int] = {}
        # The ids of those whose identity has been used, so that no copy can take their place.
        self.pinned: set[int] = set()
        # By id, what it has changed in all other objects.
        self.foreign: dict[int, Patch] = {}
        # By id, the sets that have gone back to an earlier state, and so lost their order.
        self.scrambled: dict[int, object] = {}
        # By id, how often the containers that a loop has read have changed in more than one slot.
        self.upheavals: dict[int, int] = {}
        # The ids of the parts that a backward pass may read, and of those on which groups differ.
        self.kept: set[int] = set()
        self.diverged: set[int] = set()
        # Whether there has been a part in both, of which that pass would see only one version.
        self.is_torn = False
        # How many items have been copied.
        self.copied = 0
        self.sweep_at = 64

    @property
    def is_apart(self) -> bool:
        """Whether there are other groups than the one that runs."""
        return self.version.parent is not None

    def add(self, value: T) -> T:
        """Note an object that the function has made."""
        if len(self.made) > self.sweep_at:
            self.sweep()
        for part in (value, *objects.parts_of(value)):
            if self.kept and id(part) not in self.made:
                self.kept.discard(id(part))  # that of an object which has died
            self.made[id(part)], self.births[id(part)] = part, self.clock
        return value

    def adopt(self, result: list[T]) -> T:
        """Note what is new in a result: what nothing else holds.

        It comes in a list, since an argument has one more holder once PyTorch's compiler has run.
        """
        if _is_end(result[0]) or _holders(result, 0) > _ONLY_THE_TABLE:
            return result[0]
        fresh, held = result.copy(), Counter[int]()
        while fresh:
            if not issubclass(type(fresh[-1]), tuple) and not hasattr(type(fresh[-1]), "__del__"):
                self.add(fresh[-1])
            found = [x for x in gc.get_referents(fresh.pop()) if not _is_end(x)]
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
        """Let go of the objects that nothing else holds."""
        while dead := [key for key in self.made if _holders(self.made, key) == _ONLY_THE_TABLE]:
            for key in dead:
                del self.made[key], self.births[key]
                self.pinned.discard(key)
                self.diverged.discard(key)
                self.upheavals.pop(key, None)
        self.sweep_at = 64 + 2 * len(self.made)

    def is_private(self, value: object) -> bool:
        """Whether the function has made it, and no other group can see it."""
        return self.births.get(id(value), -1) >= self.version.start

    def _patches(self, part: object) -> list[Patch]:
        key, version = id(part), self.version
        if (birth := self.births.get(key, -1)) >= version.start:
            return []
        if version.parent is not None:
            self.diverged.add(key)
            self.is_torn |= key in self.kept
        tables = [self.foreign] * (birth < 0) + [version.patches] * (version.parent is not None)
        return [table.get(key) or table.setdefault(key, Patch(part)) for table in tables]

    def put(self, part: object, key: object, value: object) -> None:
        """Change one slot. Removing a key from a dict is more than that, as it has an order."""
        for patch in self._patches(part):
            if patch.state is None and key not in patch.slots:
                patch.slots[key] = objects.get(part, key)
        objects.put(part, key, value)

    def change(self, part: object) -> None:
        """Call before any other change."""
        if id(part) in self.upheavals:
            self.upheavals[id(part)] += 1
        for patch in self._patches(part):
            if patch.state is None:
                patch.state = objects.read(part)
                self.copied += sum(map(len, patch.state))
            if isinstance(part, set) and self.is_apart:
                self.scrambled[id(part)] = part

    def keep(self, objects_: Iterable[object]) -> None:
        """Code that runs after this group's turn will read these."""
        found = {id(part) for x in objects_ for part in (x, *objects.parts_of(x))}
        self.kept |= found
        self.pinned |= found & self.made.keys()
        self.is_torn |= not found.isdisjoint(self.diverged)

    def fork(self, count: int) -> list[Version]:
        """Versions for the parts of the group that runs. None of them is shown yet."""
        self.clock += 1
        self.version.forked, self.version.children = self.clock, count
        return [Version(self.version, self.clock) for _ in range(count)]

    def show(self, target: Version) -> None:
        """Give the objects the states of a version."""
        shown, onward = self.version, []
        self.version = target
        while shown is not target:
            if shown.start >= target.start:
                for patch in shown.patches.values():
                    self.copied += patch.swap()
                shown = shown.parent  # type: ignore[assignment]
            else:
                onward.append(target)
                target = target.parent  # type: ignore[assignment]
        for version in reversed(onward):
            for patch in version.patches.values():
                self.copied += patch.swap()

    def drop(self, versions: Iterable[Version]) -> None:
        """Forget versions whose groups have joined the one that is shown."""
        for version in versions:
            while version.parent is not None and not version.children:
                version.patches, version = {}, version.parent
                version.children -= 1
        each: Version | None = self.version
        while each is not None:
            while each.parent is not None and each.parent.children == 1:
                self._replace_parent(each, each.parent)
            each = each.parent
        if not self.is_apart:
            self.diverged.clear()

    def _replace_parent(self, version: Version, parent: Version) -> None:
        patches = parent.patches
        for key, patch in version.patches.items() if parent.parent is not None else ():
            if self.births.get(key, -1) < parent.start:
                patches.setdefault(key, Patch(patch.part)).absorb(patch)
        version.parent, version.start, version.patches = parent.parent, parent.start, patches

    def differences(self, versions: Sequence[Version]) -> tuple[int, list[tuple[Any, Any]]]:
        """When these versions parted, and the older parts that any of them has changed since.

        Each part comes with the keys of its changed slots, or with None for all of it.
        """
        tips = {id(version): version for version in versions}
        below: list[Patch] = []
        while len(tips) > 1:
            latest = max(tips.values(), key=lambda version: version.start).start
            for version in [x for x in tips.values() if x.start == latest]:
                assert version.parent is not None
                below += tips.pop(id(version)).patches.values()
                tips[id(version.parent)] = version.parent
        forked = next(iter(tips.values())).forked
        changed: dict[int, tuple[Any, Any]] = {}
        for patch in below:
            if self.births.get(key := id(patch.part), -1) < forked:
                keys = changed.get(key, (None, {}))[1]
                is_whole = keys is None or patch.state is not None
                changed[key] = patch.part, None if is_whole else keys | patch.slots
        return forked, [(part, keys and tuple(keys)) for part, keys in changed.values()]

    def left_outside(self, known: Container[int] | None = None) -> list[object]:
        """What the function has stored in objects that it may not have made, or in known ones."""
        found: list[object] = []
        for key, patch in self.foreign.items():
            if known is not None and key not in known and not is_namespace(patch.part):
                continue
            if patch.state is None:
                found += [objects.get(patch.part, key) for key in patch.slots]
            else:
                found += [x for column in objects.read(patch.part) for x in column]
        return [x for x in found if x is not MISSING]


def is_namespace(value: object) -> bool:
    return type(value) is dict and "__builtins__" in value


def _is_end(value: object) -> bool:
    kind = type(value)
    return kind in ATOMS or kind in TENSORS or kind in _ENDS or issubclass(kind, type)


def reachable(
    roots: Iterable[object], outside: Container[int], most: float = math.inf
) -> dict[int, Any]:
    """By id, the objects and Numbers that code could get to, short of those in `outside`.

    It stops once it has more than `most`.
    """
    found: dict[int, Any] = {}
    layer: list[Any] = list(roots)
    while layer and len(found) <= most:
        kinds = set(map(type, layer)) - ATOMS - TENSORS
        fresh = {id(x): x for x in layer if type(x) in kinds} if kinds else {}
        layer = []
        for key, value in fresh.items():
            if key in found or key in outside:
                continue
            found[key], kind = value, type(value)
            if kind is types.FunctionType:
                layer += value.__closure__ or ()
                layer += value.__defaults__, value.__kwdefaults__, value.__dict__
            elif kind is Generator:
                layer.append(value.state)
            elif kind is types.GeneratorType and sys.version_info < (3, 11):
                held = gc.get_referents(frame := value.gi_frame)
                layer += [x for x in held if x is not frame.f_builtins]
            elif not _is_end(value) and not is_namespace(value):
                layer += gc.get_referents(value)
    return found
