"""What every graph has to satisfy, before and after each pass."""

from batching.compiler.ir.flow import Flow
from batching.compiler.ir.graph import EFFECTS, Block, Graph, Space
from batching.compiler.ir.values import BOOL, INT, PREDICATES, Value

_ON_INTS = {
    "random",
    "floordiv",
    "mod",
    "shl",
    "shr",
    "lshr",
    "min",
    "max",
    "and",
    "or",
    "xor",
    "not",
}
_ON_ANY = {"add", "sub", "mul", "neg", "abs", *PREDICATES}
_SPACES = {
    "read": (Space.MAPPED, Space.SHARED),
    "load": (Space.SCRATCH,),
    "store": (Space.SCRATCH, Space.RESULT),
    "accumulate": (Space.SCRATCH, Space.RESULT, Space.SUM),
}
_TARGETS = {"jump": 1, "branch": 2, "finish": 0, "leave": 0, "differentiate": 1, "return": 0}


class Malformed(AssertionError):
    """A fault of the compiler."""


def verify(graph: Graph) -> None:
    flow = Flow(graph)
    _require(not graph.entry.params and not flow.predecessors[graph.entry], "the entry is a target")
    defined = [x for block in flow.order for x in (*block.params, *block.effects)]
    _require(len(defined) == len(set(defined)), "a value is defined twice")
    used = [x for block in flow.order for x in block.operands()]
    used += [x for value in flow.pure for x in value.args]
    _require({x for x in used if not x.is_pure} <= set(defined), "an operand is not defined")
    # For each value, the position in its block of the last effect that it needs.
    turn = {x: n for block in flow.order for n, x in enumerate(block.effects)}
    for value in flow.pure:
        _check_types(value)
        block = flow.earliest[value]
        _check_reach(flow, value.args, block)
        turn[value] = _last_turn(flow, value.args, block, turn)
    for block in flow.order:
        for n, effect in enumerate(block.effects):
            _require(effect.op in EFFECTS, f"{effect.op} is no effect")
            _check_types(effect)
            is_early = _last_turn(flow, effect.args, block, turn) >= n
            _require(not is_early, f"{effect.op} comes before its operand")
        _check_reach(flow, tuple(block.operands()), block)
        _check_exit(block)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise Malformed(fault)


def _last_turn(flow: Flow, args: tuple[Value, ...], block: Block, turn: dict[Value, int]) -> int:
    return max((turn.get(x, -1) for x in args if flow.earliest[x] is block), default=-1)


def _check_reach(flow: Flow, args: tuple[Value, ...], block: Block) -> None:
    for source in {flow.earliest[x] for x in args}:
        _require(flow.dominates(source, block), "an operand is not defined on every path")


def _check_types(value: Value) -> None:
    op, types = value.op, [x.type for x in value.args]
    if op in _SPACES:
        buffer = value.detail
        _require(buffer.space in _SPACES[op], f"{op} on a {buffer.space.name.lower()} buffer")
        fits = (types if len(types) > 1 else [*types, value.type]) == [INT, buffer.type]
    elif op == "record":
        fits = types == [x.type for x in value.detail[1].params]
    elif op == "guard":
        fits = types == [BOOL]
    elif op == "mark":
        fits = types == [INT, value.type]
    elif op == "select":
        fits = types[0] is BOOL and set(types[1:]) == {value.type}
    elif op in ("derive", "seed"):
        fits = all(x.is_float for x in types) and types[-2::-2][: len(types) // 2] == types[:0:-2]
    elif op in ("cast", "bitcast"):
        fits = len(types) == 1 and (op == "cast" or types[0].bits == value.type.bits)
    elif not types:
        fits = op in ("constant", "example", "open", "begin", "rewind")
    else:
        fits = len(set(types)) == 1 and value.type is (BOOL if op in PREDICATES else types[0])
        fits &= types[0] is not BOOL or op in ("and", "or", "xor", "not", "eq", "ne")
        fits &= op in _ON_ANY or types[0].is_float != (op in _ON_INTS)
    _require(fits, f"{op} gives {value.type.label} from {[x.label for x in types]}")


def _check_exit(block: Block) -> None:
    kind, args, targets, _ = block.exit
    types = [x.type for x in args]
    _require(
        kind in ("unwind", "call") or len(targets) == _TARGETS.get(kind), f"the targets of {kind}"
    )
    if kind == "jump":
        _require(types == [x.type for x in targets[0].params], "a jump does not fit its target")
    elif kind == "branch":
        _require(types == [BOOL], "a branch has no condition")
        _require(not any(x.params for x in targets), "the target of a branch has parameters")
