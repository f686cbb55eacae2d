"""Which dtypes to compute in, and products that keep the precision of their dtype."""

import functools
import math
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

HALVES = torch.float16, torch.bfloat16

_EPSILONS = {"tf32": 2.0**-10, "bf16": 2.0**-7}
_SETTINGS: tuple[Any, ...] = (
    torch.backends.cuda.matmul,
    torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
    torch.backends.mkldnn.conv,  # type: ignore[attr-defined]
)
# The settings belong to the process, so the last thread to leave `full_float32` restores them.
_lock = threading.Lock()
_entered: list[object] = []
_replaced: list[tuple[Any, str]] = []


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
    if not (left.is_cuda and left.dtype == right.dtype and left.dtype in HALVES):
        return False
    return left.dtype == torch.float16 or torch.cuda.get_device_capability(left.device) >= (8, 0)


def batched_product(
    left: Tensor, right: Tensor, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """`bmm` with a result of `dtype`."""
    if dtype == torch.float32 and multiplies_halves(left, right):
        return torch.bmm(left, right, dtype, out=out)
    if not left.dtype == right.dtype == dtype:
        left, right = left.to(dtype), right.to(dtype)
    return torch.bmm(left, right, out=out)


def float32_epsilon(device: torch.device) -> float:
    """How finely the device's products resolve float32 operands, under the present settings."""
    backends: Any = torch.backends
    if device.type == "cuda":
        settings = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    else:
        settings = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    return max(_EPSILONS.get(setting.fp32_precision, 2.0**-23) for setting in settings)


class full_float32:
    """A context in which products do not round float32 operands to TF32 or bfloat16."""

    def __enter__(self) -> None:
        with _lock:
            _entered.append(self)
            for setting in _SETTINGS:
                if (before := setting.fp32_precision) in _EPSILONS:
                    _replaced.append((setting, before))
                    setting.fp32_precision = "ieee"

    def __exit__(self, *error: object) -> None:
        with _lock:
            _entered.remove(self)
            while _replaced and not _entered:
                setting, before = _replaced.pop()
                # "none" inherits, which is how the old value may have come about.
                setting.fp32_precision = "none"
                if setting.fp32_precision != before:
                    setting.fp32_precision = before
