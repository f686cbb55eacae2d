"""What autograd keeps private about its graph, and PyTorch about the functions that build it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

grouped_mm: Callable[..., Tensor] = torch._grouped_mm
# The class of the nodes at which gradients reach a leaf, which is their `variable`.
LEAF_NODE: type = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def in_dual_level() -> bool:
    return bool(forward_ad._current_level >= 0)


def saves_through_hooks() -> bool:
    """Whether tensors saved for the backward pass go through hooks, as in a checkpoint."""
    hooks: Any = torch._C._autograd
    return hooks._top_saved_tensors_default_hooks(True) is not None


def node_class(function: type[torch.autograd.Function]) -> type:
    """The class of the nodes that a Function puts in the graph."""
    found: type = function._backward_cls  # type: ignore[attr-defined]
    return found
