"""Runs programs. Groups part at a branch, and the one that is furthest behind always runs next.

So the others wait where the paths come together, and the cost follows the statements that run, not
the number of paths. See "Automatically Batching Control-Intensive Programs for Modern Accelerators"
(Radul et al., 2020).
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from batching.core import fallbacks, questions
from batching.core.errors import user_place
from batching.core.internals import callers, messages, native
from batching.core.levels import Level, Signal, Split, state
from batching.rejoin.groups.rows import Rows
from batching.rejoin.interpreter import blocks, meetings
from batching.rejoin.interpreter.context import Context, Lessons, World
from batching.rejoin.interpreter.iteration import Frame, Streams
from batching.rejoin.interpreter.meetings import Group
from batching.rejoin.interpreter.operations import OPERATIONS, apply, throw
from batching.rejoin.numbers import readings
from batching.rejoin.syntax.program import ERROR, RESULT, At, Instruction, Mark, Program

# An instruction on a group costs about as much as it does on this many examples in a loop.
_GROUP_COST = 6
# Up to this many groups at one position, or this many instructions, are never too many.
_FREE_GROUPS, _FREE_PARTS, _FREE_STEPS = 4, 64, 20_000
_TOO_MANY = "the examples keep values that differ in type, shape or identity in too many ways"
_TOO_MANY_CURE = "Give each variable one type and shape on all paths."
_GRAD_MODE = "a branch turns gradients on or off", "Use a `with` block for that."
# In the units of `suits_plain_calls`. For less, a small batch goes on running together.
_LEAST_GAIN = 250
# Python counts a mask of up to this length sooner than PyTorch does.
_SHORT_MASK = 64
_UNBOUND = Mark.UNBOUND


class Call:
    """An interpreted call that is open, and the group of its examples that has run last."""

    __slots__ = ("group", "program")

    def __init__(self, program: Program, group: Group) -> None:
        self.program = program
        self.group = group


class Machine(Context):
    def __init__(self, level: Level, lessons: Lessons) -> None:
        super().__init__(level, lessons)
        self.streams = Streams(self)
        self.stack: list[Call] = []
        # Those of the open `with` blocks, which are used again although no register holds them.
        self.managers: list[object] = []
        # The instructions that have run, those of them that a loop would have run, and those that
        # ran on one of many groups.
        self.steps = self.loop_steps = self.scattered_steps = 0
        self.partings = 0
        self.reported: set[Instruction] = set()

    def release(self) -> None:
        """Drop the run's objects now, and not when the garbage collector finds our cycles."""
        del self.heap, self.streams, self.world, self.passing

    def suits_plain_calls(self) -> bool:
        """Whether so few examples have parted, on such light work, that a loop wins."""
        if not self.is_light or not self.partings:
            return False
        # In rough microseconds. Only the ratio matters, and timing would not be reproducible.
        calls = self.calls + self.direct_calls
        together = 3 * self.steps + 10 * calls + 60 * self.partings
        apart = self.loop_steps * (0.03 + 1.5 * calls / self.steps) + 8 * self.all.size
        return together > apart + _LEAST_GAIN

    def invoke(self, frame: Frame) -> list[Group]:
        """Run a call on the examples that run now. Each group has a RESULT or an ERROR."""
        program, group = frame.program, Group(self.world, frame.registers, frame.position)
        self.stack.append(Call(program, group))
        try:
            return self.run(program, group, len(program.instructions) - 1)
        finally:
            self.stack.pop()

    def call_for_native(self, frame: Frame) -> Any:
        """Run a call for code that is not interpreted, and so can take only one outcome."""
        group, *others = self.invoke(frame)
        if others:
            cause = "code that is not interpreted gets values of different forms from the examples"
            self.end_in_groups([x.world.rows for x in (group, *others)], cause, _TOO_MANY_CURE)
        self.switch(group.world)
        if group.registers[ERROR] is not None:
            raise group.registers[ERROR]
        return group.registers[RESULT]

    def run(self, program: Program, group: Group, end: int) -> list[Group]:
        """Run until all the group's examples have reached or passed the end."""
        try:
            return self._run(program, [group], end)
        except BaseException as signal:
            self._unwind(program, end, signal)
            raise

    def _unwind(self, program: Program, end: int, signal: BaseException) -> None:
        """The run is over, but its `finally` blocks may have something outside to put back."""
        group, run = self.stack[-1].group, self.level.run
        handler = program.instructions[group.position].handler.position
        if handler >= end or not group.registers:
            return
        group.registers[ERROR], group.position = signal, handler
        kept, run.signal, self.heap.is_abandoned = (run.signal, self.passing), None, True
        with contextlib.suppress(Signal, Exception):
            self._run(program, [group], end)
        run.signal, self.passing = kept

    def _run(self, program: Program, groups: list[Group], end: int) -> list[Group]:
        waiting: dict[int, list[Group]] = {}
        position, finished, with_grad = groups[0].position, [], torch.is_grad_enabled()
        while True:
            if len(groups) > 1:
                self.stack[-1].group = groups[0]
                groups = meetings.meet(self, program, groups, self._callers_values)
            if position >= end:
                finished += groups
            else:
                before, scattered, count = self.steps, self.scattered_steps, len(groups)
                stops = program.junctions if count == 1 else program.statements
                limit = min(end, *waiting) if waiting else end
                while groups:
                    for group in self._advance(program, groups.pop(), stops, limit * (count == 1)):
                        waiting.setdefault(group.position, []).append(group)
                if count > _FREE_GROUPS:
                    self.scattered_steps = scattered + self.steps - before
                    if self.scattered_steps > max(_FREE_STEPS, self.loop_steps / _GROUP_COST):
                        program.instructions[position].at(self.give_up, _TOO_MANY, _TOO_MANY_CURE)
                if torch.is_grad_enabled() != with_grad:
                    if self.rows is not self.all:
                        torch.set_grad_enabled(with_grad)
                        program.instructions[position].at(self.give_up, *_GRAD_MODE)
                    with_grad = not with_grad
            if not waiting:
                return finished
            groups = waiting.pop(position := min(waiting))

    def _callers_values(self) -> Iterator[object]:
        yield from self.managers
        for call in self.stack[:-1]:
            registers = call.group.registers
            yield from (registers[n] for n in call.program.live_after(call.group.position))

    def _advance(
        self, program: Program, group: Group, stops: set[int], limit: int = 0
    ) -> list[Group]:
        """Run a group until it parts, or up to a stop. It passes those before the limit."""
        registers, position, run = group.registers, group.position, self.level.run
        instructions, steps, self.stack[-1].group = program.instructions, 0, group
        try:
            while True:
                instruction = instructions[position]
                values = instruction.read(registers)
                name, steps = instruction.operation, steps + 1
                if name == "jump":
                    position = values[0].position
                elif name == "move":
                    for n in instruction.frees:
                        registers[n] = _UNBOUND
                    registers[instruction.writes] = values[0]
                    position += 1
                else:
                    # A side of a branch that only moves values never has its rows picked out.
                    if group.world is not self.world:
                        self.switch(group.world)
                    group.position, at = position, instruction.at
                    if instruction.caught is not None:
                        at = functools.partial(_while_handling, registers[instruction.caught], at)
                    try:
                        result = OPERATIONS[name](self, at, *values)
                    except Split as signal:
                        if signal.level is not self.level:
                            raise
                    except (Exception, SystemExit) as error:
                        if run.signal is None:
                            return [self._fail(group, instruction, error)]
                    values = ()
                    if run.signal is not None:
                        return self._repeat_apart(program, group, instruction)
                    for n in instruction.frees:
                        registers[n] = _UNBOUND
                    if name == "branch":
                        if type(result) is not bool:
                            return self._branch(group, instruction, *result)
                        position = instruction.targets[not result].position
                    elif name == "with":
                        return blocks.run(self, program, group, instruction, *result)
                    else:
                        if type(result) is Frame:
                            outcomes = self._call(at, result)
                            if len(outcomes) > 1 or outcomes[0].registers[ERROR] is not None:
                                return self._return_apart(program, group, instruction, outcomes)
                            if (world := outcomes[0].world) is not self.world:
                                self.switch(world)
                            result = outcomes.pop().registers[RESULT]
                        registers[instruction.writes], result = result, None
                        group.world, position = self.world, position + 1
                if position >= limit and position in stops:
                    break
        finally:
            self.steps += steps
            self.loop_steps += steps * group.world.rows.size
        group.position = position
        return [group]

    def _call(self, at: At, frame: Frame) -> list[Group]:
        outcomes: list[Group] = at(self.invoke, frame)
        for outcome in outcomes if frame.program.is_generator else ():
            if isinstance(outcome.registers[ERROR], StopIteration):
                outcome.registers[ERROR] = RuntimeError("generator raised StopIteration")
        return outcomes

    def _fail(self, group: Group, instruction: Instruction, error: BaseException) -> Group:
        if isinstance(error, (RecursionError, callers.StopRecomputing)):
            raise error
        if self.partings and messages.identify(error) is messages.Message.VIEW_STRIDES:
            cause = "a view fails, which it might not with the layout that the loop has"
            instruction.at(self.give_up, cause, "Use reshape.")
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
                throw(self, instruction.at, error)
            except BaseException:  # its traceback now has this call
                part.registers[ERROR], part.position = error, instruction.handler.position
                failed.append(part)
        group.registers.clear()
        outcomes.clear()
        self.stack[-1].group, stops = part, program.statements
        if returned and returned[0].position not in stops:
            returned = [x for part in returned for x in self._advance(program, part, stops)]
        return failed + returned

    def _branch(
        self, group: Group, instruction: Instruction, mask: Tensor, count: int
    ) -> list[Group]:
        parts = self._part(group, instruction, self.rows.sides(mask, count))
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
            parts = list(map(self.rows.part, indices))
        # Chunk after chunk of examples that each run alone is a loop, however small the chunks.
        is_loop = self.partial is not None and len(parts) == self.all.size > _FREE_GROUPS
        if is_loop or len(parts) > max(_FREE_PARTS, self.all.size / _GROUP_COST):
            instruction.at(self.give_up, f"{signal.cause}, and gets too many answers", signal.cure)
        before, scattered = self.steps, self.scattered_steps
        groups = self._part(group, instruction, parts, signal)
        groups = [x for each in groups for x in self._advance(program, each, program.statements)]
        if len(groups) > _FREE_GROUPS:
            self.scattered_steps = scattered + self.steps - before
        return groups

    def _part(
        self, group: Group, instruction: Instruction, parts: list[Rows], why: Split | None = None
    ) -> list[Group]:
        self.save()
        self.level.run.questions += 1
        self.partings += 1
        if state.events is not None and instruction not in self.reported:
            self.reported.add(instruction)
            cause = "the examples take both sides of a branch" if why is None else why.cause
            fallbacks.record("rejoined", self.level, cause, "", instruction.at(user_place))
        world, registers, position = self.world, group.registers, group.position
        groups = [
            Group(World(rows, world.version.copy(), world), registers.copy(), position)
            for rows in parts
        ]
        registers.clear()
        self.stack[-1].group = groups[0]
        return groups


def _while_handling(error: BaseException, at: At, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call as from an `except` block, whose exception is the context of any new one."""
    kept = error.__traceback__, error.__context__
    try:
        raise error
    except BaseException:
        error.__traceback__, error.__context__ = kept
        return at(*args, **kwargs)


def _truth(machine: Machine, at: At, value: object) -> bool | tuple[Tensor, int]:
    """The answer of all the examples, or a mask of those for which it is true, and their count."""
    if value is True or value is False:
        return value
    with native.without_modes():
        if (mask := readings.truth(machine, value)) is not None:
            size = machine.rows.size
            with native.without_transforms():
                count = sum(mask.tolist()) if size <= _SHORT_MASK else int(mask.count_nonzero())
                # The function may yet write into the tensor that it has tested.
                return (mask.clone(), count) if 0 < count < size else count > 0
    return bool(apply(machine, at, bool, value))


OPERATIONS.update({"branch": _truth, "with": blocks.enter})
