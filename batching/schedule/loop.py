"""The last way to run a function: plain calls, one example at a time."""

import contextlib
from collections.abc import Iterator, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from batching.core import loops, updates
from batching.core.draws import Draw, Draws
from batching.core.errors import add_note
from batching.core.internals import native
from batching.core.options import Options
from batching.core.values import outputs, trees
from batching.core.values.inputs import Batch
from batching.core.values.outputs import Piece
from batching.core.values.selections import Selection
from batching.schedule.assembly import pieces

# A tensor object takes far more memory than a small example, so only so many exist at a time.
_BLOCK = 4096


class Loop:
    """Calls the function for some examples of a chunk, in their order."""

    def __init__(
        self, options: Options, batch: Batch, chunk: Selection, same: Draws | None
    ) -> None:
        self.options = options
        self.batch = batch
        self.chunk = chunk
        self.same = same

    def run(
        self, chosen: Set[int] | None, tapes: dict[int, list[Draw]], pending: list[updates.Update]
    ) -> Iterator[tuple[Piece, int | Tensor, int]]:
        """Yields pieces, with their examples and how many. `pending` is carried out on the way."""
        whole, rest = divmod(self.chunk.size, _BLOCK)
        sizes = [_BLOCK] * whole + [rest] * (rest > 0)
        results: list[Any] = []
        rows: list[int] = []
        can_stack_early = len(sizes) > 1
        for block in self.chunk.cut(sizes) if can_stack_early else [self.chunk]:
            first = block.start - self.chunk.start
            mine = [n for n in range(first, first + block.size) if chosen is None or n in chosen]
            rows += mine
            if mine:
                self._call_each(block, mine, tapes, pending, results)
            can_stack_early = can_stack_early and _are_own(results, block)
            if can_stack_early and results:
                yield from self._pieces(results, rows)
                results, rows = [], []
        if results:
            yield from self._pieces(results, rows)

    def _call_each(
        self,
        block: Selection,
        rows: list[int],
        tapes: dict[int, list[Draw]],
        pending: list[updates.Update],
        results: list[Any],
    ) -> None:
        options, call, first = self.options, self.batch.call, block.start - self.chunk.start
        columns, done = block.examples(), len(results)

        def one(row: int) -> None:
            if pending:
                updates.apply_before(pending, row)
            results.append(call(options.func, [column[row - first] for column in columns]))

        draws = self.same or (Draws() if tapes else None)
        try:
            loops.run(options, native.depth(), rows, one, draws, tapes.get)
        except Exception as error:
            row = rows[min(len(results) - done, len(rows) - 1)]
            index = self.batch.offset + self.chunk.start + row
            index = (
                index
                if self.batch.numbers is None
                else int(self.batch.numbers[row + self.chunk.start])
            )
            add_note(error, f"{options.name}: raised for example {index}.")
            raise

    def _pieces(
        self, results: list[Any], rows: list[int]
    ) -> Iterator[tuple[Piece, int | Tensor, int]]:
        start = self.chunk.start
        for piece, members in _stack(self.options, results, rows):
            if len(members) == len(rows) == rows[-1] - rows[0] + 1:
                yield piece, start + rows[0], len(rows)
            else:
                with native.without_transforms():
                    listed = torch.tensor(members, device="cpu") + start
                yield piece, listed, len(members)


def _are_own(results: list[Any], block: Selection) -> bool:
    """Whether no later example can change these results, as it could a tensor that all return."""
    mapped = [leaf for leaf, dim in zip(block.leaves, block.dims) if dim is not None]
    inputs = set(map(native.storage_id, trees.tensors_in(mapped)))
    seen: set[int] = set()
    for result in results:
        storages = set(map(native.storage_id, trees.tensors_in(result))) - inputs
        if not seen.isdisjoint(storages):
            return False
        seen |= storages
    return True


def _stack(
    options: Options, results: list[Any], rows: list[int]
) -> Iterator[tuple[Piece, list[int]]]:
    """Stack the results that look alike. It is for the assembler to join or refuse the rest."""
    if options.out_dims == 0 and (whole := _stack_plainly(results)) is not None:
        yield outputs.read(options, whole), rows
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


def _stack_plainly(results: Sequence[Any]) -> Any:
    """Tensors of one shape, numbers of one type, or tuples of those. None for anything else."""
    kind, *others = set(map(type, results))
    if others:
        return None
    if kind is tuple and len(set(map(len, results))) == 1:
        columns = tuple(map(_stack_plainly, zip(*results)))
        return None if any(column is None for column in columns) else columns
    with contextlib.suppress(RuntimeError, ValueError):  # shapes differ, or an int is too large
        if kind is Tensor:
            return _stack_leaves(results, 0)
        if kind in (bool, int, float):
            return torch.tensor(results)
    return None


def _alike(marks: list[Any]) -> list[list[int]]:
    groups: dict[Any, list[int]] = {}
    for n, mark in enumerate(marks):
        groups.setdefault(mark, []).append(n)
    return list(groups.values())


def _stack_leaves(column: Sequence[Any], dim: int) -> Any:
    if type(column[0]) is outputs.Objects:
        return outputs.Objects(module for leaf in column for module in leaf)
    if column[0].layout != torch.strided:
        column = [leaf.to_sparse_coo() for leaf in column]
    return torch.stack(tuple(column), dim)
