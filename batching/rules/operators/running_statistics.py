"""The running statistics of batch and instance norm, which move as they would in the loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core import levels, updates
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Op
from batching.rules import counters
from batching.rules.registry import decomposition, kernel

aten = torch.ops.aten


@kernel("batch_norm", "_batch_norm_impl_index")
def composite(op: Op, keys: torch.DispatchKeySet, *args: object) -> Any:
    """With nothing mapped, these would pass the level whole, and hide the operator below."""
    if args[3] is None or not dispatcher.at_vmap_level():
        return NotImplemented
    return dispatcher.decompose(op, *args)


@kernel("native_batch_norm", "_native_batch_norm_legit.default", "cudnn_batch_norm")
def batch_norm(
    op: Op,
    keys: torch.DispatchKeySet,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *rest: Any,
) -> Sequence[Tensor]:
    """The statistics move once for each example, even if all examples are the same."""
    mean, variance, training, momentum, eps = rest
    if not dispatcher.at_vmap_level():
        return NotImplemented
    if dispatcher.base_name(op) == "_native_batch_norm_legit":
        return aten.native_batch_norm(x, weight, bias, *rest)
    if mean is None or variance is None:
        return NotImplemented
    if not training:
        _check_current(mean)
        return NotImplemented
    _check_sizes(x, mean, variance)
    counter = counters.take_back()
    results = op(x, weight, bias, None, None, True, momentum, eps)
    inverse_deviation, count = results[2].detach(), x.numel() // x.shape[1]
    if eps > 0 and count > 1 and inverse_deviation.element_size() >= 4:
        found = (inverse_deviation**-2 - eps).clamp_min(0) * (count / (count - 1))
    else:
        found = x.detach().var([0, *range(2, x.ndim)])
    keep = 1 - momentum
    moves = [(mean, keep, momentum * results[1].detach()), (variance, keep, momentum * found)]
    if counter is not None:
        moves.append((counter, 1, torch.ones_like(found[0])))
    updates.advance(*moves)
    return results


@kernel("_batch_norm_with_update")
def batch_norm_with_update(
    op: Op, keys: torch.DispatchKeySet, x: Tensor, *rest: object
) -> Sequence[Tensor]:
    if not dispatcher.at_vmap_level():
        return NotImplemented
    reserve = torch.empty(0, dtype=torch.uint8, device=x.device)
    return *aten.native_batch_norm(x, *rest[:4], True, *rest[4:]), reserve


@decomposition("instance_norm", front=True)
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    *rest: Any,
) -> Tensor:
    """PyTorch's own moves copies of the statistics, and reads them at once."""
    training, momentum = rest[:2]
    if mean is None or variance is None or not native.open_vmaps():
        return NotImplemented
    if not training:
        _check_current(mean)
        return NotImplemented
    _check_sizes(x, mean, variance)
    output = aten.instance_norm(x, weight, bias, None, None, *rest)
    found = zip((variance, mean), torch.var_mean(x.detach().flatten(2), 2))
    updates.advance(*((target, 1 - momentum, momentum * rows.mean(0)) for target, rows in found))
    return output


def moves_none(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    *rest: object,
) -> bool:
    """The `when` of a rule for `native_batch_norm`, which is tried after the kernel above."""
    return x.ndim >= 2 and (mean is None or not rest[0])


def _check_sizes(x: Tensor, mean: Tensor, variance: Tensor) -> None:
    for name, tensor in ("running_mean", mean), ("running_var", variance):
        if tensor.shape != x.shape[1:2]:
            raise RuntimeError(
                f"{name} has shape {list(tensor.shape)}, but needs one value for each channel of "
                f"an input of shape {list(x.shape)}."
            )


def _check_current(mean: Tensor) -> None:
    if (level := updates.is_pending(mean)) is not None:
        cause = "a norm uses running statistics that earlier examples move"
        levels.refuse(cause, "Train and evaluate in separate maps.", level=level)
