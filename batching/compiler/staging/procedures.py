"""Recursion. A function that calls itself after a branch is staged once, as a procedure."""

from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

from batching.compiler.arrays import SMALL, Again, Emitter
from batching.compiler.ir.graph import Block, Exit
from batching.compiler.ir.values import Value
from batching.compiler.staging import aliases
from batching.compiler.staging.joins import Slot
from batching.compiler.staging.loops import Loops
from batching.compiler.staging.state import Declined, Gone, World
from batching.core.errors import is_users
from batching.python.machine import Group
from batching.python.syntax.program import ERROR, RESULT, Program
from batching.python.values import TENSORS, Frame, kind_of

_DEEPEST_INLINED = 24
_MOST_FORMS = 6


class Procedure:
    def __init__(
        self, program: Program, form: Hashable, outer: World, start: int, born: int
    ) -> None:
        self.program, self.form, self.head = program, form, Block()
        # The world of its first call, which no call may have changed, and the heap's time then.
        self.outer, self.start, self.born = outer, start, born
        # By its form, an example of each kind of result.
        self.results: dict[Hashable, Any] = {}


class Procedures(Loops):
    open: list[Procedure]
    # For each call that is open, the number of forks before it.
    forks_before: list[int]

    def invoke(self, frame: Frame) -> list[Group]:
        program = frame.program
        is_called = self.lessons.procedures.get(program)
        if is_called:
            return self._call(frame)
        same = [n for n, each in enumerate(self.stack) if each.program is program]
        if len(same) > 1 and self.forks > self.forks_before[same[0]] and is_users(program.file):
            if is_called is None and not program.is_generator:
                self.lessons.procedures[program] = True
                raise Again
            if len(same) > _DEEPEST_INLINED:
                self.leave("the calls nest too deeply")
        return self._inline(frame)

    def _inline(self, frame: Frame) -> list[Group]:
        self.forks_before[len(self.stack) :] = [self.forks]
        return super().invoke(frame)

    def _give_up(self, program: Program) -> NoReturn:
        self.lessons.procedures[program] = False
        raise Again

    def _leaves(self, value: Any) -> Iterator[Any]:
        if type(value) is tuple:
            yield from (x for item in value for x in self._leaves(item))
        elif kind_of(value) or (type(value) in TENSORS and self.array(value).size <= SMALL):
            yield value

    def _form(self, value: Any, program: Program) -> Hashable:
        if type(value) is tuple:
            return tuple([self._form(x, program) for x in value])
        if list(self._leaves(value)):
            return kind_of(value) or self.form_of_tensor(value, None)
        if self.open and self.heap.births.get(id(value), -1) >= self.open[0].start:
            self._give_up(program)
        return value if type(value) is str else id(value)

    def _parameters(self, block: Block, value: Any, program: Program) -> Any:
        """A value like this one, made of new parameters of the block."""
        if type(value) is tuple:
            return tuple([self._parameters(block, x, program) for x in value])
        if not list(self._leaves(value)):
            return value
        slot = Slot(self, block, None)
        if kind_of(value):
            return slot.for_numbers([self.lift(value)], False).instance()
        array = slot.for_copies([self.array(value)._replace(is_detached=True)], False).array
        assert array is not None
        array.storage.is_tracked = array.type.is_float and any(
            x.is_tracked for x in self.ledger.storages
        )
        aliases.stand_in(
            self, array.storage, self.array(value).storage, ("procedure", program), True
        )
        return slot.instance()

    def _arguments(self, value: Any, program: Program) -> tuple[Value, ...]:
        e, found = self.emitter, []
        for leaf in self._leaves(value):
            if kind_of(leaf):
                found.append(self.lift(leaf))
                continue
            array = self.array(leaf)
            aliases.split(self, array.storage, ("procedure", program))
            e.copy(own := e.new(array.shape, array.dtype, array.strides), array)
            found += e.values(own.storage)
        return tuple(found)

    def _check_unchanged(self, procedure: Procedure) -> None:
        outer, world = procedure.outer, self.world
        is_changed = bool(self.heap.differences([outer.version, world.version])[1])
        older = (x for x in world.emitter.contents if x.born < procedure.born)
        is_changed |= any(world.emitter.values(x) is not outer.emitter.values(x) for x in older)
        if is_changed or self.form_of_world(world) != self.form_of_world(outer):
            self._give_up(procedure.program)

    def _call(self, frame: Frame) -> list[Group]:
        program = frame.program
        given = tuple([frame.registers[n] for n in program.live(0)])
        form = self._form(given, program)
        procedure = next((x for x in self.open if x.program is program and x.form == form), None)
        if procedure is None:
            procedure = self._stage(frame, given, form)
        else:
            self._check_unchanged(procedure)
        blocks = [Block() for _ in procedure.results]
        self.emitter.block.exit = Exit(
            "call", self._arguments(given, program), tuple(blocks), procedure.head
        )
        groups = []
        for world, block, like in zip(
            self.copies(self.world, blocks) if blocks else (), blocks, procedure.results.values()
        ):
            groups.append(group := Group(world, [None] * (ERROR + 1), 0))
            group.registers[RESULT] = self._parameters(block, like, program)
        if not groups:
            raise Gone
        self.has_control_flow = self.has_loop = True
        return groups

    def _stage(self, frame: Frame, given: Any, form: Hashable) -> Procedure:
        """A call of itself first goes nowhere, and then on with each form of result so far."""
        program, block = frame.program, self.emitter.block
        if len(self.open) == _MOST_FORMS:
            self._give_up(program)
        caller, outer, spare = self.copies(self.world, [block] * 3)
        self.open.append(
            procedure := Procedure(program, form, outer, self.heap.clock, next(self.ledger.clock))
        )
        registers = frame.registers.copy()
        for n, value in zip(program.live(0), self._parameters(procedure.head, given, program)):
            registers[n] = value
        try:
            count = -1
            while count < (count := len(procedure.results)):
                spare, running = self.copies(spare, [block, Block()])
                Emitter(self.ledger, procedure.head, {}).jump(running.emitter.block)
                running.known = {}
                self.switch(running)
                self._stage_body(procedure, Frame(program, registers.copy()))
        except Declined:
            self._give_up(program)
        finally:
            self.open.pop()
        if any(
            x.born > procedure.born and (x.is_leaf or (x.buffer and not x.buffer.is_read_only))
            for x in self.ledger.storages
        ):
            self._give_up(program)
        self.switch(caller)
        return procedure

    def _stage_body(self, procedure: Procedure, frame: Frame) -> None:
        try:
            groups = self._inline(frame)
        except Gone:
            return
        for group in groups:
            self.switch(group.world)
            if group.registers[ERROR] is not None:
                continue
            self._check_unchanged(procedure)
            form = self._form(result := group.registers[RESULT], procedure.program)
            procedure.results.setdefault(form, result)
            if len(procedure.results) > _MOST_FORMS:
                self._give_up(procedure.program)
            detail = procedure.head, list(procedure.results).index(form)
            self.emitter.block.exit = Exit(
                "return", self._arguments(result, procedure.program), (), detail
            )
