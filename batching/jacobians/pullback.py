"""Reverse mode over flat tensors, since the pytrees of torch.func.vjp cost more than a layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native

Flat = Callable[..., tuple[list[Tensor], list[Tensor]]]
Pull = Callable[[list[Tensor]], Any]

_NO_HOOKS = (
    "jacrev and hessian cannot differentiate through saved-tensor hooks, such as those of "
    "activation checkpointing. Turn them off, and use chunk_size to save memory."
)


def vjp(function: Flat, inputs: list[Tensor]) -> tuple[list[Tensor], Pull, list[Tensor]]:
    """The outputs of a function, the map from their gradients to the inputs', and its aux."""
    if torch.compiler.is_compiling():
        return torch.func.vjp(function, *inputs, has_aux=True)  # type: ignore[return-value]
    depth, allowed, hooks = native.depth(), native.requires_grad_allowed(), native.hooks_refusal()
    try:
        try:
            number = native.open_grad()
            native.refuse_hooks(_NO_HOOKS, False)
            with torch.enable_grad():
                native.allow_requires_grad(True)
                tracked = [native.attach_grad(x, number).requires_grad_() for x in inputs]
                native.allow_requires_grad(allowed)
                outputs, aux = function(*tracked)
            aux = [native.detach_grad(x, number) for x in aux]
        finally:
            native.close_to(depth)
    finally:
        native.allow_requires_grad(allowed)
        native.allow_hooks() if hooks is None else native.refuse_hooks(hooks, False)

    live = [n for n, output in enumerate(outputs) if output.requires_grad]

    def pull(grads: list[Tensor]) -> list[Tensor]:
        found: Any = [None] * len(inputs)
        if live:
            ends, seeds = [outputs[n] for n in live], [grads[n] for n in live]
            found = torch.autograd.grad(
                ends, tracked, seeds, True, torch.is_grad_enabled(), allow_unused=True
            )
        return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, found)]

    return outputs, pull, aux
