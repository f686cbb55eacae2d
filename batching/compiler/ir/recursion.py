"""Turns recursive calls into jumps, with a stack of frames in scratch memory.

Until then a block may end in a "call", whose detail is the first block of a procedure and whose
operands are that block's parameters. A "return" has the same block and a number as its detail. The
caller goes on in its target of that number, whose parameters get the operands.
"""

from batching.compiler.ir.flow import Flow
from batching.compiler.ir.graph import Block, Buffer, Builder, Exit, Graph, Space, postorder
from batching.compiler.ir.values import INT, Value, constant

# An example whose calls nest deeper leaves the kernel.
DEEPEST = 200


def lower_calls(graph: Graph) -> None:
    callers: dict[Block, list[Block]] = {}
    order = graph.blocks()
    for block in order:  # it grows by the blocks of each procedure
        if block.exit.kind == "call":
            if (head := block.exit.detail) not in callers:
                order += postorder(head)[::-1]
            callers.setdefault(head, []).append(block)
    if not callers:
        return
    depth, origins = Buffer(Space.SCRATCH, INT, 1), Buffer(Space.SCRATCH, INT, DEEPEST)
    for head in callers:
        _keep_in_frames(head, depth)
    exits = {block: block.exit for blocks in callers.values() for block in blocks}
    for head, blocks in callers.items():
        for origin, block in enumerate(blocks):
            builder = Builder(block)
            builder.guard((level := builder.load(depth, 0) + 1) < DEEPEST)
            builder.store(depth, 0, level)
            builder.store(origins, level, constant(origin, INT))
            builder.jump(head, block.exit.args)
    for block in order:
        if block.exit.kind == "return":
            (head, number), values, builder = block.exit.detail, block.exit.args, Builder(block)
            origin_of_call = builder.load(origins, level := builder.load(depth, 0))
            builder.store(depth, 0, level - 1)
            for origin, caller in enumerate(callers[head]):
                taken, builder.block = builder.branch(origin_of_call.eq(origin))
                taken.exit = Exit("jump", values, (exits[caller].targets[number],))
    first, graph.entry = graph.entry, Block()
    Builder(graph.entry).store(depth, 0, constant(0, INT))
    Builder(graph.entry).jump(first)


def _keep_in_frames(head: Block, depth: Buffer) -> None:
    """Store in the call's frame each value that is used after another call may have replaced it."""
    procedure = Graph()
    procedure.entry.exit = Exit("jump", (), (head,))
    flow = _Within(procedure)
    blocks = flow.order[1:]
    calls = [block for block in blocks if block.exit.kind == "call"]
    after = {x for call in calls for target in call.exit.targets for x in postorder(target)}
    slots: dict[Value, Buffer] = {}
    reloads: dict[Block, list[Value]] = {}
    for block in (x for x in blocks if x in after):
        used = [*block.operands(), *(x for value in flow.bodies[block] for x in value.args)]
        reloads[block] = [
            value
            for value in dict.fromkeys(used)
            if flow.home[value] is not block and flow.earliest[value] is not procedure.entry
        ]
        for value in reloads[block]:
            slots.setdefault(value, Buffer(Space.SCRATCH, value.type, DEEPEST))
    for block in blocks:
        builder, effects, block.effects = Builder(block), block.effects, []
        level = builder.load(depth, 0)
        loaded = {value: builder.load(slots[value], level) for value in reloads.get(block, ())}
        block.effects += effects
        for value, slot in slots.items():
            if flow.home[value] is block:
                builder.store(slot, level, value)
        block.rewrite(loaded)


class _Within(Flow):
    """The flow of one procedure, for which all values from outside are there at the start."""

    def defined(self) -> dict[Value, Block]:
        used = [x for block in self.order for x in block.operands()]
        used += [x for value in self.pure for x in value.args]
        return dict.fromkeys((x for x in used if not x.is_pure), self.order[0]) | super().defined()
