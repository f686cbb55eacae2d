"""Gradients from `.backward()`, held back from `.grad` until the run is known to count."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from batching.core import levels
from batching.core.internals import autograd
from batching.core.levels import Level, state


class Ledger:
    """All its tensors are plain, and its gradients are summed over the examples."""

    def __init__(self, level: Level) -> None:
        self.level = level
        self.owed: dict[int, tuple[Tensor, Tensor]] = {}
        # The ids of the leaves that are owed something, and of those whose `.grad` has been used.
        self.filled: set[int] = set()
        self.looked_at: set[int] = set()

    def check_hooks(self, leaves: Iterable[Tensor]) -> None:
        if any(map(autograd.has_gradient_hooks, leaves)):
            refuse(self.level, ".backward() reaches a gradient hook, which expects one example")

    def add(self, tensors: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        with autograd.outside_transforms():
            for tensor, grad in zip(tensors, grads):
                if grad is not None:
                    before = self.owed.get(id(tensor))
                    self.owed[id(tensor)] = tensor, grad if before is None else before[1] + grad
                    self.filled.update(map(id, autograd.leaves([tensor])))

    def __call__(self) -> None:
        """Add them to `.grad`, or hand them to a map around this one, which may yet run again."""
        owed, self.owed = self.owed, {}
        if not owed:
            return
        tensors, grads = zip(*owed.values())
        outer = state.top
        while outer is not None and not outer.vectorised:
            outer = outer.parent
        if outer is None:
            create_graph = any(grad.requires_grad for grad in grads)
            torch.autograd.backward(tensors, grads, retain_graph=True, create_graph=create_graph)
            return
        ledger = ledger_of(outer)
        ledger.add(tensors, grads)
        if not ledger.filled.isdisjoint(ledger.looked_at):
            refuse(outer, "the function uses a .grad that an inner map fills")


def ledger_of(level: Level) -> Ledger:
    found = next((x for x in level.run.when_done if isinstance(x, Ledger)), None)
    if found is None:
        level.run.when_done += ((found := Ledger(level)),)
    return found


def refuse(level: Level, cause: str) -> NoReturn:
    levels.refuse(cause, "Use torch.autograd.grad, or batching.per_sample_grad.", level=level)
