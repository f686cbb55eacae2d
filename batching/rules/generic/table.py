"""The decompositions for operators that have no other way to run: PyTorch's, and a few more."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import dispatcher
from batching.core.internals.dispatcher import Op
from batching.rules import registry

Table = dict[Op, Callable[..., Any]]

# Their decompositions are meant for tracing, and give other values or aliases than a plain call.
_UNFAITHFUL = ["lift", "lift_fresh", "resize_as", "_fused_dropout"]


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(x.device, x.dtype).expand(x.shape).clone()


def _fill(x: Tensor, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return x.clone().fill_(value)
    if value.ndim:
        raise RuntimeError(f"fill takes a 0-d value, but got one of shape {list(value.shape)}.")
    return _copy(x, value)


def _aminmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, ...]:
    return tuple(torch.aminmax(x, dim=dim, keepdim=keepdim))


def _glu_jvp(result: Tensor, x: Tensor, tangent: Tensor, dim: int) -> Tensor:
    gate = x.chunk(2, dim)[1].sigmoid()
    of_value, of_gate = tangent.chunk(2, dim)
    return of_value * gate + of_gate * result * (1 - gate)


def _glu_backward_jvp(
    grad_x: Tensor, grad: Tensor, x: Tensor, grad_tangent: Tensor, tangent: Tensor, dim: int
) -> Tensor:
    (value, logit), (of_value, of_logit) = x.chunk(2, dim), tangent.chunk(2, dim)
    gate = logit.sigmoid()
    slope = gate * (1 - gate)
    first = grad_tangent * gate + grad * slope * of_logit
    second = grad_tangent * value + grad * (of_value + value * (1 - 2 * gate) * of_logit)
    return torch.cat([first, second * slope], dim)


_OWN: dict[str, Callable[..., Any]] = {
    "copy": _copy,
    "fill": _fill,
    "zero": lambda x: x.clone().zero_(),
    "glu_jvp": _glu_jvp,
    "glu_backward_jvp": _glu_backward_jvp,
    "_aminmax": _aminmax,
    "_stack": torch.stack,
    "_lazy_clone": torch.clone,
    "_logcumsumexp": torch.logcumsumexp,
    "_reshape_copy": lambda x, size: x.reshape(size).clone(),
}


@cache
def known() -> Table:
    """Every decomposition that we know of, also for operators that need none."""
    table = dispatcher.decompositions()
    for name, function in _OWN.items():
        table.update(dict.fromkeys(registry.overloads(name), function))
    return table


@cache
def defaults() -> Table:
    """Those that run where there is neither a rule nor a native kernel."""
    unfaithful = registry.overloads(_UNFAITHFUL)
    return {
        op: function
        for op, function in known().items()
        if op.namespace == "aten"
        and dispatcher.is_dispatched(op)
        and not (dispatcher.is_mutable(op) or op in unfaithful)
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not dispatcher.has_kernel(op.name(), dispatcher.BATCHED)
    }
