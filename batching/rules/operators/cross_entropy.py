"""The usual cross-entropy, which PyTorch batches slowly in Python."""

import torch
from torch import Tensor

from batching.core.internals import dispatcher, native
from batching.rules.arguments import batch_first
from batching.rules.operators import dropout
from batching.rules.operators.annotations import Dims, Result
from batching.rules.registry import Info, rule

_NONE, _MEAN, _SUM = range(3)
REDUCTIONS = {"none": _NONE, "mean": _MEAN, "sum": _SUM}
_OPERATOR = torch.ops.aten.cross_entropy_loss.default


def _is_usual(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> bool:
    return (
        weight is None
        and smoothing == 0
        and x.is_floating_point()
        and target.dtype == torch.int64
        and x.ndim in (1, 2)
        and target.shape == x.shape[:-1]
    )


@rule("cross_entropy_loss", when=_is_usual, front=True)
def cross_entropy(
    info: Info,
    in_dims: Dims,
    x: Tensor,
    target: Tensor,
    weight: None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> Result:
    size = info.batch_size
    x, target = batch_first(x, in_dims[0], size), batch_first(target, in_dims[1], size)
    return _of_all(x, target, reduction, ignored), 0


def _of_all(x: Tensor, target: Tensor, reduction: int, ignored: int) -> Tensor:
    size = target.shape[0]
    losses = _OPERATOR(x.flatten(0, -2), target.flatten(), None, _NONE, ignored)
    if reduction == _NONE:
        return losses.view(target.shape)
    rows = target.shape[1] if target.ndim > 1 else 1
    if rows != 1:
        # The sum of many halves may overflow where their mean does not.
        losses = losses.view(size, rows).sum(1, dtype=torch.float32 if x.itemsize < 4 else None)
    if reduction == _MEAN:
        losses = losses / (target != ignored).reshape(size, rows).sum(1)
    return losses.to(x.dtype)


def of_mapped_rows(x: Tensor, target: Tensor, reduction: int, ignored: int) -> Tensor:
    """The short way for a model's usual call."""
    level = dropout.only_level()
    if level is None or dispatcher.any_autocast() or not _is_usual(x, target, None, 0, 0, 0):
        return NotImplemented
    (x, x_dim), (target, target_dim) = (native.detach(each, level.number) for each in (x, target))
    if x_dim is None or target_dim is None:
        return NotImplemented
    with native.innermost_lifted():
        x, target = batch_first(x, x_dim, level.size), batch_first(target, target_dim, level.size)
        losses = _of_all(x, target, reduction, ignored)
    return native.attach(losses, 0, level.number)
