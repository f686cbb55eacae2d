"""Which values are the same in all the lanes that run, and so need only a scalar register."""

from batching.compiler.ir.flow import Flow, Loop
from batching.compiler.ir.graph import Block, Space
from batching.compiler.ir.values import Value


class Lanes:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.varying: set[Value] = set()
        # The loops that lanes may leave in different rounds.
        self.divergent: set[Loop] = set()
        size = -1
        while size < (size := len(self.varying) + len(self.divergent)):
            for block in flow.order:
                self._visit(block)
            self.divergent.update(filter(self._diverges, flow.loops))

    def is_kept(self, value: Value, user: Block) -> bool:
        """Whether each lane there needs the value from its own last round of a loop."""
        home = self.flow.home[value]
        return home is not user and not self.divergent.isdisjoint(self.flow.loops_left(home, user))

    def varies(self, value: Value, user: Block) -> bool:
        return value in self.varying or self.is_kept(value, user)

    def parts(self, block: Block) -> bool:
        """Whether the lanes may take different exits."""
        kind, args, _, _ = block.exit
        return kind == "unwind" or (kind == "branch" and self.varies(args[0], block))

    def _visit(self, block: Block) -> None:
        if block.params and not self._arrive_together(block):
            self.varying.update(block.params)
        for value in self.flow.bodies[block]:
            if value.op == "record":
                self._pass(block, value.detail[1], value.args)
            elif value not in self.varying:
                is_own = value.op == "read" and value.detail.space is Space.MAPPED
                is_own |= value.op in ("load", "example")
                if is_own or any(self.varies(x, block) for x in value.args):
                    self.varying.add(value)
        if block.exit.kind == "jump":
            self._pass(block, block.exit.targets[0], block.exit.args)

    def _pass(self, block: Block, target: Block, args: tuple[Value, ...]) -> None:
        self.varying.update(x for x, value in zip(target.params, args) if self.varies(value, block))

    def _arrive_together(self, block: Block) -> bool:
        flow = self.flow
        here, sources = flow.position[block], flow.predecessors[block]
        back = [x for x in sources if flow.position[x] >= here]
        between = flow.order[flow.position[flow.dominator[block]] : here]
        if len(sources) - len(back) > 1 and any(map(self.parts, between)):
            return False
        loop = flow.innermost[block]
        return len(back) < 2 or loop is None or not any(map(self.parts, loop.blocks))

    def _diverges(self, loop: Loop) -> bool:
        flow = self.flow
        latches = [x for x in flow.predecessors[loop.head] if x in loop.members]
        return any(
            self.parts(block)
            or flow.innermost[block] is not loop
            or not all(flow.dominates(block, latch) for latch in latches)
            for block in loop.blocks
            if not loop.members.issuperset(block.exit.targets)
        )
