"""The leaf operation of the join: each leaf that differs becomes parameters of a block."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from batching.compiler.arrays import SMALL, Array, Emitter, Storage, dense_strides
from batching.compiler.ir.graph import Block, Cut, Unsupported
from batching.compiler.ir.values import INT, Value, constant, lift
from batching.compiler.staging import aliases, budget, gradients
from batching.compiler.staging.state import State, World, is_laid_out
from batching.core.internals.hollow import Staged
from batching.python import forms
from batching.python.machine import Group, JoinLeaves
from batching.python.syntax.program import Program
from batching.python.values import TENSORS

# A larger tensor from outside is never copied.
_LARGEST_COPIED = 256


def _is_dense(array: Array) -> bool:
    return is_laid_out(array.shape, array.strides, dense_strides(array.shape, array.strides))


class Slot:
    """One joined leaf: a number, a view whose offset is a parameter, or a copy of a tensor."""

    array: Array | None = None
    is_copy = False

    def __init__(self, machine: State, block: Block, place: Hashable) -> None:
        self.machine, self.block, self.place = machine, block, place
        self.params: list[Value] = []

    def _param(self, like: Sequence[Value], is_bounded: bool) -> Value:
        self.params.append(param := Value("param", like[0].type))
        self.block.params.append(param)
        if is_bounded:
            param.bounds = min(x.bounds[0] for x in like), max(x.bounds[1] for x in like)
        return param

    def for_numbers(self, values: Sequence[Value], is_bounded: bool) -> "Slot":
        self._param(values, is_bounded)
        return self

    def for_views(self, arrays: Sequence[Array], is_bounded: bool) -> "Slot":
        self.array = arrays[0]._replace(
            offset=self._param([lift(x.offset, INT) for x in arrays], is_bounded)
        )
        return self

    def for_copies(
        self, arrays: Sequence[Array], is_bounded: bool, worlds: Sequence[World] = ()
    ) -> "Slot":
        first, e = arrays[0], Emitter(self.machine.ledger, self.block, {})
        self.array, self.is_copy = e.new(first.shape, first.dtype, first.strides), True
        storage = self.array.storage
        storage.is_tracked = any(x.is_tracked for x in arrays)
        if storage.values is not None:
            is_bounded &= first.type is INT and first.size == 1
            like = (
                [x.emitter.read(y, (0,) * len(y.shape)) for x, y in zip(worlds, arrays)]
                if is_bounded
                else []
            )
            storage.values = [self._param(like or [zero], is_bounded) for zero in storage.values]
            if any(x.storage.is_leaf and not x.is_detached for x in arrays) and storage.size:
                storage.is_leaf, storage.cut = True, gradients.mark_again(e, storage, [])
        storage.is_open = False
        return self

    def instance(self) -> Any:
        return (
            self.machine.number(self.params[0])
            if self.array is None
            else self.machine.tensor(self.array)
        )

    def takes(self, value: Any, world: World) -> bool:
        if self.array is None:
            return True
        array = self.machine.array(value, world)
        if self.is_copy:
            return self.array.storage.is_tracked or not array.is_tracked
        return array._replace(offset=0) == self.array._replace(offset=0)

    def arguments(self, e: Emitter, value: Any, world: World) -> list[Value]:
        if self.array is None:
            return [self.machine.lift(value)]
        array = self.machine.array(value, world)
        if not self.is_copy:
            return [lift(array.offset, INT)]
        if (cut := self.array.storage.cut) and (earlier := gradients.cut_of(e, array.storage)):
            cut.earlier.append(earlier)
        if not self.params:
            return []
        e.copy(own := e.new(array.shape, array.dtype, self.array.strides), array)
        return e.values(own.storage)


class Meeting:
    """A block at which paths meet. At the head of a loop, not all of them are known beforehand."""

    def __init__(self, machine: State, is_loop: bool) -> None:
        self.machine, self.is_loop = machine, is_loop
        self.block = Block(note=str(machine.place or ""))
        self.slots: list[Slot] = []
        # For each storage that stays what it is, the parameters that some of its elements become.
        self.cells: dict[Storage, dict[int, Value]] = {}
        self.cuts: dict[Storage, Cut] = {}

    def is_trivial(self, values: Sequence[Any], worlds: Sequence[World]) -> bool:
        machine = self.machine
        if type(values[0]) in TENSORS:
            return len({machine.array(x, world) for x, world in zip(values, worlds)}) == 1
        return len(set(map(machine.lift, values))) == 1

    def add(
        self, values: Sequence[Any], worlds: Sequence[World], place: Hashable, may_view: bool = True
    ) -> Slot:
        machine, is_bounded = self.machine, not self.is_loop
        self.slots.append(slot := Slot(machine, self.block, place))
        if type(values[0]) not in TENSORS:
            return slot.for_numbers(list(map(machine.lift, values)), is_bounded)
        arrays = [machine.array(x, world) for x, world in zip(values, worlds)]
        is_view = may_view and len({x._replace(offset=0) for x in arrays}) == 1
        if is_view and (
            arrays[0].storage.buffer is not None or place in machine.lessons.tensors_apart
        ):
            return slot.for_views(arrays, is_bounded)
        return slot.for_copies(arrays, is_bounded, worlds)

    def differences(self, worlds: Sequence[World], live: set[Storage]) -> dict[Storage, list[int]]:
        """The elements that these worlds have written differently."""
        found = {}
        for storage in dict.fromkeys(
            x for world in worlds for x in world.emitter.contents if x in live
        ):
            rows = [world.emitter.values(storage) for world in worlds]
            if places := [n for n, column in enumerate(zip(*rows)) if len(set(column)) > 1]:
                found[storage] = places
        return found

    def add_cells(
        self, first: World, differences: dict[Storage, list[int]], live: set[Storage]
    ) -> dict[Storage, list[Value]]:
        """The contents of the storages here."""
        e = Emitter(
            self.machine.ledger,
            self.block,
            {x: y for x, y in first.emitter.contents.items() if x in live},
        )
        for storage, places in differences.items():
            self.cells[storage] = {n: Value("param", storage.type) for n in places}
            self.block.params += self.cells[storage].values()
            e.contents[storage] = [
                self.cells[storage].get(n, x) for n, x in enumerate(e.values(storage))
            ]
            if storage.is_leaf:
                self.cuts[storage] = gradients.mark_again(e, storage, [])
        return e.contents

    def arrive(self, world: World, values: dict[Slot, Any], live: set[Storage]) -> None:
        """End a world's block with a jump to here. It may have done so before."""
        machine, e = (
            self.machine,
            Emitter(self.machine.ledger, world.emitter.block, world.emitter.contents),
        )
        e.jump(Block())
        args: list[Value] = []
        for slot in self.slots:
            zeros = [constant(0, x.type) for x in slot.params]
            args += slot.arguments(e, values[slot], world) if slot in values else zeros
        for storage, cells in self.cells.items():
            args += [e.values(storage)[n] for n in cells]
            if storage in self.cuts and (earlier := gradients.cut_of(e, storage)):
                self.cuts[storage].earlier.append(earlier)
        copies = {slot: machine.array(x, world) for slot, x in values.items() if slot.is_copy}
        uses = Counter(x.storage for x in copies.values())
        for slot, source in copies.items():
            assert slot.array is not None
            is_shared = source.storage in live or uses[source.storage] > 1 or not _is_dense(source)
            aliases.stand_in(
                machine, slot.array.storage, source.storage, ("place", slot.place), is_shared
            )
        _copy_at_once(
            e, [(x.array, y) for x, y in copies.items() if x.array and x.array.size > SMALL]
        )
        e.jump(self.block, args)


def _copy_at_once(e: Emitter, pairs: list[tuple[Array, Array]]) -> None:
    """As in `a, b = b, a`."""
    pairs = [(target, source) for target, source in pairs if target != source]
    targets = {target.storage for target, _ in pairs}
    for n, (target, source) in enumerate(pairs):
        if source.storage in targets:
            e.copy(held := e.new(source.shape, source.dtype), source)
            pairs[n] = target, held
    for target, source in pairs:
        e.copy(target, source)


class Joins(State):
    # By id, the tensors that one name alone reaches, in each group that is being compared.
    private: frozenset[int] = frozenset()

    def live(self, program: Program, group: Group) -> list[Tensor]:
        self.switch(group.world)
        return aliases.live_tensors(
            self, (group.registers[n] for n in program.live(group.position))
        )

    def live_storages(
        self, program: Program, group: Group, worlds: Sequence[World]
    ) -> set[Storage]:
        """Those of a joined group."""
        live = self.live(program, group)
        tensors = [x for x in live if id(x) in self.inputs or type(x) is Staged]
        for tensor in tensors if any(world.rebound for world in worlds) else ():
            if len({self.array(tensor, world) for world in worlds}) > 1:
                raise Unsupported("a tensor requires a gradient on some paths only")
        return {self.array(x, group.world).storage for x in tensors}

    def find_private(self, program: Program, groups: Sequence[Group]) -> None:
        if self.lessons.tensors_apart:
            private, shared = set[int](), set[int]()
            for group in groups:
                arrays = [(id(x), self.array(x, group.world)) for x in self.live(program, group)]
                uses = Counter(array.storage for _, array in arrays)
                for key, array in arrays:
                    is_own = (
                        uses[array.storage] == 1
                        and _is_dense(array)
                        and not array.storage.is_outside
                    )
                    (private if is_own else shared).add(key)
            self.private = frozenset(private - shared)

    def form_of_tensor(self, tensor: Tensor, place: Hashable) -> Hashable:
        array = self.array(tensor)
        is_large = (
            array.storage.buffer is not None
            and array.storage.buffer.is_read_only
            and array.size > _LARGEST_COPIED
        )
        if is_large or (place in self.lessons.tensors_apart and id(tensor) not in self.private):
            return array._replace(offset=0)
        strides = dense_strides(array.shape, array.strides)
        return (
            array.dtype,
            array.shape,
            tuple([step * (n > 1) for n, step in zip(array.shape, strides)]),
        )

    def outside(self) -> Any:
        return self.reader.numbers, []

    def meet(self, program: Program, groups: list[Group]) -> list[Group]:
        self.stack[-1].group = groups[0]
        self.budget.spend(budget.GROUP * len(groups))
        self.find_private(program, groups)
        found = forms.match(self, program, groups)
        groups = [x if isinstance(x, Group) else self._join(program, x) for x in found]
        self.stack[-1].group = groups[0]
        return groups

    def _join(self, program: Program, match: forms.Match) -> Group:
        worlds = [group.world for group in match.groups]
        self.meeting, self.columns = Meeting(self, False), dict[Slot, Sequence[Any]]()
        meeting, columns, joined = self.meeting, self.columns, match.join()
        needs_walk = any(x.is_copy for x in columns) or any(
            x.emitter.contents or x.rebound for x in worlds
        )
        live = self.live_storages(program, joined, worlds) if needs_walk else set()
        joined.world.emitter.contents = meeting.add_cells(
            worlds[0], meeting.differences(worlds, live), live
        )
        for n, world in enumerate(worlds):
            meeting.arrive(world, {slot: values[n] for slot, values in columns.items()}, live)
        return joined

    def unite(self, worlds: Sequence[World]) -> tuple[World, JoinLeaves]:
        meeting = self.meeting
        world = World(worlds[0].version, Emitter(self.ledger, meeting.block, {}), worlds[0])
        world.known = {}

        def join(values: Sequence[Any], place: Hashable) -> Any:
            if meeting.is_trivial(values, worlds):
                return (
                    values[0]
                    if type(values[0]) not in TENSORS
                    else self.tensor(self.array(values[0], worlds[0]))
                )
            self.columns[slot := meeting.add(values, worlds, place)] = values
            return slot.instance()

        return world, join
