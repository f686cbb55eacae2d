"""`factored_grad`: runs a batch, and keeps the factors of its gradients."""

import itertools
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from batching.core import pickles
from batching.core.internals import native
from batching.core.values import trees
from batching.core.values.inputs import Batch
from batching.entry.transform import Fallback, Randomness
from batching.gradients.collect import collectors
from batching.gradients.collect.collectors import Collector, Rows
from batching.gradients.factors.sums import Form, ParameterGradient
from batching.gradients.factors.terms import Dense
from batching.gradients.functions.base import ChunkSize, GradientFunction, Loss, Outcome, Patterns
from batching.gradients.functions.factored_value import FactoredGrad, HeldRun
from batching.gradients.models import ModelSnapshot
from batching.kernels import precision


class Factors(Collector):
    # The factors are the activations, which no choice of chunks makes smaller.
    limits_results = False

    def __init__(self, model: ModelSnapshot, size: int, max_memory: int | None) -> None:
        super().__init__(model, size)
        self.max_memory = max_memory
        self.runs: list[tuple[Rows, dict[str, ParameterGradient]]] = []
        self.committed = 0

    def start_over(self) -> bool:
        self.committed = 0
        return True

    def start_chunk(self) -> None:
        del self.runs[self.committed :]

    def open(self, rows: Rows) -> None:
        self.runs.append((rows, {}))

    def take(self, number: int, gradient: ParameterGradient) -> None:
        if not isinstance(gradient.whole_term(), Dense) and gradient.is_smaller_dense():
            with precision.full_float32():
                gradient = gradient.formed()
        self.runs[-1][1][self.model.names[number]] = gradient

    def commit(self) -> None:
        self.committed = len(self.runs)

    def separate_from(self, tensors: Iterable[Tensor]) -> None:
        """Drop the autograd graph, and copy each factor whose memory someone else can write."""
        foreign = {native.storage_id(x) for x in tensors if x.layout == torch.strided}
        owned: dict[tuple[Any, ...], Tensor] = {}

        def own(factor: Tensor) -> Tensor:
            # What is the same for all of a run may be any tensor that the loss closes over.
            is_shared = len(factor) == 1 or factor.stride(0) == 0
            if not (is_shared or native.storage_id(factor) in foreign):
                return factor.detach()
            key = factor.data_ptr(), factor.device, factor.dtype, factor.shape, factor.stride()
            if key not in owned:
                owned[key] = factor.detach().clone()
            return owned[key]

        self.runs = [
            (rows, {name: gradient.map(own) for name, gradient in gradients.items()})
            for rows, gradients in self.runs
        ]

    def value(self, losses: Tensor) -> FactoredGrad:
        parameters = zip(self.model.names, self.model.parameters)
        forms = {name: Form(x.shape, x.dtype, x.device) for name, x in parameters}
        ends = [0, *itertools.accumulate(collectors.count(rows) for rows, _ in self.runs)]
        spans = list(map(slice, ends, ends[1:]))
        places = None
        if any(not isinstance(rows, slice) or rows != x for (rows, _), x in zip(self.runs, spans)):
            numbers = torch.arange(self.size, device="cpu")
            places = torch.cat([numbers[rows] for rows, _ in self.runs]).argsort()
        runs = [HeldRun(span, gradients) for span, (_, gradients) in zip(spans, self.runs)]
        return FactoredGrad(forms, runs, places, losses, self.max_memory)


class Factored(GradientFunction):
    def check_arguments(self) -> None:
        options, chunk_size = self.options, self.options.chunk_size
        options.chunk_size = "auto"
        super().check_arguments()
        self.arguments["max_memory"], options.chunk_size = options.max_memory, chunk_size
        if chunk_size not in ("auto", None):
            # The limit then has no chunks to choose, and is for the methods alone.
            options.max_memory = None
        options.check()

    def collector(self, snapshot: ModelSnapshot, size: int) -> Collector:
        return Factors(snapshot, size, self.arguments["max_memory"])

    def run(self, batch: Batch, collector: Collector) -> Outcome:
        outcome = super().run(batch, collector)
        assert isinstance(collector, Factors)
        given = trees.tensors_in([list(batch.leaves), batch.kwargs, outcome.aux])
        collector.separate_from([*self.model.parameters(), *self.model.buffers(), *given])
        return outcome

    def result(self, outcome: Outcome) -> Any:
        assert isinstance(outcome.collector, Factors)
        value = outcome.collector.value(outcome.losses)
        return (value, *extras) if (extras := self.wanted(outcome)) else value

    def combination(self) -> NoReturn:
        raise TypeError(
            f"{self.options.name}: factored gradients stay in the process that made them. Call it "
            f"on each rank's own examples, and exchange its sketches, dot products or sums."
        )


@pickles.public
def factored_grad(
    loss: Loss,
    model: nn.Module,
    *,
    chunk_size: ChunkSize = "auto",
    randomness: Randomness = "different",
    fallback: Fallback = "warn",
    max_memory: int | str | None = None,
    return_losses: bool = False,
    has_aux: bool = False,
    parameters: Patterns = None,
    progress: bool = False,
) -> GradientFunction:
    """Turn a batch loss into a function that gives the examples' gradients without forming them.

    The function returns a `FactoredGrad`, which takes about the memory of the activations and has
    the methods `norms`, `dot`, `weighted_sum`, `square_sum`, `sketch`, `select` and `dense`.
    `max_memory` bounds the working memory of the call and of those methods, not the value or their
    results. The other arguments are those of `per_sample_grad`.

    Example:
        >>> import torch
        >>> from batching import factored_grad
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> g = factored_grad(lambda x: model(x).sum(), model)(torch.tensor([[3.0, 4], [0, 1]]))
        >>> g.dot(g)
        tensor([[25.,  4.],
                [ 4.,  1.]])
        >>> g.square_sum()
        {'weight': tensor([[ 9., 17.]])}
    """
    return Factored(factored_grad, locals())
