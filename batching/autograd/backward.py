"""Shows the watcher `torch.autograd.backward`, which refuses a transform before it asks a mode."""

import inspect
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from batching.core.internals import autograd, diversions, modes
from batching.core.levels import state

_SIGNATURE = inspect.signature(torch.autograd.backward)


def _is_watched() -> bool:
    if state.top is None or not autograd.transforms_are_active():
        return False
    return modes.count() > 0 and has_torch_function((None,))


def _to_the_modes(*args: object, **kwargs: object) -> Any:
    options = _SIGNATURE.bind(*args, **kwargs).arguments
    return handle_torch_function(torch.autograd.backward, (), options.pop("tensors"), **options)


diversions.divert(torch.autograd.backward, _to_the_modes, _is_watched)
