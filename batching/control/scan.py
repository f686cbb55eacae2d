"""`scan`: a loop over the first dim that carries a state and stacks its outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching import rejoin
from batching.core.errors import describe, table
from batching.core.values import trees


@rejoin.transparent
def scan(step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` for each `x` along dim 0 of `xs`, and stack the `y`.

    Inside a map, each step runs once for all the examples.

    Args:
        step: Takes the carry and one slice of `xs`. Returns the next carry and an output.
        init: The first carry: any pytree.
        xs: A pytree of tensors with the same size in dim 0.

    Returns:
        The last carry, and the outputs stacked in dim 0.

    >>> import torch
    >>> from batching import scan
    >>> scan(lambda total, x: (total + x, total), torch.tensor(0), torch.tensor([1, 2, 3]))
    (tensor(6), tensor([0, 1, 3]))
    """
    name, items, length = _slices(getattr(step, "__name__", type(step).__name__), xs)
    carry, outputs = init, []
    for x in items:
        result = step(carry, x)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(
                f"{name}: the step returned {describe(result)}. Return a pair, (carry, y), with "
                f"None for y if there is no output."
            )
        carry = result[0]
        outputs.append(rejoin.as_tensors(result[1]))
    return carry if length else init, _stack_all(name, outputs, length)


def _slices(step: str, xs: Any) -> tuple[str, list[Any], int]:
    name = f"scan({step})"
    leaves, tree = trees.flatten(xs, -1)
    length = _length(name, leaves, tree)
    if length == 0:
        # One made-up step gives the shapes of the outputs.
        leaves = [x.new_ones(1, *x.shape[1:]) if isinstance(x, Tensor) else x for x in leaves]
    columns = [x.unbind() if isinstance(x, Tensor) else [x] * max(length, 1) for x in leaves]
    return name, [trees.unflatten(tree, list(row)) for row in zip(*columns)], length


def _stack_all(name: str, outputs: list[Any], length: int) -> Any:
    first, rows = trees.flatten(outputs[0], 1)[1], []
    for n, output in enumerate(outputs):
        found, shape = trees.flatten(output, 1)
        if (order := trees.align(first, shape)) is None:
            raise ValueError(
                f"{name}: y has the leaves {trees.paths(first)} at step 0 but {trees.paths(shape)} "
                f"at step {n}. Return the same structure from every step."
            )
        rows.append([found[slot] for slot in order])
    stacked = [_stack(name, first, n, column) for n, column in enumerate(zip(*rows))]
    return trees.unflatten(first, [y if y is None or length else y[:0] for y in stacked])


def _length(name: str, leaves: list[Any], tree: trees.Tree | None) -> int:
    shapes = [leaf.shape for leaf in leaves if isinstance(leaf, Tensor)]
    if shapes and all(len(shape) > 0 and shape[0] == shapes[0][0] for shape in shapes):
        return shapes[0][0]
    rows = [("xs" + path, describe(leaf)) for path, leaf in zip(trees.paths(tree), leaves)]
    raise ValueError(
        f"{name}: xs must hold tensors with one size in dim 0.\n{table(rows)}\n"
        f"Reach the values that all steps share through a closure."
    )


def _stack(name: str, tree: trees.Tree | None, slot: int, column: Any) -> Tensor | None:
    if all(y is None for y in column):
        return None
    tensors = [torch.tensor(y) if isinstance(y, (int, float, complex)) else y for y in column]
    for n, y in enumerate(tensors):
        if not isinstance(y, Tensor) or y.shape != tensors[0].shape:
            raise ValueError(
                f"{name}: y{trees.paths(tree)[slot]} is {describe(column[0])} at step 0 and "
                f"{describe(column[n])} at step {n}. Return tensors of one shape from every step."
            )
    return torch.stack(tensors)
