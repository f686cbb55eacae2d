"""Arithmetic on lists of tensors, which an accelerator does in a few kernels for the whole list."""

from collections.abc import Sequence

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
