"""The operators behind `F.linear_cross_entropy`. PyTorch defines them late, and loops them."""

import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.rules.registry import decomposition

_FUSED = "torch.nn.modules.linear_cross_entropy"


def _of_linear(
    x: Tensor,
    table: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignored: int,
    dtype: torch.dtype,
) -> Tensor:
    logits = F.linear(x, table, bias).to(torch.promote_types(x.dtype, dtype))
    weight = None if weight is None else weight.to(logits.dtype)
    losses = F.cross_entropy(logits, target, weight, ignore_index=ignored, reduction=reduction)
    return losses.to(x.dtype)


def _chunked(*args: Any) -> tuple[Tensor, ...]:
    """The operator also returns gradients prepared in advance. Autograd finds them here."""
    x, table, target, bias, weight, reduction, ignored = args[:7]
    loss = _of_linear(x, table, target, bias, weight, reduction, ignored, dtype=args[10])
    return loss, *(loss.new_empty(0) for _ in range(3))


def _chunked_rows(*args: Any) -> Tensor:
    x, table, target, bias, weight, ignored = args[:6]
    return _of_linear(x, table, target, bias, weight, "none", ignored, dtype=args[8])


if importlib.util.find_spec(_FUSED) is not None:
    importlib.import_module(_FUSED)
    _name = "torch_nn::_linear_cross_entropy_batch_chunked"
    decomposition(_name)(_chunked)
    decomposition(f"{_name}_no_reduction")(_chunked_rows)
