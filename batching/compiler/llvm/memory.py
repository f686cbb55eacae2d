"""Buffers and tapes.

Scratch memory holds, for each position of a buffer, one element for each lane. The rows of the
caller's tensors are turned into that layout before a group runs, and back afterwards. Every
position is clamped to its buffer, so that no lane, running or idle, reaches outside.
"""

from collections.abc import Sequence

from batching.compiler.ir.graph import Buffer, Space
from batching.compiler.ir.values import BOOL, INT, Value
from batching.compiler.llvm import driver
from batching.compiler.llvm.writer import NAMES, RARELY, Writer

# Longer rows are read where they lie.
_MOST_COPIED = 4096


def is_in_scratch(buffer: Buffer) -> bool:
    if buffer.space is Space.MAPPED:
        return buffer.size <= _MOST_COPIED
    return buffer.space in (Space.SCRATCH, Space.RESULT)


def _element(buffer: Buffer) -> str:
    return NAMES[buffer.type] if buffer.type.is_float else f"i{buffer.bits}"


class Memory:
    """`given` are the caller's buffers, in the order in which the job has their addresses."""

    def __init__(self, w: Writer, given: Sequence[Buffer], used: Sequence[Buffer]) -> None:
        self.w = w
        self.places: dict[Buffer, str] = {}
        self.rows: dict[Buffer, tuple[str, str]] = {}
        self.size = 0
        for n, buffer in enumerate(given):
            address = w.load("ptr", w.offset("%job", driver.BUFFERS + 2 * n, "i64"))
            stride = w.load("i64", w.offset("%job", driver.BUFFERS + 2 * n + 1, "i64"))
            row = "%task" if buffer.space is Space.SUM else "%start"
            self.places[buffer] = w.offset(address, w.let(f"mul i64 {row}, {stride}"))
            self.rows[buffer] = self.places[buffer], stride
        for buffer in filter(is_in_scratch, used):
            self.places[buffer] = w.offset("%scratch", self.size)
            self.size += -(-buffer.size * buffer.bits * w.lanes // 512) * 64
            if buffer.space is Space.MAPPED:
                self.copy(buffer)

    def copy(self, buffer: Buffer) -> None:
        """Between the rows of the group's examples and scratch memory."""
        w, (rows, stride) = self.w, self.rows[buffer]
        outer = f"ptr {rows}", f"i64 {stride}", "i64 %count"
        inner = (
            f"ptr {self.places[buffer]}",
            f"i64 {w.lanes * buffer.bits // 8}",
            f"i64 {buffer.size}",
        )
        sides = (*outer, *inner) if buffer.space is Space.MAPPED else (*inner, *outer)
        w.call("void", driver.helper(w.module.target, f"transpose{buffer.bits}"), *sides)

    def _clamped(self, buffer: Buffer, position: Value, name: str, is_vector: bool) -> str:
        low, high = position.bounds
        if not is_vector and low >= 0 and high < buffer.size:
            return name
        kind = self.w.type(INT, is_vector)
        last = self.w.splat("i64", buffer.size - 1) if is_vector else buffer.size - 1
        return self.w.intrinsic("umin", [kind], kind, f"{kind} {name}", f"{kind} {last}")

    def _pointers(self, buffer: Buffer, position: str) -> str:
        """One for each lane, from a vector of positions."""
        w, kind, element = self.w, self.w.vector("i64"), _element(buffer)
        base = f"ptr {self.places[buffer]}"
        if is_in_scratch(buffer):
            position = w.let(f"mul {kind} {position}, {w.splat('i64', w.lanes)}")
            position = w.let(f"add {kind} {position}, {w.counting()}")
        elif buffer.space is Space.MAPPED:
            last = w.splat("i64", w.let("sub i64 %count, 1"))
            rows = w.intrinsic("umin", [kind], kind, f"{kind} {w.counting()}", f"{kind} {last}")
            starts = w.let(f"mul {kind} {rows}, {w.splat('i64', self.rows[buffer][1])}")
            base = f"{w.vector('ptr')} {w.let(f'getelementptr i8, {base}, {kind} {starts}')}"
        return w.let(f"getelementptr {element}, {base}, {kind} {position}")

    def _access(self, name: str, buffer: Buffer, result: str, *args: str) -> str:
        w = self.w
        every = f"i32 {buffer.bits // 8}", f"{w.vector('i1')} splat (i1 true)"
        unread = [] if result == "void" else [f"{result} poison"]
        kinds = [w.vector(_element(buffer)), w.vector("ptr")]
        return w.intrinsic(f"masked.{name}", kinds, result, *args, *every, *unread)

    def load(self, buffer: Buffer, position: Value, name: str, is_vector: bool) -> str:
        """The result is a vector, but for one position in a shared buffer."""
        w, element = self.w, _element(buffer)
        kind, name = w.vector(element), self._clamped(buffer, position, name, is_vector)
        if not is_vector and is_in_scratch(buffer):
            found = w.let(f"load {kind}, ptr {self._column(buffer, name)}, align 1")
        elif not is_vector and buffer.space is Space.SHARED:
            found, kind = w.load(element, w.offset(self.places[buffer], name, element)), element
        else:
            pointers = self._pointers(buffer, name if is_vector else w.splat("i64", name))
            found = self._access("gather", buffer, kind, f"{w.vector('ptr')} {pointers}")
        if buffer.type is BOOL:
            return w.let(f"icmp ne {kind} {found}, zeroinitializer")
        if buffer.bits == buffer.type.bits:
            return found
        how = "sext" if buffer.is_signed else "zext"
        return w.let(f"{how} {kind} {found} to {w.type(INT, kind != element)}")

    def _column(self, buffer: Buffer, position: str) -> str:
        return self.w.offset(
            self.places[buffer], position, f"[{self.w.lanes} x {_element(buffer)}]"
        )

    def write(self, effect: Value, names: tuple[str, str], is_vector: bool, mask: str) -> None:
        """A store, or an accumulation. `is_vector` is about the position."""
        w, buffer, (name, value) = self.w, effect.detail, names
        kind, flags = w.vector(_element(buffer)), w.flags(mask)
        name = self._clamped(buffer, effect.args[0], name, is_vector)
        if buffer.space is Space.SUM:
            return self._add_lanes(buffer, name, is_vector, value, mask)
        if buffer.bits != buffer.type.bits:
            how = "zext" if buffer.type is BOOL else "trunc"
            value = w.let(f"{how} {w.type(buffer.type, True)} {value} to {kind}")
        if is_vector:
            place = f"{w.vector('ptr')} {self._pointers(buffer, name)}"
            old = self._access("gather", buffer, kind, place)
        else:
            old = w.let(f"load {kind}, ptr {(place := self._column(buffer, name))}, align 1")
        if effect.op == "accumulate":
            value = w.let(f"fadd {kind} {old}, {value}")
        value = w.blend(flags, kind, value, old)
        if is_vector:
            self._access("scatter", buffer, "void", f"{kind} {value}", place)
        else:
            w.do(f"store {kind} {value}, ptr {place}, align 1")

    def _add_lanes(
        self, buffer: Buffer, position: str, is_vector: bool, value: str, mask: str
    ) -> None:
        """Sums are in float64, whatever the type of their terms."""
        w, kind = self.w, self.w.vector("double")
        if buffer.type.bits < 64:
            value = w.let(f"fpext {w.type(buffer.type, True)} {value} to {kind}")

        def add(position: str, term: str) -> None:
            place = w.offset(self.places[buffer], position, "double")
            w.store("double", w.let(f"fadd double {w.load('double', place)}, {term}"), place)

        if is_vector:
            w.store(kind, value, terms := w.variable(kind))
            w.store(w.vector("i64"), position, positions := w.variable(w.vector("i64")))
            with w.each_lane(mask) as lane:
                where = w.load("i64", w.offset(positions, lane, "i64"))
                add(where, w.load("double", w.offset(terms, lane, "double")))
            return
        value, count = w.blend(w.flags(mask), kind, value, "zeroinitializer"), w.lanes
        while count := count // 2:
            halves = [w.shuffle(kind, value, "poison", [*range(n, n + count)]) for n in (0, count)]
            kind = f"<{count} x double>"
            value = w.let(f"fadd {kind} {halves[0]}, {halves[1]}")
        add(position, w.let(f"extractelement {kind} {value}, i64 0"))


class Stack:
    """A tape, with the records of all lanes. Each ends in a tag and its writers' mask."""

    def __init__(self, w: Writer, number: int) -> None:
        self.w = w
        self.state = w.offset("%state", driver.TAPES + 3 * number, "i64")
        self.top, self.cursor = w.variable("i64", "0"), w.variable("i64", "0")
        # The lanes that have begun, and not yet read their records back.
        self.readers = w.variable(w.mask, "0")

    def _layout(self, types: Sequence[str]) -> tuple[list[int], int]:
        """Where each value lies, and the size of the record. Vectors come first, aligned."""
        offsets, size = [0] * len(types), 0
        for n in sorted(range(len(types)), key=lambda n: types[n][0] != "<" or "i1" in types[n]):
            is_wide = types[n][0] == "<" and "i1" not in types[n]
            offsets[n] = size
            size += self.w.lanes * (4 if "float" in types[n] else 8) if is_wide else 8
        return offsets, -(-(size + 16) // 64) * 64

    def _at(self, offset: str) -> str:
        return self.w.offset(self.w.load("ptr", self.state), offset)

    def begin(self, mask: str) -> None:
        w = self.w
        is_needed = w.any(w.without(w.load(w.mask, self.readers), mask))
        w.store(
            "i64", w.let(f"select i1 {is_needed}, i64 {w.load('i64', self.top)}, i64 0"), self.top
        )
        w.include(self.readers, mask)
        self.push(0, mask, [], [])

    def push(self, tag: int, mask: str, types: Sequence[str], values: Sequence[str]) -> None:
        w, (offsets, size) = self.w, self._layout(types)
        end = w.let(f"add i64 {(top := w.load('i64', self.top))}, {size}")
        room = w.load("i64", w.offset(self.state, 1, "i64"))
        with w.when(w.let(f"icmp ugt i64 {end}, {room}"), RARELY):
            grow = driver.helper(w.module.target, "grow")
            w.return_if(
                w.call("i1", grow, f"ptr {self.state}", f"i64 {end}"), f"i64 {driver.NO_MEMORY}"
            )
        record = self._at(top)
        fields = zip([*offsets, size - 16, size - 8], [*types, "i64", w.mask], [*values, tag, mask])
        for offset, kind, value in fields:
            w.do(f"store {kind} {value}, ptr {w.offset(record, offset)}, align 1")
        w.store("i64", end, self.top)

    def rewind(self, mask: str) -> None:
        w = self.w
        w.store("i64", w.load("i64", self.top), self.cursor)
        w.store(w.mask, w.without(w.load(w.mask, self.readers), mask), self.readers)

    def peek(self) -> tuple[str, str]:
        """The tag and the mask of the next record back."""
        w, end = self.w, self._at(self.w.load("i64", self.cursor))
        return w.load("i64", w.offset(end, -16)), w.load(w.mask, w.offset(end, -8))

    def pop(self, types: Sequence[str]) -> None:
        w, size = self.w, self._layout(types)[1]
        w.store("i64", w.let(f"sub i64 {w.load('i64', self.cursor)}, {size}"), self.cursor)

    def read(self, types: Sequence[str]) -> list[str]:
        """The values of the record that was popped last."""
        w, record = self.w, self._at(self.w.load("i64", self.cursor))
        fields = zip(self._layout(types)[0], types)
        return [w.let(f"load {kind}, ptr {w.offset(record, n)}, align 1") for n, kind in fields]
