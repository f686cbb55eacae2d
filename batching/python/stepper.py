"""Runs programs. Groups part at a branch, and the one that is furthest behind always runs next.

So the others wait where the paths come together, and the cost follows the statements that run, not
the number of paths. See "Automatically Batching Control-Intensive Programs for Modern Accelerators"
(Radul et al., 2020).
"""

import contextlib
import functools
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from batching.core import settings
from batching.core.annotations import AnyFunction, Args, Kwargs
from batching.python import calls, forms
from batching.python.machine import Activation, Fork, Group, Machine
from batching.python.operations import OPERATIONS
from batching.python.syntax.program import ERROR, RESULT, At, Instruction, Mark, Program, is_at
from batching.python.values import Frame, throw

# Each interpreted call takes a part of the C stack, whatever Python's own limit is set to.
_DEEPEST = 400
TOO_DEEP = "the calls nest too deeply", "Use a loop in place of the recursion."
_UNBOUND = Mark.UNBOUND


def _directly(function: AnyFunction, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Stepper(Machine):
    """A subclass gives `Machine` its hooks, and may override those at the end of this class."""

    operations = OPERATIONS

    @property
    def at(self) -> At:
        """That of the instruction that runs."""
        if not self.stack:
            return _directly
        top = self.stack[-1]
        return top.program.instructions[top.group.position].at

    def call(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        return calls.call(self, at, function, args, kwargs)

    def outcomes(self, function: AnyFunction, args: Args, kwargs: Kwargs) -> list[Group]:
        """Run any call on the examples that run now. Each group has a RESULT or an ERROR."""
        return self.invoke(calls.start_anything(self, function, args, kwargs))

    def call_back(self, function: AnyFunction, /, *args: Any, **kwargs: Any) -> Any:
        group, *others = groups = self.outcomes(function, args, kwargs)
        if others:
            self.end_apart(groups)
        self.switch(group.world)
        if group.registers[ERROR] is not None:
            raise group.registers[ERROR]
        return group.registers[RESULT]

    def switch(self, world: Any) -> None:
        if self.settings is not None and world.settings is not self.world.settings:
            settings.restore_completely(world.settings or self.settings)
        self.world = world
        self.heap.show(world.version)

    def invoke(self, frame: Frame) -> list[Group]:
        if len(self.stack) > _DEEPEST:
            self.decline(*TOO_DEEP)
        program, group = frame.program, Group(self.world, frame.registers, frame.position)
        self.stack.append(Activation(program, group))
        try:
            return self.run(program, group)
        except BaseException as signal:
            self._unwind(program, signal)
            raise
        finally:
            self.stack.pop()

    def _unwind(self, program: Program, signal: BaseException) -> None:
        """The run is over, but its `finally` blocks may have something native to put back."""
        group = self.stack[-1].group
        handler = program.instructions[group.position].handler.position
        if handler < len(program.instructions) - 1 and group.registers and self.may_unwind(signal):
            group.registers[ERROR], group.position, group.world = signal, handler, self.world
            self.is_unwinding = True
            with contextlib.suppress(BaseException):
                self.run(program, group)

    def run(self, program: Program, group: Group) -> list[Group]:
        """Run until all the group's examples have reached the end."""
        waiting: dict[int, list[Group]] = {}
        groups, position, end = [group], group.position, len(program.instructions) - 1
        while True:
            groups = self.meet(program, groups) if len(groups) > 1 else groups
            if position == end:
                return groups
            # Several groups stop at each statement, where they may have become alike.
            stops = program.junctions if len(groups) == 1 else program.statements
            limit = min(waiting, default=end) if len(groups) == 1 else 0
            while groups:
                for group in self.advance(program, groups.pop(), stops, limit):
                    self.wait(program, group, waiting.setdefault(group.position, []))
            groups = waiting.pop(position := min(waiting))

    def advance(self, program: Program, group: Group, stops: set[int], limit: int) -> list[Group]:
        """Run a group until it parts, or up to a stop. It passes those before the limit."""
        registers, position = group.registers, group.position
        instructions, operations = program.instructions, self.operations
        steps, self.stack[-1].group = 0, group
        try:
            while True:
                instruction = instructions[position]
                values = instruction.read(registers)
                name, steps = instruction.operation, steps + 1
                if name == "jump":
                    if values[0].position <= position:
                        group.position, count, steps = values[0].position, steps, 0
                        if not self.repeats(program, group, count):
                            return []
                        registers = group.registers
                    position = values[0].position
                elif name == "move":
                    for n in instruction.frees:
                        registers[n] = _UNBOUND
                    registers[instruction.writes] = values[0]
                    position += 1
                elif name == "rethrow":
                    registers[ERROR], position = values[0], instruction.handler.position
                else:
                    # A side of a branch that only moves values never has its rows picked out.
                    if group.world is not self.world:
                        self.switch(group.world)
                    group.position, at = position, instruction.at
                    if instruction.caught is not None and registers[instruction.caught] is not None:
                        at = functools.partial(_while_handling, registers[instruction.caught], at)
                    failure = None
                    try:
                        result = operations[name](self, at, *values)
                    except BaseException as error:
                        failure = [error]
                    values = ()
                    if failure is not None:
                        return self._fail(program, group, instruction, failure.pop())
                    for n in instruction.frees:
                        registers[n] = _UNBOUND
                    if type(result) is Frame:
                        outcomes = at(self.invoke, result)
                        if len(outcomes) > 1 or outcomes[0].registers[ERROR] is not None:
                            return self._return_apart(program, group, instruction, outcomes)
                        group.world, result = outcomes[0].world, outcomes.pop().registers[RESULT]
                    elif instruction.targets:
                        if type(result) is Fork:
                            return self._part(group, result, instruction.targets)
                        position = instruction.targets[not result].position
                        if position >= limit:
                            break
                        continue
                    else:  # native code may have called back, and groups have parted and met there
                        group.world = self.world
                    registers[instruction.writes], result = result, None
                    position += 1
                if position >= limit and position in stops:
                    break
        finally:
            self.count(group, steps)
        group.position = position
        return [group]

    def _fail(
        self, program: Program, group: Group, instruction: Instruction, error: BaseException
    ) -> list[Group]:
        try:
            is_own = instruction.operation == "throw"
            if not is_own and (worlds := self.examine(error)) is not None:
                parts = self._part(group, worlds, None)
                return [x for y in parts for x in self.advance(program, y, program.statements, 0)]
            if isinstance(error, RecursionError) and not self.is_unwinding:
                self.decline(*TOO_DEEP)
            frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
            if not any(map(is_at, frames)) and not self.is_unwinding:
                self.decline(f"the model of Python fails with {type(error).__name__}: {error}")
            group.registers[ERROR] = error
        finally:
            del error  # its traceback may come to hold this frame
        group.position, group.world = instruction.handler.position, self.world
        return [group]

    def _part(self, group: Group, worlds: Sequence[Any], labels: Any) -> list[Group]:
        positions = [x.position for x in labels] if labels else [group.position] * len(worlds)
        parts = [Group(x, group.registers.copy(), n) for x, n in zip(worlds, positions)]
        group.registers.clear()
        self.stack[-1].group = parts[0]
        return parts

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
            context = error.__context__
            with contextlib.suppress(BaseException):  # its traceback now has this call
                instruction.at(throw, error)
            error.__context__ = context
            part.registers[ERROR], part.position = error, instruction.handler.position
            failed.append(part)
        group.registers.clear()
        outcomes.clear()
        self.stack[-1].group, stops = part, program.statements
        if returned and returned[0].position not in stops:
            returned = [x for part in returned for x in self.advance(program, part, stops, 0)]
        return failed + returned

    def meet(self, program: Program, groups: list[Group]) -> list[Group]:
        self.stack[-1].group = groups[0]
        groups = forms.meet(self, program, groups)
        self.stack[-1].group = groups[0]
        return groups

    # The hooks.

    def wait(self, program: Program, group: Group, others: list[Group]) -> None:
        """Add a group to those that wait at its position."""
        others.append(group)

    def repeats(self, program: Program, group: Group, steps: int) -> bool:
        """A group has jumped back to the head of a loop. False if that is the end of it."""
        self.count(group, steps)
        return True

    def count(self, group: Group, steps: int) -> None:
        """A group has run so many more instructions."""

    def examine(self, error: BaseException) -> Sequence[Any] | None:
        """An instruction has raised. Raise again whatever is not the function's own error.

        The result is None, or the worlds of parts of the group that each start it again.
        """
        raise NotImplementedError

    def end_apart(self, groups: list[Group]) -> NoReturn:
        self.decline("code that is not interpreted gets values of different forms from them")

    def may_unwind(self, signal: BaseException) -> bool:
        return False


def _while_handling(error: BaseException, at: At, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call as from an `except` block, whose exception is the context of any new one."""
    kept = error.__traceback__, error.__context__
    try:
        raise error
    except BaseException:
        error.__traceback__, error.__context__ = kept
        return at(*args, **kwargs)
