"""Expressions as instructions. Each gives the register that holds its value."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from batching.python.syntax import sources
from batching.python.syntax.builder import Builder
from batching.python.syntax.program import (
    GENERATOR,
    RESULT,
    SENT,
    UNUSED,
    Label,
    Mark,
    Pause,
    Unsupported,
)

BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
}
_OPERATORS: dict[type, Callable[..., object]] = {
    **{kind: getattr(operator, f"__{name}__") for kind, name in BINARY.items()},
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_CONVERSIONS: dict[int, Callable[[object], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class Expressions(Builder):
    # Where an exception goes that no `try` or `with` is around.
    outermost: Label

    def assign(self, target: ast.expr, value: int) -> None:
        match target:
            case ast.Name(name):
                self.store(name, value)
            case ast.Attribute(owner, name):
                reads = self.value(owner), self.constant(self.mangled(name)), value
                self.emit("store_attribute", *reads, to=UNUSED)
            case ast.Subscript(owner, key):
                self.emit("store_item", self.value(owner), self.value(key), value, to=UNUSED)
            case ast.Tuple(parts) | ast.List(parts):
                star = next((n for n, x in enumerate(parts) if isinstance(x, ast.Starred)), None)
                values = self.emit("unpack", value, self.constant(len(parts)), self.constant(star))
                for n, part in enumerate(parts):
                    item = self.emit("pick", values, self.constant(n))
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item)

    def value(self, node: ast.expr | None) -> int:
        if node is None:
            return self.constant(None)
        outer, self.node = self.node, node if hasattr(node, "lineno") else self.node
        register = self._value(node)
        self.node = outer
        return register

    def _value(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(value):
                return self.constant(value)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return self.constant(-number)
            case ast.Name(name):
                return self.load(name)
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner), self.mangled(name))
            case ast.Subscript(owner, key):
                return self.emit("load_item", self.value(owner), self.value(key))
            case ast.Slice(start, stop, step):
                return self.emit("make_slice", *map(self.value, (start, stop, step)))
            case ast.BinOp(left, op, right):
                return self.apply(_OPERATORS[type(op)], self.value(left), self.value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return self.emit("negate", self.value(operand))
            case ast.UnaryOp(op, operand):
                return self.apply(_OPERATORS[type(op)], self.value(operand))
            case ast.BoolOp() | ast.Compare():
                return self._short_circuit(node)
            case ast.IfExp(test, body, orelse):
                result, yes, no, after = self.temporary(), Label(), Label(), Label()
                self.test(test, yes, no)
                for label, choice in (yes, body), (no, orelse):
                    self.place(label)
                    self.emit("move", self.value(choice), to=result)
                    self.jump(after)
                self.place(after)
                return result
            case ast.NamedExpr(target, source):
                result = self.emit("move", self.value(source))
                self.assign(target, result)
                return result
            case ast.Call():
                return self._call(node)
            case ast.Tuple(items):
                return self._tuple(items)
            case ast.List(items):
                return self.emit("make_list", self._tuple(items))
            case ast.Set(items) if any(isinstance(x, ast.Starred) for x in items):
                parts = [
                    self.value(x.value) if isinstance(x, ast.Starred) else self._tuple([x])
                    for x in items
                ]
                return self.use(set.union, self.use(set), *parts)
            case ast.Set(items):
                folded = self._folded(node) if len(items) > 2 else None
                return self.use(set, self._tuple(items) if folded is None else folded)
            case ast.Dict(keys, values):
                result = self.emit("make_dict")
                for item, entry in zip(keys, values):
                    if item is None:
                        self.emit("merge", result, self.value(entry), self.constant(False))
                    else:
                        self.emit("store_item", result, self.value(item), self.value(entry))
                return result
            case ast.ListComp() | ast.SetComp() | ast.DictComp():
                return self._comprehension(node)
            case ast.GeneratorExp(_, clauses):
                function = self.function(node, self.constant(None), self.constant(None))
                return self.emit("make_generator", function, self.source_of(clauses[0].iter))
            case ast.Yield(item):
                return self.pause(self.value(item))
            case ast.YieldFrom(items):
                inner = self.emit("iterate", self.value(items))
                self.loop(inner, lambda item, _: self.pause(item, delegates=True))
                return self.emit("returned", inner)
            case ast.Lambda(arguments):
                return self.function(node, *self.defaults(arguments))
            case ast.JoinedStr(parts):
                return self.use("".join, self._tuple(parts))
            case ast.FormattedValue(source, conversion, spec):
                shown = self.value(source)
                if conversion in _CONVERSIONS:
                    shown = self.use(_CONVERSIONS[conversion], shown)
                return self.use(format, shown, self.value(spec or ast.Constant("")))
        raise Unsupported(f"uses the value of `{ast.unparse(node)}`")

    def attribute(self, owner: int, name: str) -> int:
        return self.emit("load_attribute", owner, self.constant(name))

    def pause(self, item: int, delegates: bool = False) -> int:
        """Yield an item. The result is what is sent in."""
        resume = Pause()
        resume.handler, resume.delegates = self.handler, delegates
        resume.is_guarded = self.handler is not self.outermost
        self.emit("suspend", GENERATOR, item, self.constant(resume), to=RESULT)
        self.emit("jump", self.constant(self.end), to=UNUSED, targets=[self.end, resume])
        self.place(resume)
        return self.emit("move", SENT)

    def _folded(self, node: ast.Set) -> int | None:
        """The constant that Python has made of a display, which decides the order of its items."""
        if any(isinstance(x, (ast.Name, ast.Starred)) for x in ast.walk(node)):
            return None
        codes = self.code, *sources.nested_codes(self.code)
        folded = [x for code in codes for x in code.co_consts if type(x) is frozenset]
        try:
            items = sorted(map(repr, ast.literal_eval(node)))
        except (ValueError, TypeError):
            raise Unsupported("has a set of computed constants") from None
        return next((self.constant(x) for x in folded if sorted(map(repr, x)) == items), None)

    def source_of(self, node: ast.expr) -> int:
        """What a loop over this expression reads. Nothing else gets to see that value."""
        if isinstance(node, ast.Set) and (folded := self._folded(node)) is not None:
            return self.emit("iterate", folded)
        if not (isinstance(node, ast.Call) and node.args) or node.keywords:
            return self.emit("iterate", self.value(node))
        if any(isinstance(x, ast.Starred) for x in node.args):
            return self.emit("iterate", self.value(node))
        outer, self.node = self.node, node
        items = self.emit("call_for_loop", *map(self.value, (node.func, *node.args)))
        self.node = outer
        return self.emit("iterate", items)

    def defaults(self, arguments: ast.arguments) -> tuple[int, int]:
        positional = self._tuple(arguments.defaults)
        given = [(x.arg, y) for x, y in zip(arguments.kwonlyargs, arguments.kw_defaults) if y]
        names: list[Any] = [ast.Constant(self.mangled(name)) for name, _ in given]
        return positional, self._value(ast.Dict(names, [value for _, value in given]))

    def test(self, node: ast.expr, if_true: Label, if_false: Label) -> None:
        """Jump by the truth of an expression, whose value nothing else needs."""
        outer, self.node = self.node, node
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                self.test(operand, if_false, if_true)
            case ast.BoolOp(op, [*others, last]):
                for operand in others:
                    undecided = Label()
                    is_and = isinstance(op, ast.And)
                    self.test(operand, *((undecided, if_false) if is_and else (if_true, undecided)))
                    self.place(undecided)
                self.test(last, if_true, if_false)
            case _:
                self.branch(self.value(node), if_true, if_false)
        self.node = outer

    def loop(self, source: int, body: Callable[[int, Label], object]) -> None:
        """Emit `body(item, next)` for each item. It may jump to `next`."""
        head, step, again, done = Label(), Label(), Label(), Label()
        index = self.emit("move", self.constant(0))
        self.place(head)
        item = self.emit("fetch", source, index)
        self.branch(self.emit("identical", item, self.constant(Mark.EXHAUSTED)), done, step)
        self.place(step)
        self.emit("apply", self.constant(operator.add), index, self.constant(1), to=index)
        body(item, again)
        self.place(again)
        self.jump(head)
        self.place(done)

    def clauses(
        self, clauses: list[ast.comprehension], source: int, body: Callable[[], Any]
    ) -> None:
        """The loops of a comprehension. `source` is what the first one reads."""
        clause, *others = clauses
        if clause.is_async:
            raise Unsupported("uses `async for`")

        def each(item: int, again: Label) -> None:
            self.assign(clause.target, item)
            for condition in clause.ifs:
                self.test(condition, passed := Label(), again)
                self.place(passed)
            if others:
                self.clauses(others, self.source_of(others[0].iter), body)
            else:
                body()

        self.loop(source, each)

    def names_bound_by(self, clauses: list[ast.comprehension]) -> set[str]:
        nodes = (node for clause in clauses for node in ast.walk(clause.target))
        names = (x for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))
        return {self.mangled(name.id) for name in names}

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp) -> int:
        source = self.source_of(node.generators[0].iter)
        is_dict = isinstance(node, ast.DictComp)
        result = self.emit("make_dict") if is_dict else self.emit("make_list", self.constant(()))
        self.scopes.append({})
        for name in sorted(self.names_bound_by(node.generators)):
            self.add_variable(name)

        def add() -> None:
            if isinstance(node, ast.DictComp):
                self.emit("store_item", result, self.value(node.key), self.value(node.value))
            else:
                self.emit("append", result, self.value(node.elt), to=UNUSED)

        self.clauses(node.generators, source, add)
        self.scopes.pop()
        return self.use(set, result) if isinstance(node, ast.SetComp) else result

    def _tuple(self, items: list[ast.expr]) -> int:
        if not any(isinstance(item, ast.Starred) for item in items):
            return self.emit("make_tuple", *map(self.value, items))
        parts = [
            self.use(tuple, self.value(item.value))
            if isinstance(item, ast.Starred)
            else self._tuple([item])
            for item in items
        ]
        return self.emit("concatenate", *parts)

    def _call(self, node: ast.Call) -> int:
        function = self.value(node.func)
        if not (node.args or node.keywords) and "__class__" in self.code.co_freevars:
            # `super()` takes its arguments from the frame, under whatever name it is called.
            first = self.program.parameters[:1]
            is_cell = self.constant(bool(first) and first[0] in self.cells)
            return self.emit("call_bare", function, self.scopes[0]["__class__"], is_cell, *first)
        return self.call_with(function, node.args, node.keywords)

    def call_with(self, function: int, args: list[ast.expr], named: list[ast.keyword]) -> int:
        names, values = [x.arg for x in named], [x.value for x in named]
        if None in names or any(isinstance(argument, ast.Starred) for argument in args):
            positional, keywords = self._tuple(args), self.emit("make_dict")
            for name, value in zip(names, values):
                more = value if name is None else ast.Dict([ast.Constant(name)], [value])
                self.emit("merge", keywords, self.value(more), self.constant(True))
            return self.emit("call_spread", function, positional, keywords)
        arguments = [self.value(argument) for argument in (*args, *values)]
        return self.call(function, *arguments, keywords=tuple(filter(None, names)))

    def _short_circuit(self, node: ast.BoolOp | ast.Compare) -> int:
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            return self._compare(node.ops[0], *map(self.value, (node.left, *node.comparators)))
        result, after = self.temporary(), Label()
        operands = node.values if isinstance(node, ast.BoolOp) else node.comparators
        left = self.value(node.left) if isinstance(node, ast.Compare) else UNUSED
        for n, operand in enumerate(operands):
            value = right = self.value(operand)
            if isinstance(node, ast.Compare):
                value, left = self._compare(node.ops[n], left, right), right
            self.emit("move", value, to=result)
            if operand is not operands[-1]:
                undecided = Label()
                is_or = isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or)
                self.branch(result, *((after, undecided) if is_or else (undecided, after)))
                self.place(undecided)
        self.place(after)
        return result

    def _compare(self, op: ast.cmpop, left: int, right: int) -> int:
        if type(op) in _OPERATORS:
            return self.apply(_OPERATORS[type(op)], left, right)
        is_identity = isinstance(op, (ast.Is, ast.IsNot))
        holds = self.emit("identical" if is_identity else "contains", left, right)
        return self.emit("negate", holds) if isinstance(op, (ast.IsNot, ast.NotIn)) else holds
