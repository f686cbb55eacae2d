"""Which examples a backward pass reaches at each node of a graph in which groups have joined.

The loop gives no gradient to the parameters of a member that took the other branch. Here those rows
get zeros, which an optimiser would take for a gradient.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from batching.core.internals import native, nodes
from batching.core.values.selections import as_list

_PARTS = "batching.parts"


def note_join(joined: Tensor, values: Sequence[Tensor], rows: Sequence[Tensor | None]) -> None:
    """Each of the values has given these examples of the run. Call it without modes."""
    node: Any = native.plain(joined).grad_fn
    parts = [native.plain(x).grad_fn for x in values]
    if node is not None and node not in parts:
        node.metadata[_PARTS] = list(zip(parts, rows))


def examples_at(outputs: Iterable[Tensor], size: int, first_node: int) -> dict[Any, int]:
    """By node, a bit for each example whose outputs lead back to it."""
    reached: dict[Any, int] = defaultdict(int)
    # The latest first, so that nearly every node is passed once.
    pending: list[tuple[int, int, Any]] = []

    def visit(node: Any, examples: int) -> None:
        if node is not None and examples & ~reached[node]:
            reached[node] |= examples
            if (number := nodes.number_of(node)) >= first_node:
                heapq.heappush(pending, (-number, id(node), node))

    for output in outputs:
        visit(native.plain(output).grad_fn, (1 << size) - 1)
    while pending:
        *_, node = heapq.heappop(pending)
        for part, rows in node.metadata.get(_PARTS) or [(x, None) for x, _ in node.next_functions]:
            mask = -1 if rows is None else sum([1 << row for row in as_list(rows)])
            visit(part, reached[node] & mask)
    return reached


def drop_unreached(stack: Any, examples: int) -> None:
    """Have the node of a `torch.stack` pass nothing to the other examples, in place of zeros."""

    def hook(grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        # A gradient may also come by way of a tensor that the function has left outside.
        return tuple(
            x if x is None or examples >> n & 1 or native.is_wrapped(x) or x.any() else None
            for n, x in enumerate(grads)
        )

    stack.register_hook(hook)
