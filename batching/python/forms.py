"""The join: groups at one position become one, where all that they may still read has one form.

The *form* of a value is a tensor's shape and dtype, a number's kind, the forms of what a tuple, a
list, a dict or a plain object holds, or else the object itself. The groups' values are walked side
by side, and only where they differ. What differs in the end are *leaves*: tensors and numbers,
which the machine joins in its own way.
"""

import itertools
import operator
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from batching.core import objects
from batching.core.objects import State
from batching.python import classes
from batching.python.heap import reachable
from batching.python.machine import Group, JoinLeaves, Machine
from batching.python.syntax.program import Mark, Program
from batching.python.values import ATOMS, TENSORS, Generator, Number, kind_of

_BY_VALUE = {str, bytes, int, range, torch.Size, torch.device}


class Column:
    """What each group has in one place."""

    __slots__ = ("items", "openings", "place", "values")

    def __init__(self, values: Sequence[Any], place: Hashable) -> None:
        self.values = values
        # The variable as `(program, register)`, the name of the attribute, or "an item".
        self.place = place
        # For tuples and slices, the columns of the items that differ. For others, their parts.
        self.items: dict[int, Column] | None = None
        self.openings: list[Opening] | None = None


class Opening:
    """A part that each group has, to be compared in these slots, or with None in all."""

    __slots__ = ("columns", "keys", "parts", "state")

    state: State

    def __init__(self, parts: Sequence[Any], keys: tuple[Any, ...] | None) -> None:
        self.parts = parts
        self.keys = keys
        # By the place among the values of `state`, which is that of the first group.
        self.columns: dict[int, Column] = {}


def meet(machine: Machine, program: Program, groups: list[Group]) -> list[Group]:
    """As few groups as can be made of these."""
    for register in program.dead(groups[0].position):
        value = groups[0].registers[register]
        is_held = type(value) not in ATOMS and _is_watched(value)
        if not (is_held and all(x.registers[register] is value for x in groups)):
            for group in groups:
                group.registers[register] = Mark.UNBOUND
    return [x.join() if type(x) is Match else x for x in match(machine, program, groups)]  # type: ignore[misc]


def match(machine: Machine, program: Program, groups: list[Group]) -> Iterator["Match | Group"]:
    """The groups that have one form, and those that are like no other.

    Each match is to be joined, if at all, before the next is asked for.
    """
    # Most groups that cannot join hold a number where others hold a tensor, which is soon seen.
    live, by_kinds = program.live(groups[0].position), dict[Hashable, list[Group]]()
    for group in groups:
        values = [group.registers[n] for n in live]
        if len(groups) > 2 and list in map(type, values):
            machine.switch(group.world)
            values += [x for each in values if type(each) is list for x in (*each[:2], None)]
        kinds = tuple([type(x) in TENSORS or kind_of(x) for x in values])
        by_kinds.setdefault(kinds, []).append(group)
    pending = list(by_kinds.values())
    while pending:
        if len(alike := pending.pop()) == 1:
            yield alike[0]
        elif len(sorts := (found := Match(machine, program, alike)).sort()) == 1:
            yield found
        else:
            pending += sorts


def _is_watched(value: object) -> bool:
    """Whether code could tell that it has gone."""
    if type(value) in TENSORS:
        return False
    return hasattr(type(value), "__del__") or weakref.getweakrefcount(value) > 0


def _differing(rows: Sequence[Sequence[Any]]) -> list[int]:
    first = rows[0]
    masks = (map(operator.is_not, first, row) for row in rows[1:])
    return sorted({n for mask in masks for n in itertools.compress(itertools.count(), mask)})


def _items(value: Any) -> Any:
    return (value.start, value.stop, value.step) if type(value) is slice else tuple.__iter__(value)


def _form_of_key(key: Any) -> Any:
    kind = type(key)
    if kind is tuple:
        return tuple(map(_form_of_key, key))
    return (kind, key) if kind in _BY_VALUE else (kind, repr(key)) if kind is float else id(key)


def _hidden(value: Any) -> Any:
    """What the value was built with that is in none of its parts."""
    if isinstance(value, deque):
        return (), deque.maxlen.__get__(value)  # type: ignore[attr-defined, union-attr]
    return (value.default_factory,) if isinstance(value, defaultdict) else ()


_REBUILT = {object, types.CellType, types.SimpleNamespace, defaultdict, *objects.CONTAINERS}
_REBUILT = (_REBUILT | {objects.OrderedDict}) - {set}


class Match:
    def __init__(self, machine: Machine, program: Program, groups: list[Group]) -> None:
        self.machine, self.heap = machine, machine.heap
        self.program = program
        self.groups = groups
        self.registers: dict[int, Column] = {}
        # The parts from before the groups parted that one of them has changed.
        self.changed: list[Opening] = []
        self.leaves: list[Column] = []
        self.forked = 0

    def sort(self) -> list[list[Group]]:
        """The groups by their forms, as far as they had to be compared to tell any apart."""
        self.forked, changed = self.heap.differences([x.world.version for x in self.groups])
        sorts, is_certain = self._compare(changed)
        if len(sorts) > 1 and not is_certain:
            # What differs may be an object that nothing can reach any more.
            alive = {key for group in self.groups for key in self._reachable(group)}
            alive |= self.heap.foreign.keys()
            sorts, _ = self._compare([pair for pair in changed if id(pair[0]) in alive])
        return sorts

    def _reachable(self, group: Group) -> dict[int, Any]:
        machine = self.machine
        self._show(group)
        roots = [machine.unfinished, *self.heap.left_outside()]
        roots += [group.registers[n] for n in self.program.live(group.position)]
        for caller in machine.stack[:-1]:
            registers = caller.group.registers
            roots += [registers[n] for n in caller.program.live_after(caller.group.position)]
        known, stored = machine.outside()
        return reachable(roots + stored, known)

    def _show(self, group: Group) -> None:
        if group.world is not self.machine.world:
            self.machine.switch(group.world)

    def _compare(self, changed: list[tuple[Any, Any]]) -> tuple[list[list[Group]], bool]:
        groups, program = self.groups, self.program
        self.forms = [[self.machine.form_of_world(group.world)] for group in groups]
        self.columns: dict[tuple[int, ...], Column] = {}
        # For each group, the objects met so far. Two names for one must be so in all groups.
        self.seen: list[dict[int, int]] = [{} for _ in groups]
        self.leaves, self.unread = [], list[Opening]()
        first, live = groups[0].registers, program.live(groups[0].position)
        differing = {n for x in groups[1:] for n in live if x.registers[n] is not first[n]}
        self.registers = {
            n: self._column([x.registers[n] for x in groups], (program, n))
            for n in sorted(differing)
        }
        # What the registers lead to is alive for certain, so it comes first.
        if len(sorts := self._read_all()) > 1:
            return sorts, True
        self.changed = [Opening([part] * len(groups), keys) for part, keys in changed]
        self.unread += self.changed
        return self._read_all(), not changed

    def _read_all(self) -> list[list[Group]]:
        while len(sorts := self._sorts()) == 1 and self.unread:
            self._read()
        return sorts

    def _sorts(self) -> list[list[Group]]:
        first = self.forms[0]
        if all(form == first for form in self.forms):
            return [self.groups]
        by_form: dict[Hashable, list[Group]] = {}
        for group, form in zip(self.groups, self.forms):
            by_form.setdefault(tuple(form), []).append(group)
        return list(by_form.values())

    def _note(self, forms: list[Hashable]) -> bool:
        """Whether all the groups agree."""
        if forms.count(forms[0]) == len(forms):
            return True
        for own, form in zip(self.forms, forms):
            own.append(form)
        return False

    def _read(self) -> None:
        openings, self.unread = self.unread, []
        table = []
        for n, group in reversed(list(enumerate(self.groups))):
            self._show(group)
            table.append([_state(each.parts[n], each.keys) for each in openings])
        for opening, states in zip(openings, zip(*reversed(table))):
            first = opening.state = states[0]
            self.machine.compared += sum(map(len, first)) * len(states)
            agrees = self._note([len(state.values) for state in states])
            if agrees and not all(objects.are_identical(first.keys, x.keys) for x in states):
                agrees = self._note([tuple(map(_form_of_key, x.keys)) for x in states])
            for n in _differing([state.values for state in states]) if agrees else ():
                key = first.keys[n] if first.keys else None
                key = key.__name__ if type(key) is types.MemberDescriptorType else key
                place = key if type(key) is str else "an item"
                opening.columns[n] = self._column([state.values[n] for state in states], place)

    def _column(self, values: Sequence[Any], place: Hashable) -> Column:
        if (column := self.columns.get(key := tuple(map(id, values)))) is not None:
            return column
        column = self.columns[key] = Column(values, place)
        if not self._note([self._form(x, place, seen) for x, seen in zip(values, self.seen)]):
            return column
        kind = type(first := values[0])
        if kind in TENSORS or kind_of(first) is not None:
            if kind is not int or Number in map(type, values) or len(set(values)) > 1:
                self.leaves.append(column)
        elif kind is slice or (issubclass(kind, tuple) and kind not in _BY_VALUE):
            rows = [tuple(_items(value)) for value in values]
            column.items = {n: self._column([x[n] for x in rows], place) for n in _differing(rows)}
        elif kind not in _BY_VALUE:
            column.openings = [
                Opening(parts, None) for parts in zip(*map(objects.parts_of, values))
            ]
            self.unread += column.openings
        return column

    def _form(self, value: Any, place: Hashable, seen: dict[int, int]) -> Any:
        kind = type(value)
        if kind in TENSORS:
            return self.machine.form_of_tensor(value, place)
        if (number := kind_of(value)) is not None:
            return number if self.machine.may_copy(place) or kind is Number else (kind, repr(value))
        if kind in _BY_VALUE:
            return kind, repr(value) if kind is range else value
        if kind is slice:
            return kind
        if issubclass(kind, tuple) and not kind.__dictoffset__:
            return kind, tuple.__len__(value)
        if not self._can_rebuild(value) or not self.machine.may_copy(place):
            return id(value)
        first_met = seen.setdefault(id(value), len(self.columns))
        return kind, first_met, *map(_form_of_key, _hidden(value))

    def _can_rebuild(self, value: object) -> bool:
        parts, heap = objects.parts_of(value), self.heap
        if not parts or _is_watched(value) or classes.native_base(type(value)) not in _REBUILT:
            return False
        if isinstance(value, objects.CONTAINERS) and objects.slots_of(type(value)):
            return False
        return all(id(x) in heap.made and id(x) not in heap.pinned for x in (value, *parts))

    def join(self) -> Group:
        """One group, which takes over the version of the first."""
        machine, groups = self.machine, self.groups
        self._show(groups[0])
        world, join_leaves = machine.unite([group.world for group in groups])
        machine.switch(world)
        joined = self.rebuilt(world, join_leaves)
        self.heap.drop([group.world.version for group in groups[1:]])
        if not self.heap.is_apart:
            machine.settings = world.settings = None
        # The old groups may be held for a while, and must not keep their tensors alive.
        for group in groups:
            group.registers.clear()
        return joined

    def rebuilt(self, world: Any, join_leaves: JoinLeaves) -> Group:
        """The first group with joined leaves, in a world that shows that group's objects."""
        self.done = {id(x): join_leaves(x.values, x.place) for x in self.leaves}
        # By id, the older objects whose place another has taken.
        self.replaced: dict[int, Hashable] = {}
        joined = Group(world, self.groups[0].registers.copy(), self.groups[0].position)
        for n, column in self.registers.items():
            joined.registers[n] = self._build(column)
        for opening in self.changed:
            self._fill(opening.parts[0], opening)
        if self.replaced:
            found = self._reachable(joined)
            if places := {place for key, place in self.replaced.items() if key in found}:
                self.machine.keep_apart(places)
        return joined

    def _build(self, column: Column) -> Any:
        if column.openings is None:
            self.machine.blurred.update(map(type, column.values))
        if id(column) in self.done:
            return self.done[id(column)]
        result = first = column.values[0]
        kind: Any = type(first)
        if column.items is not None:
            items = list(_items(first))
            for n, inner in column.items.items():
                items[n] = self._build(inner)
            if kind is slice:
                result = slice(*items)
            else:  # the results of PyTorch have a constructor of their own
                is_own = classes.native_base(kind) is not tuple
                result = kind(items) if is_own else tuple.__new__(kind, items)
        elif column.openings is not None:
            older = [x for x in column.values if self.heap.births[id(x)] < self.forked]
            for value in older:
                for part in (value, *objects.parts_of(value)):
                    self.replaced[id(part)] = column.place
            if older and older[0] is first:
                result = self.heap.add(_blank(first))
            self.done[id(column)] = result
            for part, opening in zip(objects.parts_of(result), column.openings):
                if result is not first:
                    objects.write(part, opening.state)
                self._fill(part, opening)
        self.done[id(column)] = result
        return result

    def _fill(self, part: Any, opening: Opening) -> None:
        keys, values = opening.state
        built = {n: self._build(column) for n, column in opening.columns.items()}
        if built and isinstance(part, deque):
            self.heap.change(part)
            objects.write(part, State((), tuple(built.get(n, x) for n, x in enumerate(values))))
            return
        for n, value in built.items():
            self.heap.put(part, keys[n] if keys else n, value)


def _state(part: Any, keys: tuple[Any, ...] | None) -> State:
    if keys is None:
        return objects.read(part)
    values = tuple([objects.get(part, key) for key in keys])
    if isinstance(part, dict):
        # The new keys are among the last, and have to be in one order.
        latest = objects.base_of(type(part)).__reversed__(part)
        keys = *keys, *itertools.islice(latest, len(keys))
    return State(keys, values)


def _blank(like: Any) -> Any:
    kind = type(like)
    if kind is Generator:
        return object.__new__(kind)
    base: Any = classes.native_base(kind)
    blank = base.__new__(kind)
    if hidden := _hidden(like):
        base.__init__(blank, *hidden)
    return blank
