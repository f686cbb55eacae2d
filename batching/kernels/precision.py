"""Which dtypes to compute in, and products that keep the precision of their dtype."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import dispatcher

aten = torch.ops.aten

HALVES = torch.float16, torch.bfloat16

_PRODUCTS = {aten.mm, aten.bmm, aten.addmv_, aten.convolution_backward}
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


class _State(threading.local):
    checks_later = False


_state = _State()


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
    return tensor.is_cpu and type(tensor) is Tensor and not dispatcher.is_tracing()


@contextlib.contextmanager
def checked_later() -> Iterator[None]:
    """While a graph is recorded whose owner runs again each example that has a loose bound."""
    try:
        _state.checks_later = True
        yield
    finally:
        _state.checks_later = False


def is_checked_later(tensor: Tensor) -> bool:
    return _state.checks_later and tensor.is_cpu


def can_repair(tensor: Tensor) -> bool:
    """Whether a result that turns out too coarse is computed again, now or later."""
    return is_readable(tensor) or is_checked_later(tensor)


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


def float32_settings() -> list[str]:
    return [setting.fp32_precision for setting in _SETTINGS]


class full_float32:
    """A context in which products do not round float32 operands to TF32 or bfloat16."""

    mode: dispatcher.DispatchMode | None = None

    def __enter__(self) -> None:
        # A graph records no setting. Ours are recorded again when one changes.
        if dispatcher.records_graph() and not (_state.checks_later and _are_all_full()):
            self.mode = _KeptInGraph()
            self.mode.__enter__()
        with _lock:
            _entered.append(self)
            for setting in _SETTINGS:
                if (before := setting.fp32_precision) in _EPSILONS:
                    _replaced.append((setting, before))
                    setting.fp32_precision = "ieee"

    def __exit__(self, *error: object) -> None:
        if self.mode is not None:
            self.mode.__exit__(None, None, None)
        with _lock:
            _entered.remove(self)
            while _replaced and not _entered:
                setting, before = _replaced.pop()
                # "none" inherits, which is how the old value may have come about.
                setting.fp32_precision = "none"
                if setting.fp32_precision != before:
                    setting.fp32_precision = before


def _are_all_full() -> bool:
    with _lock:
        return not _replaced and _EPSILONS.keys().isdisjoint(float32_settings())


class _KeptInGraph(dispatcher.DispatchMode):
    """Records each product of float32 tensors as an operator that sets the precision itself."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "overloadpacket", None)
        if name not in _PRODUCTS or args[0].dtype != torch.float32:
            return func(*args, **kwargs)
        product, of_convolution = _operators()
        if name is aten.convolution_backward:
            return None, of_convolution(*args[:3], *args[4:-1]), None
        if name is aten.addmv_:
            return args[0].add_(product(args[1][None], args[2][None, :, None])[0, :, 0])
        result = (
            product(*args[:2]) if name is aten.bmm else product(args[0][None], args[1][None])[0]
        )
        return kwargs["out"].copy_(result) if "out" in kwargs else result


@functools.cache
def _operators() -> tuple[Any, Any]:
    def product(left: Tensor, right: Tensor) -> Tensor:
        with full_float32():
            return torch.bmm(left, right)

    def of_convolution(
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        transposed: bool,
        output_padding: list[int],
        groups: int,
    ) -> Tensor:
        layout = stride, padding, dilation, transposed, output_padding, groups
        with full_float32():
            found = aten.convolution_backward(grad, x, weight, None, *layout, (False, True, False))
        return found[1].contiguous()  # type: ignore[no-any-return]

    first = torch.library.custom_op("batching::full_bmm", product, mutates_args=())
    first.register_fake(lambda left, right: left.new_empty(*left.shape[:2], right.shape[2]))
    second = torch.library.custom_op("batching::full_weight_grad", of_convolution, mutates_args=())
    second.register_fake(lambda grad, x, weight, *layout: weight.new_empty(weight.shape))
    return first, second
