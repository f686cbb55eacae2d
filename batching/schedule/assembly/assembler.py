"""From the pieces of a call to its result: each leaf is placed, concatenated or reduced."""

from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native
from batching.core.options import Options
from batching.core.values import buffers, outputs, trees
from batching.core.values.outputs import Piece
from batching.core.values.selections import as_list
from batching.schedule.assembly import pieces
from batching.schedule.assembly.reduction import Reduction
from batching.schedule.chunking import memory

# The examples of a piece, counted in the whole batch: the first of a consecutive run, or all.
Rows = int | Tensor

# Holds the place of a leaf in the first piece, whose memory must not be kept.
_A_TENSOR = torch.empty(0, device="cpu")


class Assembler:
    def __init__(self, options: Options, size: int) -> None:
        self.options = options
        self.size = size
        self.first: Piece | None = None
        self.first_row = 0
        self.columns: dict[int, _Column | Reduction] = {}
        self.objects: dict[int, dict[int, Any]] = {}

    def add_all(self, results: list[tuple[Piece, Rows, int]]) -> None:
        """Empties the list as it goes, so that each piece is freed once it is placed."""
        piece, rows, count = results[0]
        as_it_is = self.options.reduce is None and self.options.ragged != "list"
        as_it_is = as_it_is and outputs.Objects not in map(type, piece.leaves)
        if count == self.size and type(rows) is int and as_it_is:
            self.first = piece
            return
        del piece
        results.reverse()
        while results:
            self.add(*results.pop()[:2])

    def add(self, piece: Piece, rows: Rows) -> None:
        options = self.options
        row = rows if isinstance(rows, int) else as_list(rows)[0]
        if self.first is None:
            self.first, self.first_row = Piece(list(piece.leaves), piece.dims, piece.tree), row
        else:
            pieces.conform(options, self.first, self.first_row, piece, row)
        for n, dim in enumerate(piece.dims):
            if dim is None:
                continue
            leaf = piece.leaves[n]
            if type(leaf) is outputs.Objects:
                placed = self.objects.setdefault(n, {})
                listed = range(rows, rows + len(leaf)) if isinstance(rows, int) else as_list(rows)
                placed.update(zip(listed, leaf))
                continue
            shape = leaf.shape[:dim] + leaf.shape[dim + 1 :]
            if n not in self.columns:
                self._check_room(leaf, shape)
                self.columns[n] = self._column(n, dim, shape)
                self.first.leaves[n] = _A_TENSOR
            column = self.columns[n]
            if shape != column.shape and not self._tolerates(shape, column.shape):
                shapes = [(self.first_row, column.shape), (row, shape)]
                raise pieces.ragged_error(options, piece.name(n), shapes)
            column.add(leaf.movedim(dim, 0) if dim else leaf, rows)

    def _check_room(self, leaf: Tensor, shape: torch.Size) -> None:
        """Automatic chunks promise a clear error, where allocating the output would give none."""
        options = self.options
        if options.chunk_size == "auto" and options.reduce is None and buffers.is_ordinary(leaf):
            need = self.size * shape.numel() * leaf.element_size()
            if need > memory.ALWAYS_FITS and options.ragged == "error" and not leaf.is_meta:
                memory.room_beside(options, need, leaf.device, options.max_memory)

    def _column(self, n: int, dim: int, shape: torch.Size) -> "_Column | Reduction":
        if self.options.reduce is None:
            return _Column(self.size, dim, shape, self.options.ragged)
        assert self.first is not None
        return Reduction(self.options, self.first.name(n), self.size, shape)

    def _tolerates(self, a: torch.Size, b: torch.Size) -> bool:
        return self.options.ragged == "list" or (self.options.ragged == "pad" and len(a) == len(b))

    def leaves(self) -> list[Any]:
        assert self.first is not None
        for n in list(self.columns):
            self.first.leaves[n] = self.columns.pop(n).result()
        for n, placed in self.objects.items():
            self.first.leaves[n] = [placed[row] for row in range(self.size)]
        return self.first.leaves

    def result(self, inputs: list[Any] | None = None) -> Any:
        """Given the leaves of the call's arguments, the result shares no memory with them."""
        assert self.first is not None
        leaves = self.leaves()
        if inputs is not None:
            outputs.unshare(leaves, self.first.dims, inputs)
        return trees.unflatten(self.first.tree, leaves)

    def unfinished(self) -> tuple[Piece, dict[int, torch.dtype]]:
        """The result as a piece of a larger batch. Sums stay unrounded, with their dtype noted."""
        assert self.first is not None
        if self.objects:
            raise ValueError(
                f"{self.options.name}: a module cannot go to other ranks. Return its state_dict."
            )
        piece, sums = self.first, {}
        piece.dims = list(piece.dims)
        for n, column in self.columns.items():
            if not isinstance(column, Reduction):
                piece.leaves[n] = column.result()
            elif column.how in ("max", "min"):
                piece.leaves[n], piece.dims[n] = column.result().unsqueeze(0), 0
            else:
                assert column.dtype is not None
                piece.leaves[n], sums[n] = column.total, column.dtype
        return piece, sums


class _Column:
    """One leaf of the result. Its parts arrive with the examples in dim 0."""

    def __init__(self, size: int, dim: int, shape: torch.Size, ragged: str) -> None:
        self.size = size
        self.dim = dim
        self.shape = shape
        self.ragged = ragged
        self.buffer: Tensor | None = None
        self.placed: list[tuple[Rows, int]] = []
        self.filled = 0
        self.parts: list[tuple[Rows, Tensor]] = []

    def add(self, part: Tensor, rows: Rows) -> None:
        # One buffer saves holding the result twice, but its backward is quadratic in the parts.
        if (
            self.ragged != "error"
            or self.parts
            or not buffers.is_ordinary(part)
            or len(part) == self.size
        ):
            self.parts.append((rows, part))
            return
        if self.buffer is None:
            shape = (*self.shape[: self.dim], self.size, *self.shape[self.dim :])
            self.buffer = buffers.empty(shape, part).movedim(self.dim, 0)
        if part.dtype != self.buffer.dtype:
            self.buffer = self.buffer.to(torch.promote_types(part.dtype, self.buffer.dtype))
        if isinstance(rows, int):
            self.buffer[rows : rows + len(part)] = part
        else:
            self.buffer.index_put_((rows,), part.to(self.buffer.dtype))
        self.placed.append((rows, len(part)))
        self.filled += len(part)
        buffers.note_filled(self.buffer, self.filled - len(part), self.filled)

    def result(self) -> Any:
        if self.buffer is not None:
            if not self.parts:
                return self.buffer.movedim(0, self.dim)
            self.parts[:0] = [(rows, self.buffer[_listed(rows, n)]) for rows, n in self.placed]
        parts = [part for _, part in self.parts]
        order = None
        if not all(isinstance(rows, int) for rows, _ in self.parts):
            with native.without_transforms():
                listed = [_listed(rows, len(part)) for rows, part in self.parts]
                order = torch.cat(listed).argsort()
        if self.ragged == "list":
            examples = [example for part in parts for example in part.unbind()]
            return examples if order is None else [examples[n] for n in as_list(order)]
        if self.ragged == "pad":
            parts = _padded(parts)
        if self.dim:
            parts = [part.movedim(0, self.dim) for part in parts]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)
        return joined if order is None else joined.index_select(self.dim, order.to(joined.device))


def _listed(rows: Rows, count: int) -> Tensor:
    return torch.arange(rows, rows + count) if isinstance(rows, int) else rows


def _padded(parts: list[Tensor]) -> list[Tensor]:
    largest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts))]
    return [
        torch.nn.functional.pad(
            part,
            [x for have, want in zip(part.shape[:0:-1], largest[::-1]) for x in (0, want - have)],
        )
        for part in parts
    ]
