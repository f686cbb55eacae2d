"""A call as torch.compile and torch.export record it: one run for each chunk, and no second one."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from batching.core.errors import name_of
from batching.core.internals import compiler, native
from batching.core.options import Options
from batching.core.values import inputs, outputs, trees
from batching.core.values.inputs import Batch
from batching.core.values.outputs import Piece
from batching.entry import shortcut
from batching.rules.dispatch import loader
from batching.schedule.assembly.assembler import Assembler
from batching.schedule.plan import Plan


@compiler.run_while_compiling
def _load() -> bool:
    loader.load()
    return True


def open_level(size: int, randomness: str, name: str, fallback: str) -> int:
    """Open a level in the graph. Call `close_level` in a `finally`."""
    _load()
    if is_dynamo_compiling():
        compiler.before_level()
    native.load_decompositions()
    number: int = native.traced_open(size, randomness)
    torch.ops.batching.enter(name, fallback)
    return number


def close_level() -> None:
    torch.ops.batching.leave()
    native.traced_close()


def call(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # torch.compile cannot resume inside a `try`. So where the graph breaks it gives up this whole
    # frame and runs it as plain Python, which then takes the ordinary way, splits and all.
    try:
        if not is_compiling():
            return shortcut.call(plan, args, kwargs)
        return _call(plan.options, inputs.read(plan.options, args, kwargs))
    finally:
        pass


def _call(options: Options, batch: Batch) -> Any:
    if batch.irregular:
        raise RuntimeError(
            f"{options.name}: sparse and nested inputs cannot be traced. Pass dense tensors, or "
            f"call the mapped function outside torch.compile and torch.export."
        )
    sizes = _chunk_sizes(options, batch.size)
    if sizes is None and options.reduce is None and options.ragged != "list":
        piece = _run(options, batch, batch.leaves, batch.size)
        return trees.unflatten(piece.tree, piece.leaves)
    assembler = Assembler(options, batch.size)
    if sizes is None:
        assembler.add(_run(options, batch, batch.leaves, batch.size), 0)
    else:
        for start, size in sizes:
            assembler.add(_run(options, batch, batch.part(start, size).leaves, size), start)
    return assembler.result()


def _chunk_sizes(options: Options, size: int) -> list[tuple[int, int]] | None:
    """A graph can hold neither a varying number of chunks nor the rewinding of a generator."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    chunk = options.chunk_size
    if not isinstance(chunk, int) or options.randomness == "same":
        return None
    if not has_static_value(size) or size <= chunk:
        return None
    return [(start, min(chunk, size - start)) for start in range(0, size, chunk)]


def _run(options: Options, batch: Batch, leaves: Any, size: int) -> Piece:
    number = open_level(size, options.randomness, name_of(options.func), options.fallback)
    try:
        attached = [
            leaf if dim is None else native.traced_attach(leaf, dim, number)
            for leaf, dim in zip(leaves, batch.dims)
        ]
        piece = outputs.read(options, batch.call(options.func, attached))
        for n, (leaf, dim) in enumerate(zip(piece.leaves, piece.dims)):
            if dim is not None:
                # torch.export loses track of a tensor whose examples move as it is detached.
                own = native.detach(leaf, number)[1]
                detached = native.traced_detach(leaf, number, size, dim if own is None else own)
                moved = detached if own in (None, dim) else detached.movedim(own, dim)
                # A graph cannot ask what the result aliases. Inductor drops a needless copy.
                piece.leaves[n] = moved.clone()
            elif isinstance(leaf, Tensor) and native.detach(leaf, number)[1] is not None:
                raise outputs.mapped_under_none(options, piece, n)
        return piece
    finally:
        close_level()
