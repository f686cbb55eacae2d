"""One recording of a chunk, compiled for a number of examples."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.core.internals import autograd, dispatcher, modes, recording
from batching.core.values import trees
from batching.core.values.inputs import Batch
from batching.distributed import seeds
from batching.gradients.collect.collectors import Collector, Norms
from batching.gradients.engine import GradientCall
from batching.gradients.recorded import endings, libraries
from batching.gradients.recorded.endings import Ending
from batching.gradients.recorded.lengths import KeepsLengths
from batching.gradients.recorded.signature import Signature
from batching.kernels import precision
from batching.schedule.plan import Plan

# For each input, the dims whose length may change.
Varying = list[list[int]]


class Compiled(NamedTuple):
    identity: object
    run: Callable[..., Sequence[Tensor]]
    holds_for: Callable[[Sequence[int]], bool]


class Results(NamedTuple):
    """Each tensor but those of the ending has a row for each of the graph's examples."""

    losses: Tensor
    aux: list[Any]
    doubts: Tensor | None
    ending: Sequence[Tensor]


def rehearse(call: GradientCall, signature: Signature) -> None:
    """Run two examples eagerly, to no effect. A cache that we cannot see gets real tensors so."""
    few = [(x[:2] if n < signature.mapped else x).clone() for n, x in enumerate(signature.tensors)]
    with seeds.forked(0, call.model.parameters):
        _run(call, signature, few, Norms(call.model, len(few[0])))


def _run(
    call: GradientCall, signature: Signature, tensors: Sequence[Tensor], collector: Collector
) -> GradientCall:
    options = copy.copy(call.plan.options)
    options.chunk_size, options.max_memory, options.progress = None, None, False
    options.fallback = "error"
    batch = Batch(signature.rebuilt(tensors), call.dims[:-1], collector.size, {})
    batch.tree = call.tree
    inner = GradientCall(Plan(options), batch, collector, call.extras is not None)
    inner.run()
    return inner


class Program:
    """Runs up to `capacity` examples at once. With fewer, copies of the last fill the graph."""

    compiled: Compiled

    def __init__(
        self,
        call: GradientCall,
        signature: Signature,
        capacity: int,
        varying: Varying,
        reports_norms: bool,
    ) -> None:
        self.capacity, self.varying, self.shapes = capacity, varying, signature.shapes
        self.places = torch.arange(capacity, device=call.collector.home())
        self.all_live = self.places < capacity

        def recorded(is_live: Tensor, *tensors: Tensor) -> list[Tensor]:
            collector = endings.stand_in(call.collector, is_live, reports_norms)
            inner = modes.call_under(KeepsLengths(), _run, call, signature, tensors, collector)
            ending: Ending = collector.result()  # type: ignore[assignment]
            leaves, self.aux_tree = trees.flatten(inner.aux())
            self.aux = [Tensor if isinstance(x, Tensor) else x for x in leaves]
            self.deliver, self.reached = ending.deliver, inner.reached
            self.has_doubts = ending.doubts is not None
            found = [inner.losses, *leaves, ending.doubts, *ending.results]
            return [x for x in found if isinstance(x, Tensor)]

        inputs = self._inputs(signature, 0, min(capacity, len(signature.tensors[0])))
        needs_grad = [False, *(x.requires_grad for x in signature.tensors)]
        inputs = [x.detach().requires_grad_(wanted) for x, wanted in zip(inputs, needs_grad)]
        with precision.checked_later():
            self.graph = recording.Graph(recorded, inputs, [[], *varying])
        self.outside, self.draws = self.graph.outside, self.graph.draws
        self.seen = self.graph.seen
        self.layouts = self._layouts()
        if any(x is written for x in inputs for written in self.graph.written):
            raise recording.Unrecordable("it changes one of its arguments in place")

    def compile(self, backend: recording.Backend, known: list[Compiled]) -> None:
        """`known` has the graphs that were compiled before, and gets this one."""
        graph, lengths = self.graph, self._lengths(self.shapes)
        libraries.choose(graph.module)
        identity, self.assumed = graph.identity(), graph.conditions()
        del self.graph
        for self.compiled in known:
            if self.compiled.identity == identity and self.compiled.holds_for(lengths):
                return
        self.compiled = Compiled(identity, graph.compiled(backend), graph.conditions())
        known.append(self.compiled)

    def accepts(self, shapes: list[tuple[int, ...]]) -> bool:
        if shapes != self.shapes:
            for shape, own, dims in zip(shapes, self.shapes, self.varying):
                if any(a != b for dim, (a, b) in enumerate(zip(shape, own)) if dim not in dims):
                    return False
            lengths = self._lengths(shapes)
            return self.assumed(lengths) and self.compiled.holds_for(lengths)
        return True

    def has_its_tensors(self) -> bool:
        """`.data = ...` and `.to()` keep a tensor, and change what the graph must know of it."""
        return self._layouts() == self.layouts

    def run(self, signature: Signature, start: int, count: int) -> Results:
        with autograd.grad_mode(False), dispatcher.without_autocast():
            found = iter(self.compiled.run(*self._inputs(signature, start, count), *self.outside))
        losses, aux = next(found), [next(found) if x is Tensor else x for x in self.aux]
        return Results(losses, aux, next(found) if self.has_doubts else None, list(found))

    def _inputs(self, signature: Signature, start: int, count: int) -> list[Tensor]:
        inputs = [self.all_live if count == self.capacity else self.places < count]
        for n, tensor in enumerate(signature.tensors):
            if n < signature.mapped and count < len(tensor):
                tensor = tensor[start : start + count]
            if n < signature.mapped and count < self.capacity:
                spare = tensor[-1].expand(self.capacity - count, *tensor.shape[1:])
                tensor = torch.cat([tensor, spare])
            inputs.append(tensor.contiguous())
        return inputs

    def _lengths(self, shapes: list[tuple[int, ...]]) -> list[int]:
        return [shape[dim] for shape, dims in zip(shapes, self.varying) for dim in dims]

    def _layouts(self) -> list[object]:
        return [
            (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in self.seen.values()
        ]
