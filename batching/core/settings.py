"""The settings of PyTorch that a function may switch, and switch back before it returns.

A run that is abandoned between the two would leave them to the next one.
"""

import torch
from torch import get_default_dtype, is_grad_enabled

from batching.core.internals.dispatcher import any_autocast

_DEVICES = "cpu", "cuda", "mps", "xpu"

# Grad mode, the default dtype, and by device the dtype of autocast where it is on.
Settings = tuple[bool, torch.dtype, dict[str, torch.dtype] | None]


def current() -> Settings:
    if not any_autocast():
        return is_grad_enabled(), get_default_dtype(), None
    devices = filter(torch.is_autocast_enabled, _DEVICES)
    return is_grad_enabled(), get_default_dtype(), {x: torch.get_autocast_dtype(x) for x in devices}


def restore(settings: Settings) -> None:
    if settings == current():
        return
    with_grad, dtype, autocast = settings
    torch.set_grad_enabled(with_grad)
    torch.set_default_dtype(dtype)
    for device in _DEVICES:
        torch.set_autocast_enabled(device, device in (autocast or ()))
    for device, dtype in (autocast or {}).items():
        torch.set_autocast_dtype(device, dtype)
