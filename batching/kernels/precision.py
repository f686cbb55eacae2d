"""Which dtypes to compute in, and products that keep the precision of their dtype."""

import functools
import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

HALVES = torch.float16, torch.bfloat16

_SETTINGS: tuple[Any, ...] = (
    torch.backends.cuda.matmul,
    torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
    torch.backends.mkldnn.conv,  # type: ignore[attr-defined]
)
# The settings belong to the process, so the last thread to leave `full_float32` restores them.
_lock = threading.Lock()
_entered: list[object] = []
_replaced: dict[int, str] = {}


@functools.cache
def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to add up many values of another."""
    return torch.promote_types(dtype, torch.float32)


def real_accumulator(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The dtype for norms and inner products of tensors with several."""
    return functools.reduce(torch.promote_types, set(dtypes), torch.float32).to_real()


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def price_of_float64(device: torch.device) -> float:
    """About how many times as long as in float32 a product takes."""
    if device.type == "cuda":
        # Only the generations made for data centres have many float64 units.
        major, minor = torch.cuda.get_device_capability(device)
        return 2 if major <= 10 and minor == 0 else 32
    return 2 if widest(device) == torch.float64 else math.inf


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can branch on the values without waiting for a device."""
    return tensor.is_cpu and type(tensor) is Tensor


def multiplies_halves(left: Tensor, right: Tensor) -> bool:
    """Whether the device makes a float32 product of these two without converting them."""
    return left.is_cuda and left.dtype == right.dtype and left.dtype in HALVES


def batched_product(
    left: Tensor, right: Tensor, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """`bmm` with a result of `dtype`."""
    if dtype == torch.float32 and multiplies_halves(left, right):
        return torch.bmm(left, right, dtype, out=out)
    if not left.dtype == right.dtype == dtype:
        left, right = left.to(dtype), right.to(dtype)
    return torch.bmm(left, right, out=out)


@contextmanager
def full_float32() -> Iterator[None]:
    """Keep products from rounding float32 operands to TF32 or bfloat16."""
    token = object()
    try:
        with _lock:
            _entered.append(token)
            for n, setting in enumerate(_SETTINGS):
                if setting.fp32_precision not in ("none", "ieee"):
                    _replaced[n] = setting.fp32_precision
                    setting.fp32_precision = "ieee"
        yield
    finally:
        with _lock:
            _entered.remove(token)
            while _replaced and not _entered:
                n, before = _replaced.popitem()
                # "none" inherits, which is how the old value may have come about.
                _SETTINGS[n].fp32_precision = "none"
                if _SETTINGS[n].fp32_precision != before:
                    _SETTINGS[n].fp32_precision = before
