"""A mapped 0-d tensor as `alpha=` or `value=`, which PyTorch would ask for a Python number."""

from collections.abc import Callable

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import native
from batching.core.levels import Level

# By the name of an operator: the keyword of its factor, and the name of the operand that it scales.
_SCALED = {"add": ("alpha", "other"), "sub": ("alpha", "other"), "subtract": ("alpha", "other")}
_SCALED |= {"addcmul": ("value", "tensor1"), "addcdiv": ("value", "tensor1")}
_FUNCTIONS = {
    getattr(owner, name + suffix): names
    for name, names in _SCALED.items()
    for owner, suffix in ((torch, ""), (Tensor, ""), (Tensor, "_"))
}
_WIDE = torch.float32, torch.float64, torch.complex64, torch.complex128, torch.int64


def _scaled(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    if not kwargs:
        return NotImplemented
    keyword, name = _FUNCTIONS[func]
    factor = kwargs.get(keyword)
    if not (isinstance(factor, Tensor) and factor.ndim == 0 and native.is_mapped(factor)):
        return NotImplemented
    options = {key: x for key, x in kwargs.items() if key not in (keyword, name)}
    operand, others = (kwargs.get(name), args[1:]) if len(args) < 2 else (args[1], args[2:])
    tensors = [x for x in (*args[:1], operand, *others, *options.values()) if isinstance(x, Tensor)]
    if not args or not isinstance(operand, (Tensor, int, float)) or native.needs_grad(factor):
        return NotImplemented
    dtype = torch.result_type(args[0], operand)
    # Mixed dtypes are left to PyTorch, and so are its errors.
    if any(x.dtype != dtype for x in tensors) or not torch.can_cast(factor.dtype, dtype):
        return NotImplemented
    if factor.dtype == torch.bool or not (dtype in _WIDE or dtype.is_floating_point):
        return NotImplemented
    # PyTorch computes in float32 for narrower floats, and rounds once.
    wide = dtype if dtype in _WIDE else torch.float32
    operand = operand.to(wide) if isinstance(operand, Tensor) else operand
    result = func(args[0], operand * factor.to(args[0].device, wide), *others, **options)
    return result.to(dtype)


SPECIAL: dict[object, Callable[[Level, TorchFunction, Args, Kwargs], Tensor]] = dict.fromkeys(
    _FUNCTIONS, _scaled
)
