"""Lets a loss call a LightningModule's `log`, whose writes to the trainer would be undone.

Each name is logged once the call is done, with the mean of its examples' values.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.core import questions
from batching.core.internals import autograd, dispatcher, native
from batching.core.levels import Level, state

_PACKAGES = "lightning.pytorch", "pytorch_lightning"
_REDUCTIONS: dict[object, Any] = {"sum": torch.sum, "max": torch.max, "min": torch.min}


class _Entry(NamedTuple):
    level: Level
    values: Tensor
    args: tuple[Any, ...]
    options: dict[str, Any]


class Log:
    """Takes the place of that method. Like the losses, what it logs is not private."""

    def __init__(self) -> None:
        self.entries: dict[str, list[_Entry]] = {}

    def __call__(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        level = state.top
        if level is None or dispatcher.is_tracing() or not isinstance(value, (Tensor, int, float)):
            raise ValueError(
                f"In the loss of a gradient function, self.log({name!r}, ...) takes a number or a "
                f"tensor, and cannot be compiled. Log what return_losses or has_aux give instead."
            )
        data, numbers = questions.by_level(torch.as_tensor(value).detach().reshape(()))
        with native.without_modes(), autograd.outside_transforms():
            values = (data.flatten() if numbers else data.expand(level.size)).float()
        self.entries.setdefault(name, []).append(_Entry(level, values, args, options))

    def _flush(self, module: Any) -> None:
        for name, entries in self.entries.items():
            if counted := [x for x in entries if x.level.run.signal is None]:
                values, (*_, args, options) = torch.cat([x.values for x in counted]), counted[-1]
                value = _REDUCTIONS.get(options.get("reduce_fx", ""), torch.mean)(values)
                module.log(name, value, *args, **{**options, "batch_size": len(values)})

    def forget(self) -> None:
        self.entries = {}

    @contextmanager
    def deferred(self, modules: Sequence[object]) -> Iterator[None]:
        kinds = tuple(sys.modules[x].LightningModule for x in _PACKAGES if x in sys.modules)
        owner = next((x for x in modules if isinstance(x, kinds)), None) if kinds else None
        if owner is None or "log" in vars(owner):
            yield
            return
        try:
            vars(owner)["log"] = self
            try:
                yield
            finally:
                del vars(owner)["log"]
            self._flush(owner)
        finally:
            self.forget()
