"""Iterators, which groups may consume at different paces."""

from collections import deque
from collections.abc import Iterator, KeysView
from types import GeneratorType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from batching.rejoin.interpreter import natives
from batching.rejoin.numbers.number import Number, concrete
from batching.rejoin.syntax.program import GENERATOR, GLOBALS, At, Label, Mark, Program

if TYPE_CHECKING:
    from batching.rejoin.interpreter.machine import Machine

# A loop reads these by position, so that its whole state is a number in a register.
SEQUENCES = (tuple, list, range, str, torch.Size)
# A loop reads these from a copy.
LAYERS = (torch.nn.ModuleList, torch.nn.Sequential)
COLLECTIONS = (Tensor, dict, set, frozenset, deque, KeysView, *LAYERS)


class Frame(NamedTuple):
    """A call that is ready to be interpreted, from its start or from a `yield`."""

    program: Program
    registers: list[Any]
    position: int = 0


class Span:
    """A `range` with mapped bounds. A loop runs over it together; other uses get a real one."""

    __slots__ = ("start", "step", "stop")

    def __init__(self, start: Any, stop: Any, step: int) -> None:
        self.start, self.stop, self.step = start, stop, step

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return range

    def real(self) -> range:
        return range(self.start, self.stop, self.step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real(), name)

    def item(self, index: Any) -> Any:
        value = self.start + index * self.step
        return (
            value if (value < self.stop if self.step > 0 else value > self.stop) else Mark.EXHAUSTED
        )


def _on_real(name: str) -> Any:
    return lambda span, *args: getattr(span.real(), name)(*concrete(args))


for _name in "iter", "len", "getitem", "reversed", "contains", "eq", "hash", "repr", "bool":
    setattr(Span, f"__{_name}__", _on_real(f"__{_name}__"))


class Generator:
    """An interpreted generator. Its attributes are its state, so each group has its own."""

    def __init__(self, machine: "Machine", frame: Frame) -> None:
        self.machine = machine
        self.program = frame.program
        self.namespace = frame.registers[GLOBALS]
        # Where it goes on, or None once it is over or while it runs, and its live registers there.
        self.label: Label | None = START
        self.values = tuple(frame.registers[n] for n in frame.program.live(0))

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return GeneratorType

    def resumed(self) -> Frame | Mark:
        if self.label is None:
            return Mark.EXHAUSTED
        self.machine.heap.change(self)
        registers, position = self.program.registers.copy(), self.label.position
        for n, value in zip(self.program.live(position), self.values):
            registers[n] = value
        registers[GLOBALS], registers[GENERATOR] = self.namespace, self
        self.label, self.values = None, ()
        return Frame(self.program, registers, position)

    def suspend(self, label: Label, registers: list[Any]) -> None:
        self.machine.heap.change(self)
        self.label = label
        self.values = tuple(registers[n] for n in self.program.live(label.position))

    def __iter__(self) -> "Generator":
        return self

    def __next__(self) -> Any:
        """For native code, which can take only one answer."""
        machine = self.machine
        if machine.is_over:
            raise RuntimeError("A generator is used after the map that made it has ended.")
        machine.calls += 1
        if not isinstance(frame := self.resumed(), Frame):
            raise StopIteration
        if (item := machine.call_for_native(frame)) is Mark.EXHAUSTED:
            raise StopIteration
        return item

    def send(self, value: object) -> Any:
        """No interpreted `yield` has a use for the value."""
        return next(self)

    def throw(self, error: Any, *details: Any) -> NoReturn:
        """No interpreted `yield` is inside a `try`."""
        self.close()
        raise error

    def close(self) -> None:
        self.machine.heap.change(self)
        self.label, self.values = None, ()


START = Label()
START.position = 0


class Streams:
    """Native iterators that several groups can see. Each is read once, into a list."""

    def __init__(self, machine: "Machine") -> None:
        self.machine = machine
        # By id: the iterator, its items so far, and a list with the place of the group that runs.
        self.shared: dict[int, tuple[Iterator[Any], list[Any], list[int | Number]]] = {}

    def is_shared(self, items: object) -> bool:
        machine = self.machine
        home = machine.heap.homes.get(id(items), machine.all)
        return id(items) in self.shared or home is not machine.rows

    def fetch(self, at: At, items: Iterator[Any]) -> Any:
        machine = self.machine
        if not self.is_shared(items):
            return natives.call(machine, at, next, (items, Mark.EXHAUSTED), {})
        if id(items) not in self.shared:
            if (home := machine.heap.homes.get(id(items))) is None:
                machine.heap.refuse_change()
            self.shared[id(items)] = items, [], machine.heap.add([0], home)
        _, found, cursor = self.shared[id(items)]
        if (index := concrete(cursor[0])) == len(found):
            found.append(self._pull(at, items))
        if found[index] is not Mark.EXHAUSTED:
            machine.heap.change(cursor)
            cursor[0] = index + 1
        return found[index]

    def _pull(self, at: At, items: object) -> Any:
        """An item that is the same for all groups, as it is if no tensor went into it."""
        machine, calls = self.machine, self.machine.calls
        heap, file = (
            machine.heap,
            items.gi_code.co_filename if type(items) is GeneratorType else None,
        )
        is_blind = file is not None and natives.origin_of(file) is natives.Origin.USER
        if not is_blind and not any(id(x) in heap.entries for x in heap.reachable([items])):
            item = at(next, items, Mark.EXHAUSTED)
            if machine.calls == calls:
                return item
        elif is_blind and not machine.lessons.is_thorough:
            heap.refuse_change()
        cause = "the examples read at different paces an iterator that is not interpreted"
        at(machine.give_up, cause, "Make a list of it first.")
