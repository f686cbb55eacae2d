"""Checks that the pieces of one call belong together."""

from typing import Any

import torch
from torch import Tensor

from batching.core.errors import describe, table
from batching.core.options import Options
from batching.core.values import outputs, trees
from batching.core.values.outputs import Piece


def conform(options: Options, first: Piece, first_row: int, piece: Piece, row: int) -> None:
    """Put a piece's leaves in the order of the first piece's, or refuse it."""
    order = trees.align(first.tree, piece.tree)
    if order is None:
        rows = [(f"example {n}", _outline(each)) for n, each in ((first_row, first), (row, piece))]
        raise ValueError(
            f"{options.name}: the examples return different structures.\n{table(rows)}\n"
            f"Return the same containers and keys from every branch."
        )
    piece.tree = first.tree
    piece.leaves = [piece.leaves[n] for n in order]
    piece.dims = [piece.dims[n] for n in order]
    for n, (ours, theirs) in enumerate(zip(first.leaves, piece.leaves)):
        is_alike = (type(ours) is outputs.Objects) == (type(theirs) is outputs.Objects)
        if first.dims[n] is not None and piece.dims[n] is not None and is_alike:
            continue
        if first.dims[n] is None and piece.dims[n] is None and _equal(ours, theirs):
            continue
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            raise outputs.mapped_under_none(options, first, n)
        seen = list(map(_kind, (ours, theirs)))
        raise ValueError(
            f"{options.name}: {first.name(n)} is {seen[0]} for example {first_row} but {seen[1]} "
            f"for example {row}. Only tensors and numbers can differ between examples: return a "
            f"tensor from every branch."
        )


def _kind(leaf: object) -> str:
    if type(leaf) is outputs.Objects:
        return "a module"
    return "a tensor" if isinstance(leaf, Tensor) else describe(leaf)


def _outline(piece: Piece) -> str:
    return ", ".join(piece.name(n) for n in range(len(piece.leaves))) or "nothing"


def _equal(a: object, b: object) -> bool:
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        if type(a) is not Tensor or a.is_meta or a.layout != torch.strided:
            return True
        # The same computation may round differently from run to run on an accelerator.
        return torch.allclose(a, b, equal_nan=True) if a.is_floating_point() else torch.equal(a, b)
    if type(a) is not type(b):
        return False
    # An object with no notion of equality is taken on trust, since out_dims=None vouches for it.
    if type(a).__eq__ is object.__eq__ and not callable(a):
        return True
    answer = a == b
    return bool(answer.all() if hasattr(answer, "all") else answer) or a != a or callable(a)


def ragged_error(options: Options, name: str, shapes: list[tuple[int, Any]]) -> ValueError:
    rows = [(f"example {row}", str(list(shape))) for row, shape in sorted(shapes)]
    padding = 'ragged="pad" to pad with zeros, or ' if len({len(s) for _, s in shapes}) == 1 else ""
    return ValueError(
        f"{options.name}: the shape of {name} differs between examples, so they cannot be stacked."
        f'\n{table(rows)}\nPass {padding}ragged="list" for a list of tensors.'
    )
