"""Lengths that are symbols while a graph is recorded. Comparing one narrows the graph's use."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import SymInt


def guess(length: Any) -> int:
    """Its value now, for a choice that is right at any length."""
    return length.node.hint if type(length) is SymInt else length  # type: ignore[no-any-return]


def at_most(length: Any) -> int:
    """A plain bound. For a symbol it leaves room, and the graph then holds only up to it."""
    if type(length) is not SymInt:
        return length  # type: ignore[no-any-return]
    bound = max(256, 8 * guess(length))
    return bound if length <= bound else int(length)


def key(shape: Sequence[Any]) -> Hashable:
    """Equal for shapes that are equal at all lengths."""
    if SymInt not in map(type, shape):
        return shape  # type: ignore[return-value]
    return tuple(x.node.expr if type(x) is SymInt else x for x in shape)
