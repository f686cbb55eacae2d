"""What autograd keeps private about its graph, and PyTorch about the functions that build it."""

from collections.abc import Callable

import torch
from torch import Tensor

# What a TorchFunctionMode sees of `F.grouped_mm`.
grouped_mm_function: Callable[..., Tensor] = torch._grouped_mm
# The class of the nodes at which gradients reach a leaf, which is their `variable`.
LEAF_NODE: type = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def accumulation_hooks(leaf: Tensor) -> dict[int, Callable[[Tensor], None]]:
    """The hooks that run once `.grad` is filled, in the very dict that autograd reads."""
    return leaf._post_accumulate_grad_hooks or {}


def node_class(function: type[torch.autograd.Function]) -> type:
    """The class of the nodes that a Function puts in the graph."""
    found: type = function._backward_cls  # type: ignore[attr-defined]
    return found
