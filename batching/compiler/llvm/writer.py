"""LLVM's text, a function at a time."""

import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from batching.compiler.ir.values import BOOL, DOUBLE, FLOAT, INT, Scalar, Type
from batching.compiler.llvm import target
from batching.compiler.llvm.target import Target

NAMES = {BOOL: "i1", INT: "i64", FLOAT: "float", DOUBLE: "double"}
_SHORT = {"float": "f32", "double": "f64"}
RARELY = ', !prof !{!"branch_weights", i32 1, i32 100000}'


class Module:
    def __init__(self, cpu: Target, lanes: int) -> None:
        self.target = cpu
        self.lanes = lanes
        # By name, the text of each declaration and definition.
        self.functions: dict[str, str] = {}
        # The names of those from the C library.
        self.imports: set[str] = set()

    def compile(self) -> target.Code:
        text = "\n".join([*self.functions.values(), target.attributes(self.target)])
        return target.Code(text, self.target, self.imports)


def literal(number: Scalar, type: Type) -> str:
    if type.is_float:
        return "0x" + struct.pack(">d", number).hex()
    return str(number).lower()


class Writer:
    """An operand is a name, and its type is written beside it. `mask` has a bit for each lane."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lanes = module.lanes
        self.mask = f"i{module.lanes}"
        self.variables: list[str] = []
        self.lines: list[str] = []
        self.serials = itertools.count()

    def define(self, name: str, result: str, params: str) -> None:
        body = "\n".join([*self.variables, *self.lines])
        self.module.functions[name] = f"define {result} @{name}({params}) #0 {{\n{body}\n}}"

    def let(self, text: str) -> str:
        self.lines.append(f"%v{(serial := next(self.serials))} = {text}")
        return f"%v{serial}"

    def do(self, text: str) -> None:
        self.lines.append(text)

    def variable(self, type: str, first: str | None = None) -> str:
        self.variables.append(f"{(name := f'%v{next(self.serials)}')} = alloca {type}")
        if first is not None:
            self.variables.append(f"store {type} {first}, ptr {name}")
        return name

    def load(self, type: str, pointer: str) -> str:
        return self.let(f"load {type}, ptr {pointer}")

    def store(self, type: str, value: str | int, pointer: str) -> None:
        self.do(f"store {type} {value}, ptr {pointer}")

    def offset(self, pointer: str, count: str | int, type: str = "i8") -> str:
        return self.let(f"getelementptr {type}, ptr {pointer}, i64 {count}")

    def vector(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def type(self, type: Type, is_vector: bool) -> str:
        return self.vector(NAMES[type]) if is_vector else NAMES[type]

    def splat(self, element: str, name: str | int) -> str:
        if not str(name).startswith("%"):
            return f"splat ({element} {name})"
        kind = self.vector(element)
        one = self.let(f"insertelement {kind} poison, {element} {name}, i64 0")
        return self.let(
            f"shufflevector {kind} {one}, {kind} poison, {self.vector('i32')} zeroinitializer"
        )

    def counting(self, element: str = "i64") -> str:
        """The number of each lane."""
        return f"<{', '.join(f'{element} {n}' for n in range(self.lanes))}>"

    def shuffle(self, type: str, first: str, second: str, picks: list[int]) -> str:
        numbers = ", ".join(f"i32 {n}" for n in picks)
        return self.let(
            f"shufflevector {type} {first}, {type} {second}, <{len(picks)} x i32> <{numbers}>"
        )

    def blend(self, flags: str, type: str, yes: str, no: str) -> str:
        return self.let(f"select {self.vector('i1')} {flags}, {type} {yes}, {type} {no}")

    def intrinsic(self, name: str, overloads: list[str], result: str, *args: str) -> str:
        """Each argument is its type, a space, and a name."""
        name = ".".join(["llvm", name, *map(_mangled, overloads)])
        types = ", ".join(
            arg[: arg.index(">") + 1] if arg[0] == "<" else arg.split()[0] for arg in args
        )
        self.module.functions[name] = f"declare {result} @{name}({types})"
        return self.call(result, f"@{name}", *args)

    def call(self, result: str, callee: str, *args: str) -> str:
        text = f"call {result} {callee}({', '.join(args)})"
        if result != "void":
            return self.let(text)
        self.do(text)
        return ""

    def label(self) -> str:
        return f"l{next(self.serials)}"

    def enter(self, label: str) -> None:
        self.do(f"br label %{label}\n{label}:")

    @contextmanager
    def when(self, condition: str, hint: str = "") -> Iterator[None]:
        inside, after = self.label(), self.label()
        self.do(f"br i1 {condition}, label %{inside}, label %{after}{hint}\n{inside}:")
        yield
        self.enter(after)

    def repeat_if(self, condition: str, label: str) -> None:
        self.do(f"br i1 {condition}, label %{label}, label %{(after := self.label())}\n{after}:")

    def return_if(self, condition: str, result: str) -> None:
        with self.when(condition, RARELY):
            self.do(f"ret {result}\n{self.label()}:")

    @contextmanager
    def count(self, start: str | int, stop: str | int, step: str | int = 1) -> Iterator[str]:
        self.store("i64", start, counter := self.variable("i64"))
        self.enter(head := self.label())
        with self.when(self.let(f"icmp slt i64 {(n := self.load('i64', counter))}, {stop}")):
            yield n
            self.store("i64", self.let(f"add i64 {n}, {step}"), counter)
            self.do(f"br label %{head}\n{self.label()}:")

    @contextmanager
    def each_lane(self, mask: str) -> Iterator[str]:
        """Go through the numbers of the lanes whose bits are set."""
        kind = self.mask
        self.store(kind, mask, variable := self.variable(kind))
        self.enter(head := self.label())
        with self.when(self.any(left := self.load(kind, variable))):
            lane = self.intrinsic("cttz", [kind], kind, f"{kind} {left}", "i1 true")
            yield self.let(f"zext {kind} {lane} to i64")
            fewer = self.let(f"sub {kind} {left}, 1")
            self.store(kind, self.let(f"and {kind} {left}, {fewer}"), variable)
            self.do(f"br label %{head}\n{self.label()}:")

    def any(self, mask: str) -> str:
        return self.let(f"icmp ne {self.mask} {mask}, 0")

    def flags(self, mask: str) -> str:
        return self.let(f"bitcast {self.mask} {mask} to {self.vector('i1')}")

    def bits(self, flags: str) -> str:
        return self.let(f"bitcast {self.vector('i1')} {flags} to {self.mask}")

    def without(self, mask: str, others: str) -> str:
        return self.let(f"and {self.mask} {mask}, {self.let(f'xor {self.mask} {others}, -1')}")

    def include(self, variable: str, mask: str) -> None:
        both = self.let(f"or {self.mask} {self.load(self.mask, variable)}, {mask}")
        self.store(self.mask, both, variable)


def _mangled(type: str) -> str:
    if type[0] != "<":
        return _SHORT.get(type, "p0" if type == "ptr" else type)
    count, _, element = type[1:-1].split()
    return f"v{count}{_mangled(element)}"
