"""Private facts about how PyTorch calls the user's code: modules, decorators and transforms."""

import os
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as _registry
from torch.utils import checkpoint

# Ends the second call of a checkpointed function, once that has saved all that was wanted.
StopRecomputing = checkpoint._StopRecomputationError
# The functions between `module(...)` and its hooks.
CALL_CODES = {nn.Module.__call__.__code__, nn.Module._call_impl.__code__}
# The files and folders of PyTorch whose functions do little but call what they are given.
CALLER_FILES = tuple(
    os.path.join(os.path.dirname(torch.__file__), *path.split("/"))
    for path in (
        "nn/modules/",
        "nn/utils/stateless.py",
        "amp/autocast_mode.py",
        "utils/_contextlib.py",
        "_functorch/apis.py",
        "_functorch/eager_transforms.py",
        "_functorch/functional_call.py",
        "_functorch/vmap.py",
    )
)


def only_forwards(module: Any) -> bool:
    """Whether calling the module does nothing but call its `forward`."""
    return not (
        module._compiled_call_impl is not None
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _registry._global_forward_hooks
        or _registry._global_forward_pre_hooks
        or _registry._global_backward_hooks
        or _registry._global_backward_pre_hooks
    )
