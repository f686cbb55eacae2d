"""Losses. Each row's loss is computed with the examples folded in, and then reduced by example."""

import torch
from torch import Tensor

from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.annotations import Dims, Result, Results
from batching.rules.operators.checks import require
from batching.rules.operators.folding import (
    fold,
    fold_all,
    has_unusual_size,
    mapped_anywhere,
    unfold,
    unfold_all,
)
from batching.rules.registry import Info, decomposition, rule

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)

Lengths = Tensor | list[int]


def _reduce(losses: Tensor, reduction: int, shape: torch.Size) -> Tensor:
    """From `[examples, rows]`. `shape` is that of an example's losses before they are reduced."""
    if reduction == _NONE:
        return losses.view(losses.shape[0], *shape)
    return losses.mean(1) if reduction == _MEAN else losses.sum(1)


def _as_rows(x: Tensor, dim: int | None, size: int) -> Tensor:
    """Scores of up to two dims as `[examples, rows, classes]`."""
    x = batch_first(x, dim, size)
    return x[(slice(None),) + (None,) * (3 - x.ndim)]


def _spread(grad: Tensor, dim: int | None, reduction: int, rows: Tensor) -> Tensor:
    """The gradient of each row's loss, as `[examples, rows]`."""
    size, count = rows.shape[:2]
    grad = batch_first(grad, dim, size).reshape(size, -1).expand(size, count)
    return grad / count if reduction == _MEAN else grad


def _class_weights(weight: Tensor, dim: int | None, targets: Tensor, classes: int) -> Tensor:
    if example_shape(weight, dim).numel() != classes:
        raise RuntimeError(f"weight needs one value for each of the {classes} classes.")
    return batch_first(weight, dim, targets.shape[0]).flatten(1).gather(1, targets)


@rule("multi_margin_loss", when=lambda x, *_: x.ndim <= 2)
def multi_margin(
    info: Info,
    in_dims: Dims,
    x: Tensor,
    target: Tensor,
    p: int,
    margin: float,
    weight: Tensor | None,
    reduction: int,
) -> Result:
    size = info.batch_size
    rows, targets = _as_rows(x, in_dims[0], size), batch_first(target, in_dims[1], size)
    shape = targets.shape[1:]
    targets = targets.reshape(rows.shape[:2])
    losses = info.op(rows.flatten(0, 1), targets.flatten(), p, margin, None, _NONE).view(
        targets.shape
    )
    if weight is not None:
        losses = losses * _class_weights(weight, in_dims[4], targets, rows.shape[2]).detach()
    return _reduce(losses, reduction, shape), 0


@rule("multi_margin_loss_backward")
def multi_margin_backward(
    info: Info,
    in_dims: Dims,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    p: int,
    margin: float,
    weight: Tensor | None,
    reduction: int,
) -> Result:
    size = info.batch_size
    rows = _as_rows(x, in_dims[1], size)
    targets = batch_first(target, in_dims[2], size).reshape(rows.shape[:2])
    grad = _spread(grad, in_dims[0], reduction, rows)
    if weight is not None:
        grad = grad * _class_weights(weight, in_dims[5], targets, rows.shape[2])
    found = info.op(grad.flatten(), rows.flatten(0, 1), targets.flatten(), p, margin, None, _NONE)
    return found.view(size, *example_shape(x, in_dims[1])), 0


@rule("multilabel_margin_loss_forward", when=lambda x, y, _: x.ndim <= 2 and y.ndim <= 2)
def multilabel_margin(
    info: Info, in_dims: Dims, x: Tensor, target: Tensor, reduction: int
) -> Results:
    size = info.batch_size
    rows, targets = _as_rows(x, in_dims[0], size), _as_rows(target, in_dims[1], size)
    losses, is_target = info.op(rows.flatten(0, 1), targets.flatten(0, 1), _NONE)
    losses = _reduce(losses.view(rows.shape[:2]), reduction, example_shape(x, in_dims[0])[:-1])
    return (losses, is_target.view(size, *example_shape(target, in_dims[1]))), 0


@rule("multilabel_margin_loss_backward")
def multilabel_margin_backward(
    info: Info,
    in_dims: Dims,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    reduction: int,
    is_target: Tensor,
) -> Result:
    size = info.batch_size
    rows, targets = _as_rows(x, in_dims[1], size), _as_rows(target, in_dims[2], size)
    is_target = _as_rows(is_target, in_dims[4], size)
    grad = _spread(grad, in_dims[0], reduction, rows).flatten()
    found = info.op(grad, rows.flatten(0, 1), targets.flatten(0, 1), _NONE, is_target.flatten(0, 1))
    return found.view(size, *example_shape(x, in_dims[1])), 0


@rule("nll_loss_forward", "nll_loss2d_forward", when=has_unusual_size)
def nll(
    info: Info,
    in_dims: Dims,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
) -> Results:
    size = info.batch_size
    if in_dims[2] is not None:
        return NotImplemented
    rows, targets = (
        _as_rows(x, in_dims[0], size).flatten(0, 1),
        batch_first(target, in_dims[1], size),
    )
    shape = targets.shape[1:] if len(example_shape(x, in_dims[0])) > 1 else ()
    targets = targets.reshape(rows.shape[0], *rows.shape[2:])
    losses, weights = (
        unfold(info.op(scores, targets, weight, _NONE, ignored)[0], size).flatten(1)
        for scores in (rows, torch.full_like(rows, -1))
    )
    total = weights.sum(1)
    if reduction == _MEAN:
        return (losses.sum(1) / total, total), 0
    return (_reduce(losses, reduction, torch.Size(shape)), total), 0


def _smooths_classes(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> bool:
    return 0 < smoothing <= 1 and x.shape != target.shape and mapped_anywhere(target, weight)


@decomposition("cross_entropy_loss", when=_smooths_classes, front=True)
def smoothed_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    """PyTorch's own masks a temporary in place, and selects the rows that count."""
    dim = min(x.ndim - 1, 1)
    scores, skipped = x.log_softmax(dim), target == ignored
    sharp: Tensor = aten.nll_loss_nd(scores, target, weight, reduction, ignored)
    if weight is not None:
        scores = scores * weight.view(-1, *[1] * (x.ndim - 2))
    flat = -scores.sum(dim).masked_fill(skipped, 0)
    if reduction != _NONE:
        flat = flat.sum()
    if reduction == _MEAN:
        counted = ~skipped.flatten()
        if weight is not None:
            counted = counted * weight.gather(0, target.flatten().long() * counted)
        flat = flat / counted.sum()
    return (1 - smoothing) * sharp + flat * (smoothing / x.shape[dim])


def _ctc_arguments(
    size: int, dims: Dims, scores: Tensor, targets: Tensor, *lengths: Lengths
) -> tuple[Lengths, ...]:
    """The scores, the targets and both lengths, with the examples as more sequences."""
    per_example = [
        batch_first(each, dim, size).reshape(size, -1) if isinstance(each, Tensor) else each
        for each, dim in zip(lengths, dims[2:])
    ]
    if len(shape := example_shape(targets, dims[1])) == 1:
        require(
            torch.as_tensor(per_example[1]).sum(-1) == shape[0],
            "ctc_loss: in every example, target_lengths must add up to the number of targets.",
        )
    folded = [each.flatten() if isinstance(each, Tensor) else each * size for each in per_example]
    return fold(scores, dims[0], size, 1), fold(targets, dims[1], size), *folded


@rule("_ctc_loss")
def ctc(
    info: Info,
    in_dims: Dims,
    scores: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *options: int,
) -> Results:
    size = info.batch_size
    inputs = _ctc_arguments(size, in_dims, scores, targets, input_lengths, target_lengths)
    results = info.op(*inputs, *options)
    return unfold_all(results, size), 0


@rule("_ctc_loss_backward")
def ctc_backward(
    info: Info,
    in_dims: Dims,
    grad: Tensor,
    scores: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *rest: Tensor | int,
) -> Result:
    size = info.batch_size
    inputs = _ctc_arguments(size, in_dims[1:], scores, targets, input_lengths, target_lengths)
    saved = fold_all(rest, in_dims[5:], size)
    return unfold(info.op(fold(grad, in_dims[0], size), *inputs, *saved), size, 1), 1


@decomposition("_use_cudnn_ctc_loss")
def use_cudnn_ctc(*args: object) -> bool:
    """cuDNN's kernel needs the lengths to agree. The general one above does not."""
    return False
