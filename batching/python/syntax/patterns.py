"""The patterns of `match` as tests."""

import ast
import operator
from typing import Any

from batching.python import protocols
from batching.python.syntax.expressions import Expressions
from batching.python.syntax.program import Label

# By name, the registers with what a pattern has captured. They are bound once all of it fits.
Captures = dict[str, int]


class Patterns(Expressions):
    def pattern(self, node: ast.pattern, subject: int, fails: Label) -> Captures:
        match node:
            case ast.MatchValue(value):
                self._require(self.apply(operator.eq, subject, self.value(value)), fails)
            case ast.MatchSingleton(constant):
                self._require(self.emit("identical", subject, self.constant(constant)), fails)
            case ast.MatchAs(inner, name):
                captures = {} if inner is None else self.pattern(inner, subject, fails)
                return captures if name is None else {**captures, name: subject}
            case ast.MatchStar(name):
                return {} if name is None else {name: subject}
            case ast.MatchOr(choices):
                return self._either(choices, subject, fails)
            case ast.MatchSequence(parts):
                star = next((n for n, x in enumerate(parts) if isinstance(x, ast.MatchStar)), None)
                is_named = any(isinstance(x, ast.MatchStar) and x.name for x in parts)
                shape: Any = map(self.constant, (len(parts), star, is_named))
                return self._each(parts, self.use(protocols.match_sequence, subject, *shape), fails)
            case ast.MatchMapping(keys, parts, rest):
                wanted = self.emit("make_tuple", *map(self.value, keys))
                found = self.use(protocols.match_mapping, subject, wanted, self.constant(rest))
                return self._each([*parts, ast.MatchStar(rest)], found, fails)
            case ast.MatchClass(kind, positional, names, named):
                shape = self.constant(len(positional)), self.constant(tuple(names))
                found = self.use(protocols.match_class, subject, self.value(kind), *shape)
                return self._each([*positional, *named], found, fails)
        return {}

    def _require(self, condition: int, fails: Label) -> None:
        self.branch(condition, holds := Label(), fails)
        self.place(holds)

    def _each(self, parts: list[ast.pattern], found: int, fails: Label) -> Captures:
        """`found` holds a value for each part, or None."""
        self.branch(self.emit("identical", found, self.constant(None)), fails, fits := Label())
        self.place(fits)
        captures: Captures = {}
        for n, part in enumerate(parts):
            captures |= self.pattern(part, self.emit("pick", found, self.constant(n)), fails)
        return captures

    def _either(self, choices: list[ast.pattern], subject: int, fails: Label) -> Captures:
        captures: Captures = {}
        after = Label()
        for choice in choices:
            for name, value in self.pattern(choice, subject, other := Label()).items():
                captures[name] = self.emit("move", value, to=captures.get(name))
            self.jump(after)
            self.place(other)
        self.jump(fails)
        self.place(after)
        return captures
