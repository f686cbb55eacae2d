"""Private facts about a plain tensor or a generator."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

# Counts the changes in place. It raises for a tensor that was made in inference mode.
version: Callable[[Tensor], int] = attrgetter("_version")
has_storage: Callable[[Tensor], bool] = _C._has_storage
# Tells apart storages, or generators, of which each access makes a new Python object.
identity: Callable[[torch.UntypedStorage | torch.Generator], int] = attrgetter("_cdata")
ragged_dim: Callable[[Tensor], int] = attrgetter("_ragged_idx")
# What a TorchFunctionMode sees when `_base` or `_version` is read.
BOOKKEEPING = Tensor._base.__get__, Tensor._version.__get__  # type: ignore[attr-defined, union-attr]


def set_version(tensor: Tensor, count: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (count,))


def keeping_versions(*tensors: Tensor) -> AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tensors)


def traced_value(size: Any) -> int | None:
    """What a symbolic size is in the call that is traced, if that does not depend on the data."""
    found: int | None = size if type(size) is int else size.node.hint
    return found


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def passes_class_on(kind: type[Tensor]) -> bool:
    """Whether operators on instances of a class from outside PyTorch go through that class."""
    is_off = kind.__torch_function__ is _C._disabled_torch_function_impl
    return not (is_off or kind.__module__.partition(".")[0] == "torch")


def overrides_functions(kind: type[Tensor]) -> bool:
    """Whether a class from outside PyTorch has a `__torch_function__` that does something."""
    owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    is_off = vars(owner)["__torch_function__"] is _C._disabled_torch_function_impl
    return not (is_off or owner.__module__.partition(".")[0] == "torch")


def without_data(kind: type[Any], like: Tensor) -> Any:
    """An instance of a subclass with `__torch_dispatch__`, which has only a shape and a dtype."""
    return kind._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)
