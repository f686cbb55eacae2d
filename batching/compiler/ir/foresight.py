"""The values that an int can have, found by running the part of a graph that needs no data.

That tells how long a list is after a loop of fixed length, without unrolling the loop.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from batching.compiler.ir.flow import Flow
from batching.compiler.ir.graph import Block, Graph
from batching.compiler.ir.simplify import incoming
from batching.compiler.ir.values import DOUBLE, FLOAT, FOLDS, Value, constant, leaves

# The parameters whose values are known on one path.
Known = dict[Value, Any]


class Foresight:
    """`given` has values that may be relied on, of which `used` collects those that were.

    `spend` is told of each step, and raises an exception to end a loop that is too long.
    """

    def __init__(
        self,
        graph: Graph,
        unsettled: Collection[Block],
        given: Mapping[Value, Any],
        spend: Callable[[float], None],
    ) -> None:
        self.flow = Flow(graph)
        self.given, self.spend = given, spend
        self.used: set[Value] = set()
        # A loop that is still being staged has ways back that the graph lacks.
        self.incoming = incoming(graph)
        spend(2 * len(self.flow.order) + len(self.incoming))
        for block in unsettled:
            for param in block.params:
                self.incoming.pop(param, None)

    def _needed_for(self, values: list[Value]) -> set[Value]:
        found, stack = set(), leaves(values)
        while stack:
            if (value := stack.pop()) not in found and value in self.incoming:
                found.add(value)
                stack += leaves(self.incoming[value])
        return found

    def evaluate(self, value: Value, known: Known) -> Any:
        """None if it depends on data."""
        if value.op == "constant":
            return value.detail
        if value in known:
            return known[value]
        if value in self.given:
            self.used.add(value)
            return self.given[value]
        args = []
        for operand in value.args if value.op in FOLDS or value.op == "derive" else ():
            args.append(self.evaluate(operand, known))
            if args[-1] is None:
                return known.setdefault(value, None)
        try:
            result = FOLDS.get(value.op, lambda x, *_: x)(*args) if args else None
        except (ArithmeticError, ValueError):
            result = None
        if result is not None and (
            value.type is FLOAT or value.op == "cast" or _wraps(value, result)
        ):
            result = constant(result, value.type).detail
        return known.setdefault(value, result)

    def options(self, value: Value, target: Block, most: int) -> list[Any] | None:
        """Those on any path to the target. None if they depend on data, or are too many."""
        if target not in self.flow.position:
            return None
        wanted = self._needed_for([value])
        found = self._run(value, target, most, wanted, wanted)
        if found is None:  # how often a loop runs may follow from an earlier one
            loops = [x for x in self.flow.loops if wanted.intersection(x.head.params)]
            exits = [x.exit for loop in loops for x in loop.blocks if x.exit.kind == "branch"]
            if more := self._needed_for([x.args[0] for x in exits]) - wanted:
                return self._run(value, target, most, wanted, wanted | more)
        return found

    def _run(
        self, value: Value, target: Block, most: int, needed: set[Value], wanted: set[Value]
    ) -> list[Any] | None:
        """Paths that differ in a `wanted` parameter stay apart. The `needed` have to be known."""
        flow, ordered = self.flow, list(wanted)
        blocks = flow.reaching(target, set(flow.order)) | {target}
        conditions = [x.exit.args[0] for x in blocks if x.exit.kind == "branch"]
        tracked = wanted | self._needed_for(conditions)
        idle = {
            loop.head: loop
            for loop in flow.loops
            if target not in loop.members
            and not any(wanted.intersection(x.params) for x in loop.blocks)
        }
        # By block, the paths that wait there. Those that agree on what is wanted are one.
        waiting: dict[Block, dict[tuple[Any, ...], Known]] = {flow.order[0]: {(): {}}}
        results: set[Any] = set()

        def send(block: Block, known: Known) -> None:
            if block in blocks:
                paths = waiting.setdefault(block, {})
                other = paths.setdefault(key := tuple(map(known.get, ordered)), known)
                if other is not known:
                    paths[key] = {x: y for x, y in known.items() if other.get(x) == y}

        while waiting:
            paths = waiting.pop(block := min(waiting, key=flow.position.__getitem__))
            if len(results) > most or any(len(x) > most for x in (paths, *waiting.values())):
                return None
            self.spend(len(paths) / 2)
            for known in paths.values():
                kind, args, targets, _ = block.exit
                if block is target:
                    if (result := self.evaluate(value, dict(known))) is None:
                        return None
                    results.add(result)
                elif (loop := idle.get(block)) is not None:
                    targets = tuple({x for y in loop.blocks for x in y.exit.targets} - loop.members)
                    inner = {x for each in (*loop.blocks, *targets) for x in each.params}
                    known = {x: y for x, y in known.items() if x not in inner}
                elif kind == "jump":
                    scratch, known = dict(known), dict(known)
                    for param, given in zip(targets[0].params, args):
                        if param in tracked:
                            known[param] = self.evaluate(given, scratch)
                            if known[param] is None and param in needed:
                                return None
                elif (
                    kind == "branch" and (holds := self.evaluate(args[0], dict(known))) is not None
                ):
                    targets = (targets[not holds],)
                for each in targets:
                    send(each, known)
        return sorted(results)


def _wraps(value: Value, result: Any) -> bool:
    return value.type is not DOUBLE and not value.type.limits[0] <= result <= value.type.limits[1]
