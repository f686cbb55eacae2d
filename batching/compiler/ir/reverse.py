"""Reverse-mode derivatives.

On its way forward each block records the values that its derivative reads. The way back runs the
derivatives of the blocks in the order in which the tape gives up their records. Gradients that
cross from one block to another wait in scratch memory.

A gradient of zero that enters a block counts as absent, so an infinite slope of a value that the
example has not used gives no NaN.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from batching.compiler.ir import simplify, slopes
from batching.compiler.ir.activity import Dependence, Node
from batching.compiler.ir.flow import Flow, cost
from batching.compiler.ir.graph import (
    Block,
    Buffer,
    Builder,
    Cut,
    Derivative,
    Exit,
    Graph,
    Space,
    Tape,
    Unsupported,
)
from batching.compiler.ir.values import TRUE, WHERE, Type, Value, constant, select

# From this cost on, a value is read from the tape and not computed again.
_DEAR = 20
_LINEAR = "add", "sub", "neg", "cast", "select"


class _Gradient(NamedTuple):
    value: Value
    # It is there if any of these holds. Otherwise the value is zero if it is clean, or anything.
    conditions: tuple[Value, ...]
    is_clean: bool = True

    @property
    def is_there(self) -> Value:
        return functools.reduce(operator.or_, self.conditions)

    @property
    def clean(self) -> Value:
        return self.value if self.is_clean else select(self.is_there, self.value, 0.0)


def _entering(value: Value) -> _Gradient:
    return _Gradient(value, (value.ne(0),))


def _total(parts: list[_Gradient]) -> _Gradient:
    conditions = tuple(dict.fromkeys(x for part in parts for x in part.conditions))
    conditions = (TRUE,) if TRUE in conditions else conditions
    whole = [set(part.conditions) == set(conditions) for part in parts]
    terms = [part.value if is_whole else part.clean for part, is_whole in zip(parts, whole)]
    is_clean = all(part.is_clean or not is_whole for part, is_whole in zip(parts, whole))
    return _Gradient(functools.reduce(operator.add, terms), conditions, is_clean)


def differentiate(graph: Graph) -> None:
    """Put its derivative in the place of each "differentiate", inner ones first."""
    while ends := [x for x in Flow(graph).order if x.exit.kind == "differentiate"]:
        _Reverse(graph, ends[0]).build()
        simplify.merge_blocks(graph)


def _split_at_cuts(graph: Graph, end: Block) -> tuple[Block, Block]:
    """The block that starts with the first of the cuts, and the one that now has the exit."""
    sources = end.exit.detail.sources
    for block in Flow(graph).order if all(isinstance(x, Cut) for x in sources) else ():
        for n, effect in enumerate(block.effects):
            if effect.op == "open" and effect.detail in sources:
                start = Block(note=block.note)
                start.effects, start.exit = block.effects[n:], block.exit
                block.effects, block.exit = block.effects[:n], Exit("jump", (), (start,))
                return start, start if block is end else end
    return graph.entry, end


class _Reverse:
    def __init__(self, graph: Graph, end: Block) -> None:
        self.derivative: Derivative = end.exit.detail
        self.start, self.end = start, end = _split_at_cuts(graph, end)
        self.flow = flow = Flow(graph)
        others = set(flow.order) - {start}
        within = {start} if start is end else {start, end, *flow.reaching(end, others)}
        self.region = [block for block in flow.order if block in within]
        if not flow.dominates(start, end) or (
            start is not end and end in flow.reaching(end, others)
        ):
            raise Unsupported("a loop takes derivatives with respect to a tensor from before it")
        seeds = [x for block in self.region for x in block.effects if self._is_seed(x)]
        dependence = Dependence(self.region)
        useful = dependence.upstream(seed.args[0] for seed in seeds)
        self.active: set[Node] = useful & dependence.downstream(self.derivative.sources)
        self._check_cuts(graph, [seed.args[0] for seed in seeds])
        taped = [
            x for block in self.region if block.exit.kind == "unwind" for x in block.exit.targets
        ]
        if any(x in self.active for block in taped for x in block.params):
            raise Unsupported("a derivative is taken of one that goes through a branch")
        # The places in memory for the gradients of values, and of what scratch buffers hold.
        self.cells: dict[Value, int] = {}
        self.tables: dict[Type, Buffer] = {}
        self.shadows: dict[Buffer, Buffer] = {}

    def _is_seed(self, effect: Value) -> bool:
        return effect.op == "seed" and effect.detail is self.derivative

    def _check_cuts(self, graph: Graph, seeded: list[Value]) -> None:
        """No use of the same tensor from before an update or a join may be left out."""
        cuts = [x for x in self.derivative.sources if isinstance(x, Cut)]
        earlier, stack = set(), [x for cut in cuts for x in cut.earlier]
        while stack:
            if (cut := stack.pop()) not in earlier:
                earlier.add(cut)
                stack += cut.earlier
        if earlier := earlier - set(cuts):
            marks = {x for x in graph.effects() if x.op == "mark" and x.detail in cuts}
            if Dependence(graph.blocks()).downstream(earlier, marks).intersection(seeded):
                raise Unsupported("a tensor changes between its use and the derivative")

    def build(self) -> None:
        start, end, tape = self.start, self.end, Tape()
        # A block's derivative needs those of the blocks that use its values.
        backward = {block: self._reverse(block) for block in reversed(self.region)}
        after, builder = end.exit.targets[0], Builder(end)
        for block in self.region:
            block.effects = [x for x in block.effects if not self._is_seed(x)]
        results = [x for x in self.derivative.sources.values() if x.space is not Space.SUM]
        for buffer in *self.tables.values(), *self.shadows.values(), *results:
            builder.clear(buffer)
        builder.block.effects += backward.pop(end).effects
        first = backward.pop(start, Block())
        if taped := {block: back for block, back in backward.items() if back.effects}:
            Builder(start).effect("begin", detail=tape)
            builder.effect("rewind", detail=tape)
            builder.jump(turn := Block(note="the way back"))
            turn.exit = Exit("unwind", (), (first, *taped.values()), tape)
            for block, back in taped.items():
                self._record(block, back, tape)
                back.exit = Exit("jump", (), (turn,))
        else:
            builder.jump(first)
        first.exit = Exit("jump", (), (after,))

    def _record(self, block: Block, back: Block, tape: Tape) -> None:
        """Give a block's derivative, as parameters, the values that are gone when it runs."""
        flow, recorded, seen = self.flow, [], set(back.effects)
        stack = list(back.operands())
        while stack:
            if (value := stack.pop()) in seen:
                continue
            seen.add(value)
            if (source := flow.earliest.get(value)) is None:
                stack += value.args
            elif flow.dominates(source, self.end) and not flow.loops_left(source, self.end):
                continue
            elif value.is_pure and flow.home[value] is block and cost(value) < _DEAR:
                stack += value.args
            else:
                recorded.append(value)
        back.params = Block([x.type for x in recorded]).params
        back.rewrite(dict(zip(recorded, back.params)))
        Builder(block).effect("record", *recorded, detail=(tape, back))

    def _cell(self, value: Value) -> tuple[Buffer, int]:
        table = self.tables.setdefault(value.type, Buffer(Space.SCRATCH, value.type, 0))
        if value not in self.cells:
            self.cells[value] = table.size
            table.size += 1
        return table, self.cells[value]

    def _shadow(self, buffer: Buffer) -> Buffer:
        return self.shadows.setdefault(buffer, Buffer(Space.SCRATCH, buffer.type, buffer.size))

    def _reverse(self, block: Block) -> Block:
        builder, active = Builder(Block(note=block.note)), self.active
        parts: dict[Value, list[_Gradient]] = defaultdict(list)

        def take(buffer: Buffer, position: Value | int) -> _Gradient:
            value = builder.load(buffer, position)
            builder.store(buffer, position, constant(0, buffer.type))
            return _entering(value)

        if block.exit.kind == "jump" and block is not self.end:
            for param, value in zip(block.exit.targets[0].params, block.exit.args):
                if param in active:
                    parts[value].append(take(*self._cell(param)))
        for value in reversed(self.flow.bodies[block]):
            if self._is_seed(value):
                parts[value.args[0]].append(_entering(value.args[1]))
            elif value.op == "store" and value.detail in active:
                parts[value.args[1]].append(take(self._shadow(value.detail), value.args[0]))
            elif value.op == "accumulate" and value.detail in active:
                held = builder.load(self._shadow(value.detail), value.args[0])
                parts[value.args[1]].append(_entering(held))
            elif value in active:
                if value in self.cells:
                    parts[value].append(take(*self._cell(value)))
                if value in parts:
                    for source, part in self._pull_back(builder, value, _total(parts.pop(value))):
                        parts[source].append(part)
        for value, rest in parts.items():
            if value in active and block is not self.start:
                builder.accumulate(*self._cell(value), _total(rest).clean)
        return builder.block

    def _pull_back(
        self, builder: Builder, value: Value, gradient: _Gradient
    ) -> Sequence[tuple[Value, _Gradient]]:
        op = value.op
        if op in ("load", "read", "mark"):
            target = self.derivative.sources.get(value.detail)
            target = self._shadow(value.detail) if op == "load" else target
            if target is not None:
                builder.accumulate(target, value.args[0], gradient.clean)
            return [(value.args[1], gradient)] if op == "mark" else []
        is_clean = gradient.is_clean and op in _LINEAR
        pulled = slopes.pull_back(value, gradient.value)
        found = [_Gradient(x, gradient.conditions, is_clean) for x in pulled]
        if op == "select" and value.detail != WHERE:
            sides = value.args[0], ~value.args[0]
            found = [x._replace(conditions=(x.is_there & side,)) for x, side in zip(found, sides)]
        return list(zip(slopes.sources(value), found))


def pullback_of(
    graph: Graph, sources: dict[Cut | Buffer, Buffer], cotangents: dict[Buffer, Buffer]
) -> Graph:
    """A graph that computes no result, but the gradients for the cotangents of some results."""
    graph, derivative = graph.copy(), Derivative(sources)
    end, last = Block(), Block()
    end.exit, last.exit = Exit("differentiate", (), (last,), derivative), Exit("finish", detail=1)
    for block in graph.blocks():
        builder, effects, block.effects = Builder(block), block.effects, []
        for effect in effects:
            if effect.op != "store" or effect.detail.space is not Space.RESULT:
                block.effects.append(effect)
            elif effect.detail in cotangents:
                cotangent = builder.load(cotangents[effect.detail], effect.args[0])
                builder.effect("seed", effect.args[1], cotangent, detail=derivative)
        if block.exit.kind == "finish":
            builder.jump(end)
    return graph


def forget_derivatives(graph: Graph) -> None:
    """Leave only the values."""
    marks = {x: x.args[1] for x in graph.effects() if x.op == "mark"}
    for block in graph.blocks():
        block.effects = [x for x in block.effects if x.op not in ("open", "mark", "seed")]
    simplify.replace(graph, marks)
    graph.rewrite({}, lambda value: value.args[0] if value.op == "derive" else value)
