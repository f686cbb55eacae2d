"""What the rules of layers share: most fold the examples into a dim that the operator has."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from batching.core.internals import native
from batching.rules.arguments import batch_first, tensors_of
from batching.rules.operators.annotations import Dims, Result, Results
from batching.rules.registry import Info

R = TypeVar("R", Result, Results)
T = TypeVar("T", bound=Tensor | None)

# CUDA launches at most so many blocks along the second and third dim of a grid.
GRID_LIMIT = 65_535


def fold(tensor: Tensor, dim: int | None, size: int, into: int = 0) -> Tensor:
    """The tensor with its examples one after another along `into`, a dim of the example.

    The result has no gaps and no stride of 0, since many kernels ignore an operand's strides.
    """
    folded = batch_first(tensor, dim, size).movedim(0, into).flatten(into, into + 1)
    has_channels_last = folded.ndim > 3 and folded.movedim(1, -1).is_contiguous()
    return folded if has_channels_last else folded.contiguous()


def fold_all(values: Sequence[object], dims: Dims, size: int, into: int = 0) -> list[Any]:
    """`fold` for each tensor among the values."""
    return [
        fold(value, dim, size, into) if isinstance(value, Tensor) else value
        for value, dim in zip(values, dims)
    ]


def unfold(tensor: T, size: int, dim: int = 0) -> T:
    """Undo `fold`: the examples come to lie in `dim`. A result not asked for stays None."""
    if tensor is None:
        return tensor
    return tensor.unflatten(dim, (size, tensor.shape[dim] // size))


def unfold_all(tensors: Iterable[T], size: int, dim: int = 0) -> tuple[T, ...]:
    return tuple(unfold(tensor, size, dim) for tensor in tensors)


def in_blocks(
    most: int, rule: Callable[..., R], info: Info, in_dims: Dims, *args: object, **kwargs: object
) -> R:
    """Run a rule on at most so many examples at a time, where its kernel has a limit."""
    size, most = info.batch_size, max(most, 1)
    if not isinstance(size, int) or size <= most:
        return rule(info, in_dims, *args, **kwargs)
    sizes = [min(most, size - start) for start in range(0, size, most)]
    columns = [
        x.split(sizes, dim) if isinstance(x, Tensor) and dim is not None else [x] * len(sizes)
        for x, dim in zip(args, in_dims)
    ]
    blocks: list[Any] = [
        rule(info._replace(batch_size=count), in_dims, *block, **kwargs)
        for count, *block in zip(sizes, *columns)
    ]
    outputs, dims = blocks[0]
    if isinstance(outputs, Tensor):
        return torch.cat([block[0] for block in blocks], dims), dims  # type: ignore[return-value]
    joined = [
        output if output is None or dim is None else torch.cat([b[0][n] for b in blocks], dim)
        for n, output in enumerate(outputs)
        for dim in [dims if isinstance(dims, int) else dims[n]]
    ]
    return tuple(joined), dims  # type: ignore[return-value]


def with_aligned_rows(tensor: Tensor) -> Tensor:
    """The tensor with each row at a multiple of 16 elements, as some fused kernels need."""
    width = tensor.shape[-1]
    if width % 16 == 0:
        return tensor.contiguous()
    return torch.nn.functional.pad(tensor, (0, -width % 16)).contiguous()[..., :width]


def mapped_anywhere(*args: object, **kwargs: object) -> bool:
    """Whether any level maps an argument. The `when` of a decomposition in front."""
    return any(map(native.is_mapped, tensors_of((*args, *kwargs.values()))))


def has_unusual_size(*args: object, **kwargs: object) -> bool:
    """The `when` for a native kernel that folds the examples in with plain integers.

    It would fix a symbolic number of examples, and with none it loses the dim that it folds into.
    """
    size = native.innermost_size()
    return type(size) is not int or size == 0


def needs_grad(*values: object) -> bool:
    """Whether autograd, at any level, records what is computed from these arguments."""
    return torch.is_grad_enabled() and any(map(native.needs_grad, tensors_of(values)))
