"""Operators whose derivatives PyTorch gets wrong, written in operators that it gets right.

Each formula takes the operator's own result and then its arguments. Only its derivatives are used.
Where the result is a tuple, the formula gives its first entries.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def moving_part(x: Tensor) -> Tensor:
    """Zeros that have all the derivatives of a tensor."""
    return x - x.detach()


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    size, step = x.shape[dim] if x.ndim else 1, 1
    while step < size:
        later = combine(x.narrow(dim, 0, size - step), x.narrow(dim, step, size - step))
        x = torch.cat([x.narrow(dim, 0, step), later], dim)
        step *= 2
    return x


def cumprod(value: Tensor, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _scan(torch.mul, input, dim)


def prod(
    value: Tensor,
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return product(input.flatten() if dim is None or not input.ndim else input.movedim(dim, -1))


def product(x: Tensor) -> Tensor:
    """Over the last dim, without the division that PyTorch's derivatives use."""
    while (size := x.shape[-1]) > 1:
        half = size // 2
        x = torch.cat([x[..., :half] * x[..., half : 2 * half], x[..., 2 * half :]], -1)
    return x[..., 0] if size else x.prod(-1)


def vander(value: Tensor, input: Tensor, N: int | None = None) -> Tensor:
    powers = _scan(torch.mul, input[..., None].expand_as(value[..., 1:]), -1)
    return F.pad(powers, (1, 0), value=1)


def _add_logs(a: Tensor, b: Tensor) -> Tensor:
    top = torch.maximum(a.detach().real, b.detach().real)
    a, b = (torch.where(top.isinf(), 0, x - top).exp() for x in (a, b))
    return top + (a + b).log()


def logaddexp(value: Tensor, input: Tensor, other: Tensor) -> Tensor:
    return _add_logs(input, other)


def logaddexp2(value: Tensor, input: Tensor, other: Tensor) -> Tensor:
    return _add_logs(input * math.log(2), other * math.log(2)) / math.log(2)


def logcumsumexp(value: Tensor, input: Tensor, dim: int) -> Tensor:
    return _scan(_add_logs, input, dim)


def mish(value: Tensor, input: Tensor, inplace: bool = False) -> Tensor:
    return input * _add_logs(input, torch.zeros_like(input)).tanh()


def power(value: Tensor, input: Tensor, exponent: Tensor) -> Tensor:
    """PyTorch loses the mixed derivative where the exponent is zero."""
    chosen = input.real > 0
    by_logs = (torch.where(chosen, input, 1).log() * exponent).exp()
    return torch.where(chosen, by_logs, input**exponent)


def _normalised(x: Tensor, dims: list[int], eps: float, *, centre: bool = True) -> Tensor:
    x = x - x.mean(dims, keepdim=True) if centre else x
    return x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    index = (..., *[None] * trailing)
    x = x if weight is None else x * weight[index]
    return x if bias is None else x + bias[index]


def _last_dims(shape: int | Sequence[int]) -> list[int]:
    return list(range(-1 if isinstance(shape, int) else -len(shape), 0))


def layer_norm(
    value: object,
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _affine(_normalised(input, _last_dims(normalized_shape), eps), weight, bias)


def rms_norm(
    value: Tensor,
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return _affine(
        _normalised(input, _last_dims(normalized_shape), eps, centre=False), weight, None
    )


def group_norm(
    value: Tensor,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = _normalised(input.reshape(len(input), num_groups, -1), [2], eps)
    return _affine(groups.reshape(input.shape), weight, bias, input.ndim - 2)


def batch_norm(
    value: object,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
    *,
    over: Sequence[int] = (0,),
) -> Tensor:
    trailing = input.ndim - 2
    if training or running_mean is None or running_var is None:
        x = _normalised(input, [*over, *range(2, input.ndim)], eps)
    else:
        scale = (running_var + eps).rsqrt()
        x = _affine(input, scale, -running_mean * scale, trailing)
    return _affine(x, weight, bias, trailing)


def instance_norm(value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    kwargs = {"training" if key == "use_input_stats" else key: x for key, x in kwargs.items()}
    return batch_norm(value, *args, **kwargs, over=())


def statistics_first(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`torch.nn.functional` takes the running statistics before the weights."""

    def reordered(value: Tensor, input: Tensor, *args: object, **kwargs: object) -> Tensor:
        given = dict(zip(("running_mean", "running_var", "weight", "bias"), args))
        return formula(value, input, **given, **kwargs)

    return reordered


def weight_norm(value: Tensor, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [n for n in range(v.ndim) if n != dim]
    return v * g * (v.square().sum(others, keepdim=True) if others else v.square()).rsqrt()


def scatter_reduce(
    value: Tensor,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Tensor:
    """PyTorch shares a gradient with an entry of `input` that ties, even if that is left out."""
    if reduce in ("amin", "amax") and not include_self:
        input = input.scatter(dim, index, math.inf if reduce == "amin" else -math.inf)
    return input.scatter_reduce(dim, index, src, reduce, include_self=include_self)


def index_reduce(
    value: Tensor,
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Tensor:
    """See `scatter_reduce`."""
    if reduce in ("amin", "amax") and not include_self:
        input = input.index_fill(dim, index.long(), math.inf if reduce == "amin" else -math.inf)
    return input.index_reduce(dim, index, source, reduce, include_self=include_self)


def logit(value: Tensor, input: Tensor, eps: float | None = None) -> Tensor:
    """PyTorch divides by zero at 0 and 1 before it masks what `eps` has clamped."""
    x = input if eps is None else input.clamp(eps, 1 - eps)
    return x.log() - (-x).log1p()


def sinc(value: Tensor, input: Tensor) -> Tensor:
    """PyTorch's first derivative is a constant at zero, and cancels close to it."""
    x = input * math.pi
    is_small = x.detach().abs() < 0.5
    near, far = torch.where(is_small, x, 0).square(), torch.where(is_small, 1, x)
    series = torch.ones_like(near)
    for n in range(20, 0, -2):
        series = 1 - series * near / (n * (n + 1))
    return torch.where(is_small, series, far.sin() / far)


def attention(
    result: Tensor,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The fused kernels have no second derivative, and a row that attends to nothing gives NaN."""
    is_empty = torch.zeros((), dtype=torch.bool, device=query.device)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        is_empty = (~attn_mask if is_boolean else attn_mask.isneginf()).all(-1, keepdim=True)
        attn_mask = attn_mask.masked_fill(is_empty, is_boolean)
    with sdpa_kernel(SDPBackend.MATH):
        output = F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    return output.masked_fill(is_empty, 0)
