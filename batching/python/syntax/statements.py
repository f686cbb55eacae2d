"""Statements as instructions, and so the program of a function."""

import ast
import builtins
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

from batching.core.internals import callers
from batching.python.syntax import sources
from batching.python.syntax.blocks import Blocks, Loop
from batching.python.syntax.expressions import BINARY
from batching.python.syntax.patterns import Patterns
from batching.python.syntax.program import (
    ERROR,
    GENERATOR,
    GLOBALS,
    RESULT,
    UNUSED,
    Label,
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
    if callers.enters_compiler(code):
        raise Unsupported("belongs to torch.compile")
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


class _Statements(Blocks, Patterns):
    def build(self) -> Program:
        node, program = self.definition.node, self.program
        self.blocks, self.deleted = [], set()
        program.is_generator = bool(self.code.co_flags & inspect.CO_GENERATOR)
        if self.code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise Unsupported("is asynchronous")
        self.outermost = self.handler = Label() if program.is_generator else self.end
        program.start.position, program.start.handler = 0, self.outermost
        if isinstance(node, ast.GeneratorExp):
            self.declare(self.names_bound_by(node.generators))
            self.clauses(node.generators, self.load(".0"), lambda: self.pause(self.value(node.elt)))
        else:
            body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
            self.declare(self._variables(body))
            self.block(body)
        self._statement(ast.Return(None))
        if program.is_generator:
            self.place(self.outermost)
            self.handler = self.end
            self.emit("abort", GENERATOR, ERROR, to=ERROR)
        self.place(self.end)
        self.emit("end", RESULT, ERROR, to=UNUSED)
        program.finish()
        return program

    def _variables(self, body: list[Any]) -> set[str]:
        bound, outside = set(), set()
        for node in _own_nodes(body):
            match node:
                case (
                    ast.Name(name, ast.Store() | ast.Del())
                    | ast.FunctionDef(name)
                    | ast.ClassDef(name)
                ):
                    bound.add(name)
                case ast.ExceptHandler(_, str(name)) | ast.MatchMapping(_, _, str(name)):
                    bound.add(name)
                case ast.MatchAs(_, str(name)) | ast.MatchStar(str(name)):
                    bound.add(name)
                case ast.alias(name, alias):
                    bound.add(alias or name.partition(".")[0])
                case ast.Global(names):
                    outside.update(names)
        return set(map(self.mangled, bound - outside))

    def block(self, statements: list[Any]) -> None:
        outer = self.node
        for statement in statements:
            self.node = statement if hasattr(statement, "lineno") else outer
            self.program.statements.add(len(self.program.instructions))
            self._statement(statement)
        self.node = outer

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Global() | ast.Nonlocal() | ast.AnnAssign(_, _, None, 1):
                pass
            case ast.AnnAssign(ast.Attribute(owner), _, None):
                self.value(owner)
            case ast.AnnAssign(value=None):
                raise Unsupported("annotates an item without a value")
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
                self.leave(ast.Return, self.value(value))
            case ast.Break() | ast.Continue():
                self.leave(type(node))
            case ast.If(test, body, orelse):
                self.test(test, yes := Label(), no := Label())
                self.place(yes)
                self.block(body)
                self.jump(after := Label())
                self.place(no)
                self.block(orelse)
                self.place(after)
            case ast.While() | ast.For():
                self._repeat(node)
            case ast.Assert() if not __debug__:
                pass
            case ast.Assert(test, message):
                self.test(test, holds := Label(), fails := Label())
                self.place(fails)
                arguments = [] if message is None else [self.value(message)]
                self.emit("throw", self.use(AssertionError, *arguments))
                self.place(holds)
            case ast.Raise(error, cause):
                given = [self.value(x) for x in (error, cause) if x is not None]
                self.emit("throw", *[self.emit("instantiate", x) for x in given], to=UNUSED)
            case ast.Try():
                self.attempt(node)
            case ast.With(items, body):
                self.manage(items, body)
            case ast.Match():
                self._match(node)
            case ast.FunctionDef():
                self._define(node)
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
                self._define_class(node)
            case _:
                raise Unsupported(f"uses `{ast.unparse(node).split()[0]}` in this way")

    def _define(self, node: ast.FunctionDef) -> None:
        if getattr(node, "type_params", None):
            raise Unsupported("defines a function with type parameters")
        wrappers = [self.value(decorator) for decorator in node.decorator_list]
        result = self.function(node, *self.defaults(node.args))
        self._annotate(result, node)
        for wrapper in reversed(wrappers):
            result = self.call(wrapper, result)
        self.store(node.name, result)

    def _define_class(self, node: ast.ClassDef) -> None:
        """Python itself runs the body."""
        line = min([node.lineno, *(x.lineno for x in node.decorator_list)])
        found = [x for x in self.bodies if (x.co_name, x.co_firstlineno) == (node.name, line)]
        if len(found) != 1 or getattr(node, "type_params", None):
            raise Unsupported("defines a class in this way")
        wrappers = [self.value(decorator) for decorator in node.decorator_list]
        body = self.closure(found[0], *[self.constant(None)] * 2)
        build = self.use(functools.partial, self.constant(builtins.__build_class__), body)
        result = self.call_with(build, [ast.Constant(node.name), *node.bases], node.keywords)
        for wrapper in reversed(wrappers):
            result = self.call(wrapper, result)
        self.store(node.name, result)

    def _annotate(self, function: int, node: ast.FunctionDef) -> None:
        given = node.args
        slots = *given.args, *given.posonlyargs, given.vararg, *given.kwonlyargs, given.kwarg
        hints = {self.mangled(x.arg): x.annotation for x in slots if x and x.annotation}
        hints |= {"return": node.returns} if node.returns else {}
        if not hints:
            return
        if sys.version_info >= (3, 14):
            lines = {x.lineno for x in (node, *node.decorator_list)}
            if len(found := [x for x in self.annotators if x.co_firstlineno in lines]) != 1:
                raise Unsupported("has annotations that cannot be told apart")
            name, made = "__annotate__", self.closure(found[0], *[self.constant(None)] * 2)
        else:
            if self.source.flags:
                hints = {name: ast.Constant(ast.unparse(x)) for name, x in hints.items()}
            name = "__annotations__"
            made = self.value(ast.Dict([*map(ast.Constant, hints)], [*hints.values()]))
        self.emit("store_attribute", function, self.constant(name), made, to=UNUSED)

    def _import(self, module: str, names: tuple[str, ...], level: int) -> int:
        return self.emit("import_module", GLOBALS, *map(self.constant, (module, names, level)))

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
                self.use(delattr, *reads)
            case ast.Subscript(owner, key):
                self.use(operator.delitem, self.value(owner), self.value(key))
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._delete(part)

    def _match(self, node: ast.Match) -> None:
        subject, after = self.emit("move", self.value(node.subject)), Label()
        for case in node.cases:
            for name, value in self.pattern(case.pattern, subject, other := Label()).items():
                self.store(name, value)
            if case.guard is not None:
                self.test(case.guard, passed := Label(), other)
                self.place(passed)
            self.block(case.body)
            self.jump(after)
            self.place(other)
        self.place(after)

    def _repeat(self, node: ast.While | ast.For) -> None:
        after = Label()

        def body(item: int, again: Label) -> None:
            if isinstance(node, ast.For):
                self.assign(node.target, item)
            self.blocks.append(Loop(after, again))
            self.block(node.body)
            self.blocks.pop()

        if isinstance(node, ast.For):
            self.loop(self.source_of(node.iter), body)
        else:
            self.place(head := Label())
            self.test(node.test, step := Label(), done := Label())
            self.place(step)
            body(UNUSED, again := Label())
            self.place(again)
            self.jump(head)
            self.place(done)
        self.block(node.orelse)
        self.place(after)


def _own_nodes(nodes: list[Any]) -> Iterator[ast.AST]:
    """These nodes and all below them, but for those that bind names in an inner scope."""
    for node in nodes:
        yield node
        match node:
            case ast.FunctionDef(_, arguments, _, decorators):
                yield from _own_nodes([arguments, *decorators])
            case ast.ClassDef(_, bases, keywords, _, decorators):
                yield from _own_nodes([*bases, *keywords, *decorators])
            case ast.Lambda(arguments):
                yield from _own_nodes([arguments])
            case ast.comprehension(_, items, conditions):
                yield from _own_nodes([items, *conditions])
            case _:
                yield from _own_nodes(list(ast.iter_child_nodes(node)))
