"""Tensors that have a shape and no data, and the private names that the compiler has to know."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms

# What `torch.func.grad` and `grad_and_value` call, with `(func, argnums, has_aux, args, kwargs)`.
grad = eager_transforms.grad_impl
grad_and_value = eager_transforms.grad_and_value_impl
# Under it, an operator reaches neither a dispatch mode nor a subclass.
undispatched: Any = torch._C._DisableTorchDispatch
# Whether the backward pass that runs has `retain_graph`.
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


class Staged(Tensor):
    """A tensor of a function that is being compiled. Code that reads its data fails."""

    __slots__ = ("_array", "_block")
    # What the compiler holds for it, and where in the graph it was made.
    _array: Any
    _block: Any

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> Any:  # type: ignore[override]
        raise RuntimeError("A tensor of a function that was being compiled is used afterwards.")

    @classmethod
    def shaped(cls, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> "Staged":
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device="cpu")  # type: ignore[return-value, arg-type]


def in_aten_terms(op: Any) -> Any:
    """For an operator of `prims`, into which PyTorch's decompositions lead, what it stands for."""
    return getattr(op, "impl_aten", None) if op.namespace == "prims" else None
