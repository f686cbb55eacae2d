"""The function that runs a graph for one group of examples.

Each block has a mask of the lanes that wait at it. The blocks run in their order, and a loop runs
again while a lane waits at its head.
"""

import contextlib
from collections.abc import Mapping, Sequence

from batching.compiler.ir.flow import Flow, Loop
from batching.compiler.ir.graph import Block, Buffer, Space, Tape
from batching.compiler.ir.values import Value
from batching.compiler.llvm import driver, operations
from batching.compiler.llvm.lanes import Lanes
from batching.compiler.llvm.memory import Memory, Stack
from batching.compiler.llvm.writer import NAMES, RARELY, Module, Writer, literal

# A block up to this cost runs even with no lane, since the test would often be mispredicted.
_CHEAP = 6


def buffers_of(flow: Flow) -> list[Buffer]:
    values = (value for body in flow.bodies.values() for value in body)
    return list(dict.fromkeys(x.detail for x in values if isinstance(x.detail, Buffer)))


class Group:
    """`endings` has for each result buffer the number of the ending that fills it."""

    def __init__(
        self, module: Module, flow: Flow, given: Sequence[Buffer], endings: Mapping[Buffer, int]
    ) -> None:
        self.w = w = Writer(module)
        self.flow, self.lanes = flow, Lanes(flow)
        self.memory = Memory(w, given, buffers_of(flow))
        unwinds = [block.exit for block in flow.order if block.exit.kind == "unwind"]
        self.stacks: dict[Tape, Stack] = {x.detail: Stack(w, n) for n, x in enumerate(unwinds)}
        self.tags = {target: n for x in unwinds for n, target in enumerate(x.targets)}
        self.tapes = {target: x.detail for x in unwinds for target in x.targets}
        self.masks = {block: w.variable(w.mask, "0") for block in flow.order}
        self.params = {x: w.variable(self._type(x), "undef") for y in flow.order for x in y.params}
        # The blocks that some lanes may already be waiting at.
        self.awaited: set[Block] = set()
        self._find_variables()
        numbers = sorted({x.exit.detail for x in flow.order if x.exit.kind == "finish"})
        self.finished = {n: w.variable(w.mask, "0") for n in numbers}
        self.fuel = w.variable("i64")
        w.store("i64", w.load("i64", fuel := w.offset("%state", driver.FUEL, "i64")), self.fuel)
        present = w.bits(
            w.let(f"icmp slt {w.vector('i64')} {w.counting()}, {w.splat('i64', '%count')}")
        )
        w.store(w.mask, present, self.masks[flow.order[0]])
        self._blocks(flow.order, None)
        self._spend(flow.order, None)
        w.store("i64", w.load("i64", self.fuel), fuel)
        self._report(present, endings)
        w.define(
            "group",
            "i64",
            "ptr %job, ptr %state, ptr noalias %scratch, i64 %task, i64 %start, i64 %count",
        )

    def _type(self, value: Value) -> str:
        return self.w.type(value.type, value in self.lanes.varying)

    def _find_variables(self) -> None:
        """For the values that other blocks use: as they are, or as each lane has last had them."""
        w, flow = self.w, self.flow
        self.passed: dict[Value, str] = {}
        self.kept: dict[Value, str] = {}
        for block in flow.order:
            for value in (*block.exit.args, *(x for y in flow.bodies[block] for x in y.args)):
                if value.is_constant or flow.home[value] is block:
                    continue
                if self.lanes.is_kept(value, block):
                    if value not in self.kept:
                        self.kept[value] = w.variable(w.type(value.type, True), "undef")
                elif value not in self.passed:
                    self.passed[value] = w.variable(self._type(value), "undef")

    def _report(self, present: str, endings: Mapping[Buffer, int]) -> None:
        w, kind = self.w, self.w.vector("i8")
        statuses, seen, left = "zeroinitializer", "0", present
        for number, variable in self.finished.items():
            mask = w.load(w.mask, variable)
            statuses = w.blend(w.flags(mask), kind, w.splat("i8", number), statuses)
            seen = w.let(
                f"or i64 {seen}, {w.let(f'select i1 {w.any(mask)}, i64 {1 << number}, i64 0')}"
            )
            left = w.without(left, mask)
            with w.when(w.any(mask)):
                for buffer in self.memory.rows:
                    if buffer.space is Space.RESULT and endings[buffer] == number:
                        self.memory.copy(buffer)
        place = w.offset(w.load("ptr", w.offset("%job", driver.ENDINGS, "i64")), "%start")
        w.do(f"store {kind} {statuses}, ptr {place}, align 1")
        w.do(f"ret i64 {w.let(f'or i64 {seen}, ' + w.let(f'zext i1 {w.any(left)} to i64'))}")

    def _blocks(self, blocks: list[Block], loop: Loop | None) -> None:
        for block in blocks:
            inner = self.flow.innermost[block]
            if inner is loop:
                self._block(block)
            elif inner is not None and inner.parent is loop and inner.head is block:
                self._loop(inner)

    def _loop(self, loop: Loop) -> None:
        w, head = self.w, loop.head
        sources = (x for block in loop.blocks[1:] for x in self.flow.predecessors[block])
        has_one_entry = loop.members.issuperset(sources)
        entering = w.load(w.mask, self.masks[head])
        may_shrink = any(x.op == "guard" for block in loop.blocks for x in block.effects)
        may_shrink |= any(map(self.lanes.parts, loop.blocks)) or not has_one_entry
        self._forget([x for block in loop.blocks for x in self._defined(block)])
        self.awaited.update(x for y in loop.blocks for x in y.exit.targets if x not in loop.members)
        with w.when(w.any(entering)) if has_one_entry else contextlib.nullcontext():
            w.enter(again := w.label())
            if not may_shrink:
                w.store(w.mask, entering, self.masks[head])
            self._block(head, is_reached=has_one_entry)
            self._blocks(loop.blocks[1:], loop)
            if head.trips is None:
                self._spend(loop.blocks, loop)
            w.repeat_if(w.any(w.load(w.mask, self.masks[head])), again)
        w.store(w.mask, 0, self.masks[head])
        for param in head.params:
            w.store(self._type(param), "undef", self.params[param])

    def _spend(self, blocks: list[Block], loop: Loop | None) -> None:
        """Look for a signal, once enough work has been done."""
        w, cost = self.w, 0
        for block in blocks:
            times = 1
            for around in self.flow.loops_around(block):
                if around is loop:
                    break
                times *= around.head.trips or 0
            cost += times * (self.flow.cost(block) + 2)
        w.store("i64", left := w.let(f"sub i64 {w.load('i64', self.fuel)}, {cost}"), self.fuel)
        with w.when(w.let(f"icmp slt i64 {left}, 0"), RARELY):
            poll = driver.helper(w.module.target, "poll")
            w.return_if(w.call("i1", poll, "ptr %job", "ptr %state"), f"i64 {driver.STOPPED}")
            w.store("i64", driver.TANK, self.fuel)

    def _defined(self, block: Block) -> list[Value]:
        return [*block.params, *self.flow.bodies[block]]

    def _forget(self, values: list[Value]) -> None:
        """LLVM would otherwise carry each from round to round, in case its block is skipped."""
        for value in values:
            if value in self.passed:
                self.w.store(self._type(value), "undef", self.passed[value])

    def _block(self, block: Block, is_reached: bool = False) -> None:
        w, body = self.w, self.flow.bodies[block]
        self.block, self.mask = block, w.load(w.mask, self.masks[block])
        w.store(w.mask, 0, self.masks[block])
        self.awaited.discard(block)
        # By value and whether it is wanted as a vector.
        self.names: dict[tuple[Value, bool], str] = {}
        self.draws: dict[tuple[Value, ...], list[str]] = {}
        given = []
        for param in () if block in self.tapes else block.params:
            given.append(w.load(self._type(param), self.params[param]))
            w.store(self._type(param), "undef", self.params[param])
        is_cheap = self.flow.cost(block) <= _CHEAP and not block.effects and block not in self.tapes
        is_cheap &= block.exit.kind != "unwind" and all(x.op != "read" for x in body)
        self.is_tested = not (is_reached or is_cheap or block is self.flow.order[0])
        self.may_be_idle = is_cheap and not is_reached
        self._forget(self._defined(block))
        with w.when(w.any(self.mask)) if self.is_tested else contextlib.nullcontext():
            if block in self.tapes:
                given = self.stacks[self.tapes[block]].read([*map(self._type, block.params)])
            for param, name in zip(block.params, given):
                self._name(
                    param, w.let(f"freeze {self._type(param)} {name}") if self.may_be_idle else name
                )
            for value in body:
                if not value.is_constant:
                    self._value(value)
            self._exit(block)

    def _name(self, value: Value, name: str) -> None:
        w = self.w
        self.names[value, value in self.lanes.varying] = name
        if value in self.passed:
            w.store(self._type(value), name, self.passed[value])
        if value in self.kept:
            self._update(self.kept[value], w.type(value.type, True), self._get(value, True))

    def _update(self, variable: str, kind: str, name: str) -> None:
        w = self.w
        w.store(kind, w.blend(w.flags(self.mask), kind, name, w.load(kind, variable)), variable)

    def _varies(self, value: Value) -> bool:
        return self.lanes.varies(value, self.block)

    def _get(self, value: Value, as_vector: bool) -> str:
        if (name := self.names.get((value, as_vector))) is not None:
            return name
        w = self.w
        if as_vector and not self._varies(value):
            name = w.splat(NAMES[value.type], self._get(value, False))
        elif value.is_constant:
            name = literal(value.detail, value.type)
        else:
            variables = self.kept if self.lanes.is_kept(value, self.block) else self.passed
            name = w.load(kind := w.type(value.type, as_vector), variables[value])
            # Its block may not have run, and no mask may come to depend on an undefined value.
            name = w.let(f"freeze {kind} {name}") if self.may_be_idle else name
        self.names[value, as_vector] = name
        return name

    def _value(self, value: Value) -> None:
        w, op, args, is_vector = self.w, value.op, value.args, value in self.lanes.varying
        if op in ("load", "read"):
            position = self._get(args[0], varies := self._varies(args[0]))
            self._name(value, self.memory.load(value.detail, args[0], position, varies))
        elif not value.is_pure:
            self._effect(value)
        elif op == "example":
            first = w.load("i64", w.offset("%job", driver.FIRST_EXAMPLE, "i64"))
            start = w.splat("i64", w.let(f"add i64 {first}, %start"))
            self._name(value, w.let(f"add {w.vector('i64')} {start}, {w.counting()}"))
        elif operations.is_call(value):
            # One value for all lanes comes from the same code, so that equal operands stay equal.
            found = self._call(value, self.mask if is_vector else "1")
            kind = w.type(value.type, True)
            self._name(
                value, found if is_vector else w.let(f"extractelement {kind} {found}, i64 0")
            )
        else:
            names = [self._get(x, is_vector) for x in args]
            self._name(value, operations.compute(w, value, names, is_vector))

    def _call(self, value: Value, mask: str) -> str:
        args = value.args
        if value.op != "random":
            return operations.call(self.w, value, [self._get(x, True) for x in args], mask)
        if args not in self.draws:
            names = [self._get(x, n > 0) for n, x in enumerate(args)]
            self.draws[args] = operations.random_words(self.w, *names)
        return self.draws[args][value.detail]

    def _effect(self, effect: Value) -> None:
        op, args, detail = effect.op, effect.args, effect.detail
        if op == "guard":
            self.mask = self._where(args[0])
        elif op in ("store", "accumulate"):
            names = self._get(args[0], varies := self._varies(args[0])), self._get(args[1], True)
            self.memory.write(effect, names, varies, self.mask)
        elif op == "record" and detail[0] in self.stacks:
            params = detail[1].params
            values = [self._get(x, y in self.lanes.varying) for x, y in zip(args, params)]
            self.stacks[detail[0]].push(
                self.tags[detail[1]], self.mask, [*map(self._type, params)], values
            )
        elif op == "begin" and detail in self.stacks:
            self.stacks[detail].begin(self.mask)
        elif op == "rewind":
            self.stacks[detail].rewind(self.mask)

    def _where(self, condition: Value) -> str:
        """The lanes that run, and in which it holds."""
        w = self.w
        if self._varies(condition):
            holds = w.let(f"freeze {w.vector('i1')} {self._get(condition, True)}")
            return w.let(f"and {w.mask} {self.mask}, {w.bits(holds)}")
        return w.let(f"select i1 {self._get(condition, False)}, {w.mask} {self.mask}, {w.mask} 0")

    def _exit(self, block: Block) -> None:
        w, (kind, args, targets, detail) = self.w, block.exit
        if kind == "finish":
            w.include(self.finished[detail], self.mask)
        elif kind == "branch":
            w.include(self.masks[targets[0]], taken := self._where(args[0]))
            w.include(self.masks[targets[1]], w.without(self.mask, taken))
        elif kind == "jump":
            self._jump(targets[0], args)
        elif kind == "unwind":
            self._unwind(block, self.stacks[detail])

    def _jump(self, target: Block, args: tuple[Value, ...]) -> None:
        w = self.w
        for param, value in zip(target.params, args):
            kind, variable = self._type(param), self.params[param]
            name = self._get(value, param in self.lanes.varying)
            if target not in self.awaited:
                w.store(kind, name, variable)
            elif param in self.lanes.varying:
                self._update(variable, kind, name)
            else:
                old = w.load(kind, variable)
                w.store(
                    kind,
                    w.let(f"select i1 {w.any(self.mask)}, {kind} {name}, {kind} {old}"),
                    variable,
                )
        self.awaited.add(target)
        w.include(self.masks[target], self.mask)

    def _unwind(self, block: Block, stack: Stack) -> None:
        w, (tag, writers) = self.w, stack.peek()
        w.include(self.masks[block], w.without(self.mask, writers))
        readers = w.let(f"and {w.mask} {self.mask}, {writers}")
        for n, target in enumerate(block.exit.targets):
            with w.when(w.let(f"icmp eq i64 {tag}, {n}")):
                stack.pop([*map(self._type, target.params)])
                w.include(self.masks[target], readers)
