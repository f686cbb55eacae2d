"""Folds one leaf of the result over the examples, piece by piece."""

import torch
from torch import Tensor

from batching.core.options import Options
from batching.core.values import buffers


class Reduction:
    def __init__(self, options: Options, name: str, size: int, shape: torch.Size) -> None:
        self.how = options.reduce
        self.name = f"{options.name}: {name}"
        self.size = size
        self.shape = shape
        self.dtype: torch.dtype | None = None
        self.total: Tensor | None = None
        # How many examples reach the extreme so far, since they share its gradient equally.
        self.ties: Tensor | None = None

    def add(self, part: Tensor, rows: object) -> None:
        self.dtype = (
            part.dtype if self.dtype is None else torch.promote_types(self.dtype, part.dtype)
        )
        if self.how in ("max", "min"):
            return self._add_extreme(part)
        inexact = part.is_floating_point() or part.is_complex()
        value = part.sum(
            0, dtype=torch.promote_types(part.dtype, torch.float32) if inexact else None
        )
        # Many small pieces would otherwise lose digits that one large sum keeps.
        if inexact and len(part) < self.size and part.device.type != "mps":
            value = value.to(torch.promote_types(value.dtype, torch.float64))
        self.total = value if self.total is None else self.total + value

    def _add_extreme(self, part: Tensor) -> None:
        if part.shape[0] == 0:
            raise ValueError(
                f'{self.name} has no "{self.how}" over an empty batch. Check for an empty batch '
                f"before the call."
            )
        if part.is_complex():
            raise ValueError(
                f'{self.name} is complex, so it has no "{self.how}". Return its abs().'
            )
        value = part.amax(0) if self.how == "max" else part.amin(0)
        ties = None if buffers.is_ordinary(part) else (part == value).sum(0)
        if self.total is None:
            self.total, self.ties = value, ties
            return
        best = (torch.maximum if self.how == "max" else torch.minimum)(self.total, value)
        if best.is_floating_point() and (ties is not None or self.ties is not None):
            old = (self.total == best) * (1 if self.ties is None else self.ties)
            new = (value == best) * (1 if ties is None else ties)
            self.ties = old + new
            share = old.to(best.dtype) / self.ties.clamp(min=1)
            # Zero in value, with the gradient of the weighted mean of the two.
            blend = share * _flat(self.total) + (1 - share) * _flat(value)
            best = best.detach() + blend
        self.total = best

    def result(self) -> Tensor:
        assert self.total is not None and self.dtype is not None
        total = self.total / self.size if self.how == "mean" else self.total
        inexact = self.dtype.is_floating_point or self.dtype.is_complex
        return total.to(self.dtype) if inexact else total


def _flat(value: Tensor) -> Tensor:
    finite = torch.where(value.isfinite(), value, 0)
    return finite - finite.detach()
