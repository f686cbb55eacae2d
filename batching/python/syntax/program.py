"""A function as a flat list of instructions, and which registers each of them still needs."""

import ast
import builtins
import enum
import weakref
from collections.abc import Callable
from operator import itemgetter
from types import CodeType, FrameType, FunctionType
from typing import Any

# `at(function, *args)` calls from a frame with the user's line, for tracebacks and warnings.
At = Callable[..., Any]

_AT_MARK = "@line"

# The registers that every program has.
RESULT, ERROR, GLOBALS, GENERATOR, SENT, UNUSED = range(6)


_NEVER_NEXT = "jump", "branch", "throw", "rethrow"


class Mark(enum.Enum):
    """What a register may hold in place of a value."""

    UNBOUND = enum.auto()
    # What an iterator gives after its last item.
    EXHAUSTED = enum.auto()


class Unsupported(Exception):
    """The function has no program. The argument says why, as in "is asynchronous"."""


class Label:
    """A position in a program, which may be placed after its first use."""

    position = -1


class Pause(Label):
    """Where a generator goes on after a `yield`."""

    # Where an exception goes that is thrown in, and whether any `try` or `with` would see it.
    handler: Label
    is_guarded = False
    # Whether it is that of a `yield from`.
    delegates = False


class Instruction:
    """`registers[writes] = operation(*registers[reads])`, or a jump to one of `targets`."""

    at: At
    # In an `except` or `finally` block, the register with the exception that it handles, if any.
    caught: int | None
    # The temporary registers that no later instruction reads.
    frees: tuple[int, ...]

    def __init__(
        self,
        operation: str,
        reads: tuple[int, ...],
        writes: int,
        targets: list[Label],
        handler: Label,
        line: int,
    ) -> None:
        self.operation = operation
        self.reads = reads
        # Gives the values of those registers.
        only = slice(reads[0], reads[0] + 1) if reads else slice(0)
        self.read = itemgetter(*reads) if len(reads) > 1 else itemgetter(only)
        self.writes = writes
        self.targets = targets
        # Where an exception goes, by way of the ERROR register.
        self.handler = handler
        self.line = line


class Program:
    """Its last instruction is "end". Only the end of a loop jumps backward."""

    def __init__(self, code: CodeType, module: object) -> None:
        self.file, self.name = code.co_filename, code.co_name
        self.module = module
        self.code: Any = weakref.ref(code)
        self.instructions: list[Instruction] = []
        # What the registers hold at the start.
        self.registers: list[object] = [None] * (UNUSED + 1)
        self.constants = {GLOBALS, GENERATOR, SENT, UNUSED}
        self.variables: dict[str, int] = {}
        # The registers of the parameters, in the order of `co_varnames`, and of the free variables.
        self.parameters: list[int] = []
        self.closure: list[int] = []
        self.is_generator = False
        # Where a generator starts.
        self.start = Pause()
        # Where groups may meet: at the start of any statement, or only where paths come together.
        self.statements: set[int] = set()
        self.junctions: set[int] = set()
        self._needed: list[int] = []
        self._live: dict[int, list[int]] = {}
        self._dead: dict[int, list[int]] = {}

    def live(self, position: int) -> list[int]:
        """The registers, constants aside, whose values may be read from this position on."""
        if position not in self._live:
            bits = self._needed[position]
            self._live[position] = [n for n in range(bits.bit_length()) if bits >> n & 1]
        return self._live[position]

    def live_after(self, position: int) -> set[int]:
        """Those that may be read once this instruction has ended, also by an exception."""
        each = self.instructions[position]
        onward = position + 1, *(label.position for label in (*each.targets, each.handler))
        return {n for start in onward for n in self.live(start)}

    def dead(self, position: int) -> list[int]:
        """The registers that may hold a value that is never read from this position on."""
        if position not in self._dead:
            self._dead[position] = [UNUSED, *{*self.variables.values()} - {*self.live(position)}]
        return self._dead[position]

    def finish(self) -> None:
        for each in self.instructions:
            self.junctions.update(label.position for label in (*each.targets, each.handler))
        self.statements |= self.junctions
        self._find_needs()
        self._make_callers()

    def _find_needs(self) -> None:
        code = self.instructions
        used = ({*each.reads, each.caught or UNUSED} - self.constants for each in code)
        reads = [sum(1 << n for n in registers) for registers in used]
        self._needed = needed = [0] * (len(code) + 1)
        after, before = [0] * len(code), None
        while needed != before:
            before = needed.copy()
            for position in reversed(range(len(code))):
                each = code[position]
                later = 0 if each.operation in _NEVER_NEXT else needed[position + 1]
                for label in each.targets:
                    later |= needed[label.position]
                after[position] = later
                on_error = needed[each.handler.position] & ~(1 << ERROR)
                needed[position] = reads[position] | later & ~(1 << each.writes) | on_error
        kept = self.constants | {RESULT, ERROR, *self.variables.values()}
        for each, later in zip(code, after):
            each.frees = tuple({n for n in each.reads if n not in kept and not later >> n & 1})

    def _make_callers(self) -> None:
        code = _CALLER.replace(co_filename=self.file, co_name=self.name)
        namespace = {"__name__": self.module, "__builtins__": builtins, _AT_MARK: True}
        callers = {
            line: FunctionType(code.replace(co_firstlineno=line), namespace)
            for line in {each.line for each in self.instructions}
        }
        for each in self.instructions:
            each.at = callers[each.line]


def is_at(frame: FrameType) -> bool:
    """Whether this is a frame that stands for a line of the user's."""
    return _AT_MARK in frame.f_globals


def _caller_code() -> CodeType:
    """It has no columns, so a traceback underlines no part of the user's line."""
    tree = ast.parse("lambda f, /, *args, **kwargs: f(*args, **kwargs)", mode="eval")
    for node in ast.walk(tree):
        node.col_offset = node.end_col_offset = -1  # type: ignore[attr-defined]
    code: CodeType = eval(compile(tree, "", "eval")).__code__
    return code


_CALLER = _caller_code()
