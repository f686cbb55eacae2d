"""What a call needs to know of the model, and how it leaves each `.grad` as it was."""

import threading
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from batching.core.internals import graphs, modules, native
from batching.gradients.capture import taps

# Held while a model is not as its owner left it.
_changing = threading.RLock()


class ModelSnapshot:
    """A model as it is at one call: layers may have been frozen or switched since the last.

    `chosen` has names as `named_parameters` gives them. The other parameters count as frozen.
    """

    def __init__(self, model: nn.Module, owner: str, chosen: Container[str] | None = None) -> None:
        self.root = model
        self.modules, named = modules.contents(model)
        trainable = {name: x for name, x in named.items() if x.requires_grad}
        self.left_out: list[Tensor] = [
            trainable.pop(name)
            for name in [*trainable]
            if chosen is not None and name not in chosen
        ]
        self.names, self.parameters = list(trainable), list(trainable.values())
        for name, parameter in trainable.items():
            if nn.parameter.is_lazy(parameter):
                raise ValueError(
                    f"{owner}: the parameter {name} has no shape yet. Call the model once first."
                )

    def has_backward_hooks(self) -> bool:
        with native.without_modes():
            return any(map(graphs.has_hooks, self.parameters))

    def normalises_over_batch(self) -> bool:
        return any(
            isinstance(module, modules.BatchNorm)
            and (module.training or module.running_mean is None)
            for module in self.modules
        )

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Compiled code would hide its parameters from us."""
        if not any(map(modules.is_compiled, self.modules)):
            yield
            return
        with _changing, torch.compiler.set_stance("force_eager"):
            yield

    def plain_gradients(self, loss: Tensor) -> Sequence[Tensor | None]:
        """The gradients of one example's loss, by ordinary autograd."""
        if not (loss.requires_grad and self.parameters):
            return []
        # The graph is kept because part of it may be from before the call, and serve every example.
        nodes = taps.nodes(loss)
        has_frozen = not all(parameter.requires_grad for parameter in self.parameters)
        if not (has_frozen or any(isinstance(node, BackwardCFunction) for node in nodes)):
            # A hook may run a backward pass of its own too, as synthetic gradients do.
            with grads_set_aside(self.parameters):
                found = torch.autograd.grad(loss, self.parameters, None, True, allow_unused=True)
                return list(map(_added, found, [x.grad for x in self.parameters]))
        # A Function may run a backward pass of its own, as a checkpoint does, and so fill `.grad`.
        with grads_set_aside({*self.parameters, *self.left_out, *taps.leaves(nodes)}):
            loss.backward(retain_graph=True)
            return [parameter.grad for parameter in self.parameters]


def _added(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return one if other is None else other if one is None else one.to_dense() + other


@contextmanager
def grads_set_aside(leaves: Collection[Tensor]) -> Iterator[None]:
    """Also keeps from running the hooks that wait for a `.grad`, such as an optimizer's step."""
    with _changing:
        with native.without_modes():
            hooks = list(map(graphs.accumulation_hooks, leaves))
            grads, held = [leaf.grad for leaf in leaves], list(map(dict, hooks))
        try:
            for leaf, own in zip(leaves, hooks):
                leaf.grad = None
                own.clear()
            yield
        finally:
            for leaf, grad, own, before in zip(leaves, grads, hooks, held):
                leaf.grad = grad
                own.update(before)
