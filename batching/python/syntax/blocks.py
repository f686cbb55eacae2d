"""`try` and `with` as jumps, and the ways out of them."""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

from batching.python import protocols
from batching.python.syntax.expressions import Expressions
from batching.python.syntax.program import ERROR, GENERATOR, RESULT, UNUSED, Label


class Loop(NamedTuple):
    on_break: Label
    on_continue: Label


class _Cleanup(NamedTuple):
    start: Label
    # The register with the label at which to go on, and those labels by the way out.
    onward: int
    ways: dict[type[ast.stmt], Label]
    # The register with the value that is being returned.
    value: int


class Blocks(Expressions):
    blocks: list[Loop | _Cleanup]
    # The variables that may lose their value.
    deleted: set[str]

    def block(self, statements: list[Any]) -> None:
        raise NotImplementedError

    def leave(self, way: type[ast.stmt], value: int = UNUSED) -> None:
        """Jump for a `return`, `break` or `continue`, by way of any clean-up that it meets."""
        for block in reversed(self.blocks):
            if isinstance(block, _Cleanup):
                onward = block.ways.setdefault(way, Label())
                if way is ast.Return:
                    self.emit("move", value, to=block.value)
                self.emit("move", self.constant(onward), to=block.onward)
                return self.jump(block.start)
            if way is not ast.Return:
                return self.jump(block.on_break if way is ast.Break else block.on_continue)
        if self.program.is_generator:
            self.emit("finish", GENERATOR, value, to=RESULT)
        else:
            self.emit("move", value, to=RESULT)
        self.jump(self.end)

    def attempt(self, node: ast.Try) -> None:
        if not node.finalbody:
            return self._catch(node)
        self._finally(lambda: self._catch(node), lambda *_: self.block(node.finalbody))

    def manage(self, items: list[ast.withitem], body: list[ast.stmt]) -> None:
        if not items:
            return self.block(body)
        item, manager = items[0], self.value(items[0].context_expr)
        methods = self.use(protocols.methods_of_manager, manager)
        enter, leave = (self.emit("pick", methods, self.constant(n)) for n in (0, 1))
        entered = self.call(enter)

        def inside() -> None:
            if item.optional_vars is not None:
                self.assign(item.optional_vars, entered)
            self.manage(items[1:], body)

        def close(error: int, after: Label) -> None:
            self.branch(self.use(protocols.leave_manager, leave, error), after, goes_on := Label())
            self.place(goes_on)

        self._finally(inside, close)

    def _take_error(self, to: int) -> None:
        self.emit("move", ERROR, to=to)
        self.emit("move", self.constant(None), to=ERROR)

    def _finally(self, body: Callable[[], None], clean: Callable[[int, Label], None]) -> None:
        """`clean` gets the register with the exception or None, and the label after it all."""
        block = _Cleanup(Label(), self.temporary(), {}, self.emit("move", self.constant(None)))
        failed, after, error = Label(), Label(), self.emit("move", self.constant(None))
        handled = self.emit("move", self.caught[-1] if self.caught else error)
        outer, self.handler = self.handler, failed
        self.blocks.append(block)
        body()
        self.blocks.pop()
        self.handler = outer
        self.emit("move", self.constant(after), to=block.onward)
        self.jump(block.start)
        self.place(failed)
        self._take_error(error)
        self.emit("move", error, to=handled)
        self.emit("move", self.constant(again := Label()), to=block.onward)
        self.place(block.start)
        self.caught.append(handled)
        clean(error, after)
        self.caught.pop()
        self.emit("jump", block.onward, to=UNUSED, targets=[after, again, *block.ways.values()])
        for way, label in block.ways.items():
            self.place(label)
            self.leave(way, block.value)
        self.place(again)
        self.emit("rethrow", error, to=UNUSED)
        self.place(after)

    def _catch(self, node: ast.Try) -> None:
        if not node.handlers:
            return self.block(node.body)
        failed, after, error = Label(), Label(), self.temporary()
        outer, self.handler = self.handler, failed
        self.block(node.body)
        self.handler = outer
        self.block(node.orelse)
        self.jump(after)
        self.place(failed)
        self._take_error(error)
        self.caught.append(error)
        for clause in node.handlers:
            kinds = self.constant(BaseException) if clause.type is None else self.value(clause.type)
            self.branch(self.emit("catches", error, kinds), fits := Label(), other := Label())
            self.place(fits)
            self._handle(clause, error)
            self.jump(after)
            self.place(other)
        self.emit("rethrow", self.caught.pop(), to=UNUSED)
        self.place(after)

    def _handle(self, clause: ast.ExceptHandler, error: int) -> None:
        if (name := clause.name) is None:
            return self.block(clause.body)
        self.store(name, error)
        self.deleted.add(self.mangled(name))
        self._finally(lambda: self.block(clause.body), lambda *_: self.unbind(name))
