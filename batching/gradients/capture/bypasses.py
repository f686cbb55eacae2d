"""Notices a backward pass, written in Python, that reaches a parameter by a way of its own.

No tap sees that gradient, so the examples have to run again, in the loop.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from batching.autograd import nodes
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import graphs, modes, native
from batching.gradients.capture.taps import Taps
from batching.gradients.models import ModelSnapshot, grads_set_aside
from batching.rules.arguments import tensors_of

CURE = "Pass the parameter to that Function, and return its gradient."


class Bypassed(Exception):
    pass


class _Uses(modes.Mode):
    """Notes the tensors for which a graph is recorded."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        if torch.is_grad_enabled():
            self.ids.update(map(id, tensors_of((*args, *kwargs.values()))))
        return func(*args, **kwargs)

    def start(self, *grads: object) -> None:
        modes.push_mode(self)

    def stop(self, *grads: object) -> None:
        modes.remove(self)


@contextlib.contextmanager
def noticed(taps: Taps, model: ModelSnapshot) -> Iterator[None]:
    """Around a backward pass."""
    if not taps.foreign:
        yield
        return
    uses = _Uses()
    while taps.foreign:
        # Ours gives a Function the parameters themselves, and so may run its module again.
        if type(node := taps.foreign.pop()) is not graphs.node_class(nodes.Node):
            node.register_prehook(uses.start)
            node.register_hook(uses.stop)
    with grads_set_aside([*model.parameters, *model.left_out]):
        yield
        with native.without_modes():
            grads = [parameter.grad for parameter in model.parameters]
        for name, parameter, grad in zip(model.names, model.parameters, grads):
            if grad is not None or id(parameter) in uses.ids:
                raise Bypassed(f"a backward pass of an autograd.Function reaches {name} by itself")
