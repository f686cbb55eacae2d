"""Forward mode over flat tensors, since the pytrees of torch.func.jvp cost more than a layer."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from batching.core.internals import autograd, native
from batching.jacobians.pullback import Flat


def jvp(
    function: Flat, inputs: list[Tensor], tangents: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The tangents of a function's outputs, and its aux."""
    if torch.compiler.is_compiling():
        # PyTorch's tracing of forward mode fails on an input that is a view.
        copies = tuple(x.clone() for x in inputs)
        found: Any = torch.func.jvp(function, copies, tuple(tangents), has_aux=True)
        return found[1], found[2]
    # Nested levels of torch.func share the one dual level that autograd allows.
    dual_level = nullcontext() if autograd.count_jvps() else forward_ad.dual_level()
    with autograd.jvp_level() as number, autograd.forward_mode_enabled(True), dual_level:
        outputs, aux = function(*map(forward_ad.make_dual, inputs, tangents))
        moved = [native.detach_grad(_tangent_of(x), number) for x in outputs]
        return moved, [native.detach_grad(x, number) for x in aux]


def _tangent_of(dual: Tensor) -> Tensor:
    primal, tangent = forward_ad.unpack_dual(dual)
    return torch.zeros_like(primal) if tangent is None else tangent
