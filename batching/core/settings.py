"""The settings of PyTorch that a function may switch, and switch back before it returns.

A run that is abandoned between the two would leave them to the next one.
"""

import torch
from torch import get_default_dtype, is_grad_enabled

from batching.core.internals import callers
from batching.core.internals.dispatcher import any_autocast

_DEVICES = "cpu", "cuda", "mps", "xpu"

# Grad mode, the default dtype, and by device the dtype of autocast where it is on.
Settings = tuple[bool, torch.dtype, tuple[tuple[str, torch.dtype], ...] | None]


def current() -> Settings:
    if not any_autocast():
        return is_grad_enabled(), get_default_dtype(), None
    devices = filter(torch.is_autocast_enabled, _DEVICES)
    dtypes = tuple((x, torch.get_autocast_dtype(x)) for x in devices)
    return is_grad_enabled(), get_default_dtype(), dtypes


def restore(settings: Settings) -> None:
    if settings == current():
        return
    with_grad, dtype, autocast = settings
    torch.set_grad_enabled(with_grad)
    torch.set_default_dtype(dtype)
    for device in _DEVICES:
        torch.set_autocast_enabled(device, device in dict(autocast or ()))
    for device, dtype in autocast or ():
        torch.set_autocast_dtype(device, dtype)


# Also autocast's dtypes where it is off, how deeply it is nested, and whether it caches casts.
Complete = tuple[Settings, tuple[torch.dtype, ...], int, bool]

# The functions that change no other state than this.
SETTERS = (
    *(callers.set_grad_enabled, torch.set_autocast_enabled, torch.set_autocast_dtype),
    *(torch.autocast_increment_nesting, torch.autocast_decrement_nesting),
    *(torch.set_autocast_cache_enabled, torch.clear_autocast_cache),
)


def complete() -> Complete:
    torch.autocast_increment_nesting()
    dtypes = tuple(map(torch.get_autocast_dtype, _DEVICES))
    return current(), dtypes, torch.autocast_decrement_nesting(), torch.is_autocast_cache_enabled()


def restore_completely(settings: Complete) -> None:
    if (now := complete()) == settings:
        return
    restore(settings[0])
    for device, dtype in zip(_DEVICES, settings[1]):
        torch.set_autocast_dtype(device, dtype)
    for _ in range(abs(settings[2] - now[2])):
        (
            torch.autocast_increment_nesting
            if settings[2] > now[2]
            else torch.autocast_decrement_nesting
        )()
    torch.set_autocast_cache_enabled(settings[3])
    if settings[1:] != now[1:]:
        torch.clear_autocast_cache()  # it knows a weight, but not the dtype that it was cast to
