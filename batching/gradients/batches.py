"""The arguments of a gradient function, read as a batch."""

import dataclasses
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from batching.core.errors import describe, table
from batching.core.options import Options
from batching.core.values import inputs, trees
from batching.core.values.containers import Builtin
from batching.core.values.inputs import Batch
from batching.core.values.marks import Shared
from batching.schedule import calls

_MARK = "If all the examples share it, pass it as batching.shared(value)."


def read(options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    """Map every tensor over dim 0. What is marked `shared`, or holds no tensor, is passed whole."""
    leaves: list[Any] = []
    subtrees = [_flatten_into(options, leaves, value) for value in (*args, *kwargs.values())]
    dims = [0 if isinstance(leaf, Tensor) else None for leaf in leaves]
    batch = Batch(leaves, dims, 0, {})
    positional = trees.Tree(Builtin(args, []), subtrees[: len(args)])
    keywords = trees.Tree(Builtin(kwargs, list(kwargs)), subtrees[len(args) :])
    batch.tree = trees.Tree(Builtin((), []), [positional, keywords])
    batch.size = _count_examples(options, batch)
    batch.irregular = any(isinstance(x, Tensor) and inputs.is_irregular(x, 0) for x in leaves)
    batch.leaves = [leaf.value if isinstance(leaf, Shared) else leaf for leaf in leaves]
    if batch.irregular:
        calls.unbind_irregular(batch)
    return batch


def _flatten_into(options: Options, leaves: list[Any], value: object) -> trees.Tree | None:
    found: list[Any] = []
    try:
        # With no dim named, a TensorDict keeps its batch dims and holds back its unbatched entries.
        tree = trees.flatten_into(found, [], value, None, -1)
    except trees.TreeMismatch as mismatch:
        raise ValueError(
            f"{options.name}: an argument {mismatch.problem}. {mismatch.cure}"
        ) from None
    if not any(isinstance(leaf, (Tensor, Shared)) or _is_array(leaf) for leaf in found):
        found, tree = [value], None
    leaves += found
    return tree


def _is_array(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _count_examples(options: Options, batch: Batch) -> int:
    sizes: dict[int, int] = {}
    for n, leaf in enumerate(batch.leaves):
        if isinstance(leaf, Tensor) and leaf.ndim:
            sizes[n] = leaf.size(0)
        elif isinstance(leaf, Tensor):
            raise ValueError(
                f"{options.name}: cannot map dim 0 of {batch.names(options.func)[n]}, which is "
                f"{describe(leaf)}. Every tensor in the batch needs the examples in dim 0. {_MARK}"
            )
        elif _is_array(leaf):
            raise ValueError(
                f"{options.name}: {batch.names(options.func)[n]} is a NumPy array. To map over it, "
                f"convert it with torch.from_numpy. {_MARK}"
            )
    if len(set(sizes.values())) > 1:
        names = batch.names(options.func)
        rows = [(names[n], str(size), _shape(batch.leaves[n])) for n, size in sizes.items()]
        if len(rows) > 12:
            rows = list({row[1]: row for row in reversed(rows)}.values())
        raise ValueError(
            f"{options.name}: the tensors disagree on the number of examples.\n{table(rows)}\n"
            f"Pass a tensor that all the examples share as batching.shared(value)."
        )
    if not sizes and not all(map(_is_nothing, batch.leaves)):
        raise ValueError(
            f"{options.name}: no argument is mapped, so the number of examples is unknown. Pass "
            f"the examples as tensors, along dim 0."
        )
    return next(iter(sizes.values()), 0)


def _shape(tensor: Tensor) -> str:
    return "(a nested tensor)" if tensor.is_nested else f"(dim 0 of shape {list(tensor.shape)})"


def _is_nothing(value: object) -> bool:
    """A loader that drew no example, and so has no tensor to cut down, gives `[]` or None."""
    return all(leaf is None for leaf in trees.flatten(value)[0])


def reordered(batch: Batch, order: Tensor) -> Batch:
    """The batch whose example `i` is example `order[i]` of this one."""

    def take(leaf: Tensor | tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
        if isinstance(leaf, tuple):
            return tuple(leaf[n] for n in order.tolist())
        return leaf.index_select(0, order.to(leaf.device))

    leaves = [leaf if dim is None else take(leaf) for leaf, dim in zip(batch.leaves, batch.dims)]
    other = Batch(leaves, batch.dims, batch.size, {})
    other.tree, other.irregular = batch.tree, batch.irregular
    return other


def unmapped_list(
    loss: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any], size: int
) -> str | None:
    """The name of a list that has numbers for each of `size` examples, if there is one."""
    for n, value in enumerate((*args, *kwargs.values())):
        for path in _lists_of_numbers(value, size):
            return [*Batch(args, [], size, {}).names(loss), *kwargs][n] + path
    return None


def _lists_of_numbers(value: object, size: int) -> Iterator[str]:
    children: Mapping[str, object] = {}
    if isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        if len(value) == size and not isinstance(value, torch.Size) and _holds_numbers(value):
            yield ""
        elif value and not isinstance(value[0], (numbers.Number, str)):
            children = {f"[{n}]": child for n, child in enumerate(value)}
    elif isinstance(value, Mapping):
        children = {f"[{key!r}]": child for key, child in value.items()}
    elif isinstance(value, tuple) or dataclasses.is_dataclass(type(value)):
        names = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", ())
        children = {f".{name}": getattr(value, name, None) for name in names}
    for step, child in children.items():
        if not isinstance(child, Tensor):
            yield from (step + path for path in _lists_of_numbers(child, size))


def _holds_numbers(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(_holds_numbers, value))
    return isinstance(value, numbers.Number)
