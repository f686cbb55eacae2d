"""The last way to run a function: plain calls, one example at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from batching.core import updates
from batching.core.draws import Draw, Draws
from batching.core.errors import add_note
from batching.core.internals import dispatcher, native
from batching.core.levels import Level, state
from batching.core.options import Options
from batching.core.values import outputs
from batching.core.values.inputs import Batch
from batching.core.values.outputs import Piece
from batching.core.values.selections import Selection
from batching.schedule.assembly import pieces


def run(
    options: Options,
    batch: Batch,
    chunk: Selection,
    rows: list[int] | None,
    draws: Draws | None,
    tapes: dict[int, list[Draw]],
    pending: list[updates.Update] | None = None,
) -> Iterator[tuple[Piece, list[int]]]:
    """Call the function for these rows of a chunk, or for all. Yields pieces with their rows."""
    chosen = list(range(chunk.size)) if rows is None else rows
    columns = chunk.examples()
    if len(chosen) < chunk.size:
        columns = [[column[row] for row in chosen] for column in columns]
    # Not a list, whose many tuples would set off the garbage collector.
    examples = zip(*columns) if columns else itertools.repeat(())
    level = Level(native.depth(), 1, options, state.top)
    level.vectorised = False
    level.partial = "the function runs in a loop"
    level.draws = draws
    func, call, same = options.func, batch.call, options.randomness == "same"
    results: list[Any] = []
    try:
        state.top = level
        with dispatcher.mode_included():
            for row, example in zip(chosen, examples):
                if pending:
                    updates.apply_before(pending, row)
                if same and draws is not None:
                    draws.rewind()
                elif tapes:
                    level.draws = Draws(tapes.get(row))
                results.append(call(func, example))
    except Exception as error:
        state.top = level.parent  # in Python 3.10, Ctrl-C can land as the `finally` begins
        index = batch.offset + chunk.start + chosen[min(len(results), len(chosen) - 1)]
        add_note(error, f"{options.name}: raised for example {index}.")
        raise
    finally:
        state.top = level.parent
    yield from _stack(options, results, chosen)


def _stack(
    options: Options, results: list[Any], rows: list[int]
) -> Iterator[tuple[Piece, list[int]]]:
    """Stack the results that look alike. It is for the assembler to join or refuse the rest."""
    if options.out_dims == 0 and set(map(type, results)) == {Tensor}:
        try:
            whole = _stack_leaves(results, 0)
        except RuntimeError:  # their shapes differ
            pass
        else:
            yield Piece([whole], [0], None), rows
            return
    singles = [outputs.read(options, result) for result in results]
    first = singles[0]
    for single, row in zip(singles[1:], rows[1:]):
        pieces.conform(options, first, rows[0], single, row)
    slots = [n for n, dim in enumerate(first.dims) if dim is not None]
    for members in _alike([tuple(single.leaves[n].shape for n in slots) for single in singles]):
        piece = singles[members[0]]
        for n in slots:
            column = [singles[member].leaves[n] for member in members]
            piece.leaves[n] = _stack_leaves(column, piece.dims[n] or 0)
        yield piece, [rows[n] for n in members]


def _alike(marks: list[Any]) -> list[list[int]]:
    groups: dict[Any, list[int]] = {}
    for n, mark in enumerate(marks):
        groups.setdefault(mark, []).append(n)
    return list(groups.values())


def _stack_leaves(column: list[Tensor], dim: int) -> Tensor:
    if column[0].layout != torch.strided:
        column = [leaf.to_sparse_coo() for leaf in column]
    return torch.stack(column, dim)
