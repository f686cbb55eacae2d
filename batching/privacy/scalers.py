"""Keeps a GradScaler away from private gradients.

Clipping takes the scale out, so that unscaling would shrink the update. And a scale that follows
the overflows of single examples would release them without noise.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from batching.core.internals import patches
from batching.privacy import delivery

_CURE = (
    "Clipping undoes the scale, and examples that overflow are dropped. Use bfloat16, or float16 "
    "autocast without a scaler: GradScaler(enabled=False)."
)


class _State(threading.local):
    in_loss = False


_state = _State()


@contextlib.contextmanager
def refused() -> Iterator[None]:
    """Around the loss."""
    _install()
    before = _state.in_loss
    try:
        _state.in_loss = True
        yield
    finally:
        _state.in_loss = before


@functools.cache
def _install() -> None:
    patches.guard_scalers(_before_scaling, _before_unscaling)


def _before_scaling(*arguments: object, **keywords: object) -> None:
    if _state.in_loss:
        raise RuntimeError(f"private_backward: the loss is scaled by a GradScaler. {_CURE}")


def _before_unscaling(optimizer: Any, *arguments: object, **keywords: object) -> None:
    if any(not each.was_stepped for each in delivery.feeds(optimizer)):
        raise RuntimeError(f"A GradScaler would unscale gradients of private_backward. {_CURE}")
