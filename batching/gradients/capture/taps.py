"""Taps: nodes in the autograd graph that turn the gradient of a layer's output into terms.

A tapped layer computes with detached parameters. So a path from the loss to a parameter itself is
a use that no tap covers, and one walk of the graph proves that there is none.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from batching.core.internals import graphs, symbols
from batching.gradients.factors import terms
from batching.gradients.factors.sums import ParameterGradient, Region
from batching.gradients.factors.terms import Term


class Slot(NamedTuple):
    """A parameter, by its number, or a view of it."""

    number: int
    region: Region | None = None


Found = Iterable[tuple[Slot, Term]]
# From the gradient of an output and the saved tensors to the terms, each with its slot.
Explain = Callable[..., Found]
# Gets a parameter's number and its gradient.
Take = Callable[[int, ParameterGradient], None]
# Gets the numbers of parameters of one form, and the examples of one after those of the other.
TakeSeveral = Callable[[list[int], ParameterGradient], None]

# In elements, of gradients and saved tensors that have yet to be explained.
_MOST_HELD = 1 << 16
# Joining the tensors of fewer layers costs more than it saves.
_FEWEST_TOGETHER = 3


class Use(NamedTuple):
    """One call of a layer, with the numbers of its parameters."""

    taps: "Taps"
    numbers: list[int]
    # The examples of the run that reach this tap. None for all.
    rows: Tensor | None
    # Equal for uses that are explained in the same way, each for its own parameters.
    kind: Hashable = None


# A use, its explanation, the gradient of its output, and what it saved.
_Arrival = tuple[Use, Explain, Tensor | None, Sequence[Tensor]]


def kind_of(weight: Slot | None, bias: Slot | None, settings: Hashable) -> Hashable:
    """For `Use`. A layer that takes a view of a parameter is like no other."""
    if (weight and weight.region) or (bias and bias.region):
        return None
    return weight is None, bias is None, settings


def nodes(loss: Tensor) -> list[Node]:
    """Every node in the autograd graph of a tensor."""
    if not loss.requires_grad:
        return []
    found = [loss.grad_fn or torch.autograd.graph.get_gradient_edge(loss).node]
    seen = {None, found[0]}
    for node in found:
        for after, _ in node.next_functions:
            if after not in seen:
                seen.add(after)
                found.append(after)  # type: ignore[arg-type]
    return found


def leaves(found: Iterable[Node]) -> list[Tensor]:
    """The tensors whose `.grad` these nodes fill."""
    return [node.variable for node in found if type(node) is graphs.LEAF_NODE]  # type: ignore[attr-defined]


class Tap(torch.autograd.Function):
    """Passes on an output that has been computed. Any kind of tap has its `Use` in `ctx.use`."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        anchor: Tensor,
        use: Use,
        explain: Explain,
        saved: Sequence[Tensor],
    ) -> Tensor:
        ctx.use, ctx.explain = use, explain
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        # Not a view in autograd's eyes, so it may be changed in place.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        use, explain = ctx.use, ctx.explain
        if not use.taps.keeps_graph:
            # It may hold tensors, which autograd would not free.
            ctx.explain = None
        use.taps.receive(use, explain, grad, () if grad is None else ctx.saved_tensors)
        return grad, None, None, None, None


_TAP_NODES: set[type] = set()


def applier(kind: type[Tap]) -> Callable[..., Tensor]:
    """`kind.apply` without its Python wrapper, which is for transforms and costs as much again."""
    _TAP_NODES.add(graphs.node_class(kind))
    return super(torch.autograd.Function, kind).apply  # type: ignore[no-any-return, misc]


place = applier(Tap)


class Taps:
    """The taps of one vectorised run. Only its graph refers to them, and so they die with it."""

    def __init__(self, parameters: Sequence[Tensor], size: int) -> None:
        self.parameters = parameters
        self.size = size
        # Asking for its gradient runs every tap.
        self.anchor = torch.empty((), device="cpu", requires_grad=True)
        # For each parameter, how many of its taps the loss depends on.
        self.counts = [0] * len(parameters)
        # Whether the model has asked autograd not to hold its activations, as a checkpoint does.
        self.spares_memory = False
        # The nodes whose backward pass is someone else's Python code.
        self.foreign: list[Node] = []

    def count(self, loss: Tensor) -> int | None:
        """Count the taps that the loss depends on. Returns a parameter that got past them."""
        found = nodes(loss)
        for node in found:
            if type(node) in _TAP_NODES:
                use: Use = node.use  # type: ignore[attr-defined]
                if use.taps is not self:
                    return use.numbers[0]
                for number in use.numbers:
                    self.counts[number] += 1
            elif isinstance(node, BackwardCFunction):
                self.foreign.append(node)
        reached = set(map(id, leaves(found)))
        return next((n for n, x in enumerate(self.parameters) if id(x) in reached), None)

    def backward(
        self,
        losses: Tensor,
        take: Take,
        take_several: TakeSeveral | None = None,
        keep_graph: bool = False,
    ) -> None:
        """One pass, which hands over each parameter as soon as all its terms are in."""
        self.take, self.take_several, self.keeps_graph = take, take_several, keep_graph
        self.waiting = list(self.counts)
        self.found: dict[int, list[tuple[Region | None, Term]]] = {}
        self.arrived: list[_Arrival] = []
        self.held = 0
        if any(self.counts):
            # An accelerator's own thread would see neither our levels nor the caller's contexts.
            with torch.autograd.set_multithreading_enabled(False):
                seed = torch.ones_like(losses)
                torch.autograd.grad(losses, self.anchor, seed, keep_graph, allow_unused=True)

            with torch.no_grad():
                self._explain_arrived()

    def receive(
        self, use: Use, explain: Explain, grad: Tensor | None, saved: Sequence[Tensor]
    ) -> None:
        """Small layers wait for each other: one after another, they take half the host's time."""
        self.arrived.append((use, explain, grad, saved))
        if grad is not None:
            self.held += symbols.guess(grad.numel())
            for tensor in saved:
                self.held += symbols.guess(tensor.numel())
            if self.held > _MOST_HELD:
                self._explain_arrived()

    def _explain_arrived(self) -> None:
        found, waiting, arrived = self.found, self.waiting, self.arrived
        self.arrived, self.held = [], 0
        if self.take_several is not None and len(arrived) > _FEWEST_TOGETHER:
            arrived = self._explain_alike(arrived, self.take_several)
        for (_, numbers, rows, _), explain, grad, saved in arrived:
            if grad is not None:
                dense = grad if grad.layout is torch.strided else grad.to_dense()
                for (number, region), term in explain(dense, *saved):
                    whole = term if rows is None else terms.spread(term, rows, self.size)
                    found.setdefault(number, []).append((region, whole))
            for number in numbers:
                waiting[number] -= 1
                if not waiting[number] and number in found:
                    self.take(number, ParameterGradient(self.parameters[number], found.pop(number)))

    def _explain_alike(self, arrived: list[_Arrival], take: TakeSeveral) -> list[_Arrival]:
        """Layers of one kind and shape pass for one with more examples. Returns the others."""
        groups: dict[Hashable, list[_Arrival]] = {}
        for arrival in arrived:
            groups.setdefault(self._likeness(arrival), []).append(arrival)
        others = groups.pop(None, [])
        for group in groups.values():
            if len(group) < _FEWEST_TOGETHER:
                others += group
                continue
            uses, (explain, *_), grads, saved = zip(*group)
            columns = dict(zip(uses[0].numbers, zip(*[use.numbers for use in uses])))
            for (number, _), term in explain(torch.cat(grads), *map(torch.cat, zip(*saved))):
                gradient = ParameterGradient(self.parameters[number], [(None, term)])
                take(list(columns[number]), gradient)
        return others

    def _likeness(self, arrival: _Arrival) -> Hashable:
        """None unless the use is the only one of its parameters, and all the examples make it."""
        (_, numbers, rows, kind), _, grad, saved = arrival
        if kind is None or rows is not None or grad is None or grad.layout is not torch.strided:
            return None
        found: list[Hashable] = [kind, symbols.key(grad.shape), grad.dtype, grad.device]
        for number in numbers:
            if self.counts[number] != 1:
                return None
            found.append(self.parameters[number].dtype)
        for tensor in saved:
            found += symbols.key(tensor.shape), tensor.dtype
        return tuple(found)
