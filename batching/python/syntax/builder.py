"""Emitting instructions, and reading and writing names."""

import ast
import inspect
from collections.abc import Callable
from types import CodeType

from batching.python.syntax import sources
from batching.python.syntax.program import (
    GLOBALS,
    UNUSED,
    Instruction,
    Label,
    Mark,
    Program,
    Unsupported,
)


class Builder:
    def __init__(
        self,
        code: CodeType,
        module: object,
        found: tuple[sources.Source, sources.Definition],
        checked: frozenset[str],
    ) -> None:
        self.code = code
        self.source, self.definition = found
        self.program = Program(code, module)
        self.end = self.handler = Label()
        # The registers of the exceptions that are being handled.
        self.caught: list[int] = []
        self.node: ast.AST = self.definition.node
        # The variables that may be unbound when they are read, or change within an expression.
        self.checked = set(checked)
        for node in ast.walk(self.node):
            if isinstance(node, ast.NamedExpr):
                self.checked.add(self.mangled(node.target.id))
        self.nested = {
            definition.node: inner
            for inner in sources.nested_codes(code)
            if (definition := self.source.locate(inner))
        }
        # From Python 3.14 on, a function's annotations are a function too.
        self.annotators = [x for x in sources.nested_codes(code) if x.co_name == "__annotate__"]
        # The bodies of classes, which have no variables of their own.
        self.bodies = [
            x for x in sources.nested_codes(code) if not x.co_flags & inspect.CO_OPTIMIZED
        ]
        inner_codes = *self.nested.values(), *self.annotators, *self.bodies
        self.captured = {name for inner in inner_codes for name in inner.co_freevars}
        # The registers that hold a cell, and not the variable's value.
        self.cells: set[int] = set()
        # The function's variables, then those of each comprehension that is open.
        self.scopes: list[dict[str, int]] = [self.program.variables]

    def declare(self, names: set[str]) -> None:
        """Give the function's variables their registers. `names` are those that it binds."""
        code, program = self.code, self.program
        count = code.co_argcount + code.co_kwonlyargcount
        count += (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
        parameters = code.co_varnames[:count]
        for name in sorted({*names, *parameters} - set(code.co_freevars)):
            self.add_variable(name)
        program.parameters = [program.variables[name] for name in parameters]
        for name in code.co_freevars:
            program.variables[name] = self.temporary()
            program.closure.append(program.variables[name])
        self.cells.update(program.closure)

    def add_variable(self, name: str) -> None:
        self.scopes[-1][name] = register = self.temporary()
        if name in self.captured:
            self.cells.add(register)
            self.emit("make_cell", self.constant(Mark.UNBOUND) if self.scopes[1:] else register)
            self.program.instructions[-1].writes = register

    def temporary(self) -> int:
        self.program.registers.append(Mark.UNBOUND)
        return len(self.program.registers) - 1

    def constant(self, value: object) -> int:
        register = self.temporary()
        self.program.registers[register] = value
        self.program.constants.add(register)
        return register

    def emit(
        self, operation: str, *reads: int, to: int | None = None, targets: list[Label] | None = None
    ) -> int:
        to = self.temporary() if to is None else to
        targets = [] if targets is None else targets
        instruction = Instruction(operation, reads, to, targets, self.handler, self.line())
        instruction.caught = self.caught[-1] if self.caught else None
        self.program.instructions.append(instruction)
        return to

    def line(self) -> int:
        """In a chain of methods over several lines, Python gives that of the method."""
        node = self.node.func if isinstance(self.node, ast.Call) else self.node
        line = getattr(node, "end_lineno" if isinstance(node, ast.Attribute) else "lineno", None)
        return line or self.code.co_firstlineno

    def apply(self, function: Callable[..., object], *reads: int) -> int:
        """An operator of Python, as its function in the module `operator`."""
        return self.emit("apply", self.constant(function), *reads)

    def call(self, function: int, *arguments: int, keywords: tuple[str, ...] = ()) -> int:
        return self.emit("call", function, self.constant(keywords), *arguments)

    def use(self, function: Callable[..., object], *arguments: int) -> int:
        """Call a function that the syntax implies."""
        return self.call(self.constant(function), *arguments)

    def jump(self, label: Label) -> None:
        self.emit("jump", self.constant(label), to=UNUSED, targets=[label])

    def branch(self, condition: int, if_true: Label, if_false: Label) -> None:
        """A "test" jumps too, unless it has to call a `__bool__`, whose answer then decides."""
        answer = self.emit("test", condition, targets=[if_true, if_false])
        self.emit("branch", answer, to=UNUSED, targets=[if_true, if_false])

    def place(self, label: Label) -> None:
        label.position = len(self.program.instructions)

    def mangled(self, name: str) -> str:
        owner = self.definition.owner.lstrip("_")
        is_private = name.startswith("__") and not name.endswith("__")
        return f"_{owner}{name}" if owner and is_private else name

    def register_of(self, name: str) -> int | None:
        return next((scope[name] for scope in reversed(self.scopes) if name in scope), None)

    def load(self, name: str) -> int:
        name = self.mangled(name)
        if (register := self.register_of(name)) is None:
            return self.emit("load_global", GLOBALS, self.constant(name))
        if register in self.cells:
            is_free = self.constant(register in self.program.closure)
            return self.emit("load_cell", register, self.constant(name), is_free)
        if name in self.checked:
            return self.emit("load_checked", register, self.constant(name))
        return register

    def store(self, name: str, value: int) -> None:
        name = self.mangled(name)
        if (register := self.register_of(name)) is None:
            self.emit("store_global", GLOBALS, self.constant(name), value, to=UNUSED)
        elif register in self.cells:
            self.emit("store_cell", register, value, to=UNUSED)
        else:
            self.emit("move", value, to=register)

    def unbind(self, name: str) -> None:
        if self.register_of(self.mangled(name)) is None:
            raise Unsupported("deletes a global variable")
        self.store(name, self.constant(Mark.UNBOUND))

    def function(self, node: ast.AST, defaults: int, keyword_defaults: int) -> int:
        """The function object of a nested definition."""
        if (code := self.nested.get(node)) is None:  # type: ignore[call-overload]
            raise Unsupported("has several lambdas or generators on one line")
        return self.closure(code, defaults, keyword_defaults)

    def closure(self, code: CodeType, defaults: int, keyword_defaults: int) -> int:
        cells = [self.register_of(name) for name in code.co_freevars]
        known = [cell for cell in cells if cell in self.cells]
        if len(known) != len(cells):
            raise Unsupported("has a scope that is not a function's")
        reads = self.constant(code), GLOBALS, defaults, keyword_defaults, *known
        return self.emit("make_function", *reads)
