"""Running an operator that writes, in place or to `out=`, through the one that does not."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Op
from batching.rules import registry

_TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory"}
# Without a dtype of their own, these compute in that of `out`.
_COMPUTE_AS_OUT = {"sum", "nansum", "prod", "mean", "nanmean", "cumsum", "cumprod"}


@cache
def functional(op: Op) -> Op | None:
    """The overload that returns what this one writes, if there is one."""
    name = dispatcher.base_name(op)
    if not registry.has_out(op):
        if not _writes_only_first(op):
            return None
        name = f"__{name[3:]}" if name.endswith("__") else name[:-1]
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    wanted = _inputs(op, set())
    candidates = [] if packet is None else registry.overloads(packet)
    for ignored in (set(), _TENSOR_OPTIONS):
        for candidate in candidates:
            if not dispatcher.is_mutable(candidate) and _inputs(candidate, ignored) == wanted:
                return candidate
    return None


def _writes_only_first(op: Op) -> bool:
    """Only in ATen does a name say what an operator computes."""
    arguments = dispatcher.schema(op).arguments
    written = [bool(x.alias_info and x.alias_info.is_write) for x in arguments]
    return (
        op.namespace == "aten"
        and dispatcher.base_name(op).endswith("_")
        and dispatcher.base_name(op) != "set_"
        and torch.Tag.inplace_view not in op.tags
        and written == [True] + [False] * (len(arguments) - 1)
        and isinstance(arguments[0].type, torch.TensorType)
    )


def _inputs(op: Op, ignored: set[str]) -> list[tuple[str, str]]:
    return [
        (str(x.type), x.name if x.kwarg_only else "")
        for x in dispatcher.schema(op).arguments
        if not x.is_out and not (x.kwarg_only and x.name in ignored)
    ]


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """From a kernel or a decomposition. NotImplemented if the operator has no functional twin."""
    twin = functional(op)
    if twin is None:
        return NotImplemented
    if registry.has_out(op):
        return to_out(op, twin, args, kwargs)
    target = args[0]
    result = compute(twin, args, kwargs)
    if result.shape != target.shape:
        raise RuntimeError(
            f"{op.name()} cannot write a result of shape {list(result.shape)} into a tensor of "
            f"shape {list(target.shape)}. Use the operator that is not in place."
        )
    return _write(op, target, result)


def compute(twin: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """What an in-place operator will write into its first argument."""
    target = args[0]
    if torch.is_grad_enabled() and any(map(_needs_grad, args)):
        # Autograd may keep the old values, which the write would destroy.
        old = target.clone()
        args = [old if arg is target else arg for arg in args]
    return twin(*args, **kwargs)


def _needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and native.needs_grad(value)


def to_out(op: Op, twin: Op, args: Args, kwargs: Kwargs) -> Any:
    names = [argument.name for argument in dispatcher.schema(op).arguments if argument.is_out]
    outs = [kwargs[name] for name in names]
    kwargs = {name: value for name, value in kwargs.items() if name not in names}
    keywords = {x.name for x in dispatcher.schema(twin).arguments if x.kwarg_only}
    if "device" in keywords and dispatcher.base_name(op) != "_to_copy":
        kwargs = {"dtype": outs[0].dtype, "device": outs[0].device, **kwargs}
    elif dispatcher.base_name(op) in _COMPUTE_AS_OUT and kwargs.get("dtype") is None:
        kwargs["dtype"] = outs[0].dtype
    results = twin(*args, **kwargs)
    for out, result in zip(outs, [results] if len(outs) == 1 else results, strict=True):
        pairs = zip(out, result, strict=True) if isinstance(out, list) else [(out, result)]
        for target, value in pairs:
            _write(
                op, target if target.shape == value.shape else target.resize_(value.shape), value
            )
    if not dispatcher.schema(op).returns:
        return None
    return outs[0] if len(outs) == 1 else tuple(outs)


def _write(op: Op, target: Tensor, value: Tensor) -> Tensor:
    if value.dtype != target.dtype and not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(
            f"{op.name()} gives {value.dtype}, which can't be cast to the {target.dtype} of the "
            f"tensor that it writes. Convert that tensor first."
        )
    return target.copy_(value)
