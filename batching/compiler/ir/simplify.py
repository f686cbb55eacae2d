"""Passes that make a graph smaller. None changes a value or a derivative."""

from collections import defaultdict

from batching.compiler.ir.flow import Flow
from batching.compiler.ir.graph import Block, Buffer, Builder, Exit, Graph, Space
from batching.compiler.ir.values import FALSE, INT, TRUE, Value, leaves, make, select

# Up to this cost, computing both sides of a branch is cheaper than testing for lanes.
_CHEAP = 40
# No loop runs long enough to count this far in small steps.
_NEVER_REACHED = 1 << 62


def drop_branches(graph: Graph) -> None:
    """A branch on a constant is a jump, and one to a side that can only leave is a guard."""
    predecessors = graph.predecessors()
    for block in predecessors:
        if any(x.op == "guard" and x.args[0] is FALSE for x in block.effects):
            block.exit = Exit("leave")
        block.effects = [x for x in block.effects if x.op != "guard" or x.args[0] is not TRUE]
    doomed = {block for block in predecessors if block.exit.kind == "leave"}
    stack = list(doomed)
    while stack:
        for block in predecessors[stack.pop()]:
            if block not in doomed and doomed.issuperset(block.exit.targets):
                doomed.add(block)
                stack.append(block)
    for block in predecessors:
        kind, args, targets, _ = block.exit
        if kind == "branch" and args[0].is_constant:
            block.exit = Exit("jump", (), (targets[args[0] is FALSE],))
        elif kind == "branch" and not doomed.isdisjoint(targets):
            Builder(block).guard(~args[0] if targets[0] in doomed else args[0])
            block.exit = Exit("jump", (), (targets[targets[0] in doomed],))


def merge_blocks(graph: Graph) -> None:
    predecessors, new = graph.predecessors(), dict[Value, Value]()
    gone: set[Block] = set()
    for block in predecessors:
        while block not in gone and block.exit.kind == "jump":
            if len(predecessors[target := block.exit.targets[0]]) > 1:
                break
            new.update(zip(target.params, block.exit.args))
            block.effects += target.effects
            block.exit = target.exit
            gone.add(target)
    replace(graph, new)


def replace(graph: Graph, new: dict[Value, Value]) -> None:
    """The replacements may use one another, but not in a circle."""
    if not new:
        return
    done: dict[Value, Value] = {}
    for root in new:
        stack = [root]
        while stack:
            value = stack[-1]
            needs = [new[value]] if value in new else value.args if value.is_pure else ()
            if missing := [x for x in needs if x not in done]:
                stack += missing
                continue
            args = tuple([done[x] for x in needs])
            if stack.pop() in new:
                done[value] = args[0]
            elif args == tuple(needs):
                done[value] = value
            else:
                done[value] = make(value.op, *args, type=value.type, detail=value.detail)
    graph.rewrite(done)


def incoming(graph: Graph) -> dict[Value, list[Value]]:
    """For each parameter, the values that it may be given."""
    found = defaultdict(list)
    for block in graph.blocks():
        if block.exit.kind == "jump":
            for param, value in zip(block.exit.targets[0].params, block.exit.args):
                found[param].append(value)
        for effect in block.effects:
            if effect.op == "record":
                for param, value in zip(effect.detail[1].params, effect.args):
                    found[param].append(value)
    return dict(found)


def _remove_params(graph: Graph, params: set[Value]) -> None:
    blocks = graph.blocks()

    def kept(target: Block, args: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(x for param, x in zip(target.params, args) if param not in params)

    for block in blocks:
        if block.exit.kind == "jump":
            block.exit = block.exit._replace(args=kept(block.exit.targets[0], block.exit.args))
        for effect in block.effects:
            if effect.op == "record":
                effect.args = kept(effect.detail[1], effect.args)
    for block in blocks:
        block.params = [x for x in block.params if x not in params]


def drop_repeated_params(graph: Graph) -> None:
    """Those that always get one value, or the same values as another of their block."""
    while True:
        given, new = incoming(graph), dict[Value, Value]()
        read_back = {x.detail[1] for x in graph.effects() if x.op == "record"}
        for block in graph.blocks():
            twins: dict[tuple[Value | None, ...], Value] = {}
            for param in () if block in read_back else block.params:
                others = set(given[param]) - {param}
                twin = twins.setdefault(
                    tuple(None if x is param else x for x in given[param]), param
                )
                if len(others) == 1 or twin is not param:
                    new[param] = others.pop() if len(others) == 1 else twin
        if not new:
            return
        _remove_params(graph, set(new))
        replace(graph, new)


def drop_unused(graph: Graph) -> None:
    """Parameters, loads and scratch buffers on which no result depends."""
    given, blocks = incoming(graph), graph.blocks()
    writes: dict[Buffer, list[Value]] = defaultdict(list)
    stack = [x for block in blocks if block.exit.kind != "jump" for x in block.exit.args]
    for effect in graph.effects():
        if effect.op in ("store", "accumulate") and effect.detail.space is Space.SCRATCH:
            writes[effect.detail].append(effect)
        elif effect.op != "load":
            stack.append(effect)
    needed: set[Value] = set()
    while stack:
        if (value := stack.pop()) not in needed:
            needed.add(value)
            if value.op != "record":
                stack += given.get(value, value.args)
            if value.op == "load":
                stack += writes.pop(value.detail, ())
    for block in blocks:
        block.effects = [x for x in block.effects if x in needed]
    _remove_params(graph, given.keys() - needed)
    for block in blocks:
        is_idle = block.trips and not block.effects and len(block.params) == 1
        if is_idle and block.exit.kind == "branch":
            again, after = block.exit.targets
            if again.exit.targets == (block,) and not again.effects:
                block.exit, block.trips = Exit("jump", (), (after,)), None


def forward_stores(graph: Graph) -> None:
    """Within a block, a load at a fixed position gives what was last stored there."""
    new: dict[Value, Value] = {}
    for block in graph.blocks():
        known: dict[Buffer, dict[Value, Value]] = defaultdict(dict)
        kept = []
        for effect in block.effects:
            if effect.op in ("load", "store", "accumulate"):
                position, held = effect.args[0], known[effect.detail]
                if effect.op == "load" and position in held:
                    new[effect] = held[position]
                    continue
                if effect.op == "accumulate" and position in held:
                    effect.op, effect.args = "store", (position, held[position] + effect.args[1])
                if effect.op != "load" and not (position.is_constant and _are_fixed(held)):
                    held.clear()
                if effect.op != "accumulate":
                    held[position] = effect if effect.op == "load" else effect.args[1]
            elif effect.op == "open":  # a derivative has to see each use of what follows
                known.clear()
            kept.append(effect)
        block.effects = kept
    replace(graph, new)


def _are_fixed(held: dict[Value, Value]) -> bool:
    return all(position.is_constant for position in held)


def choose_without_branching(graph: Graph) -> bool:
    """Cheap sides that meet again become selects. Returns whether any did."""
    flow, has_changed = Flow(graph), False
    for block in flow.order:
        kind, args, sides, _ = block.exit
        if kind != "branch" or any(side.exit.kind != "jump" for side in sides):
            continue
        yes, no = sides
        if yes.exit.targets != no.exit.targets or flow.cost(yes) + flow.cost(no) > _CHEAP:
            continue
        if any(len(flow.predecessors[side]) > 1 for side in sides):
            continue
        if any(x.op not in ("guard", "load") for side in sides for x in side.effects):
            continue
        for side, is_other in (yes, ~args[0]), (no, args[0]):
            for effect in side.effects:
                if effect.op == "guard":
                    effect.args = (is_other | effect.args[0],)
            block.effects += side.effects
        chosen = [select(args[0], *pair) for pair in zip(yes.exit.args, no.exit.args)]
        block.exit, has_changed = Exit("jump", tuple(chosen), yes.exit.targets), True
    return has_changed


def drop_overflow_checks(graph: Graph) -> None:
    """A count that starts small and moves in small steps never overflows."""
    given = {param: args for param, args in incoming(graph).items() if param.type is INT}

    def is_small(value: Value) -> bool:
        return max(map(abs, value.bounds)) <= 256

    def is_count(value: Value) -> bool:
        if value.op in ("add", "sub"):
            return is_small(value.args[1]) and is_count(value.args[0])
        if value.op == "select":
            return all(map(is_count, value.args[1:]))
        return value in given or max(map(abs, value.bounds)) <= _NEVER_REACHED >> 2

    while others := [param for param, args in given.items() if not all(map(is_count, args))]:
        for param in others:
            del given[param]

    def rewrite(value: Value) -> Value:
        is_check = value.op in ("add_overflows", "sub_overflows")
        if is_check and is_small(value.args[1]) and leaves(value.args) and is_count(value.args[0]):
            return FALSE
        return value

    if given:
        graph.rewrite({}, rewrite)


def simplify(graph: Graph) -> None:
    while True:
        drop_branches(graph)
        merge_blocks(graph)
        drop_repeated_params(graph)
        drop_unused(graph)
        if not choose_without_branching(graph):
            return merge_blocks(graph)
