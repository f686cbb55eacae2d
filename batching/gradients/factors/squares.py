"""The sum over the examples of each gradient's elementwise square."""

import torch
from torch import Tensor

from batching.gradients.factors import tiles
from batching.gradients.factors.sums import ParameterGradient, example_blocks
from batching.gradients.factors.terms import Lookup, Outer
from batching.kernels import products


def add_squares(total: Tensor, gradient: ParameterGradient, room: int | None) -> None:
    """`total` is contiguous, real and shaped like the parameter."""
    term = gradient.whole_term()
    if isinstance(term, Lookup):
        return _add_lookup(total, term, room)
    for span, part in tiles.bands(gradient, room):
        target, term = total.view(-1)[span], part.whole_term()
        if isinstance(term, Outer) and term.steps() == 1:
            for rows in example_blocks(term.left, tiles.elements_each(term), room):
                left, right = (x[rows, 0].to(total.dtype).square() for x in term.tensors())
                target.view(part.shape).add_(products.transposed(left, right))
            continue
        for _, block in part.blocks(room):
            block = block.abs() if block.is_complex() else block
            squares = block.square_().view(len(block), -1)
            target.add_(squares[0] if len(squares) == 1 else squares.sum(0))


def _add_lookup(total: Tensor, term: Lookup, room: int | None) -> None:
    for rows in example_blocks(term.values, tiles.elements_each(term), room):
        own = Lookup(term.indices[rows], term.values[rows], term.rows)
        touched = torch.empty(own.values.shape, dtype=total.dtype, device=total.device)
        Lookup(own.places(), own.values, own.steps()).write(touched, False)
        total.index_add_(0, own.indices.sort().values.flatten(), touched.square_().flatten(0, 1))
