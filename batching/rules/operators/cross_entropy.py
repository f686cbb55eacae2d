"""The usual cross-entropy. PyTorch batches it through a decomposition in Python, which is slow."""

from typing import Any

import torch
from torch import Tensor

from batching.rules.arguments import batch_first
from batching.rules.registry import Info, rule

_NONE, _MEAN, _SUM = range(3)


def _is_usual(x: Tensor, target: Tensor, weight: Any, *options: Any) -> bool:
    return (
        weight is None
        and options[2] == 0
        and x.dtype in (torch.float32, torch.float64)
        and target.dtype == torch.int64
        and x.ndim in (1, 2)
        and target.shape == x.shape[:-1]
    )


@rule("cross_entropy_loss", when=_is_usual, front=True)
def cross_entropy(
    info: Info, in_dims: Any, x: Tensor, target: Tensor, weight: None, *options: Any
) -> Any:
    size, (reduction, ignored, _) = info.batch_size, options
    x, target = batch_first(x, in_dims[0], size), batch_first(target, in_dims[1], size)
    losses = info.op(x.flatten(0, -2), target.flatten(), None, _NONE, ignored)
    if reduction == _NONE:
        return losses.view(target.shape), 0
    rows = target.shape[1] if target.ndim > 1 else 1
    if rows != 1:
        losses = losses.view(size, rows).sum(1)
    return losses if reduction == _SUM else losses / (target != ignored).reshape(size, rows).sum(
        1
    ), 0
