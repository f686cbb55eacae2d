"""Matching the leaves of two nested values by their keys."""

from collections.abc import Iterator, Mapping
from typing import Any

import optree

from batching.core.values.containers import Container, Tree, keys_of


def align(tree: Tree | None, other: Tree | None) -> list[int] | None:
    """Where each leaf of `tree` is among the leaves of `other`, or None if the two differ.

    Entries are matched by their keys, and the containers must be of the same types at all depths.
    """
    if tree is None or other is None:
        return [0] if tree is other else None
    if tree.children is None and other.children is None and _are_equal(tree.node, other.node):
        return list(range(tree.node.num_leaves))
    (ours, our_settings), (theirs, their_settings) = _outline(tree), _outline(other)
    if set(ours) != set(theirs) or set(our_settings) != set(their_settings):
        return None
    if not all(_are_equal(value, their_settings[key]) for key, value in our_settings.items()):
        return None
    return [theirs[address] for address in ours]


def _are_equal(node: object, other: object) -> bool:
    try:
        return node is other or bool(node == other)
    except (RuntimeError, ValueError):  # they hold arrays, which have no single truth
        return False


Address = tuple[object, ...]


def _outline(tree: Tree) -> tuple[dict[Address, int], dict[Address, object]]:
    """By the types and keys on the way to it: each leaf's number, and each container's settings."""
    leaves: dict[Address, int] = {}
    containers: dict[Address, object] = {}

    def visit(node: Any, children: Iterator[Tree | None], address: Address) -> None:
        is_spec = not isinstance(node, Container)
        if is_spec and node.is_leaf():
            return descend(next(children), address)
        kind, keys, settings = _describe_spec(node) if is_spec else node.outline()
        containers[(*address, kind)] = settings
        for n, key in enumerate(keys):
            if is_spec:
                visit(node.child(n), children, (*address, kind, key))
            else:
                descend(next(children), (*address, kind, key))

    def descend(tree: Tree | None, address: Address) -> None:
        if tree is None:
            leaves[address] = len(leaves)
        else:
            children = [None] * tree.node.num_leaves if tree.children is None else tree.children
            visit(tree.node, iter(children), address)

    descend(tree, ())
    return leaves, containers


def _describe_spec(spec: Any) -> tuple[type, list[Any], object]:
    """The type, the keys and the other settings of the root of an optree spec."""
    if spec.kind != optree.PyTreeKind.CUSTOM:
        return spec.type, spec.entries(), None
    root = spec.one_level()
    if issubclass(spec.type, Mapping) and (keys := keys_of(root.unflatten, spec.num_children)):
        return spec.type, keys, None
    return spec.type, spec.entries(), root
