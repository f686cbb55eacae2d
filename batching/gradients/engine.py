"""One call: the forward pass through the scheduler, then one backward pass for each run."""

from typing import Any

import torch
from torch import Tensor

from batching.core import levels, questions
from batching.core.draws import Draws
from batching.core.errors import describe
from batching.core.internals import native
from batching.core.levels import Level, state
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection
from batching.gradients import models
from batching.gradients.capture import interception
from batching.gradients.capture.forward import ForwardPass, outside
from batching.gradients.capture.taps import Taps
from batching.gradients.collectors import Collector, Rows
from batching.gradients.factors.sums import ParameterGradient
from batching.gradients.factors.terms import Dense
from batching.schedule import steps
from batching.schedule.chunking import chunks
from batching.schedule.plan import Plan


class GradientCall(Batch):
    """A batch whose last leaf is each example's number, and which differentiates what it calls."""

    def __init__(self, plan: Plan, batch: Batch, collector: Collector) -> None:
        leaves = [_savable(leaf) for leaf in batch.leaves]
        numbers = torch.arange(batch.size, device="cpu")
        super().__init__([*leaves, numbers], [*batch.dims, 0], batch.size, batch.kwargs)
        self.tree, self.irregular = batch.tree, batch.irregular
        self.plan = plan
        self.collector = collector
        self.model = collector.model
        self.losses: Tensor | None = None
        self.same = Draws() if plan.options.randomness == "same" else None
        self.finished: list[tuple[Level, Taps, Tensor, Tensor]] = []

    def run(self) -> Tensor:
        """Feed the collector, and return each example's loss."""
        if self.size:
            chunks.each(self.plan, self, self._work)
        if self.same is not None:
            self.same.fast_forward()
        if self.losses is None:
            return (
                self.model.parameters[0].new_empty(0) if self.model.parameters else torch.empty(0)
            )
        return self.losses

    def _work(self, chunk: Selection) -> None:
        self.finished = []
        self.collector.start_chunk()
        steps.run(self.plan, self, chunk, self.same)
        while self.finished:
            level, taps, numbers, losses = self.finished.pop()
            if level.run.signal is None:
                whole = len(numbers) == chunk.size
                self._open(
                    slice(chunk.start, chunk.start + chunk.size) if whole else numbers, losses
                )
                with torch._C._DisableAutocast():  # type: ignore[attr-defined]
                    taps.backward(losses, self.collector.take)
                    with torch.no_grad():
                        self.collector.close()
        self.collector.commit()

    def _open(self, rows: Rows, losses: Tensor) -> None:
        if self.losses is None:
            self.losses = losses.new_empty(self.size)
        if self.losses.dtype != losses.dtype:
            dtype = torch.promote_types(self.losses.dtype, losses.dtype)
            self.losses, losses = self.losses.to(dtype), losses.to(dtype)
        self.losses[rows] = losses.detach()
        self.collector.open(rows)

    def call(self, func: Any, leaves: Any) -> None:
        """What the scheduler calls for each run. The results stay here, so it has none to join."""
        level = state.top
        assert level is not None
        *leaves, number = leaves
        if not level.vectorised:
            return self._one_example(self._loss(func, leaves), int(number))
        if self.model.has_backward_hooks():
            cause = "the model has backward hooks, which expect the gradient of one example"
            levels.refuse(cause, "Remove the hooks for this call.", level=level)
        run = ForwardPass(level, self.model.parameters)
        loss = run.mapped(interception.call(run, self._loss, func, leaves))
        with outside():
            losses = questions.by_level(loss)[0]
            losses = losses if losses.ndim else losses.expand(level.size)
            missed = run.taps.count(losses)
        if missed is not None:
            levels.refuse(
                f"the parameter {self.model.names[missed]} is used out of sight: in compiled code, "
                f"as the input of a torch.func transform, or in a tensor computed before the loss",
                "Use it through ordinary PyTorch calls inside the loss.",
                level=level,
            )
        self.finished.append((level, run.taps, native.plain(number), losses))

    def _loss(self, func: Any, leaves: list[Any]) -> Tensor:
        leaves = [x if dim is None else x.unsqueeze(0) for x, dim in zip(leaves, self.dims)]
        loss = super().call(func, leaves)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            seen = describe(loss) + (f" and dtype {loss.dtype}" if isinstance(loss, Tensor) else "")
            raise ValueError(
                f"{self.plan.options.name}: the loss must be a floating-point scalar tensor, but "
                f"for a batch of one example it is {seen}. Return the loss alone, reduced with "
                f".sum() or .mean()."
            )
        return loss.reshape(()) if loss.ndim else loss

    def _one_example(self, loss: Tensor, number: int) -> None:
        grads = models.plain_gradients(loss, self.model.parameters)
        with torch.no_grad(), torch._C._DisableAutocast():  # type: ignore[attr-defined]
            self._open(slice(number, number + 1), loss)
            for n, (parameter, grad) in enumerate(zip(self.model.parameters, grads)):
                if grad is not None:
                    self.collector.take(
                        n, ParameterGradient(parameter, [(None, Dense(grad.to_dense()[None]))])
                    )
            self.collector.close()


def _savable(leaf: Any) -> Any:
    """Autograd cannot keep a tensor that was made in inference mode."""
    return leaf.clone() if isinstance(leaf, Tensor) and leaf.is_inference() else leaf
