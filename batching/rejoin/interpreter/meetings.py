"""Groups that reach one instruction become one, where all that they may still read can be joined.

Each value has a *form*: a tensor's shape and dtype, a number's kind, the forms of a list's items,
or else the object itself. Groups whose values differ in form stay apart.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native
from batching.rejoin.groups.narrowing import has_attributes
from batching.rejoin.groups.rows import Rows
from batching.rejoin.groups.union import Union
from batching.rejoin.interpreter import objects
from batching.rejoin.interpreter.context import Context, World
from batching.rejoin.interpreter.heap import Entry, Heap
from batching.rejoin.interpreter.objects import State
from batching.rejoin.numbers.number import DTYPES, Number, kind_of
from batching.rejoin.syntax.program import Mark, Program

_TENSORS = (Tensor, torch.nn.Parameter)
_BY_VALUE = (str, bytes, int, range, torch.Size, torch.device)
_DEEPEST = 12


class Group:
    """Examples that are at one position of one call of a function."""

    __slots__ = ("position", "registers", "world")

    def __init__(self, world: World, registers: list[Any], position: int) -> None:
        self.world = world
        self.registers = registers
        self.position = position


def meet(
    context: Context, program: Program, groups: list[Group], callers: Callable[[], Iterator[object]]
) -> list[Group]:
    """As few groups as can be made of these. `callers` gives the values of the calling frames."""
    context.save()
    dead = program.dead(groups[0].position)
    for group in groups:
        for register in dead:
            value = group.registers[register]
            if type(value) in objects.ATOMS or not _is_watched(value):
                group.registers[register] = Mark.UNBOUND
    with native.without_modes():
        return _meet(context, program, groups, callers)


def _meet(
    context: Context, program: Program, groups: list[Group], callers: Callable[[], Iterator[object]]
) -> list[Group]:
    first, heap = groups[0].registers, context.heap
    live = program.live(groups[0].position)
    differing = sorted({n for x in groups[1:] for n in live if x.registers[n] is not first[n]})
    for may_sweep in True, False:
        worlds = [group.world for group in groups]
        entries = heap.differing([x.version for x in worlds], [x.rows for x in worlds])
        by_form: dict[Hashable, list[Group]] = {}
        for group in groups:
            form = _Forms(context, group.world).of_group(program, group, differing, entries)
            by_form.setdefault(form, []).append(group)
        if len(by_form) == 1:
            return [_Join(context, worlds).groups(program, groups, differing, entries, callers)]
        if not (entries and may_sweep):
            break
        # What differs may be an object that nothing can reach any more.
        del entries
        heap.sweep()
        for world in worlds:
            pruned = heap.prune(world.version)
            world.version.clear()
            world.version.update(pruned)
        heap.sweep()
    met = (x if len(x) == 1 else _meet(context, program, x, callers) for x in by_form.values())
    return [group for alike in met for group in alike]


def _is_watched(value: object) -> bool:
    """Whether code could tell that it has gone."""
    return hasattr(type(value), "__del__") or weakref.getweakrefcount(value) > 0


def _can_copy(heap: Heap, value: object) -> bool:
    if id(value) not in heap.made or id(value) in heap.foreign:
        return False
    kind: Any = type(value)
    is_plain = kind.__new__ is object.__new__ and not _is_watched(value)
    return kind is list or kind is dict or (is_plain and bool(objects.parts_of(value)))


def _place_in(state: State, n: int) -> Hashable:
    return state.keys[n] if state.keys and type(state.keys[n]) is str else "an item"


class _Forms:
    """The forms of one group's values. Two names for one object have to be so in all groups."""

    def __init__(self, context: Context, world: World) -> None:
        self.context = context
        self.world = world
        self.seen: dict[int, int] = {}
        self.is_foreign = False

    def of_group(
        self, program: Program, group: Group, registers: list[int], entries: list[Entry]
    ) -> Hashable:
        version = self.world.version
        forms = [self.of(group.registers[n], (program, n), 0) for n in registers]
        for entry in entries:
            self.is_foreign = entry.key in self.context.heap.foreign
            forms.append(self._of_state(version.get(entry, entry.before), 0))
        for key, (_, state) in self.world.random.items():
            with native.without_transforms():
                forms.append((key, bytes(state.tolist())))
        return tuple(forms)

    def of(self, value: Any, place: Hashable, depth: int) -> Hashable:
        kind: type = type(value)
        context = self.context
        if kind in _TENSORS:
            if has_attributes(value):
                return id(value)
            is_dense = value.layout == torch.strided and not value.is_nested
            keeps_history = not (torch.is_inference_mode_enabled() and native.needs_grad(value))
            if is_dense and keeps_history and place not in context.lessons.apart:
                # Joining shared tensors would leave a mapped one in an object from outside.
                if self.is_foreign and not native.is_wrapped(value):
                    return id(value)
                needs_grad = context.lessons.minds_grad and native.needs_grad(value)
                return value.shape, value.dtype, value.device, needs_grad
        elif (number := kind_of(value)) is not None:
            if kind is not Number or value.narrowing is context:
                return number
        elif kind in _BY_VALUE:
            return kind, value
        elif depth == _DEEPEST:
            pass
        elif kind is tuple or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
            return kind, *[self.of(item, place, depth + 1) for item in value]
        elif _can_copy(context.heap, value):
            if id(value) in self.seen:
                return "again", self.seen[id(value)]
            if place not in context.lessons.apart:
                self.seen[id(value)] = len(self.seen)
                states = (
                    context.heap.state(x, self.world.version) for x in objects.parts_of(value)
                )
                return kind, *[self._of_state(state, depth + 1) for state in states]
        return id(value)

    def _of_state(self, state: State, depth: int) -> Hashable:
        values = [self.of(x, _place_in(state, n), depth) for n, x in enumerate(state.values)]
        return tuple(map(self._of_key, state.keys)), *values

    def _of_key(self, key: object) -> Hashable:
        if type(key) is tuple:
            return tuple(map(self._of_key, key))
        if type(key) is Number:  # its hash is this group's
            return id(self)
        kind: type = type(key)
        return (kind, key) if kind in (*_BY_VALUE, float) else id(key)


class _Join:
    """Joins columns of values, one from each group, that have the same form."""

    def __init__(self, context: Context, worlds: list[World]) -> None:
        self.context = context
        self.worlds = worlds
        self.union = Union(context, [world.rows for world in worlds])
        self.done: dict[tuple[int, ...], tuple[object, object]] = {}
        # By id, the objects whose place a joined copy takes.
        self.replaced: dict[int, Hashable] = {}

    def groups(
        self,
        program: Program,
        groups: list[Group],
        differing: list[int],
        entries: list[Entry],
        callers: Callable[[], Iterator[object]],
    ) -> Group:
        context, registers = self.context, groups[0].registers.copy()
        for n in differing:
            registers[n] = self.column([group.registers[n] for group in groups], (program, n))
        version = context.heap.prune(self.worlds[0].version)
        for entry in entries:
            version[entry] = self._state([x.version.get(entry, entry.before) for x in self.worlds])
        context.switch(World(self.union.rows, version, self.worlds[0]))
        if self.replaced:
            live = [registers[n] for n in program.live(groups[0].position)]
            found = map(id, context.heap.reachable([*live, *callers()]))
            if places := {self.replaced[key] for key in found if key in self.replaced}:
                context.keep_apart(places)
        # The old groups may be held for a while, and must not keep their tensors alive.
        for group in groups:
            group.registers.clear()
            group.world.version.clear()
        return Group(context.world, registers, groups[0].position)

    def column(self, values: Sequence[Any], place: Hashable) -> object:
        first = values[0]
        if all(value is first for value in values):
            return first
        key = tuple(map(id, values))
        if key not in self.done:
            self.done[key] = self._joined(values, place, key), values
        return self.done[key][0]

    def _joined(self, values: Sequence[Any], place: Hashable, key: tuple[int, ...]) -> object:
        first = values[0]
        kind: Any = type(first)
        if kind in _TENSORS:
            joined = self.union.tensor(values, place)
            if native.depth() > 1 or native.plain(joined).requires_grad:
                self.context.has_mixed_grad |= len(set(map(native.needs_grad, values))) > 1
            return joined
        if (number := kind_of(first)) is not None:
            return self._number(values, number)
        if kind in _BY_VALUE:
            return first
        if isinstance(first, tuple):
            items = [self.column(column, place) for column in zip(*values)]
            return tuple.__new__(kind, items) if hasattr(kind, "_make") else kind(items)
        heap = self.context.heap
        copy = heap.add(kind.__new__(kind))
        self.done[key] = copy, values
        self.replaced.update(dict.fromkeys(key, place))
        for part, *sources in zip(*map(objects.parts_of, (copy, *values))):
            states = [heap.state(x, world.version) for x, world in zip(sources, self.worlds)]
            objects.write(part, self._state(states))
        return copy

    def _state(self, states: list[State]) -> State:
        first = states[0]
        columns = enumerate(zip(*(state.values for state in states)))
        return State(first.keys, tuple([self.column(x, _place_in(first, n)) for n, x in columns]))

    def _number(self, values: Sequence[Any], kind: type) -> object:
        if Number not in map(type, values) and len(set(map(repr, values))) == 1:
            return values[0]
        union, rows = self.union, self.union.rows
        self.context.has_numbers = True
        with native.without_transforms():
            # A value that was made for a common ancestor has a place for every row.
            covers = [
                type(x) is not Number or rows.is_within(x.home(part))
                for x, part in zip(values, union.parts)
            ]
            base = values[covers.index(True)] if True in covers else kind(0)
            if union.choice is not None and all(covers):
                mask, holds = union.choice
                first, second = (_spread(x, rows) for x in (values if holds else values[::-1]))
                return Number(torch.where(mask, first, second), self.context)
            data = _spread(base, rows).expand(rows.size).clone()
            for n, (value, part) in enumerate(zip(values, union.parts)):
                if type(value) is Number and value is not base:
                    data.index_copy_(0, union.index(n), value.values(part))
                elif value is not base:
                    data.index_fill_(0, union.index(n), value)
        return Number(data, self.context)


def _spread(value: Any, rows: Rows) -> Tensor:
    if type(value) is Number:
        return value.values(rows)
    return torch.scalar_tensor(value, dtype=DTYPES[type(value)], device="cpu")
