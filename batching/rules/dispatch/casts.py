"""Autocast. It sits below the batching kernels, so it sees their parts and not the operator."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from batching.core.annotations import Args, Kwargs
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Kernel, Op
from batching.rules import arguments

KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "mps": "AutocastMPS", "xpu": "AutocastXPU"}


def kernel_for(name: str, args: Args) -> Kernel | None:
    """What casts the arguments as in a plain call, and calls the operator with autocast off."""
    for tensor in arguments.tensors_of(args):
        device = tensor.device.type
        key = KEYS.get(device)
        if key and torch.is_autocast_enabled(device) and dispatcher.has_autocast(name, key):
            return dispatcher.kernel_of(name, key)
    return None


def run(op: Op, keys: torch.DispatchKeySet, args: Args, kwargs: Kwargs) -> Any:
    """From a vmap kernel under autocast. NotImplemented if autocast may see the parts."""
    if (cast := kernel_for(op.name(), args)) is not None:
        return _from_the_top(partial(cast, keys, *args, **kwargs))
    if _is_opaque(op):
        return _from_the_top(partial(_without_autocast, op, args, kwargs))
    return NotImplemented


@cache
def _is_opaque(op: Op) -> bool:
    """Whether a plain call casts nothing, not even inside."""
    if op.namespace != "aten" or dispatcher.base_name(op) == "linalg_pinv":
        return False
    # mv is made of addmv_, and autocast leaves operators that write alone.
    if dispatcher.is_mutable(op) or dispatcher.base_name(op) == "mv":
        return True
    keys = (dispatcher.COMPOSITE, "CompositeExplicitAutograd")
    return not any(dispatcher.has_kernel(op.name(), key) for key in keys)


def _without_autocast(op: Op, args: Args, kwargs: Kwargs) -> Any:
    with dispatcher.without_autocast():
        return op(*args, **kwargs)


def _from_the_top(call: Callable[[], Any]) -> Any:
    """Call as the mapped function would.

    The levels below get the autocast state with which the operator entered this one, so turning
    autocast off inside a kernel would not reach them. The level is opened a second time instead.
    """
    size, randomness, below = (
        native.innermost_size(),
        native.innermost_randomness(),
        native.depth() - 1,
    )

    def reopened() -> Any:
        try:
            native.open_vmap(size, randomness)
            return call()
        finally:
            native.close_to(below)

    return dispatcher.lowered(reopened)
