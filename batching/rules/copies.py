"""Copies that stand in for a view, where the dim of the examples rules the view out."""

import torch
from torch import Tensor

from batching.core import levels, native
from batching.core.levels import Level

_CAUSE = "a view needs a layout that the mapped dim breaks"
_CURE = "Use reshape, or call .contiguous() first."


def note(level: Level, source: Tensor, copy: Tensor) -> None:
    """Only a watched run looks for writes afterwards, and it needs version counters for that."""
    if not level.watched:
        levels.refuse(_CAUSE, _CURE, level=level, remedy="watch")
    data = [native.plain(source), native.plain(copy)]
    if any(map(torch.is_inference, data)):
        levels.refuse(_CAUSE, _CURE, level=level)
    level.copies += tuple((each, each._version) for each in data)


def check(level: Level) -> None:
    """A copy is as good as a view only if nothing was written to either side of it."""
    copies, level.copies = level.copies, ()
    if any(data._version != version for data, version in copies):
        levels.refuse(_CAUSE, _CURE, level=level)
