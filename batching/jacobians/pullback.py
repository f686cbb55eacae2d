"""Reverse mode over flat tensors, since the pytrees of torch.func.vjp cost more than a layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.autograd.functions import state
from batching.core.internals import autograd, native

Flat = Callable[..., tuple[list[Tensor], list[Tensor]]]
Pull = Callable[[list[Tensor]], Any]

_NO_HOOKS = (
    "Inside another transform, jacrev and hessian cannot differentiate through saved-tensor hooks, "
    "such as those of activation checkpointing. Turn them off, and use chunk_size to save memory."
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

    return outputs, _pull(outputs, tracked, inputs, torch.is_grad_enabled), aux


def plain_vjp(function: Flat, inputs: list[Tensor]) -> tuple[list[Tensor], Pull, list[Tensor]]:
    """`vjp` by ordinary autograd, which takes code that a transform refuses. None may be open."""
    count, with_grad = state.plain_orders, torch.is_grad_enabled()
    try:
        state.plain_orders += 1
        with torch.enable_grad():
            # A copy is no leaf, so the function may change it, or ask for `requires_grad_()`.
            tracked = [x.clone() if with_grad and x.requires_grad else _leaf(x) for x in inputs]
            outputs, aux = function(*(x.clone() for x in tracked))
    finally:
        state.plain_orders = count
    if count:
        _refuse_functions(outputs)
    own = {id(x) for x in tracked}
    has_history = with_grad and any(id(x) not in own for x in autograd.leaves([*outputs, *aux]))
    aux = aux if has_history else [x.detach() for x in aux]
    return outputs, _pull(outputs, tracked, inputs, lambda: has_history), aux


def _leaf(x: Tensor) -> Tensor:
    return (x.clone() if x.is_inference() else x.detach()).requires_grad_()


def _refuse_functions(outputs: list[Tensor]) -> None:
    """Autograd takes for a constant whatever a `backward` computes out of its sight."""
    for function in filter(None, map(autograd.function_of, autograd.nodes(outputs))):
        raise RuntimeError(
            f"This second derivative needs plain autograd, which cannot tell whether "
            f"{function.__name__}.backward is differentiable. Write that part in PyTorch "
            f"operators, or use torch.autograd.functional.hessian if you know that it is."
        )


def _pull(
    outputs: list[Tensor], tracked: list[Tensor], inputs: list[Tensor], records: Callable[[], bool]
) -> Pull:
    live = [n for n, output in enumerate(outputs) if output.requires_grad]

    def pull(grads: list[Tensor]) -> list[Tensor]:
        found: Any = [None] * len(inputs)
        if live:
            ends, seeds = [outputs[n] for n in live], [grads[n] for n in live]
            found = torch.autograd.grad(ends, tracked, seeds, True, records(), allow_unused=True)
        return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, found)]

    return pull
