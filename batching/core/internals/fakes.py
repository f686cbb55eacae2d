"""Fake tensors that leave real ones untouched. Importing this is slow, so it waits for its use."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from batching.core.internals import messages, modes
from batching.core.internals.messages import Message


class Fakes(fake_tensor.FakeTensorMode):
    """Takes every meta tensor, such as a parameter too large to build, to be on `home`."""

    def __init__(self, home: torch.device, **options: Any) -> None:
        super().__init__(**options)
        self.home = home

    def stand_in(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta or isinstance(tensor, fake_tensor.FakeTensor):
            return self.from_tensor(tensor, static_shapes=True)
        with self:
            fake = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.home
            )
        return fake.requires_grad_(tensor.requires_grad)

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def move(tensor: Tensor) -> Tensor:
            if isinstance(tensor, fake_tensor.FakeTensor) or func in self.lift_fns:
                return tensor
            # Left real, a tensor that only meets numbers would really be computed on.
            if not tensor.is_meta:
                return self.from_tensor(tensor, static_shapes=True)
            return fake_tensor.FakeTensor(self, tensor.detach(), self.home)

        return super().dispatch(func, types, *modes.substitute(move, (args, kwargs or {})))


def needs_data(error: Exception) -> bool:
    kinds = (
        GuardOnDataDependentSymNode,
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
    )
    return isinstance(error, kinds) or messages.identify(error) is Message.FAKE_HAS_NO_DATA


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Fake tensors log an error before they raise it, which is noise where we expect one."""
    logger = logging.getLogger(fake_tensor.__name__)

    def drop(record: logging.LogRecord) -> bool:
        return False

    try:
        logger.addFilter(drop)
        yield
    finally:
        logger.removeFilter(drop)
