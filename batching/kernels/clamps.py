"""`clamp` at bounds that stand for Python numbers, but are held in tensors."""

from typing import Any

from torch import Tensor

from batching.core.annotations import Args, Kwargs


def bounds_of(name: str, args: Args, kwargs: Kwargs) -> tuple[Any, Any] | None:
    """The lower and the upper one. None unless they are no tensors, and the result is a new one."""
    bounds = {**dict(zip(("max",) if name == "clamp_max" else ("min", "max"), args[1:])), **kwargs}
    if name.endswith("_") or not bounds.keys() <= {"min", "max"}:
        return None
    has_tensor = any(isinstance(x, Tensor) for x in bounds.values())
    return None if has_tensor else (bounds.get("min"), bounds.get("max"))


def at_numbers(x: Tensor, low: Any, high: Any) -> Tensor:
    """No gradient passes at a bound. From PyTorch 2.14, half of it would at a tensor."""
    x = x if low is None else x.where(x > low, x.detach().clamp(min=low))
    return x if high is None else x.where(x < high, x.detach().clamp(max=high))
