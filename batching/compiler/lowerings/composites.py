"""Common operators in terms of others. PyTorch's own decompositions take a second to import."""

import math
from typing import Any

import torch
from torch import Tensor

from batching.compiler.ir.graph import Unsupported
from batching.compiler.lowerings.kinds import Table, require

TABLE = Table()

TABLE.composite("zero_")(lambda self: self.fill_(0))
TABLE.composite("trace")(lambda self: self.diagonal().sum())
TABLE.composite("_unsafe_view")(lambda self, size: self.reshape(size))
TABLE.composite("count_nonzero")(lambda self, dim=None: (self != 0).sum(dim))
TABLE.composite("_is_all_true")(lambda self: self.all())
TABLE.composite("_is_any_true")(lambda self: self.any())
TABLE.composite("log_sigmoid_forward")(
    lambda self: (-torch.logaddexp(torch.zeros_like(self), -self), None)
)


@TABLE.composite("nansum")
def _nansum(self: Tensor, dim: Any, keepdim: bool, dtype: Any) -> Tensor:
    return self.masked_fill(self.isnan(), 0).sum(dim, keepdim, dtype=dtype)


@TABLE.composite("linalg_cross")
def _cross(self: Tensor, other: Tensor, dim: int) -> Tensor:
    return self.roll(-1, dim) * other.roll(1, dim) - self.roll(1, dim) * other.roll(-1, dim)


@TABLE.composite("var")
def _variance(
    self: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Tensor:
    self = self.double()  # as PyTorch does, so that squares do not overflow
    total = (self - (mean := self.mean(dim, True))).square().sum(dim, keepdim)
    return total / max(
        0, self.numel() // max(mean.numel(), 1) - (1 if correction is None else correction)
    )


@TABLE.composite("std")
def _deviation(**given: Any) -> Tensor:
    variance = _variance(**given)
    # At zero PyTorch gives a gradient of zero.
    return variance.masked_fill(variance == 0, 0).sqrt()


for _name, _spread in ("var_mean", _variance), ("std_mean", _deviation):
    TABLE.composite(_name)(
        lambda spread=_spread, **x: (spread(**x), x["self"].mean(x["dim"], x["keepdim"]))
    )


@TABLE.composite("native_layer_norm")
def _layer_norm(input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    dims = list(range(-len(normalized_shape), 0))
    centred = input - (mean := input.mean(dims, True))
    found = centred * (scale := (centred.square().mean(dims, True) + eps).rsqrt())
    found = found if weight is None else found * weight
    return found if bias is None else found + bias, mean.detach(), scale.detach()


def _shifted(x: Tensor, dim: int) -> Tensor:
    return x - x.detach().amax(dim, True) if x.numel() else x


@TABLE.composite("_softmax")
def _softmax(self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = _shifted(self, dim).exp()
    return weights / weights.sum(dim, True)


@TABLE.composite("_log_softmax")
def _log_softmax(self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _shifted(self, dim)
    return shifted - shifted.exp().sum(dim, True).log()


@TABLE.composite("logsumexp")
def _logsumexp(self: Tensor, dim: Any, keepdim: bool) -> Tensor:
    self = self if self.is_floating_point() else self.to(torch.get_default_dtype())
    if not self.numel():
        return self.exp().sum(dim, keepdim).log()
    top = self.detach().amax(dim, True)
    top = top.masked_fill(top.abs() == math.inf, 0)
    total = (self - top).exp().sum(dim, keepdim).log()
    return total + top.reshape(total.shape)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


TABLE.composite("mse_loss")(
    lambda self, target, reduction: _reduced((self - target).square(), reduction)
)


@TABLE.composite("nll_loss_forward")
def _nll_loss(self: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    is_ignored = target == ignore_index
    classes = target.long().masked_fill(is_ignored, 0)
    weights = self.new_ones(()) if weight is None else weight[classes]
    picked = self.gather(-1, classes.reshape(*self.shape[:-1], 1)).reshape(target.shape)
    losses, total = ((x * weights).where(~is_ignored, 0) for x in (-picked, 1))
    if reduction == 0:
        return losses, None
    require(total.sum() != 0 if reduction == 1 else torch.tensor(True))
    return losses.sum() / total.sum() if reduction == 1 else losses.sum(), total.sum()


@TABLE.composite("_cdist_forward")
def _distances(x1: Tensor, x2: Tensor, p: float, compute_mode: Any) -> Tensor:
    return torch.linalg.vector_norm(x1[..., None, :] - x2[..., None, :, :], p, -1)  # type: ignore[no-any-return]


@TABLE.composite("binary_cross_entropy_with_logits")
def _logistic_loss(
    self: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: int
) -> Tensor:
    likelihood = torch.nn.functional.logsigmoid(self)
    if pos_weight is not None:
        likelihood = likelihood * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * self - likelihood
    return _reduced(losses if weight is None else losses * weight, reduction)


@TABLE.composite("sort")
def _sort(self: Tensor, dim: int, descending: bool, stable: Any = True) -> tuple[Tensor, Tensor]:
    """Each element's rank is the number of those that come before it."""
    x = torch.atleast_1d(self).detach().movedim(dim, -1)
    a, b, places = x[..., None, :], x[..., :, None], torch.arange(x.shape[-1])
    a, b = (b, a) if descending else (a, b)
    is_tie = (a == b) | (a.isnan() & b.isnan())
    ranks = (a < b) | (b.isnan() & ~is_tie) | (is_tie & (places < places[:, None]))
    order = torch.zeros(x.shape, dtype=torch.int64).scatter_(
        -1, ranks.sum(-1), places.expand(x.shape)
    )
    order = order.movedim(-1, dim).reshape(self.shape)
    return self.gather(dim, order), order


def _ranked(x: Tensor, dim: int, start: int, count: int, descending: bool) -> list[Tensor]:
    """A run of the sorted elements. Among ties PyTorch has an order of its own, so those leave."""
    values, order = torch.atleast_1d(x).sort(dim, descending)
    first = max(start - 1, 0)
    near = values.narrow(dim, first, min(start + count + 1, values.shape[dim]) - first)
    require(near.diff(dim=dim).abs() > 0)
    return [each.narrow(dim, start, count) for each in (values, order)]


@TABLE.composite("topk")
def _topk(self: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> list[Tensor]:
    if not sorted:
        raise Unsupported("the order of topk is left open")
    return _ranked(self, dim, 0, k, largest)


@TABLE.composite("kthvalue")
def _kthvalue(self: Tensor, k: int, dim: int, keepdim: bool) -> list[Tensor]:
    return _ranked(self, dim, k - 1, 1, False)


@TABLE.composite("median")
def _median(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    require(self == self)
    x = self.flatten() if dim is None else torch.atleast_1d(self)
    found = _ranked(x, dim or 0, (x.shape[dim or 0] - 1) // 2, 1, False)
    return found[0] if dim is None else found
