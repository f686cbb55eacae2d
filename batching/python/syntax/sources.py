"""The syntax tree of a code object, if its source still compiles to that very code."""

import __future__

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

FunctionNode = ast.FunctionDef | ast.Lambda | ast.GeneratorExp

_NAMES = {ast.Lambda: "<lambda>", ast.GeneratorExp: "<genexpr>"}
# pytest compiles a test module with its asserts rewritten, and leaves the rewriter in this global.
_ASSERT_REWRITER = "@pytest_ar"


class Definition(NamedTuple):
    node: FunctionNode
    # The innermost class around it, which gives private names their prefix.
    owner: str
    # The statement of the module that holds it.
    statement: ast.stmt


class Source:
    """One version of a file, or of a notebook cell."""

    def __init__(self, file: str, text: str, flags: int, rewriter: Any) -> None:
        self.file = file
        self.flags = flags
        self.tree = ast.parse(text)
        if rewriter is not None:
            rewriter.rewrite_asserts(self.tree, text.encode())
        self.definitions: dict[int, list[Definition]] = {}
        for statement in self.tree.body:
            self._collect(statement, statement)
        self.compiled: dict[ast.stmt | None, set[CodeType]] = {}

    def _collect(self, top: ast.AST, statement: ast.stmt) -> None:
        pending = [(top, "")]
        while pending:
            node, owner = pending.pop()
            if isinstance(node, FunctionNode):
                line = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
                found = Definition(node, owner, statement)
                self.definitions.setdefault(line, []).append(found)
            owner = node.name if isinstance(node, ast.ClassDef) else owner
            pending += [(child, owner) for child in ast.iter_child_nodes(node)]

    def locate(self, code: CodeType) -> Definition | None:
        on_line = self.definitions.get(code.co_firstlineno, [])
        found = [each for each in on_line if _name(each.node) == code.co_name]
        if not found and not code.co_name.startswith("<"):
            # A decorator may have renamed the code, for the sake of tracebacks.
            found = [each for each in on_line if isinstance(each.node, ast.FunctionDef)]
        if len(found) > 1 and hasattr(code, "co_positions"):
            # Of those on one line, it is the innermost that holds all of the code's columns.
            fitting = [each for each in found if _holds(each.node, code)]
            found = sorted(fitting, key=lambda each: each.node.col_offset)[-1:]
        return found[0] if len(found) == 1 else None

    def gives(self, code: CodeType, definition: Definition) -> bool:
        """A file is compiled whole, and a notebook cell one statement at a time."""
        code = code.replace(co_name=_name(definition.node))
        return code in self._codes(None) or code in self._codes(definition.statement)

    def _codes(self, statement: ast.stmt | None) -> set[CodeType]:
        if statement not in self.compiled:
            tree = self.tree if statement is None else ast.Module([statement], [])
            flags = self.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            top = compile(tree, self.file, "exec", flags, dont_inherit=True)
            self.compiled[statement] = set(nested_codes(top))
        return self.compiled[statement]


_source = functools.lru_cache(32)(Source)


def find(code: CodeType, namespace: dict[str, Any]) -> tuple[Source, Definition] | None:
    is_frozen = code.co_filename.startswith("<frozen ")
    file = namespace.get("__file__", "") if is_frozen else code.co_filename
    text = "".join(linecache.getlines(file, namespace))
    flags = code.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave them when it compiled the file
        try:
            source = _source(code.co_filename, text, flags, namespace.get(_ASSERT_REWRITER))
            definition = source.locate(code)
            return (source, definition) if definition and source.gives(code, definition) else None
        except (SyntaxError, ValueError):
            return None


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_codes(constant)


def _name(node: FunctionNode) -> str:
    return node.name if isinstance(node, ast.FunctionDef) else _NAMES[type(node)]


def _holds(node: FunctionNode, code: Any) -> bool:
    span = node.body if isinstance(node, ast.Lambda) else node
    start, end = (span.lineno, span.col_offset), (span.end_lineno, span.end_col_offset)
    return all(
        start <= (line, column) and (last_line, last_column) <= end
        for line, last_line, column, last_column in code.co_positions()
        if column or last_column
    )
