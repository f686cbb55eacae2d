"""One call of a mapped function: from its arguments, through chunks, to its result."""

from collections.abc import Iterable
from typing import Any

import torch

from batching.core import inputs, native, trees
from batching.core.draws import Draws
from batching.core.inputs import Batch
from batching.core.options import Options
from batching.core.selections import Selection, unbind
from batching.rules import loader
from batching.schedule import steps
from batching.schedule.assembler import Assembler
from batching.schedule.plan import Plan


@native.never_compiled
def call(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    loader.load()
    return run(plan, inputs.read(plan.options, args, kwargs))


def run(plan: Plan, batch: Batch) -> Any:
    options = plan.options
    if batch.irregular:
        _unbind_irregular(batch)
    same = Draws() if options.randomness == "same" else None
    assembler = Assembler(options, batch.size)
    if batch.size == 0:
        from batching.schedule import empty

        assembler.add(empty.run(plan, batch), 0, 0)
        return assembler.result()
    for chunk in _chunks(options, batch):
        results = steps.run(plan, batch, chunk, same)
        if (
            chunk is batch
            and len(results) == 1
            and options.reduce is None
            and options.ragged != "list"
        ):
            if isinstance(results[0][1], int):
                return trees.unflatten(results[0][0].tree, results[0][0].leaves)
        while results:
            assembler.add(*results.pop(0))
    if same is not None:
        same.fast_forward()
    return assembler.result()


def _chunks(options: Options, batch: Batch) -> Iterable[Selection]:
    size = options.chunk_size
    if not isinstance(size, int) or size >= batch.size:
        return (batch,)
    whole, rest = divmod(batch.size, size)
    return batch.cut([size] * whole + [rest] * (rest > 0))


def _unbind_irregular(batch: Batch) -> None:
    """Sparse and nested inputs take no batch dim, so they are held as tuples of examples."""
    for n, (leaf, dim) in enumerate(zip(batch.leaves, batch.dims)):
        if dim is not None and (leaf.is_nested or leaf.layout != torch.strided):
            batch.leaves[n] = tuple(unbind(leaf, dim))
