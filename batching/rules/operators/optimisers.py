"""The operators behind `foreach=True` and `fused=True` in `torch.optim`, a tensor at a time.

Their settings are Python numbers in their schemas, so no rule could take one for each example.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import lists, native
from batching.core.levels import Level
from batching.rules.arguments import tensors_of
from batching.rules.operators import factors

_METHODS = "add", "sub", "mul", "div", "pow", "lerp", "addcmul", "addcdiv", "clamp_min", "clamp_max"
_ALIASES = {"maximum": "clamp_min", "minimum": "clamp_max"}


def _for_each(method: str, level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    given = (*args, *kwargs.values())
    if not any(x.ndim == 0 and native.is_mapped(x) for x in tensors_of(given[1:])):
        return NotImplemented
    count = len(args[0]) if isinstance(args[0], (list, tuple)) else 0
    for value in given:
        if len(value) != count if isinstance(value, (list, tuple)) else getattr(value, "ndim", 0):
            return NotImplemented
    if not count or not set(kwargs) <= set(factors.KEYWORDS):
        return NotImplemented
    function, results = getattr(Tensor, method), []
    for n in range(count):
        row, options = [x[n] if isinstance(x, (list, tuple)) else x for x in args], dict(kwargs)
        if len(row) == 4:
            options["value"] = row.pop()
        found = factors.scaled(level, function, row, options) if options else NotImplemented
        results.append(function(*row, **options) if found is NotImplemented else found)
    return args[0] if method.endswith("_") else tuple(results)


def _fused(
    step: Callable[..., None], level: Level, func: object, args: Args, kwargs: Kwargs
) -> Any:
    options = dict(kwargs)
    if options.pop("grad_scale", None) is not None or options.pop("found_inf", None) is not None:
        return NotImplemented
    given = list(tensors_of((*args, *options.values())))
    dtypes = {x.dtype for x in args[0]}
    if not any(map(native.is_mapped, given)) or not dtypes <= {torch.float32, torch.float64}:
        return NotImplemented
    maximize = options.pop("maximize")
    for n, (parameter, grad) in enumerate(zip(*args[:2])):
        state = [tensors[n] if tensors else None for tensors in args[2:]]
        step(parameter, -grad if maximize else grad, *state, **options)
    return None


def _decayed(grad: Tensor, parameter: Tensor, weight_decay: Any) -> Tensor:
    is_off = not isinstance(weight_decay, Tensor) and weight_decay == 0
    return grad if is_off else grad + parameter * weight_decay


def _adam(
    parameter: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    largest: Tensor,
    count: Tensor,
    *,
    lr: Any,
    beta1: Any,
    beta2: Any,
    weight_decay: Any,
    eps: Any,
    amsgrad: bool,
    is_decoupled: bool = False,
) -> None:
    if is_decoupled:
        parameter.mul_(1 - lr * weight_decay)
    else:
        grad = _decayed(grad, parameter, weight_decay)
    mean.add_((grad - mean) * (1 - beta1))
    square.mul_(beta2).add_(grad * grad * (1 - beta2))
    if amsgrad:
        square = largest.clamp_min_(square)
    count = _widened(count)
    spread = square.sqrt() / (1 - beta2**count).sqrt() + eps
    parameter.sub_(mean / spread * (lr / (1 - beta1**count)))


def _sgd(
    parameter: Tensor,
    grad: Tensor,
    velocity: Tensor | None,
    *,
    weight_decay: Any,
    momentum: Any,
    lr: Any,
    dampening: Any,
    nesterov: bool,
    is_first_step: bool,
) -> None:
    grad = _decayed(grad, parameter, weight_decay)
    if velocity is not None:
        velocity.copy_(grad if is_first_step else velocity * momentum + grad * (1 - dampening))
        grad = grad + velocity * momentum if nesterov else velocity
    parameter.sub_(grad * lr)


def _adagrad(
    parameter: Tensor,
    grad: Tensor,
    total: Tensor,
    count: Tensor,
    *,
    lr: Any,
    lr_decay: Any,
    weight_decay: Any,
    eps: Any,
) -> None:
    grad = _decayed(grad, parameter, weight_decay)
    rate = lr / (1 + (_widened(count) - 1) * lr_decay)
    parameter.sub_(grad / (total.add_(grad * grad).sqrt() + eps) * rate)


def _widened(count: Tensor) -> Tensor:
    """In float32, `1 - 0.999 ** count` would keep only four digits."""
    return count if count.is_mps else count.double()


_STEPS: dict[str, Callable[..., None]] = {"adam": _adam, "sgd": _sgd, "adagrad": _adagrad}
_STEPS["adamw"] = partial(_adam, is_decoupled=True)

SPECIAL: dict[object, Callable[[Level, TorchFunction, Args, Kwargs], Any]] = {
    lists.for_each(name + suffix): partial(_for_each, _ALIASES.get(name, name) + suffix)
    for name in (*_METHODS, *_ALIASES)
    for suffix in ("", "_")
}
FUSED: dict[object, Any] = {
    lists.fused_step(name): partial(_fused, step) for name, step in _STEPS.items()
}
SPECIAL |= FUSED
