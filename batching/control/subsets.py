"""What `cond`, `while_loop` and `per_example` share: values on part of a level, and their join."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from batching.core.errors import describe
from batching.core.levels import Level, state
from batching.core.values import trees
from batching.rejoin.groups.narrowing import restricted, stand_in
from batching.rejoin.numbers import operands
from batching.rejoin.numbers.number import Number

Flat = tuple[list[Any], Any]


def current(tensor: Tensor) -> Tensor:
    """The tensor as the open modes would pass it to an operator, for code that goes around them."""
    return restricted(stand_in(tensor), state.subset)


def flatten(result: object) -> Flat:
    """Call it while the rows run that have made the result."""
    leaves, tree = trees.flatten(result)
    return [operands.natural(x) if type(x) is Number else x for x in leaves], tree


def join(
    what: str, level: Level, results: Sequence[Flat], combine: Callable[[list[Tensor]], Tensor]
) -> Any:
    """One result for the level, out of a result for each of its parts."""
    columns, tree = results[0]
    table = [columns]
    for leaves, other in results[1:]:
        order = trees.align(tree, other)
        if order is None:
            _refuse_to_join(what, level, "their result", trees.paths(tree), trees.paths(other))
        table.append([leaves[n] for n in order])
    joined = []
    for n, column in enumerate(zip(*table)):
        first = column[0]
        if not any(isinstance(x, Tensor) for x in column) and all(x == first for x in column):
            joined.append(first)
            continue
        device = next((x.device for x in column if isinstance(x, Tensor)), None)
        tensors = [torch.tensor(x, device=device) if _is_number(x) else x for x in column]
        for x in tensors:
            if not isinstance(x, Tensor) or x.shape != getattr(tensors[0], "shape", None):
                odd = next((y for y in tensors if y is not x), x) if x is tensors[0] else x
                name = "result" + trees.paths(tree)[n]
                _refuse_to_join(what, level, name, describe(tensors[0]), describe(odd))
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
        joined.append(
            combine([x if x.dtype == dtype else x.to(dtype) for x in map(stand_in, tensors)])
        )
    return trees.unflatten(tree, joined)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, complex)) or (
        getattr(value, "shape", None) == () and (type(value).__module__ == "numpy")
    )


def _refuse_to_join(what: str, level: Level, name: str, one: object, other: object) -> NoReturn:
    raise ValueError(
        f"{level.options.name}: in {what}, {name} is {one} for some examples and {other} for "
        f"others. Return tensors of the same shapes, in the same containers, for every example."
    )
