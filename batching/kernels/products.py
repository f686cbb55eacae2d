"""Matrix products of plain tensors, through the faster of PyTorch's two CPU libraries.

MKL does not use AVX-512 on AMD processors. oneDNN does, and takes half the time there.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core.internals import dispatcher, native, operators, symbols

# In multiplications. Below this, oneDNN's cost for each call takes up the gain.
_LEAST = 1 << 24


@cache
def _onednn_is_faster() -> bool:
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")
    )


def onednn_pays(rows: int, inputs: int, outputs: int) -> bool:
    return rows * inputs * outputs >= _LEAST and min(inputs, outputs) >= 16 and _onednn_is_faster()


def suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        symbols.guess(x.numel()) * weight.shape[0] >= _LEAST
        and _onednn_is_faster()
        and all(map(_is_plain, (x, weight) if bias is None else (x, weight, bias)))
        and x.shape[-1] == weight.shape[1]
        and min(weight.shape) >= 16
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and not (
            torch.is_grad_enabled()
            and any(y is not None and y.requires_grad for y in (weight, bias))
        )
        and not (dispatcher.any_autocast() or native.depth())
        and not dispatcher.count_dispatch_modes()
        and not operators.in_forward_ad()
        and bool(torch.backends.mkldnn.enabled)
    )


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.dtype == torch.float32
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not native.is_legacy_batched(tensor)
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for a matrix `weight`."""
    if not suits_onednn(x, weight, bias):
        return F.linear(x, weight, bias)
    product = _Linear.apply if x.requires_grad and torch.is_grad_enabled() else _by_onednn
    result: Tensor = product(x, weight, bias)
    return result


def matmul(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix`."""
    is_small = symbols.guess(x.numel()) * matrix.shape[1] < _LEAST
    return x.matmul(matrix) if is_small else linear(x, matrix.T)


def transposed(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, with no gradient."""
    # oneDNN copies its first factor into rows, which has to be worth it.
    if left.shape[1] <= right.shape[1]:
        return linear(left.T, right.T)
    return linear(right.T, left.T).T if suits_onednn(right.T, left.T, None) else left.T @ right


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return operators.onednn_linear(x.detach(), weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        # Autograd forbids writes into a view that a Function returns.
        return _by_onednn(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return linear(grad, ctx.saved_tensors[0].T), None, None
