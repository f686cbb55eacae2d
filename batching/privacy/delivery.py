"""What a private step leaves in `.grad`, and whether an update has used it since."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from batching import rejoin
from batching.core import devices
from batching.core.internals import lists, native, tensors
from batching.distributed.models import is_sharded

# In elements. Smaller parameters are copied, and larger ones get a checksum.
_SMALL = 1 << 12
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# The deliveries of which a gradient is alive. Their functions may be gone.
_recent: list["Delivery"] = []


class Delivery:
    """The gradients of one step, as they are put in place."""

    def __init__(self, parameters: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        _follow_optimizers()
        self.parameters = list(map(weakref.ref, parameters))
        self.grads = {id(x): (weakref.ref(x), tensors.version(x)) for x in grads}
        self.versions = list(map(tensors.version, parameters))
        self.values = _fingerprint(parameters) if devices.may_read_values() else []
        self.was_stepped = False
        for parameter, grad in zip(parameters, grads):
            parameter.grad = grad
        _recent[:] = [*filter(Delivery.is_alive, _recent), self]

    def is_alive(self) -> bool:
        return any(grad() is not None for grad, _ in self.grads.values())

    def made(self, grad: Tensor | None) -> bool:
        return grad is not None and id(grad) in self.grads and self.grads[id(grad)][0]() is grad

    def is_unused(self) -> bool:
        """Whether the gradients are all in place, and no parameter has moved."""
        if self.was_stepped or not (self.values and devices.may_read_values()):
            return False
        parameters: list[Any] = [parameter() for parameter in self.parameters]
        for parameter, version in zip(parameters, self.versions):
            if parameter is None or parameter.is_meta or not self.made(parameter.grad):
                return False
            if tensors.version(parameter) != version:
                return False
        # Only the values show a write through `.data`. That is rare enough to wait for a device.
        now = _fingerprint(parameters)
        if [x.device for x in now] != [x.device for x in self.values]:
            return False
        is_as_before = all(map(torch.equal, now, self.values))
        return is_as_before and any(_local(x.grad).any() for x in parameters)


def clear_others(parameters: Iterable[Tensor]) -> None:
    """Drop each `.grad` but those that another private step has left for the coming update."""
    is_unused = functools.cache(Delivery.is_unused)
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            source = next((x for x in _recent if x.made(grad)), None)
            is_intact = source and source.grads[id(grad)][1] == tensors.version(grad)
            if not (parameter.requires_grad and is_intact and is_unused(source)):
                parameter.grad = None


def feeds(optimizer: Optimizer) -> list[Delivery]:
    """The deliveries of which the optimizer would apply a gradient."""
    grads = [x.grad for group in optimizer.param_groups for x in group["params"]]
    return [delivery for delivery in _recent if any(map(delivery.made, grads))]


def _in_a_map(*arguments: object) -> None:
    """An optimizer that examples step together holds their own tensors, and none of a model."""


@functools.cache
def _follow_optimizers() -> None:
    """A fused optimizer leaves the version counters alone, and at a rate of 0 the values too."""

    @rejoin.means(_in_a_map)
    @native.never_compiled
    def after_step(optimizer: Optimizer, *arguments: object) -> None:
        for delivery in feeds(optimizer):
            delivery.was_stepped = True

    register_optimizer_step_post_hook(after_step)


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return local if local.layout is torch.strided else local.detach().to_dense()


@torch.no_grad()
def _fingerprint(parameters: Sequence[Tensor]) -> list[Tensor]:
    found = []
    small: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for values in map(_local, parameters):
        if values.numel() < _SMALL:
            small.setdefault((values.dtype, values.device), []).append(values)
        else:
            bits = _bits(values)
            found.append(bits.sum(dtype=bits.dtype if bits.itemsize > 2 else torch.int32))
    return found + [_bits(lists.joined(alike)) for alike in small.values()]


def _bits(values: Tensor) -> Tensor:
    """Unlike the values, these equal themselves where there is a NaN."""
    values = torch.view_as_real(values) if values.is_complex() else values
    return values.view(_INTEGERS[values.itemsize])
