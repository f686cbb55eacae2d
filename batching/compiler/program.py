"""A staged function with its kernels, and their runs on tensors."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.compiler.ir import passes, reverse
from batching.compiler.ir.activity import Dependence
from batching.compiler.ir.graph import Buffer, Space, Unsupported
from batching.compiler.llvm.kernel import Kernel, task_size
from batching.compiler.reads import Reads
from batching.compiler.staging.state import is_laid_out
from batching.compiler.staging.whole import Function, Output
from batching.core.values import buffers


class Launch(NamedTuple):
    """What one run needs besides its tensors."""

    count: int  # type: ignore[assignment]
    # The number of its first example, counted in the whole batch.
    first: int
    # The floats, the ints and the seeds.
    scalars: dict[Buffer, Tensor]


class Backward(NamedTuple):
    kernel: Kernel
    # For each input and each output, its gradient's buffer or None.
    gradients: list[Buffer | None]
    cotangents: list[Buffer | None]
    # For each output, the places of the inputs to which its gradient can flow.
    reached: list[set[int]]


def laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """With these strides in its last dims. Any stride will do for a dim before them."""
    rank = tensor.ndim - len(strides)
    if not strides or is_laid_out(tensor.shape[rank:], tensor.stride()[rank:], strides):
        return tensor
    order = sorted(range(rank, tensor.ndim), key=lambda dim: -strides[dim - rank])
    order = [*range(rank), *order]
    return tensor.permute(order).contiguous().movedim(tuple(range(tensor.ndim)), order)


class Program:
    def __init__(self, staged: Function, reads: Reads) -> None:
        self.staged, self.reads = staged, reads
        self.outputs: list[Output] = [x for ending in staged.endings for x in ending.outputs]
        numbers = {
            x.buffer: n for n, ending in enumerate(staged.endings, 1) for x in ending.outputs
        }
        self.is_tracked = any(x.is_tracked for x in self.outputs)
        self.kernel = Kernel(passes.run(staged.graph.copy(), passes.LATE), numbers)

    def scalars(self, values: list[Any]) -> dict[Buffer, Tensor]:
        """Each generator gives one seed for the whole call."""
        staged, found = self.staged, {}
        if self.reads.floats:
            found[staged.floats] = torch.tensor(
                [values[n] for n in self.reads.floats], dtype=torch.float64
            )
        if self.reads.ints:
            found[staged.ints] = torch.tensor(
                [values[n] for n in self.reads.ints], dtype=torch.int64
            )
        if staged.generators:
            seeds = found[staged.seeds] = torch.empty(len(staged.generators), dtype=torch.int64)
            for seed, number in zip(seeds, staged.generators):
                seed.random_(-(2**63), None, generator=None if number is None else values[number])
        return found

    def _tensors(self, launch: Launch, inputs: Sequence[Tensor]) -> dict[Buffer, Tensor]:
        given = {x.buffer: tensor for x, tensor in zip(self.staged.inputs, inputs)}
        return {**self.staged.constants, **launch.scalars, **given}

    def run(self, launch: Launch, inputs: Sequence[Tensor]) -> tuple[int, Tensor, list[Tensor]]:
        """The endings as `Kernel.run` gives them, and the outputs of them all."""
        tensors, count = self._tensors(launch, inputs), launch.count
        results = [_empty((count, *x.shape), x.dtype) for x in self.outputs]
        tensors.update(zip((x.buffer for x in self.outputs), results))
        given = [tensors[x] for x in self.kernel.buffers]
        return *self.kernel.run(given, count, launch.first, task_size(count, 0)), results

    def prepare_backward(self, lock: Any) -> Backward | None:
        """None if only the ordinary way can give the gradients."""
        with lock:
            return self._backward

    @functools.cached_property
    def _backward(self) -> Backward | None:
        staged = self.staged
        dependence = Dependence(staged.graph.blocks())
        sources_of = (dependence.upstream([x.buffer] * x.is_tracked) for x in self.outputs)
        reached = [{n for n, x in enumerate(staged.inputs) if x.buffer in y} for y in sources_of]
        useful = set[int]().union(*reached)
        reached = [x | y.origins for x, y in zip(reached, self.outputs)]
        gradients = [
            Buffer(
                Space.RESULT if x.buffer.space is Space.MAPPED else Space.SUM,
                x.buffer.type,
                x.buffer.size,
            )
            if x.is_tracked and n in useful
            else None
            for n, x in enumerate(staged.inputs)
        ]
        cotangents = [
            Buffer(Space.MAPPED, x.buffer.type, x.buffer.size) if x.is_tracked else None
            for x in self.outputs
        ]
        sources: dict[Any, Buffer] = {x.buffer: y for x, y in zip(staged.inputs, gradients) if y}
        seeds = {x.buffer: y for x, y in zip(self.outputs, cotangents) if y}
        try:
            graph = passes.run(reverse.pullback_of(staged.graph, sources, seeds), passes.LATE)
            return Backward(
                Kernel(graph, dict.fromkeys(sources.values(), 1)), gradients, cotangents, reached
            )
        except Unsupported:
            return None

    def pull_back(
        self,
        backward: Backward,
        launch: Launch,
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """An example that has left the kernel leaves it again, and gets no gradient here."""
        tensors, count = self._tensors(launch, inputs), launch.count
        for buffer, output, cotangent in zip(backward.cotangents, self.outputs, cotangents):
            if buffer is not None:
                tensors[buffer] = _rows(cotangent, output, count)
        task = task_size(
            count, sum(x.size for x in backward.gradients if x and x.space is Space.SUM)
        )
        for buffer, tensor in zip(backward.gradients, inputs):
            if buffer is not None and buffer.space is Space.SUM:
                tensors[buffer] = torch.zeros(-(-count // task), buffer.size, dtype=torch.float64)
            elif buffer is not None:
                tensors[buffer] = _empty((count, buffer.size), tensor.dtype)
        seen, endings = backward.kernel.run(
            [tensors[x] for x in backward.kernel.buffers], count, launch.first, task
        )
        found: list[Tensor | None] = []
        for buffer, given, tensor in zip(backward.gradients, self.staged.inputs, inputs):
            if buffer is None:
                found.append(None)
            elif buffer.space is Space.SUM:
                total = _sum_of_rows(tensors[buffer]).to(tensor.dtype, copy=True)
                found.append(total.as_strided(tensor.shape, given.strides))
            else:
                rows = (
                    tensors[buffer].masked_fill_(endings[:count, None] == 0, 0)
                    if seen & 1
                    else tensors[buffer]
                )
                found.append(rows.as_strided(tensor.shape, (buffer.size, *given.strides)))
        return found


def _sum_of_rows(rows: Tensor) -> Tensor:
    """In one order on any number of threads."""
    return rows.cumsum_(0)[-1] if len(rows) > 16 else functools.reduce(Tensor.add_, rows)


def _rows(cotangent: Tensor | None, output: Output, count: int) -> Tensor:
    """That of a sum is the same for every example, and needs no copy for each."""
    if cotangent is None:
        return torch.zeros(output.shape, dtype=output.dtype).expand(count, *output.shape)
    if cotangent.stride(0):
        return cotangent.resolve_neg().contiguous()
    return cotangent[0].resolve_neg().contiguous().expand_as(cotangent)


@functools.cache
def _like(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype)


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return buffers.empty(shape, _like(dtype))
