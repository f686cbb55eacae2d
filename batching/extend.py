"""For authors of rules and transforms."""

from batching.entry.manual import level, restore_vmap, unwrap, wrap
from batching.rules.public import (
    default_decompositions,
    get_decompositions,
    register_decomposition,
    register_rule,
    remove_decompositions,
)

__all__ = [
    "default_decompositions",
    "get_decompositions",
    "level",
    "register_decomposition",
    "register_rule",
    "remove_decompositions",
    "restore_vmap",
    "unwrap",
    "wrap",
]
