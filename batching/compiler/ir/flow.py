"""The order of a graph's blocks, its loops and dominators, and the block of each pure value."""

from collections.abc import Iterator
from functools import cached_property

from batching.compiler.ir.graph import Block, Graph, postorder
from batching.compiler.ir.values import Value, expression

# A rough cost in simple operations, where that is not one.
_COSTS = {"div": 5, "sqrt": 7, "floordiv": 30, "mod": 30, "read": 6, "constant": 0, "random": 60}
_SIMPLE = {"add", "sub", "mul", "neg", "abs", "and", "or", "xor", "not", "shl", "shr", "lshr"}
_SIMPLE |= {"lt", "le", "eq", "ne", "min", "max", "select", "cast", "bitcast", "fma", "derive"}
_SIMPLE |= {"floor", "ceil", "trunc", "round", "copysign", "example"}


def cost(value: Value) -> int:
    if value.op in _SIMPLE:
        return 1
    return _COSTS.get(value.op, 25 if value.is_pure and "overflows" not in value.op else 4)


class Loop:
    def __init__(self, blocks: list[Block], parent: "Loop | None") -> None:
        # In order, with those of inner loops.
        self.blocks = blocks
        self.members = set(blocks)
        self.head = blocks[0]
        self.parent = parent
        self.depth: int = 1 if parent is None else parent.depth + 1


class Flow:
    """It holds until the graph changes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.predecessors = graph.predecessors()
        # The blocks of a loop are consecutive, and only an edge to its head goes backward.
        self.order: list[Block] = []
        self.loops: list[Loop] = []
        self.innermost: dict[Block, Loop | None] = {}
        self._arrange(graph.entry, set(self.predecessors), None)
        self.position = {block: n for n, block in enumerate(self.order)}
        self.dominator = self._dominators()

    def _arrange(self, start: Block, members: set[Block], loop: Loop | None) -> None:
        """Bourdoncle's weak topological order: the cycles that remain without `start` are loops."""
        self.order.append(start)
        self.innermost[start] = loop
        rest = members - {start}
        for head in postorder(start, members)[-2::-1]:
            if head not in rest:
                continue
            cycle = self.reaching(head, rest)
            rest -= cycle | {head}
            if not cycle:
                self.order.append(head)
                self.innermost[head] = loop
                continue
            first = len(self.order)
            self.loops.append(inner := Loop([head], loop))
            self._arrange(head, cycle, inner)
            inner.blocks = self.order[first:]
            inner.members = set(inner.blocks)

    def reaching(self, block: Block, within: set[Block]) -> set[Block]:
        """Those of some blocks from which a path through them leads to this one."""
        found, stack = set(), [block]
        while stack:
            for before in self.predecessors[stack.pop()]:
                if before in within and before not in found:
                    found.add(before)
                    stack.append(before)
        return found

    def _dominators(self) -> dict[Block, Block]:
        self.dominator = found = {self.order[0]: self.order[0]}
        is_settled = False
        while not is_settled:
            is_settled = True
            for block in self.order[1:]:
                first, *others = [x for x in self.predecessors[block] if x in found]
                for other in others:
                    first = self.common_dominator(first, other)
                is_settled &= found.get(block) is first
                found[block] = first
        return found

    def common_dominator(self, a: Block, b: Block) -> Block:
        position, dominator = self.position, self.dominator
        while a is not b:
            if position[a] < position[b]:
                a, b = b, a
            a = dominator[a]
        return a

    def dominates(self, a: Block, b: Block) -> bool:
        return self.common_dominator(a, b) is a

    def loops_around(self, block: Block) -> Iterator[Loop]:
        """From the innermost."""
        loop = self.innermost[block]
        while loop is not None:
            yield loop
            loop = loop.parent

    def loops_left(self, source: Block, target: Block) -> list[Loop]:
        return [loop for loop in self.loops_around(source) if target not in loop.members]

    def depth(self, block: Block) -> int:
        loop = self.innermost[block]
        return 0 if loop is None else loop.depth

    @cached_property
    def pure(self) -> list[Value]:
        return expression(x for block in self.order for x in block.operands())

    def defined(self) -> dict[Value, Block]:
        return {x: block for block in self.order for x in (*block.params, *block.effects)}

    @cached_property
    def earliest(self) -> dict[Value, Block]:
        """For each value, the first block in which all that it needs is there."""
        found = self.defined()
        entry, position = self.order[0], self.position.__getitem__
        for value in self.pure:
            found[value] = max([found[x] for x in value.args], key=position, default=entry)
        return found

    @cached_property
    def home(self) -> dict[Value, Block]:
        """Each value is computed in as few loops as it can be, and otherwise as late."""
        found = self.earliest.copy()
        latest: dict[Value, Block] = {}

        def use(value: Value, block: Block) -> None:
            before = latest.get(value, block)
            latest[value] = block if before is block else self.common_dominator(before, block)

        for block in self.order:
            for value in block.operands():
                use(value, block)
        depth = {block: self.depth(block) for block in self.order}
        for value in reversed(self.pure):
            best = block = latest[value]
            while block is not found[value] and depth[best]:
                block = self.dominator[block]
                best = block if depth[block] < depth[best] else best
            found[value] = best
            for operand in value.args:
                use(operand, best)
        return found

    @cached_property
    def bodies(self) -> dict[Block, list[Value]]:
        """The effects of each block and the pure values that are at home in it, in order."""
        pure: dict[Block, list[Value]] = {block: [] for block in self.order}
        for value in self.pure:
            pure[self.home[value]].append(value)
        found, done = {}, set[Value]()
        for block in self.order:
            body: list[Value] = []
            for effect in block.effects:
                needed = expression(effect.args, done)
                done.update(needed)
                body += [*needed, effect]
            found[block] = body + [x for x in pure[block] if x not in done]
            done.update(pure[block])
        return found

    def cost(self, block: Block) -> int:
        return sum(map(cost, self.bodies[block]))
