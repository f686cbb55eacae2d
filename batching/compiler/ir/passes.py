"""The passes, in their order."""

from collections.abc import Callable, Sequence

from batching.compiler.ir import recursion, reverse, simplify
from batching.compiler.ir.graph import Graph
from batching.compiler.ir.verifier import verify

Pass = Callable[[Graph], None]

# After these, a graph can still be differentiated as a whole.
EARLY: Sequence[Pass] = (
    recursion.lower_calls,
    simplify.drop_branches,
    simplify.merge_blocks,
    simplify.drop_overflow_checks,
    simplify.simplify,
    reverse.differentiate,
    simplify.forward_stores,
)
# After these, it has only what a back end has to know.
LATE: Sequence[Pass] = (
    simplify.simplify,
    reverse.differentiate,
    reverse.forget_derivatives,
    simplify.forward_stores,
    simplify.simplify,
)


def run(graph: Graph, passes: Sequence[Pass]) -> Graph:
    for each in passes:
        each(graph)
    verify(graph)
    return graph
