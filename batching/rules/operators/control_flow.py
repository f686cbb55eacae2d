"""torch.cond and torch.while_loop, as the Python `if` and `while` that they stand for.

PyTorch's rule for torch.cond runs both branches on every example, and mixes up nested levels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.internals import native, patches, tensors
from batching.rules.arguments import tensors_of


def _can_split() -> bool:
    level = levels.current()
    if level is not None and level.rows is not None:
        cause = "torch.cond or torch.while_loop captures tensors from outside a branch"
        levels.refuse(cause, "Write a Python `if` or `while`.", level=level)
    return level is not None and level.run.scheduled


def _is_rehearsal(*values: object) -> bool:
    """Both functions have torch.compile capture their branches on fake tensors first."""
    return any(tensors.is_fake(native.plain(tensor)) for tensor in tensors_of(values))


def _cond(
    defer: Callable[[], Any],
    pred: Any,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Any,
) -> Any:
    if not _can_split():
        return defer()
    if _is_rehearsal(pred, operands):
        return _like(true_fn(*operands), pred)
    return true_fn(*operands) if pred else false_fn(*operands)


def _while_loop(
    defer: Callable[[], Any],
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carry: Any,
    constants: Any,
) -> Any:
    if not _can_split():
        return defer()
    if _is_rehearsal(carry, constants):
        return _like(body_fn(*carry, *constants), cond_fn(*carry, *constants))
    while cond_fn(*carry, *constants):
        carry = body_fn(*carry, *constants)
    return tuple(carry)


def _like(results: object, pred: object) -> Any:
    """Stand-ins for results that are mapped wherever the predicate is."""
    if not isinstance(pred, Tensor):
        return results
    if isinstance(results, (list, tuple)):
        return tuple(_like(result, pred) for result in results)
    if not isinstance(results, Tensor):
        return results
    return torch.where(pred.reshape(()).bool(), results, results)


patches.replace_vmap_rule(torch.ops.higher_order.cond, _cond)
patches.replace_vmap_rule(torch.ops.higher_order.while_loop, _while_loop)
