"""What the watcher does about autograd. Each special call may return NotImplemented."""

from collections.abc import Callable
from typing import Any

from batching.core import levels
from batching.core.internals import native
from batching.core.levels import Level
from batching.watch.autograd import functions


def hooks_changed(level: Level) -> None:
    """Called before each PyTorch call while the function has saved-tensor hooks of its own."""
    cause = "saved-tensor hooks are used, as in activation checkpointing"
    levels.refuse(cause, "Turn checkpointing off and use chunk_size to save memory.", level=level)


def _apply_function(level: Level, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(functions.with_vmap_rule(args[0], level.options), *args[1:], **kwargs)


SPECIAL: dict[Any, Callable[[Level, Any, Any, dict[str, Any]], Any]] = {
    native.apply_function: _apply_function,
}
