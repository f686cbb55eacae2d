"""For authors of rules and transforms."""

from batching.rules.public import (
    default_decompositions,
    get_decompositions,
    register_decomposition,
    register_rule,
    remove_decompositions,
)
from batching.schedule.manual import level, restore_vmap, unwrap, wrap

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
