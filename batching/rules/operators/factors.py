"""A mapped 0-d tensor as `alpha=`, `beta=` or `value=`, which PyTorch would ask for a number."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import native
from batching.core.levels import Level

# By the name of an operator: the keyword of the factor on its second operand, and its operands.
_SCALED: dict[str, Any] = dict.fromkeys(("add", "sub", "subtract"), ("alpha", ("other",)))
_SCALED |= dict.fromkeys(("addcmul", "addcdiv"), ("value", ("tensor1", "tensor2")))
_SCALED |= dict.fromkeys(("addbmm", "baddbmm"), ("alpha", ("batch1", "batch2")))
_SCALED |= {"addmm": ("alpha", ("mat1", "mat2")), "addmv": ("alpha", ("mat", "vec"))}
_SCALED |= {"addr": ("alpha", ("vec1", "vec2"))}
_FUNCTIONS: dict[object, Any] = {
    getattr(owner, name + suffix): (*names, bool(suffix))
    for name, names in _SCALED.items()
    for owner, suffix in ((torch, ""), (Tensor, ""), (Tensor, "_"))
}
_WIDE = torch.float32, torch.float64, torch.complex64, torch.complex128, torch.int64
KEYWORDS = "alpha", "beta", "value"


def _is_factor(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and native.is_mapped(value)


def scaled(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """The call with each factor multiplied into its operand."""
    if not (kwargs and args and any(_is_factor(kwargs.get(key)) for key in KEYWORDS)):
        return NotImplemented
    keyword, names, in_place = _FUNCTIONS[func]
    options = {key: x for key, x in kwargs.items() if key not in names}
    first, operands = args[0], [*args[1:], *map(kwargs.get, names[len(args) - 1 :])]
    factors = {key: options.pop(key) for key in (keyword, "beta") if _is_factor(options.get(key))}
    if not _is_usual(first, operands, list(factors.values()), len(names)):
        return NotImplemented
    dtype = first.dtype
    # PyTorch computes in float32 for narrower floats, and rounds once.
    wide = dtype if dtype in _WIDE else torch.float32
    is_product = len(names) == 2 and keyword == "alpha"
    if wide != dtype if is_product else "beta" in factors:
        return NotImplemented
    if (factor := factors.get(keyword)) is not None:
        operand = operands[0].to(wide) if isinstance(operands[0], Tensor) else operands[0]
        operands[0] = operand * factor.to(first.device, wide)
    if (beta := factors.get("beta")) is not None:
        # With a zero there, PyTorch does not read the tensor, which may hold NaN.
        term = torch.where(beta == 0, 0, first * beta.to(first.device, wide))
        first = first.copy_(term) if in_place else term
    result = func(first, *operands, **options)
    return result if "out" in options else result.to(dtype)


def _is_usual(first: object, operands: list[Any], factors: list[Tensor], count: int) -> bool:
    """Mixed dtypes are left to PyTorch, and so are its errors."""
    if not isinstance(first, Tensor) or len(operands) != count:
        return False
    dtype = first.dtype
    return (
        (dtype in _WIDE or dtype.is_floating_point)
        and all(isinstance(x, (Tensor, int, float)) for x in operands)
        and (count == 1 or all(x.dtype == dtype for x in operands if isinstance(x, Tensor)))
        and all(torch.result_type(first, x) == dtype for x in operands)
        and all(x.dtype != torch.bool and torch.can_cast(x.dtype, dtype) for x in factors)
        and not any(map(native.needs_grad, factors))
    )


SPECIAL: dict[object, Callable[[Level, TorchFunction, Args, Kwargs], Any]] = dict.fromkeys(
    _FUNCTIONS, scaled
)
