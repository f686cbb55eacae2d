"""Which values lie on a path from the sources of a derivative to its seeds."""

from collections import defaultdict
from collections.abc import Container, Iterable

from batching.compiler.ir import slopes
from batching.compiler.ir.graph import Block, Buffer, Cut
from batching.compiler.ir.values import Value, expression

# A buffer stands for all that it ever holds, and a cut for all its marks.
Node = Value | Buffer | Cut


class Dependence:
    """The ways by which a gradient can flow through some blocks."""

    def __init__(self, blocks: list[Block]) -> None:
        self.sources: dict[Node, list[Node]] = defaultdict(list)
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for value in expression(x for block in blocks for x in block.operands()):
            if value.type.is_float:
                self._link(value, [value.detail] if value.op == "read" else slopes.sources(value))
        for block in blocks:
            for effect in block.effects:
                self._follow(effect)
            if block.exit.kind == "jump":
                self._pass(block.exit.targets[0], block.exit.args)

    def _link(self, user: Value | Buffer, sources: Iterable[Node]) -> None:
        for source in sources if user.type.is_float else ():
            self.sources[user].append(source)
            self.users[source].append(user)

    def _pass(self, target: Block, args: tuple[Value, ...]) -> None:
        for param, value in zip(target.params, args):
            self._link(param, [value])

    def _follow(self, effect: Value) -> None:
        if effect.op == "load":
            self._link(effect, [effect.detail])
        elif effect.op == "mark":
            self._link(effect, [effect.args[1], effect.detail])
        elif effect.op in ("store", "accumulate"):
            self._link(effect.detail, [effect.args[1]])
        elif effect.op == "record":
            self._pass(effect.detail[1], effect.args)

    def downstream(self, nodes: Iterable[Node], barred: Container[Node] = ()) -> set[Node]:
        return _closure(nodes, self.users, barred)

    def upstream(self, nodes: Iterable[Node]) -> set[Node]:
        return _closure(nodes, self.sources, ())


def _closure(
    nodes: Iterable[Node], edges: dict[Node, list[Node]], barred: Container[Node]
) -> set[Node]:
    found, stack = set(), list(nodes)
    while stack:
        if (node := stack.pop()) not in found and node not in barred:
            found.add(node)
            stack += edges.get(node, ())
    return found
