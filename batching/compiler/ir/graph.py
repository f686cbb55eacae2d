"""Blocks, the ways out of them, and the memory that they use.

| Effect | Operands | Detail |
| --- | --- | --- |
| load | position | a scratch buffer. It has a result. |
| store | position, value | a scratch or result buffer |
| accumulate | position, value | the buffer whose element grows by the value |
| guard | condition | none. The example leaves the kernel unless the condition holds. |
| open | | a cut, whose marks follow |
| mark | position, value | a cut. The result is the value, as an element of that cut. |
| seed | value, cotangent | the derivative that starts from it |
| begin, rewind | | a tape, which is read back to here, or from here |
| record | values | a tape, and the block that gets the values when it is read back |

| Exit | Operands | Targets |
| --- | --- | --- |
| jump | one for each parameter of the target | one |
| branch | condition | two, without parameters |
| finish | | none. The detail, from 1 on, says which results the example has written. |
| leave | | none. The example has to run another way. |
| unwind | | the one after the tape's `begin`, then those of its records |
| differentiate | | one. A pass puts the detail's derivative in its place. |
| call, return | as for a jump | see `recursion.py`, whose pass makes jumps of them |
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from batching.compiler.ir.values import (
    BOOL,
    INT,
    TRUE,
    Rewrite,
    Type,
    Value,
    constant,
    lift,
    make,
    substitute,
)

EFFECTS = {"load", "store", "accumulate", "guard", "open", "mark", "seed"}
EFFECTS |= {"begin", "rewind", "record"}


class Unsupported(Exception):
    """No kernel can be made. The argument says why."""


class Space(enum.Enum):
    # Each example's own, for as long as it runs.
    SCRATCH = enum.auto()
    # Given by the caller: read-only with a row for each example, or with one for all.
    MAPPED = enum.auto()
    SHARED = enum.auto()
    # Given by the caller: written with a row for each example, or summed over the examples.
    RESULT = enum.auto()
    SUM = enum.auto()


class Buffer:
    """`size` elements. In the caller's memory an int may have fewer `bits` than its type."""

    def __init__(
        self, space: Space, type: Type, size: int, bits: int = 0, is_signed: bool = True
    ) -> None:
        self.space = space
        self.type = type
        self.size = size
        self.bits = bits or max(8, type.bits)
        self.is_signed = is_signed and type is not BOOL

    @property
    def is_read_only(self) -> bool:
        return self.space in (Space.MAPPED, Space.SHARED)


# The number of the example, counted in the whole batch.
EXAMPLE = make("example", type=INT)


class Tape:
    """Each example's stack of records, from which derivatives are computed in reverse."""


class Exit(NamedTuple):
    kind: str
    args: tuple[Value, ...] = ()
    targets: tuple["Block", ...] = ()
    detail: Any = None


class Cut:
    """A tensor with respect to which a derivative can be taken."""

    def __init__(self, earlier: Sequence["Cut"] = ()) -> None:
        # The cuts of the same tensor before it was updated or joined.
        self.earlier = list(earlier)


class Derivative:
    """The detail of "differentiate". For each cut or read-only buffer, its gradient's buffer."""

    def __init__(self, sources: dict[Cut | Buffer, Buffer]) -> None:
        self.sources = sources


class Block:
    def __init__(self, types: Sequence[Type] = (), note: str = "") -> None:
        self.params = [Value("param", type) for type in types]
        self.effects: list[Value] = []
        self.exit = Exit("leave")
        # The line of the user's code, for the printer.
        self.note = note
        # For the head of a loop over the elements of a tensor, how often it runs.
        self.trips: int | None = None

    def operands(self) -> Iterator[Value]:
        for effect in self.effects:
            yield from effect.args
        yield from self.exit.args

    def rewrite(self, new: dict[Value, Value], rewrite: Rewrite | None = None) -> None:
        rebuilt = iter(substitute(list(self.operands()), new, rewrite))
        for effect in self.effects:
            effect.args = tuple([next(rebuilt) for _ in effect.args])
        self.exit = self.exit._replace(args=tuple(rebuilt))


def postorder(start: Block, within: set[Block] | None = None) -> list[Block]:
    """The blocks that can be reached, each after those that it leads to first."""
    order, seen = [], {start}
    stack = [(start, reversed(start.exit.targets))]
    while stack:
        for target in stack[-1][1]:
            if target not in seen and (within is None or target in within):
                seen.add(target)
                stack.append((target, reversed(target.exit.targets)))
                break
        else:
            order.append(stack.pop()[0])
    return order


class Graph:
    def __init__(self) -> None:
        self.entry = Block()

    def blocks(self) -> list[Block]:
        return postorder(self.entry)[::-1]

    def effects(self) -> list[Value]:
        return [effect for block in self.blocks() for effect in block.effects]

    def predecessors(self) -> dict[Block, list[Block]]:
        found: dict[Block, list[Block]] = {block: [] for block in self.blocks()}
        for block in found:
            for target in block.exit.targets:
                found[target].append(block)
        return found

    def rewrite(self, new: dict[Value, Value], rewrite: Rewrite | None = None) -> None:
        for block in self.blocks():
            block.rewrite(new, rewrite)

    def copy(self) -> "Graph":
        """One with the same buffers."""
        twins = {block: Block(note=block.note) for block in self.blocks()}
        new: dict[Value, Value] = {}

        def twin_of(value: Value) -> Value:
            detail = value.detail
            if value.op == "record":
                detail = detail[0], twins[detail[1]]
            new[value] = Value(value.op, value.type, value.args, detail)
            new[value].bounds = value.bounds
            return new[value]

        for block, twin in twins.items():
            twin.params = list(map(twin_of, block.params))
            twin.effects = list(map(twin_of, block.effects))
            twin.exit = block.exit._replace(
                targets=tuple(map(twins.__getitem__, block.exit.targets))
            )
            twin.trips = block.trips
        graph = Graph()
        graph.entry = twins[self.entry]
        graph.rewrite(new)
        return graph


class Builder:
    """Adds to the end of a block."""

    def __init__(self, block: Block) -> None:
        self.block = block

    def effect(self, op: str, *args: Value, type: Type = BOOL, detail: Any = None) -> Value:
        self.block.effects.append(value := Value(op, type, args, detail))
        return value

    def load(self, buffer: Buffer, position: Value | int) -> Value:
        position = lift(position, INT)
        if buffer.is_read_only:
            return make("read", position, type=buffer.type, detail=buffer)
        return self.effect("load", position, type=buffer.type, detail=buffer)

    def store(self, buffer: Buffer, position: Value | int, value: Value) -> None:
        self.effect("store", lift(position, INT), value, detail=buffer)

    def accumulate(self, buffer: Buffer, position: Value | int, value: Value) -> None:
        self.effect("accumulate", lift(position, INT), value, detail=buffer)

    def guard(self, condition: Value) -> None:
        if condition is not TRUE:
            self.effect("guard", condition)

    def jump(self, target: Block, args: Sequence[Value] = ()) -> None:
        """End the block, and go on in the target."""
        self.block.exit = Exit("jump", tuple(args), (target,))
        self.block = target

    def branch(self, condition: Value) -> tuple[Block, Block]:
        sides = Block(note=self.block.note), Block(note=self.block.note)
        self.block.exit = Exit("branch", (condition,), sides)
        return sides

    def repeat(
        self,
        count: int,
        carried: Sequence[Value],
        body: Callable[[Value, Sequence[Value]], Sequence[Value]],
    ) -> Sequence[Value]:
        """`for n in range(count): carried = body(n, carried)`, for a count of at least one."""
        head = Block([INT, *(x.type for x in carried)], self.block.note)
        head.trips, counter = count, head.params[0]
        counter.bounds = 0, count - 1
        self.jump(head, [constant(0, INT), *carried])
        carried = body(counter, head.params[1:])
        again, self.block = self.branch(counter + 1 < count)
        again.exit = Exit("jump", (counter + 1, *carried), (head,))
        return carried

    def clear(self, buffer: Buffer) -> None:
        def zero(position: Value, _: object) -> Sequence[Value]:
            self.store(buffer, position, constant(0, buffer.type))
            return ()

        if buffer.size > 16:
            self.repeat(buffer.size, (), zero)
            return
        for position in range(buffer.size):
            zero(constant(position, INT), ())
