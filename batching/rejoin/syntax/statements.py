"""Statements as instructions, and so the program of a function."""

import ast
import inspect
import operator
import sys
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from batching.rejoin.syntax import sources
from batching.rejoin.syntax.expressions import BINARY, Expressions
from batching.rejoin.syntax.program import (
    ERROR,
    GENERATOR,
    GLOBALS,
    RESULT,
    UNUSED,
    Label,
    Mark,
    Program,
    Unsupported,
)

# By the id of a code object, since equal code may come from different files.
_programs: dict[int, Program | str] = {}


def program_of(code: CodeType, namespace: dict[str, Any]) -> Program | str:
    """The program of a function's code, or why it has none, as in "has no source"."""
    if (program := _programs.get(id(code))) is None:
        try:
            program = _translate(code, namespace)
        except Unsupported as reason:
            program = str(reason)
        _programs[id(code)] = program
        weakref.finalize(code, _programs.pop, id(code), None)
    return program


def _translate(code: CodeType, namespace: dict[str, Any]) -> Program:
    if (found := sources.find(code, namespace)) is None:
        raise Unsupported("has no source that matches its code")
    module = namespace.get("__name__")
    first = _Statements(code, module, found, frozenset())
    try:
        program = first.build()
    except Unsupported as reason:
        raise Unsupported(f"{reason} ({code.co_filename}:{first.line()})") from None
    bound = {*program.parameters, *program.closure, *first.cells}
    unsure = {name for name, n in program.variables.items() if n in {*program.live(0)} - bound}
    if unsure := unsure | first.deleted:
        program = _Statements(code, module, found, frozenset(unsure)).build()
    return program


class _Loop(NamedTuple):
    on_break: Label
    on_continue: Label


class _Finally(NamedTuple):
    start: Label
    # The register with the label at which to go on, and those labels by the way out.
    onward: int
    ways: dict[type[ast.stmt], Label]


class _Statements(Expressions):
    def build(self) -> Program:
        node, program = self.definition.node, self.program
        self.blocks: list[_Loop | _Finally] = []
        self.deleted: set[str] = set()
        program.is_generator = bool(self.code.co_flags & inspect.CO_GENERATOR)
        if isinstance(node, ast.GeneratorExp):
            self.declare(self.names_bound_by(node.generators))
            self.clauses(
                node.generators, self.load(".0"), lambda: self._yield(self.value(node.elt))
            )
        else:
            body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
            self.declare(self._variables(body))
            self._block(body)
        self._statement(ast.Return(None))
        self.place(self.end)
        self.emit("end", RESULT, ERROR, to=UNUSED)
        program.finish()
        return program

    def _variables(self, body: list[Any]) -> set[str]:
        bound, outside = set(), set()
        for node in _own_nodes(body):
            match node:
                case ast.Name(name, ast.Store() | ast.Del()) | ast.FunctionDef(name):
                    bound.add(name)
                case ast.ExceptHandler(_, str(name)):
                    bound.add(name)
                case ast.alias(name, alias):
                    bound.add(alias or name.partition(".")[0])
                case ast.Global(names):
                    outside.update(names)
        return set(map(self.mangled, bound - outside))

    def _block(self, statements: list[Any]) -> None:
        outer = self.node
        for statement in statements:
            self.node = statement if hasattr(statement, "lineno") else outer
            self.program.statements.add(len(self.program.instructions))
            self._statement(statement)
        self.node = outer

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                pass
            case ast.Expr(ast.Yield(value)):
                self._yield(self.value(value))
            case ast.Expr(ast.YieldFrom(items)):
                self.loop(self.value(items), lambda item, _: self._yield(item))
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
                self.assign(target, self.value(value))
            case ast.Assign(targets, value):
                result = self.emit("move", self.value(value))
                for target in targets:
                    self.assign(target, result)
            case ast.AugAssign():
                self._update(node)
            case ast.Delete(targets):
                for target in targets:
                    self._delete(target)
            case ast.Return(value):
                if value is not None and self.program.is_generator:
                    raise Unsupported("is a generator that returns a value")
                result = self.value(value)
                result = self.constant(Mark.EXHAUSTED) if self.program.is_generator else result
                self.emit("move", result, to=RESULT)
                self._leave(ast.Return)
            case ast.Break() | ast.Continue():
                self._leave(type(node))
            case ast.If(test, body, orelse):
                self.test(test, yes := Label(), no := Label())
                self.place(yes)
                self._block(body)
                self.jump(after := Label())
                self.place(no)
                self._block(orelse)
                self.place(after)
            case ast.While() | ast.For():
                self._repeat(node)
            case ast.Assert(test, message):
                self.test(test, holds := Label(), fails := Label())
                self.place(fails)
                arguments = [] if message is None else [self.value(message)]
                self.emit("throw", self.call(self.constant(AssertionError), *arguments))
                self.place(holds)
            case ast.Raise(None, None) if self.caught:
                self.emit("throw", self.caught[-1], to=UNUSED)
            case ast.Raise(ast.expr() as error, None):
                self.emit("throw", self.value(error), to=UNUSED)
            case ast.Raise(ast.expr() as error, cause):
                self.emit("raise_from", self.value(error), self.value(cause), to=UNUSED)
            case ast.Try():
                self._try(node)
            case ast.With(items, body):
                self._with(items, body)
            case ast.FunctionDef(name, arguments, _, decorators):
                wrappers = [self.value(decorator) for decorator in decorators]
                result = self.function(node, *self.defaults(arguments))
                self._annotate(result, node)
                for wrapper in reversed(wrappers):
                    result = self.call(wrapper, result)
                self.store(name, result)
            case ast.Import(names):
                for alias in names:
                    result = self._import(alias.name, (), 0)
                    for part in alias.name.split(".")[1:] if alias.asname else ():
                        result = self.attribute(result, part)
                    self.store(alias.asname or alias.name.partition(".")[0], result)
            case ast.ImportFrom(module, names, level):
                result = self._import(module or "", tuple(alias.name for alias in names), level)
                for alias in names:
                    reads = result, self.constant(alias.name)
                    self.store(alias.asname or alias.name, self.emit("load_import", *reads))
            case ast.ClassDef():
                raise Unsupported("defines a class")
            case _:
                raise Unsupported(f"uses `{ast.unparse(node).split()[0]}` in this way")

    def _annotate(self, function: int, node: ast.FunctionDef) -> None:
        given = {x.arg: x.annotation for x in ast.walk(node.args) if isinstance(x, ast.arg)}
        hints = {name: x for name, x in {**given, "return": node.returns}.items() if x is not None}
        # From Python 3.14 on, a hint may name what does not exist yet.
        if self.source.flags or sys.version_info >= (3, 14):
            hints = {name: ast.Constant(ast.unparse(x)) for name, x in hints.items()}
        if hints:
            made = self._value(ast.Dict([*map(ast.Constant, hints)], [*hints.values()]))
            self.emit(
                "store_attribute", function, self.constant("__annotations__"), made, to=UNUSED
            )

    def _import(self, module: str, names: tuple[str, ...], level: int) -> int:
        options = map(self.constant, (None, names, level))
        return self.apply(__import__, self.constant(module), GLOBALS, *options)

    def _yield(self, value: int) -> None:
        if self.handler is not self.end:
            raise Unsupported("yields inside `try` or `with`")
        self.emit("suspend", GENERATOR, value, self.constant(resume := Label()), to=RESULT)
        self.emit("jump", self.constant(self.end), to=UNUSED, targets=[self.end, resume])
        self.place(resume)

    def _update(self, node: ast.AugAssign) -> None:
        method = self.constant(getattr(operator, f"__i{BINARY[type(node.op)]}__"))
        if isinstance(target := node.target, ast.Name):
            old = self.load(target.id)
            return self.store(target.id, self.emit("update", method, old, self.value(node.value)))
        owner = self.value(target.value)
        if isinstance(target, ast.Attribute):
            kind, key = "attribute", self.constant(self.mangled(target.attr))
        else:
            kind, key = "item", self.value(target.slice)
        old = self.emit(f"load_{kind}", owner, key)
        new = self.emit("update", method, old, self.value(node.value))
        self.emit(f"store_{kind}", owner, key, new, to=UNUSED)

    def _delete(self, target: ast.expr) -> None:
        match target:
            case ast.Name(name):
                self.load(name)
                self.deleted.add(self.mangled(name))
                self.unbind(name)
            case ast.Attribute(owner, name):
                reads = self.value(owner), self.constant(self.mangled(name))
                self.call(self.constant(delattr), *reads)
            case ast.Subscript(owner, key):
                self.call(self.constant(operator.delitem), self.value(owner), self.value(key))
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._delete(part)

    def _repeat(self, node: ast.While | ast.For) -> None:
        after = Label()

        def body(item: int, again: Label) -> None:
            if isinstance(node, ast.For):
                self.assign(node.target, item)
            self.blocks.append(_Loop(after, again))
            self._block(node.body)
            self.blocks.pop()

        if isinstance(node, ast.For):
            self.loop(self.value(node.iter), body)
        else:
            self.place(head := Label())
            self.test(node.test, step := Label(), done := Label())
            self.place(step)
            body(UNUSED, again := Label())
            self.place(again)
            self.jump(head)
            self.place(done)
        self._block(node.orelse)
        self.place(after)

    def _leave(self, way: type[ast.stmt]) -> None:
        """Jump for a `return`, `break` or `continue`, by way of any `finally` that it meets."""
        for block in reversed(self.blocks):
            if isinstance(block, _Finally):
                onward = block.ways.setdefault(way, Label())
                self.emit("move", self.constant(onward), to=block.onward)
                return self.jump(block.start)
            if way is not ast.Return:
                return self.jump(block.on_break if way is ast.Break else block.on_continue)
        self.jump(self.end)

    def _take_error(self, to: int) -> None:
        self.emit("move", ERROR, to=to)
        self.emit("move", self.constant(None), to=ERROR)

    def _try(self, node: ast.Try) -> None:
        if not node.finalbody:
            return self._catch(node)
        block, failed, after = _Finally(Label(), self.temporary(), {}), Label(), Label()
        error = self.emit("move", self.constant(None))
        outer, self.handler = self.handler, failed
        self.blocks.append(block)
        self._catch(node)
        self.blocks.pop()
        self.handler = outer
        self.emit("move", self.constant(after), to=block.onward)
        self.jump(block.start)
        self.place(failed)
        self._take_error(error)
        self.emit("move", self.constant(again := Label()), to=block.onward)
        self.place(block.start)
        self._block(node.finalbody)
        self.emit("jump", block.onward, to=UNUSED, targets=[after, again, *block.ways.values()])
        for way, label in block.ways.items():
            self.place(label)
            self._leave(way)
        self.place(again)
        self.emit("throw", error, to=UNUSED)
        self.place(after)

    def _catch(self, node: ast.Try) -> None:
        if not node.handlers:
            return self._block(node.body)
        failed, after, error = Label(), Label(), self.temporary()
        outer, self.handler = self.handler, failed
        self._block(node.body)
        self.handler = outer
        self._block(node.orelse)
        self.jump(after)
        self.place(failed)
        self._take_error(error)
        self.caught.append(error)
        for clause in node.handlers:
            kinds = self.constant(BaseException) if clause.type is None else self.value(clause.type)
            self.branch(self.apply(isinstance, error, kinds), fits := Label(), other := Label())
            self.place(fits)
            if clause.name:
                self.store(clause.name, error)
            self._block(clause.body)
            if clause.name:
                self.deleted.add(self.mangled(clause.name))
                self.unbind(clause.name)
            self.jump(after)
            self.place(other)
        self.emit("throw", self.caught.pop(), to=UNUSED)
        self.place(after)

    def _with(self, items: list[ast.withitem], body: list[ast.stmt]) -> None:
        """The block ends at `failed`. One whose exception is suppressed goes on just after that."""
        if not items:
            return self._block(body)
        failed, after = Label(), Label()
        entered = self.emit("with", self.value(items[0].context_expr), targets=[failed])
        outer, self.handler = self.handler, failed
        if items[0].optional_vars is not None:
            self.assign(items[0].optional_vars, entered)
        self._with(items[1:], body)
        self.jump(after)
        self.handler = outer
        self.place(failed)
        self.emit("throw", ERROR, to=UNUSED)
        self.place(after)


def _own_nodes(nodes: list[Any]) -> Iterator[ast.AST]:
    """These nodes and all below them, but for those that bind names in an inner scope."""
    for node in nodes:
        yield node
        match node:
            case ast.FunctionDef(_, arguments, _, decorators):
                yield from _own_nodes([arguments, *decorators])
            case ast.Lambda(arguments):
                yield from _own_nodes([arguments])
            case ast.comprehension(_, items, conditions):
                yield from _own_nodes([items, *conditions])
            case _:
                yield from _own_nodes(list(ast.iter_child_nodes(node)))
