"""Arithmetic on lists of tensors, which an accelerator does in a few kernels for the whole list."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def add_each(targets: list[Tensor], values: list[Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, values)


def copy_each(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(values))


def divide_each(targets: list[Tensor], divisor: float) -> None:
    if targets:
        torch._foreach_div_(targets, divisor)


def joined(parts: list[Tensor]) -> Tensor:
    """The elements of all, in a new vector."""
    flat: Tensor = torch._C._nn.flatten_dense_tensors(parts)
    return flat.clone() if len(parts) == 1 else flat


def for_each(name: str) -> Callable[..., Any]:
    """The function that applies the tensor method of this name to each tensor of a list."""
    function: Callable[..., Any] = getattr(torch, f"_foreach_{name}")
    return function


def fused_step(name: str) -> Callable[..., Any]:
    """The function behind `fused=True` in the optimiser of this name."""
    function: Callable[..., Any] = getattr(torch, f"_fused_{name}_")
    return function
