"""What the rules of layers share: most fold the examples into a dim that the operator has."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native
from batching.rules.arguments import batch_first, tensors_of


def fold(tensor: Tensor, dim: int | None, size: int, into: int = 0) -> Tensor:
    """The tensor with its examples one after another along `into`, a dim of the example."""
    return batch_first(tensor, dim, size).movedim(0, into).flatten(into, into + 1)


def fold_all(values: Sequence[Any], dims: Sequence[Any], size: int, into: int = 0) -> list[Any]:
    """`fold` for each tensor among the values."""
    return [
        fold(value, dim, size, into) if isinstance(value, Tensor) else value
        for value, dim in zip(values, dims)
    ]


def unfold(tensor: Any, size: int, dim: int = 0) -> Any:
    """Undo `fold`: the examples come to lie in `dim`. A result not asked for stays None."""
    if tensor is None:
        return None
    return tensor.unflatten(dim, (size, tensor.shape[dim] // size))


def with_aligned_rows(tensor: Tensor) -> Tensor:
    """The tensor with each row at a multiple of 16 elements, as some fused kernels need."""
    width = tensor.shape[-1]
    if width % 16 == 0:
        return tensor.contiguous()
    return torch.nn.functional.pad(tensor, (0, -width % 16)).contiguous()[..., :width]


def mapped_anywhere(*args: Any, **kwargs: Any) -> bool:
    """Whether any level maps an argument. The `when` of a decomposition in front."""
    return any(map(native.is_mapped, tensors_of((*args, *kwargs.values()))))


def has_unusual_size(*args: Any, **kwargs: Any) -> bool:
    """The `when` for a native kernel that folds the examples in with plain integers.

    It would fix a symbolic number of examples, and with none it loses the dim that it folds into.
    """
    size = native.innermost_size()
    return type(size) is not int or size == 0


def needs_grad(*values: Any) -> bool:
    """Whether autograd, at any level, records what is computed from these arguments."""
    return torch.is_grad_enabled() and any(map(native.needs_grad, tensors_of(values)))


def in_forward_ad() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def without_autocast() -> Any:
    """A context for the insides of an operator that autocast leaves alone."""
    return torch._C._DisableAutocast()


def require(condition: Tensor, message: str) -> None:
    """Raise unless the condition holds everywhere. Unlike `if`, this can be mapped and traced."""
    with native.without_transforms():
        torch._assert_async(native.plain(condition).all(), message)
