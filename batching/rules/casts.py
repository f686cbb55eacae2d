"""Autocast. It sits below the batching kernels, so it sees their parts and not the operator."""

from functools import cache
from typing import Any

import torch

from batching.core import dispatcher
from batching.core.dispatcher import Kernel
from batching.rules import arguments

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "mps": "AutocastMPS", "xpu": "AutocastXPU"}


def kernel_for(name: str, args: Any) -> Kernel | None:
    """What casts the arguments as in a plain call, and calls the operator with autocast off."""
    for tensor in arguments.tensors_of(args):
        device = tensor.device.type
        key = _KEYS.get(device)
        if key and torch.is_autocast_enabled(device) and dispatcher.has_autocast(name, key):
            return dispatcher.kernel_of(name, key)
    return None


@cache
def is_opaque(name: str) -> bool:
    """Whether a plain call runs one kernel, so that autocast must leave our parts of it alone."""
    keys = (dispatcher.COMPOSITE, "CompositeExplicitAutograd")
    return name.startswith("aten::") and not any(dispatcher.has_kernel(name, key) for key in keys)
