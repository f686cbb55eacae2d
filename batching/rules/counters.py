"""The count of batches that a norm layer advances just before it moves its statistics.

`num_batches_tracked.add_(1)` involves no mapped tensor, so it happens once where a loop over 32
examples adds 32. The watcher notes the call, and the rule of the norm undoes it and then repeats it
for each example.
"""

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import native, tensors
from batching.core.levels import Level, state

_CURE = "Give the layer a momentum, or make it with track_running_stats=False."


def is_step(args: Args, kwargs: Kwargs) -> bool:
    """Whether `add_` with these arguments may be such a step."""
    adds_one = len(args) == 2 and type(args[1]) is int and args[1] == 1 and not kwargs
    return adds_one and args[0].ndim == 0 and args[0].dtype == torch.int64


def note_step(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    if is_step(args, kwargs) and native.storage_id(args[0]) not in level.run.made:
        level.run.counter = args[0], False
    return NotImplemented


def note_read(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> float:
    if level.run.counter is not None and level.run.counter[0] is args[0]:
        level.run.counter = args[0], True
    return NotImplemented


def take_back() -> Tensor | None:
    """Undo the step of a counter that some map shares, and give that counter."""
    found = None
    level = state.top
    while level is not None:
        found, level.run.counter = found or level.run.counter, None
        level = level.parent
    if found is None:
        return None
    counter, was_read = found
    sharing = [n for n in native.open_vmaps() if not native.is_mapped_at(counter, n)]
    if not sharing:
        return None
    plain = native.plain(counter)
    version = None if plain.is_inference() else tensors.version(plain)
    with native.without_transforms():
        plain.sub_(1)
    if version:
        tensors.set_version(plain, version - 1)
    if was_read:
        cause = "a batch norm with momentum=None weighs each example by its place in the batch"
        levels.refuse(cause, _CURE, level=levels.find(sharing[0]))
    return counter
