"""Flattening nested values, and matching a prefix of dims against them."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import optree
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from batching.core.errors import describe
from batching.core.internals import tensors
from batching.core.values.alignment import align as align
from batching.core.values.containers import (
    Builtin,
    Container,
    TensorDict,
    is_tensordict,
    keys_of,
    open_container,
)
from batching.core.values.containers import Tree as Tree
from batching.core.values.containers import TreeMismatch as TreeMismatch

# PyTorch registers its containers here, and dicts keep their order.
_NAMESPACE = "torch"
TENSOR_TYPES = frozenset((Tensor, torch.nn.Parameter))
_SETTINGS = (type(None), bool, int, float, str)
_MAX_DEPTH = 100


def flatten(value: object, shift: int = 0) -> tuple[list[Any], Tree | None]:
    leaves: list[Any] = []
    return leaves, flatten_into(leaves, [], value, 0, shift)


def flatten_into(
    leaves: list[Any],
    dims: list[int | None],
    value: object,
    dim: int | None,
    shift: int,
    depth: int = 0,
) -> Tree | None:
    """Append the value's leaves, each with its dim. See `open_container` for `shift`."""
    if isinstance(value, Tensor) or type(value) in _SETTINGS:
        leaves.append(value)
        dims.append(dim)
        return None
    if type(value) is dict and TENSOR_TYPES.issuperset(map(type, value.values())):
        # The commonest container needs no walk.
        leaves += value.values()
        dims += [dim] * len(value)
        return Tree(Builtin(value, list(value)))
    if depth > _MAX_DEPTH:
        raise _cycle()
    node: Any = None
    # The compiler of PyTorch 2.11 cannot trace optree 0.20, so we open what we can ourselves.
    if is_dynamo_compiling() and (isinstance(value, tuple) or type(value) in (list, dict)):
        node, _, found = open_one_level(value, shift)
    else:
        found, spec = _flatten(value, is_tensordict if "tensordict" in sys.modules else None)
        if TENSOR_TYPES.issuperset(map(type, found)):
            leaves += found
            dims += [dim] * len(found)
            return Tree(spec)
        node = None if spec.is_leaf() else spec
    if node is None:
        opened = open_container(value, dim, shift)
        if opened is None:
            leaves.append(value)
            dims.append(dim)
            return None
        node, found = opened
        dim = None if dim is None else node.child_dim(dim)
    return Tree(node, [flatten_into(leaves, dims, x, dim, shift, depth + 1) for x in found])


def _flatten(value: Any, is_leaf: Any) -> tuple[list[Any], Any]:
    try:
        return optree.tree_flatten(value, is_leaf, none_is_leaf=True, namespace=_NAMESPACE)
    except RecursionError:
        raise _cycle() from None


def _cycle() -> TreeMismatch:
    return TreeMismatch("contains itself", "Pass its tensors in a container with no cycle.")


def flatten_with_dims(
    value: object, prefix: object, shift: int
) -> tuple[list[Any], list[int | None], Tree | None]:
    leaves: list[Any] = []
    dims: list[int | None] = []

    def at_end(part: object, dim: int | None) -> Tree | None:
        return flatten_into(leaves, dims, part, dim, shift)

    return leaves, dims, match_prefix(prefix, value, at_end, shift)


def match_prefix(
    prefix: object, value: object, at_end: Callable[[Any, int | None], Tree | None], shift: int
) -> Tree | None:
    """Walk a value along a prefix, and call `at_end(part, dim)` wherever the prefix ends."""
    if prefix is None or isinstance(prefix, int):
        return at_end(value, prefix)
    node, keys, children = open_one_level(value, shift)
    if node is None:
        raise TreeMismatch(
            f"is {describe(value)}, but its entry is {prefix!r}", "Give it one int, or None."
        )
    prefix_node, prefix_keys, entries = open_one_level(prefix, 0)
    if prefix_node is None or set(keys) != set(prefix_keys):
        have = (
            f"{len(keys)} item{'s' * (len(keys) != 1)}"
            if keys == list(range(len(keys)))
            else f"the keys {keys}"
        )
        raise TreeMismatch(
            f"is {describe(value)} with {have}, but its entry is {prefix!r}",
            "Give one dim for each, or one int or None for all of them.",
        )
    entry_of = dict(zip(prefix_keys, entries))
    if isinstance(prefix, (tuple, list)) and isinstance(value, Mapping):
        raise TreeMismatch(
            f"is {describe(value)}, but its entry is {prefix!r}", "Give the dims in a dict."
        )
    subtrees = []
    for n, (key, child) in enumerate(zip(keys, children)):
        try:
            subtrees.append(match_prefix(entry_of[key], child, at_end, shift))
        except TreeMismatch as mismatch:
            mismatch.steps.insert(0, _steps(node)[n])
            raise
    return Tree(node, subtrees)


def open_one_level(value: Any, shift: int) -> tuple[Any, list[Any], list[Any]]:
    if isinstance(value, Tensor):
        return None, [], []
    if type(value) in (tuple, list, dict) or (isinstance(value, tuple) and is_dynamo_compiling()):
        keys = list(value) if type(value) is dict else list(range(len(value)))
        return Builtin(value, keys), keys, [value[key] for key in keys]
    if not ("tensordict" in sys.modules and is_tensordict(value)):
        children, spec = _flatten(value, lambda child: child is not value)
        if not spec.is_leaf():
            # A ModelOutput is registered without its keys.
            is_registered = spec.kind == optree.PyTreeKind.CUSTOM and isinstance(value, Mapping)
            named = keys_of(spec.unflatten, len(children)) if is_registered else None
            return spec, named or spec.entries(), children
    opened = open_container(value, 0, shift)
    return (None, [], []) if opened is None else (opened[0], opened[0].keys, opened[1])


def unflatten(tree: Tree | None, leaves: list[Any]) -> Any:
    if tree is None:
        return leaves[0]
    if tree.children is None:
        return tree.node.unflatten(leaves)
    return _build(tree, iter(leaves))


def _build(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    if tree.children is None:
        return tree.node.unflatten(list(itertools.islice(leaves, tree.node.num_leaves)))
    return tree.node.unflatten([_build(child, leaves) for child in tree.children])


def write_back(tree: Tree | None) -> None:
    """After a call, let each container whose leaves were copies have what was written into them."""
    if tree is not None and "tensordict" in sys.modules:
        for child in tree.children or ():
            write_back(child)
        if isinstance(tree.node, TensorDict):
            tree.node.write_back()


def map_tensors(function: Callable[[Tensor], Any], value: object) -> Any:
    leaves, tree = flatten(value)
    return unflatten(tree, [function(x) if isinstance(x, Tensor) else x for x in leaves])


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a value that is passed on whole. Mappings may be lazy, so they stay shut."""
    if isinstance(value, Tensor):
        return [value]
    found = []
    pending, seen = [value], set()
    while pending:
        try:
            leaves = optree.tree_leaves(pending.pop(), namespace=_NAMESPACE)
        except RecursionError:
            continue
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                found.append(leaf)
            elif dataclasses.is_dataclass(type(leaf)) and id(leaf) not in seen:
                seen.add(id(leaf))
                pending += [getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)]
    return found


def is_subclass(tensor: Tensor) -> bool:
    """Whether it has a class from outside PyTorch, which its views and results have too."""
    return type(tensor) not in TENSOR_TYPES and tensors.passes_class_on(type(tensor))


def paths(tree: Tree | None) -> list[str]:
    """For each leaf, the code that reaches it from the root, such as `['labels'][0]`."""
    if tree is None:
        return [""]
    if tree.children is None:
        return _steps(tree.node)
    return [
        step + rest
        for step, child in zip(_steps(tree.node), tree.children)
        for rest in paths(child)
    ]


def _steps(node: Any) -> list[str]:
    if isinstance(node, Container):
        return node.steps()
    return ["".join(map(_step, accessor)) for accessor in node.accessors()]


def _step(entry: Any) -> str:
    field = getattr(entry, "field", None)
    return f".{field}" if isinstance(field, str) else f"[{entry.entry!r}]"
