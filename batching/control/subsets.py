"""What `cond`, `while_loop` and `per_example` share: values on part of a level, and their join."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from batching.core.errors import describe
from batching.core.internals import native
from batching.core.levels import Level, state
from batching.core.values import trees
from batching.core.values.selections import versions
from batching.rejoin import results
from batching.rejoin.groups.cuts import restricted, stand_in
from batching.rejoin.groups.narrowing import Narrowing

Flat = tuple[list[Any], Any]


def current(tensor: Tensor) -> Tensor:
    """The tensor as the open modes would pass it to an operator, for code that goes around them."""
    return restricted(stand_in(tensor), state.subset)


@contextlib.contextmanager
def minding_writes(what: str, tensors: list[Tensor]) -> Iterator[None]:
    """Around such code. Its write into a copy of some rows, or a joined one, would be lost."""
    subset = state.subset
    if not isinstance(subset, Narrowing):
        yield
        return
    with native.without_modes():
        pairs = [(stand_in(x), current(x)) for x in tensors]
        copies = [native.plain(y) for x, y in pairs if x is not y or subset.aliases.places_of(x)]
        before = versions(copies)
    yield
    with native.without_modes():
        is_written = versions(copies) != before
    if is_written:
        subset.decline(f"{what} changes a tensor that has passed a branch", "Clone it first.")


def join(
    what: str, level: Level, parts: Sequence[Flat], combine: Callable[[list[Tensor]], Tensor]
) -> Any:
    """One result for the level, out of a result for each of its parts."""
    columns, tree = parts[0]
    table = [columns]
    for leaves, other in parts[1:]:
        order = trees.align(tree, other)
        if order is None:
            _refuse_to_join(what, level, "their result", trees.paths(tree), trees.paths(other))
        table.append([leaves[n] for n in order])
    joined = []
    for n, column in enumerate(zip(*table)):
        values = [torch.tensor(x) if _is_odd_number(x) else x for x in column]
        joined.append(results.stacked(values, combine))
        if joined[-1] is NotImplemented:
            looks = list(map(describe, column))
            odd = next((x for x in looks if x != looks[0]), looks[-1])
            _refuse_to_join(what, level, "result" + trees.paths(tree)[n], looks[0], odd)
    return trees.unflatten(tree, joined)


def _is_odd_number(value: object) -> bool:
    is_from_numpy = getattr(value, "shape", None) == () and type(value).__module__ == "numpy"
    return is_from_numpy or type(value) is complex


def _refuse_to_join(what: str, level: Level, name: str, one: object, other: object) -> NoReturn:
    raise ValueError(
        f"{level.options.name}: in {what}, {name} is {one} for some examples and {other} for "
        f"others. Return tensors of the same shapes, in the same containers, for every example."
    )
