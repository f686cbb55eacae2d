"""The arguments of a gradient function, read as a batch."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from batching.core.errors import describe, table
from batching.core.options import Options
from batching.core.values import inputs, trees
from batching.core.values.containers import Builtin, is_tensordict
from batching.core.values.inputs import Batch
from batching.core.values.marks import Each, Shared
from batching.core.values.selections import Items
from batching.gradients import lists, mistakes
from batching.schedule import calls

_MARKED = Tensor, Shared, Each
_MARK = "If all the examples share it, pass it as batching.shared(value)."


class Examples(Batch):
    # The numbers of the leaves that are neither mapped nor marked `shared`.
    unmarked: list[int]


def read(options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Examples:
    """Map every tensor over dim 0. What is marked `shared`, or holds no tensor, is passed whole."""
    leaves: list[Any] = []
    subtrees = [_flatten_into(options, leaves, value) for value in (*args, *kwargs.values())]
    dims = [0 if isinstance(leaf, (Tensor, Each)) else None for leaf in leaves]
    batch = Examples(leaves, dims, 0, {})
    batch.unmarked = [n for n, x in enumerate(leaves) if not isinstance(x, _MARKED)]
    positional = trees.Tree(Builtin(args, []), subtrees[: len(args)])
    keywords = trees.Tree(Builtin(kwargs, list(kwargs)), subtrees[len(args) :])
    batch.tree = trees.Tree(Builtin((), []), [positional, keywords])
    batch.size = _count_examples(options, batch)
    batch.irregular = any(isinstance(x, Tensor) and inputs.is_irregular(x, 0) for x in leaves)
    batch.irregular |= Each in map(type, leaves)
    batch.leaves = list(map(_unmarked, leaves))
    if batch.irregular:
        calls.unbind_irregular(batch)
    return batch


def _unmarked(leaf: object) -> object:
    if isinstance(leaf, Each):
        return Items(leaf.items)
    return leaf.value if isinstance(leaf, Shared) else leaf


def _flatten_into(options: Options, leaves: list[Any], value: object) -> trees.Tree | None:
    found: list[Any] = []
    try:
        # With no dim named, a TensorDict keeps its batch dims and holds back its unbatched entries.
        tree = trees.flatten_into(found, [], value, None, -1)
    except trees.TreeMismatch as mismatch:
        raise ValueError(
            f"{options.name}: an argument {mismatch.problem}. {mismatch.cure}"
        ) from None
    others = sum(not (isinstance(leaf, _MARKED) or _is_array(leaf)) for leaf in found)
    if others == len(found):
        found, tree = [value], None
    elif others > 1 and not ("tensordict" in sys.modules and is_tensordict(value)):
        # A list beside the tensors stays one leaf, so that its length shows.
        node, _, children = trees.open_one_level(value, -1)
        return trees.Tree(node, [_flatten_into(options, leaves, child) for child in children])
    leaves += found
    return tree


def _is_array(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _count_examples(options: Options, batch: Batch) -> int:
    sizes: dict[int, int] = {}
    for n, leaf in enumerate(batch.leaves):
        if isinstance(leaf, Tensor) and leaf.ndim:
            sizes[n] = leaf.size(0)
        elif isinstance(leaf, Each):
            sizes[n] = len(leaf.items)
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
            f"Pass a tensor that all the examples share as batching.shared(value), and a list of "
            f"examples as batching.each(rows)."
        )
    if not sizes and not all(map(_is_nothing, batch.leaves)):
        raise ValueError(
            f"{options.name}: no argument is mapped, so the number of examples is unknown. Pass "
            f"the examples as tensors, along dim 0, or a list of them as batching.each(rows)."
        )
    return next(iter(sizes.values()), 0)


def _shape(tensor: Tensor | Each) -> str:
    if isinstance(tensor, Each):
        return "(the items of each)"
    return "(a nested tensor)" if tensor.is_nested else f"(dim 0 of shape {list(tensor.shape)})"


def _is_nothing(value: object) -> bool:
    """A loader that drew no example, and so has no tensor to cut down, gives `[]` or None."""
    return all(leaf is None for leaf in trees.flatten(value)[0])


def reordered(batch: Batch, order: Tensor) -> Batch:
    """The batch whose example `i` is example `order[i]` of this one."""

    def take(leaf: Tensor | tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
        if isinstance(leaf, tuple):
            return type(leaf)(leaf[n] for n in order.tolist())
        return leaf.index_select(0, order.to(leaf.device))

    leaves = [leaf if dim is None else take(leaf) for leaf, dim in zip(batch.leaves, batch.dims)]
    other = Batch(leaves, batch.dims, batch.size, {})
    other.tree, other.irregular = batch.tree, batch.irregular
    return other


def unmapped_lists(options: Options, batch: Examples) -> Iterator[tuple[int, str]]:
    """Each leaf that has a value for every example, with what to say of it."""
    for n in batch.unmarked if batch.size > 1 else ():
        if (path := next(lists.paths(batch.leaves[n], batch.size), None)) is not None:
            yield n, mistakes.unmapped_list(batch.names(options.func)[n] + path, batch.size)


def without_lists(options: Options, batch: Examples) -> Examples:
    """An example that read the others' entries could add their data to the sum, unclipped."""
    for n, complaint in list(unmapped_lists(options, batch)):
        batch = copy.copy(batch)
        batch.leaves = list(batch.leaves)
        batch.leaves[n] = lists.Withheld(f"{options.name}: {complaint}")
    return batch
