"""Puts stand-ins in the place of outside objects, and later carries out what they have noted."""

import enum
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.nn import Module

from batching.core import objects
from batching.core.internals import native
from batching.core.objects import MISSING
from batching.core.outside import records, unread
from batching.core.outside.records import Record
from batching.core.outside.snapshot import Snapshot
from batching.core.outside.unread import STAND_INS, Unread, Watched

_DEFAULTS = vars(types.FunctionType)["__defaults__"]
_CONSTANTS = objects.ATOMS | {tuple}

Write = Callable[[], object]


class Slot:
    """One that holds a stand-in."""

    def __init__(self, part: Any, key: Any, real: Any, stand_in: Any) -> None:
        self.part, self.key, self.real, self.stand_in = part, key, real, stand_in
        # The records of the values that have overwritten it, and the steps of its count.
        self.values: list[Record] = []
        self.steps: list[Record] = []


class Hiding:
    """A suspect is the id of an object, or the id of a part with the key of a slot.

    `record` gives the Record of a value, and `is_late` whether an example's data has had a say yet.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        record: Callable[[Any], Record],
        is_late: Callable[[], bool],
        on_read: Callable[[Watched], object],
    ) -> None:
        self.snapshot, self.record, self.is_late, self.on_read = snapshot, record, is_late, on_read
        # Whether what is added depends on the examples, and so has to be there for each of them.
        self.for_each = False
        self.slots: dict[tuple[int, Any], Slot] = {}
        self.watched: list[Watched] = []
        # How much of each of the `_notes` is from runs that count.
        self.kept: list[int] = []

    def hide(self, suspects: frozenset[Hashable], arguments: Any) -> object:
        """Returns a stream that cannot be hidden, or None."""
        snapshot = self.snapshot
        known = {**snapshot.found, **dict(zip(map(id, snapshot.empty), snapshot.empty))}
        # No method of a stand-in would tell of a test of its class, or of a refusal in C.
        suspects = frozenset() if snapshot.names_global("type", "TypeError") else suspects
        if suspects and (closed := snapshot.held_by_extensions()):
            places = ((x, x[0] if type(x) is tuple else x) for x in suspects)
            suspects = frozenset(x for x, place in places if place not in closed)
        wanted = [*map(id, snapshot.streams), *(x for x in suspects if type(x) is int)]
        fixed = snapshot.held_for_good() if wanted else set()
        wanted = [key for key in wanted if key not in fixed and _can_replace(known.get(key))]
        if stand_ins := {key: self._stand_in(known[key]) for key in wanted}:
            self._hide_objects(stand_ins, arguments)
        known.update((id(part), part) for part, _ in snapshot.named)
        for place, key in (x for x in suspects if type(x) is tuple):
            part = known.get(place)
            if _has_slot(part, key) and _can_replace(value := objects.get(part, key)):
                self._replace(part, key, value, self._stand_in(value))
        self.keep()
        return next((x for x in snapshot.streams if id(x) in fixed), None)

    def _note(self, value: Any) -> Record:
        self.for_each |= self.is_late()
        return self.record(value)

    def _hide_objects(self, stand_ins: dict[int, Any], arguments: Any) -> None:
        def replacement(value: Any) -> Any:
            if type(value) is types.BuiltinFunctionType and value.__name__ == "append":
                found = stand_ins.get(id(value.__self__))
                return value if found is None else types.MethodType(Unread.append, found)
            return stand_ins.get(id(value), value)

        places = list(self.snapshot.slots_holding(lambda x: replacement(x) is not x))
        if type(arguments) is list:
            places += [(arguments, n, x) for n, x in enumerate(arguments) if id(x) in stand_ins]
        for part, key, value in places:
            self._replace(part, key, value, replacement(value))
        for function in self.snapshot.functions:
            defaults = function.__defaults__ or ()
            if any(id(x) in stand_ins for x in defaults):
                self._replace(function, _DEFAULTS, defaults, tuple(map(replacement, defaults)))

    def _stand_in(self, real: object) -> Any:
        self.watched.append(Watched(real, self._note, self.on_read))
        return unread.stand_in_for(self.watched[-1])

    def _replace(self, part: Any, key: Any, real: Any, stand_in: Any) -> None:
        if (id(part), key) not in self.slots:
            self.slots[id(part), key] = Slot(part, key, real, stand_in)
            self.snapshot.accept(part, key, stand_in)
            objects.put(part, key, stand_in)

    def absorb(self, part: object, key: object, value: object) -> bool:
        """Whether this write is a step of a count, which has been noted in its place."""
        if type(value) is not Unread or (slot := self.slots.get((id(part), key))) is None:
            return False
        is_own = type(slot.stand_in) is Unread and objects.get(part, key) is slot.stand_in
        if is_own := is_own and unread.watched_by(value) is unread.watched_by(slot.stand_in):
            slot.steps.append(self.record(unread.step_of(value)))
        return is_own

    def collect(self, export: Callable[[Any], Any]) -> list[Slot]:
        """Take what the examples that run now have put in the place of stand-ins.

        Returns the slots whose new value the next example could tell from a stand-in unnoticed.
        """
        shown = []
        # An entry that can change may have been filled since.
        if self.is_late() and not _CONSTANTS.issuperset(map(type, self.entries())):
            self.for_each = True
        for slot in self.slots.values():
            if (value := objects.get(slot.part, slot.key)) is not slot.stand_in:
                objects.put(slot.part, slot.key, slot.stand_in)
                if self.absorb(slot.part, slot.key, value):
                    continue
                value = value if type(value) in STAND_INS else export(value)
                first = value.values[0] if type(value) is records.PerExample else value
                if can_hide(first) and type(first) is type(unread.real_of(slot.real)):
                    slot.values.append(self.record(value))
                else:
                    shown.append(slot)
        return shown

    def _notes(self) -> list[Any]:
        of_slots = (x for slot in self.slots.values() for x in (slot.values, slot.steps))
        return [*(x.box[0] for x in self.watched), *of_slots]

    def keep(self) -> None:
        self.kept = list(map(len, self._notes()))

    def forget_in_modules(self) -> None:
        """Drop the notes for what is saved or copied with a module, to a few steps from it."""
        layer = [x for x in self.snapshot.found.values() if issubclass(type(x), Module)]
        owned: set[int] = set()
        for _ in range(3):
            parts = [part for x in layer for part in objects.parts_of(x) if id(part) not in owned]
            owned.update(map(id, parts))
            values = (x for part in parts for x in objects.read(part).values)
            layer = [x for x in values if type(x) is not Unread and not callable(x)]
        for slot in self.slots.values():
            if id(slot.part) in owned:
                slot.values, slot.steps = [], []
                if type(slot.stand_in) is Unread:
                    unread.watched_by(slot.stand_in).box[0].clear()

    def undo(self) -> None:
        for slot in self.slots.values():
            objects.put(slot.part, slot.key, slot.stand_in)
        for notes, count in zip(self._notes(), self.kept):
            del notes[count:]

    def writes(self, number: int, is_complete: bool = True) -> list[Write]:
        """What the notes come to. After a failure, a log gets only its first example's entries."""
        writes: list[Write] = []
        logs = [x for x in self.watched if x.box[0]]
        entries = [each.value for x in logs for each in x.box[0]]
        for_each = is_complete and (self.for_each or records.is_mapped(entries, number))
        for real, added in ((x.real, x.box[0]) for x in logs):
            if isinstance(unread.real_of(real), Tensor):
                writes.append(functools.partial(real.add_, records.total(added, for_each)))
            elif is_complete:
                writes.append(
                    functools.partial(real.extend, records.in_order(added, number, for_each))
                )
            else:
                writes.append(functools.partial(real.extend, records.first(added, number)))
        for slot in self.slots.values():
            put = functools.partial(objects.put, slot.part, slot.key)
            if slot.values and is_complete:
                if slot.steps:
                    raise records.Inseparable
                writes.append(functools.partial(put, records.last(slot.values, number)))
            elif slot.steps:
                writes.append(
                    functools.partial(put, slot.real + records.total(slot.steps, for_each))
                )
        return writes

    def entries(self) -> list[Any]:
        return [record.value for watched in self.watched for record in watched.box[0]]

    def reveal(self) -> None:
        for watched in self.watched:
            watched.retire()
        for slot in self.slots.values():
            if type(objects.get(slot.part, slot.key)) in (*STAND_INS, type(slot.stand_in)):
                objects.put(slot.part, slot.key, slot.real)


def _has_slot(part: Any, key: Any) -> bool:
    """A suspect's id may have gone to another object since."""
    if issubclass(kind := type(part), (dict, type)):
        return True
    if kind is list or kind is types.CellType:
        return type(key) is (int if kind is list else type(None))
    return key in objects.slots_of(kind)


def _can_replace(value: Any) -> bool:
    if issubclass(type(value), Tensor) and type(value) not in STAND_INS:
        return type(value) is Tensor and not native.is_wrapped(value)
    return can_hide(value)


def can_hide(value: object) -> bool:
    """`is` needs no method, so a stand-in cannot tell that a singleton or a function is read."""
    if type(value) in STAND_INS:
        return True
    if value is None or value is MISSING or type(value) in (bool, object):
        return False
    return not (issubclass(type(value), enum.Enum) or callable(value))
