"""torch.cond, torch.while_loop, scan and map, as the Python that they stand for.

PyTorch's rule for torch.cond runs both branches on every example, and mixes up nested levels.
"""

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from batching.core import levels
from batching.core.internals import native, operators, patches, tensors
from batching.core.needs import Need
from batching.rules.arguments import tensors_of

Function = Callable[..., Any]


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
    return _cond_in_python(pred, true_fn, false_fn, operands)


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
    return _while_in_python(cond_fn, body_fn, carry, constants)


def _steps_in_python(*values: object) -> bool:
    """A rehearsal would take each step on fake tensors, and again for every new shape."""
    level = levels.current()
    if level is None or not level.run.scheduled:
        return False
    if _is_rehearsal(*values):
        cause = "scan or map has torch.compile capture its function"
        levels.retry(cause, "Write a Python `for`.", Need.UNCOMPILED, level=level)
    return True


def _scan(
    defer: Callable[[], Any], step: Callable[..., Any], carry: Any, xs: Any, additional_inputs: Any
) -> Any:
    if not (_steps_in_python(carry, xs) and xs and len(xs[0])):
        return defer()
    return _scan_in_python(step, carry, xs, additional_inputs)


def _map(
    defer: Callable[[], Any], function: Callable[..., Any], xs: Any, constants: Any, **options: Any
) -> Any:
    """The options say which operands it changes, which plain steps need not know."""
    return _map_in_python(function, xs, constants) if _steps_in_python(xs, constants) else defer()


def _cond_in_python(pred: Any, true_fn: Function, false_fn: Function, operands: Any) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _while_in_python(cond_fn: Function, body_fn: Function, carry: Any, constants: Any) -> Any:
    while cond_fn(*carry, *constants):
        carry = body_fn(*carry, *constants)
    return tuple(carry)


def _scan_in_python(step: Function, carry: Any, xs: Any, additional_inputs: Any) -> Any:
    count, rows = len(carry), []
    for row in zip(*(x.unbind() for x in xs)):
        results = step(*carry, *row, *additional_inputs)
        carry = results[:count]
        rows.append(results[count:])
    stacked = [None if column[0] is None else torch.stack(column) for column in zip(*rows)]
    return [*carry, *stacked]


def _map_in_python(function: Function, xs: Any, constants: Any, **options: Any) -> Any:
    rows = [function(*row, *constants) for row in zip(*(x.unbind() for x in xs))]
    return optree.tree_map(lambda *column: torch.stack(column), *rows, namespace="torch")


def _like(results: object, pred: object) -> Any:
    """Stand-ins for results that are mapped wherever the predicate is."""
    if not isinstance(pred, Tensor):
        return results
    if isinstance(results, (list, tuple)):
        return tuple(_like(result, pred) for result in results)
    if not isinstance(results, Tensor):
        return results
    return torch.where(pred.reshape(()).bool(), results, results)


IN_PYTHON: dict[object, Function] = {
    torch.ops.higher_order.cond: _cond_in_python,
    torch.ops.higher_order.while_loop: _while_in_python,
    torch.ops.higher_order.scan: _scan_in_python,
    torch.ops.higher_order.map_impl: _map_in_python,
    torch.ops.higher_order.flex_attention: operators.flex_attention_by_steps,
}

patches.replace_vmap_rule(torch.ops.higher_order.cond, _cond)
patches.replace_vmap_rule(torch.ops.higher_order.while_loop, _while_loop)
patches.replace_vmap_rule(torch.ops.higher_order.scan, _scan)
patches.replace_vmap_rule(torch.ops.higher_order.map_impl, _map)
