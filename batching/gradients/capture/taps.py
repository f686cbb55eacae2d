"""Taps: nodes in the autograd graph that turn the gradient of a layer's output into terms.

A tapped layer computes with detached parameters. So a path from the loss to a parameter itself is
a use that no tap covers, and one walk of the graph proves that there is none.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.gradients.factors.sums import ParameterGradient, Region
from batching.gradients.factors.terms import Term


class Slot(NamedTuple):
    """A parameter, by its number, or a view of it."""

    number: int
    region: Region | None = None


# From the gradient of an output and the saved tensors to the terms, each with its slot.
Explain = Callable[..., Iterable[tuple[Slot, Term]]]


def nodes(loss: Tensor) -> Iterator[Any]:
    """Every node in the autograd graph of a tensor."""
    if not loss.requires_grad:
        return
    pending: list[Any] = [loss.grad_fn or torch.autograd.graph.get_gradient_edge(loss).node]
    seen = {None, pending[0]}
    while pending:
        yield (node := pending.pop())
        for after, _ in node.next_functions:
            if after not in seen:
                seen.add(after)
                pending.append(after)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor, use: Any, saved: Any) -> Tensor:
        ctx.taps, ctx.slots, ctx.explain = use
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        # Not a view in autograd's eyes, so it may be changed in place.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        explain, ctx.explain = ctx.explain, None
        found = () if grad is None else explain(grad.to_dense(), *ctx.saved_tensors)
        ctx.taps.receive(ctx.slots, found)
        return grad, None, None, None


# Without the Python wrapper, which is there for transforms and costs more than the tap.
_apply = super(torch.autograd.Function, _Tap).apply
_TapNode: Any = _Tap._backward_cls  # type: ignore[attr-defined]


class Taps:
    """The taps of one vectorised run. Only its graph refers to them, and so they die with it."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        # Asking for its gradient runs every tap.
        self.anchor = torch.empty((), requires_grad=True)
        self.waiting: Counter[int] = Counter()
        self.found: dict[int, list[tuple[Region | None, Term]]] = {}

    def place(
        self, output: Tensor, slots: Iterable[Slot | None], explain: Explain, *saved: Tensor
    ) -> Tensor:
        """The output of a layer, with a tap on it. Call this outside all transforms."""
        use = self, [slot for slot in slots if slot is not None], explain
        tapped: Tensor = _apply(output, self.anchor, use, saved)
        return tapped

    def count(self, loss: Tensor) -> int | None:
        """Count the taps that the loss depends on. Returns a parameter that got past them."""
        numbers = {id(parameter): n for n, parameter in enumerate(self.parameters)}
        for node in nodes(loss):
            if type(node) is _TapNode:
                if node.taps is not self:
                    return int(node.slots[0].number)
                self.waiting.update(slot.number for slot in node.slots)
            elif (number := numbers.get(id(getattr(node, "variable", None)))) is not None:
                return number
        return None

    def backward(self, losses: Tensor, take: Callable[[int, ParameterGradient], None]) -> None:
        """One pass, which hands over each parameter as soon as all its terms are in."""
        self.take = take
        if self.waiting:
            torch.autograd.grad(losses, self.anchor, torch.ones_like(losses), allow_unused=True)

    def receive(self, slots: list[Slot], found: Iterable[tuple[Slot, Term]]) -> None:
        for slot, term in found:
            self.found.setdefault(slot.number, []).append((slot.region, term))
        for number, _ in slots:
            self.waiting[number] -= 1
            if not self.waiting[number] and number in self.found:
                self.take(
                    number, ParameterGradient(self.parameters[number], self.found.pop(number))
                )
