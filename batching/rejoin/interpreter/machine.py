"""Runs programs. Groups part at a branch, and the one that is furthest behind always runs next.

So the others wait where the paths come together, and the cost follows the statements that run, not
the number of paths. See "Automatically Batching Control-Intensive Programs for Modern Accelerators"
(Radul et al., 2020).
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from batching.core import fallbacks, questions
from batching.core.errors import user_place
from batching.core.internals import native
from batching.core.levels import Level, Split, state
from batching.rejoin.interpreter import blocks, meetings
from batching.rejoin.interpreter.context import Context, Lessons, World
from batching.rejoin.interpreter.iteration import Frame, Streams
from batching.rejoin.interpreter.meetings import Group
from batching.rejoin.interpreter.operations import OPERATIONS, raise_again
from batching.rejoin.numbers import readings
from batching.rejoin.syntax.program import ERROR, RESULT, Instruction, Mark, Program

# An instruction on a group costs about as much as it does on this many examples in a loop.
_GROUP_COST = 6
# Up to this many groups at one position, or this many instructions, are never too many.
_FREE_GROUPS, _FREE_PARTS, _FREE_STEPS = 4, 64, 20_000
_TOO_MANY = "the examples keep values that differ in type, shape or identity in too many ways"
_TOO_MANY_CURE = "Give each variable one type and shape on all paths."


class Machine(Context):
    def __init__(self, level: Level, lessons: Lessons) -> None:
        super().__init__(level, lessons)
        self.streams = Streams(self)
        self.callers: list[tuple[Program, Group]] = []
        # The instructions that have run, those of them that a loop would have run, and those that
        # ran on one of many groups.
        self.steps = self.loop_steps = self.scattered_steps = 0
        self.reported: set[Instruction] = set()
        self.has_started = False
        # Those of the group that runs.
        self.registers: list[Any] = []

    def release(self) -> None:
        """Drop the run's objects now, and not when the garbage collector finds our cycles."""
        del self.heap, self.streams, self.world, self.registers, self.passing

    def invoke(self, frame: Frame) -> list[Group]:
        """Run a call on the examples that run now. Each group has a RESULT or an ERROR."""
        self.has_started = True
        group = Group(self.world, frame.registers, frame.position)
        return self.run(frame.program, group, len(frame.program.instructions) - 1)

    def run(self, program: Program, group: Group, end: int) -> list[Group]:
        """Run until all the group's examples have reached or passed the end."""
        waiting = {group.position: [group]}
        finished, with_grad = [], torch.is_grad_enabled()
        while waiting:
            position = min(waiting)
            groups = waiting.pop(position)
            if len(groups) > 1:
                groups = meetings.meet(self, program, groups, self._callers_values)
            if position >= end:
                finished += groups
                continue
            before, scattered, count = self.steps, self.scattered_steps, len(groups)
            stops = program.junctions if count == 1 else program.statements
            while groups:
                for group in self._advance(program, groups.pop(), stops):
                    waiting.setdefault(group.position, []).append(group)
            if count > _FREE_GROUPS:
                self.scattered_steps = scattered + self.steps - before
                if self.scattered_steps > max(_FREE_STEPS, self.loop_steps / _GROUP_COST):
                    program.instructions[position].at(self.give_up, _TOO_MANY, _TOO_MANY_CURE)
            if torch.is_grad_enabled() != with_grad and self.rows is not self.all:
                torch.set_grad_enabled(with_grad)
                self.give_up("a branch turns gradients on or off", "Use a `with` block for that.")
        return finished

    def _callers_values(self) -> Iterator[object]:
        for program, group in self.callers:
            yield from (group.registers[n] for n in program.live(group.position + 1))

    def _advance(self, program: Program, group: Group, stops: set[int]) -> list[Group]:
        """Run a group up to a stop, or until it parts."""
        if group.world is not self.world:
            self.switch(group.world)
        registers, position, run = group.registers, group.position, self.level.run
        instructions, steps = program.instructions, 0
        try:
            while True:
                instruction = instructions[position]
                values = [registers[n] for n in instruction.reads]
                name, steps = instruction.operation, steps + 1
                if name == "move":
                    result = values[0]
                elif name == "jump":
                    position = values[0].position
                    break
                else:
                    group.position, self.registers = position, registers
                    try:
                        result = OPERATIONS[name](self, instruction.at, *values)
                    except Split as signal:
                        if signal.level is not self.level:
                            raise
                    except (Exception, SystemExit) as error:
                        if run.signal is None:
                            return [self._fail(group, instruction, error)]
                    if run.signal is not None:
                        return self._repeat_apart(program, group, instruction)
                    if name == "branch":
                        if type(result) is not bool:
                            return self._branch(group, instruction, result)
                        position = instruction.targets[not result].position
                        break
                    if name == "with":
                        return blocks.run(self, program, group, instruction, *result)
                    if type(result) is Frame:
                        del values
                        outcomes = self._call(program, group, instruction, result)
                        if len(outcomes) > 1 or outcomes[0].registers[ERROR] is not None:
                            return self._return_apart(program, group, instruction, outcomes)
                        if (world := outcomes[0].world) is not self.world:
                            self.switch(world)
                        result = outcomes.pop().registers[RESULT]
                for n in instruction.frees:
                    registers[n] = Mark.UNBOUND
                registers[instruction.writes] = result
                result = values = None  # type: ignore[assignment]
                position += 1
                if position in stops:
                    break
        finally:
            self.steps += steps
            self.loop_steps += steps * group.world.rows.size
        group.position, group.world = position, self.world
        return [group]

    def _call(
        self, program: Program, group: Group, instruction: Instruction, frame: Frame
    ) -> list[Group]:
        for n in instruction.frees:
            group.registers[n] = Mark.UNBOUND
        self.callers.append((program, group))
        try:
            outcomes: list[Group] = instruction.at(self.invoke, frame)
        finally:
            self.callers.pop()
        for outcome in outcomes if frame.program.is_generator else ():
            if isinstance(outcome.registers[ERROR], StopIteration):
                outcome.registers[ERROR] = RuntimeError("generator raised StopIteration")
        return outcomes

    def _fail(self, group: Group, instruction: Instruction, error: BaseException) -> Group:
        if isinstance(error, RecursionError):
            raise error
        group.registers[ERROR] = error
        group.position, group.world = instruction.handler.position, self.world
        return group

    def _return_apart(
        self, program: Program, group: Group, instruction: Instruction, outcomes: list[Group]
    ) -> list[Group]:
        """Go on from a call whose examples have not all returned values of one form."""
        failed, returned = [], []
        for outcome in outcomes:
            part = Group(outcome.world, group.registers.copy(), group.position + 1)
            if (error := outcome.registers[ERROR]) is None:
                part.registers[instruction.writes] = outcome.registers[RESULT]
                returned.append(part)
                continue
            try:
                raise_again(self, instruction.at, error)
            except (Exception, SystemExit):  # its traceback now has this call
                part.registers[ERROR], part.position = error, instruction.handler.position
                failed.append(part)
        group.registers.clear()
        outcomes.clear()
        stops = program.statements
        if returned and returned[0].position not in stops:
            returned = [x for part in returned for x in self._advance(program, part, stops)]
        return failed + returned

    def _branch(self, group: Group, instruction: Instruction, mask: Tensor) -> list[Group]:
        with native.without_modes(), native.without_transforms():
            indices = [mask.nonzero().view(-1), mask.logical_not().nonzero().view(-1)]
        parts = self._part(group, instruction, indices)
        for part, label in zip(parts, instruction.targets):
            part.position = label.position
        return parts

    def _repeat_apart(
        self, program: Program, group: Group, instruction: Instruction
    ) -> list[Group]:
        """The examples disagree within an instruction, so each kind starts it again."""
        signal = self.level.run.signal
        assert signal is not None
        if not isinstance(signal, Split) or signal is self.passing:
            self.passing = signal
            raise signal
        self.level.run.signal = None
        with native.without_modes(), native.without_transforms():
            members = self.rows.members
            indices = questions.groups(signal.labels if members is None else signal.labels[members])
        # Chunk after chunk of examples that each run alone is a loop, however small the chunks.
        is_loop = self.partial is not None and len(indices) == self.all.size > _FREE_GROUPS
        if is_loop or len(indices) > max(_FREE_PARTS, self.all.size / _GROUP_COST):
            cause = f"{signal.cause}, and gets too many answers"
            instruction.at(self.give_up, cause, signal.cure)
        parts, before, scattered = (
            self._part(group, instruction, indices),
            self.steps,
            self.scattered_steps,
        )
        parts = [x for part in parts for x in self._advance(program, part, program.statements)]
        if len(parts) > _FREE_GROUPS:
            self.scattered_steps = scattered + self.steps - before
        return parts

    def _part(self, group: Group, instruction: Instruction, indices: list[Tensor]) -> list[Group]:
        self.save()
        self.level.run.questions += 1
        if state.events is not None and instruction not in self.reported:
            self.reported.add(instruction)
            cause, place = "the examples part here, and meet again", instruction.at(user_place)
            fallbacks.record("rejoined", self.level, cause, "", place)
        world = self.world
        with native.without_modes(), native.without_transforms():
            worlds = [World(self.rows.part(x), world.version.copy(), world) for x in indices]
        parts = [Group(each, group.registers.copy(), group.position) for each in worlds]
        group.registers.clear()
        return parts


def _branch(machine: Machine, at: Any, value: object) -> bool | Tensor:
    """The answer of all the examples, or a mask of those for which the value is true."""
    if value is True or value is False:
        return value
    if (number := readings.read(machine, value, bool)) is None:
        return bool(OPERATIONS["apply"](machine, at, bool, value))
    with native.without_modes(), native.without_transforms():
        mask = number.values()
        count = int(mask.count_nonzero())
    return mask if 0 < count < machine.rows.size else count > 0


OPERATIONS.update({"branch": _branch, "with": blocks.enter})
