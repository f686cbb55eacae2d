"""One call: the forward pass through the scheduler, then one backward pass for each run."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core import levels, questions
from batching.core.errors import describe
from batching.core.internals import dispatcher, native
from batching.core.levels import state
from batching.core.values import trees
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection
from batching.gradients import isolation
from batching.gradients.capture import bypasses, interception, masks
from batching.gradients.capture.forward import ForwardPass, outside
from batching.gradients.capture.taps import Taps
from batching.gradients.collect.collectors import Collector, Rows
from batching.gradients.factors.sums import ParameterGradient
from batching.gradients.factors.terms import Dense
from batching.schedule import calls, steps
from batching.schedule.assembly.assembler import Assembler
from batching.schedule.plan import Plan


class GradientCall(Batch):
    """A batch whose last leaf is each example's number, and which differentiates what it calls.

    With `has_aux` the loss returns `(loss, aux)`, and the plan's `out_dims` must be 0.
    """

    is_isolated = True
    on_start_over: Callable[[], None] | None = None

    def __init__(
        self, plan: Plan, batch: Batch, collector: Collector, has_aux: bool = False
    ) -> None:
        leaves = [_savable(leaf) for leaf in batch.leaves]
        numbers = torch.arange(batch.size, device="cpu")
        super().__init__([*leaves, numbers], [*batch.dims, 0], batch.size, batch.kwargs)
        self.tree, self.irregular = batch.tree, batch.irregular
        self.plan = plan
        self.collector = collector
        self.model = collector.model
        self.reach = self.model.root
        self.limits_results = collector.limits_results
        self.losses: Tensor | None = None
        self.extras = Assembler(plan.options, batch.size) if has_aux else None
        # Whether any example's loss depends on any of the parameters.
        self.reached = False
        # Why the examples have to be looped, once a backward pass has shown it.
        self.bypass: str | None = None
        # The last run, with the numbers of its examples and their losses.
        self.finished: tuple[ForwardPass, Tensor, Tensor] | None = None

    def run(self) -> Tensor:
        """Feed the collector, and return each example's loss."""
        if self.size:
            with masks.kept():
                calls.each_chunk(self.plan, self, self.work, self._start_over)
        if self.losses is None:
            return (
                self.model.parameters[0].new_empty(0) if self.model.parameters else torch.empty(0)
            )
        return self.losses

    def aux(self) -> Any:
        """After `run`, the stacked second results of the loss. None for an empty batch."""
        return self.extras.result()[1] if self.extras is not None and self.size else None

    def _start_over(self) -> bool:
        if not self.collector.start_over():
            return False
        if self.extras is not None:
            self.extras = Assembler(self.plan.options, self.size)
        if self.on_start_over is not None:
            self.on_start_over()
        return True

    def work(self, schedule: steps.Schedule, chunk: Selection) -> None:
        self.commit(self._run(schedule, chunk, slice(chunk.start, chunk.start + chunk.size)))

    def work_on_some(self, schedule: steps.Schedule, chunk: Selection, rows: Tensor) -> None:
        some, places = Selection(chunk.take(rows).leaves, chunk.dims, len(rows)), rows + chunk.start
        self.commit(
            [
                (piece, places[own : own + count] if isinstance(own, int) else places[own], count)
                for piece, own, count in self._run(schedule, some, places)
            ]
        )

    def commit(self, pieces: list[steps.Result]) -> None:
        if self.extras is not None and pieces:
            self.extras.add_all(pieces)
        # Last, since a chunk that runs out of memory is started again.
        self.collector.commit()

    def _run(self, schedule: steps.Schedule, chunk: Selection, rows: Rows) -> list[steps.Result]:
        self.rows_of_chunk, self.size_of_chunk = rows, chunk.size
        shared = [x for x, dim in zip(chunk.leaves, chunk.dims) if dim is None]
        self.isolation = isolation.Isolation(
            self.plan, [self.plan.options.func, self.reach, shared]
        )
        while True:
            self.restart()
            try:
                return schedule.run(chunk)
            except bypasses.Bypassed as found:
                self.bypass = str(found)
            finally:
                self.finished = None
                self.isolation.close()

    def restart(self) -> None:
        self.collector.start_chunk()

    def finish_run(self) -> bool:
        """The backward pass has to find the model as the forward pass has left it."""
        assert self.finished is not None
        (run, numbers, losses), self.finished = self.finished, None
        self.reached = self.reached or any(run.taps.counts)
        self.open(self.rows_of_chunk if len(numbers) == self.size_of_chunk else numbers, losses)
        transaction, has_functions = run.level.run.transaction, bool(run.taps.foreign)
        if has_functions:
            isolation.note_state(transaction)
            written = set(map(id, transaction.journal.changed()))
        with dispatcher.without_autocast():
            self._backward(run.taps, losses)
        if has_functions and not written.issuperset(map(id, transaction.journal.changed())):
            raise bypasses.Bypassed("the backward pass of an autograd.Function changes a buffer")
        return has_functions or run.level.run.keeps_examples or run.taps.spares_memory

    def _backward(self, taps: Taps, losses: Tensor) -> None:
        collector = self.collector
        if taps.spares_memory and collector.holds_factors:
            # Holding every layer's factors until the norms are known would undo a checkpoint.
            with bypasses.noticed(taps, self.model):
                taps.backward(losses, collector.measure, keep_graph=True)
            taps.backward(losses, collector.add)
        else:
            with bypasses.noticed(taps, self.model):
                taps.backward(losses, collector.take, collector.take_several)
        with torch.no_grad():
            collector.close()

    def open(self, rows: Rows, losses: Tensor) -> None:
        if self.losses is None:
            self.losses = losses.new_empty(self.size)
        if self.losses.dtype != losses.dtype:
            dtype = torch.promote_types(self.losses.dtype, losses.dtype)
            self.losses, losses = self.losses.to(dtype), losses.to(dtype)
        self.losses[rows] = losses.detach()
        self.collector.open(rows)

    def call(self, func: Any, leaves: Any) -> Any:
        """What the scheduler calls for each run. It gets back only the aux, to stack."""
        level = state.top
        assert level is not None
        *leaves, number = leaves
        if not level.vectorised:

            def example() -> tuple[Tensor, Any, Sequence[Tensor | None]]:
                loss, aux = self._loss(func, leaves)
                return loss, aux, self.model.plain_gradients(loss)

            loss, aux, grads = self.isolation.run(level, example)
            self._one_example(loss, grads, int(number))
            return self._to_stack(aux)
        if self.bypass is not None:
            levels.refuse(self.bypass, bypasses.CURE, level=level)
        if self.model.has_backward_hooks():
            cause = "the model has backward hooks, which expect the gradient of one example"
            levels.refuse(cause, "Remove the hooks for this call.", level=level)
        run = ForwardPass(level, self.model.parameters, self.model.left_out)
        # A cycle would keep the weights' casts and the results alive until the next collection.
        level.run.reenter = functools.partial(interception.call, weakref.proxy(run))
        loss, aux = interception.call(run, self._loss, func, leaves)
        loss = run.mapped(loss)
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
        self.finished = run, native.plain(number), losses
        return self._to_stack(aux)

    def _to_stack(self, aux: Any) -> Any:
        if self.extras is None:
            return None
        leaves, tree = trees.flatten(aux)
        detached = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        # In second place, so that errors call it output[1].
        return None, trees.unflatten(tree, detached)

    def _loss(self, func: Any, leaves: list[Any]) -> tuple[Tensor, Any]:
        leaves = [x if dim is None else _as_batch(x) for x, dim in zip(leaves, self.dims)]
        loss, aux = super().call(func, leaves), None
        if self.extras is not None:
            if not (isinstance(loss, (tuple, list)) and len(loss) == 2):
                raise ValueError(
                    f"{self.plan.options.name}: with has_aux=True the loss must return a pair "
                    f"(loss, aux), but it returns {describe(loss)}. Put several extra values in "
                    f"one tuple or dict."
                )
            loss, aux = loss
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            seen = describe(loss) + (f" and dtype {loss.dtype}" if isinstance(loss, Tensor) else "")
            raise ValueError(
                f"{self.plan.options.name}: the loss must be a floating-point scalar tensor, but "
                f"for a batch of one example it is {seen}. Return the loss alone, reduced with "
                f".sum() or .mean(), or return (loss, aux) and pass has_aux=True."
            )
        return loss.reshape(()) if loss.ndim else loss, aux

    def _one_example(self, loss: Tensor, grads: Sequence[Tensor | None], number: int) -> None:
        with torch.no_grad(), dispatcher.without_autocast():
            self.open(slice(number, number + 1), loss)
            for n, (parameter, grad) in enumerate(zip(self.model.parameters, grads)):
                if grad is not None:
                    self.reached = True
                    self.collector.take(
                        n, ParameterGradient(parameter, [(None, Dense(grad.to_dense()[None]))])
                    )
            self.collector.close()


def _as_batch(example: object) -> Any:
    if isinstance(example, Tensor):
        return example.unsqueeze(0)
    return trees.map_tensors(lambda tensor: tensor.unsqueeze(0), example)


def _savable(leaf: object) -> Any:
    """Autograd cannot keep a tensor that was made in inference mode."""
    return leaf.clone() if isinstance(leaf, Tensor) and leaf.is_inference() else leaf
