"""Per-sample gradients from one kernel, for a small loss with branches or long loops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batching.compiler import entry
from batching.compiler.program import Program
from batching.compiler.runs import Run
from batching.core import fallbacks
from batching.core.levels import state
from batching.core.options import Options
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection
from batching.gradients.collect.collectors import Collector
from batching.gradients.engine import GradientCall
from batching.gradients.factors.sums import ParameterGradient
from batching.gradients.factors.terms import Dense
from batching.schedule import runner, steps
from batching.schedule.plan import Plan


def _example(args: Any, kwargs: Any, loss: Any, parameters: Sequence[Tensor]) -> Any:
    value = loss(*args, **kwargs).reshape(())
    return value.detach(), torch.autograd.grad(value, parameters)


class CompiledCall(GradientCall):
    """A call whose chunks run in a kernel. An example that leaves it runs the ordinary way."""

    def __init__(self, plan: Plan, batch: Batch, collector: Collector, run: Run) -> None:
        super().__init__(plan, batch, collector)
        self.kernel = run

    def work(self, schedule: steps.Schedule, chunk: Selection) -> None:
        self.collector.start_chunk()
        results, left = self.kernel.finished(self.kernel.batch.part(chunk.start, chunk.size))
        for piece, rows, count in results:
            losses, *gradients = piece.leaves
            self.reached = True
            self.open(slice(rows, rows + count) if isinstance(rows, int) else rows, losses)
            with torch.no_grad():
                for n, pair in enumerate(zip(self.model.parameters, gradients)):
                    self.collector.take(n, ParameterGradient(pair[0], [(None, Dense(pair[1]))]))
                self.collector.close()
        self.commit([])
        if left is not None:
            self.work_on_some(schedule, chunk, left)


def call_for(plan: Plan, batch: Batch, collector: Collector) -> CompiledCall | None:
    """None where a kernel would not pay, or could not do all that the ordinary way does."""
    if batch.irregular or state.only_loops or not collector.model.parameters:
        return None
    if collector.model.has_backward_hooks():
        return None
    own = _Examples(batch, plan.options.func, tuple(collector.model.parameters))
    # An example that leaves could not be given its draws again, so a draw is left to the others.
    program, values = entry.find(options := Options(_example), own)
    if not isinstance(program, Program) or program.staged.written:
        return None
    fallbacks.record("compiled", runner.new_level(plan, batch.size))
    return CompiledCall(plan, batch, collector, Run(Plan(options), own, program, values))


class _Examples(Batch):
    """Each example is a batch of one."""

    def __init__(self, batch: Batch, loss: Any, parameters: tuple[Tensor, ...]) -> None:
        leaves = [
            x if dim is None else x.detach()[:, None] for x, dim in zip(batch.leaves, batch.dims)
        ]
        super().__init__(leaves, batch.dims, batch.size, batch.kwargs)
        self.tree, self.others = batch.tree, (loss, parameters)

    def call(self, func: Any, leaves: Any) -> Any:
        return super().call(lambda *args, **kwargs: func(args, kwargs, *self.others), leaves)
