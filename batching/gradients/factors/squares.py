"""The sum over the examples of each gradient's elementwise square."""

from collections.abc import Iterator

import torch
from torch import Tensor

from batching.gradients.factors import tiles
from batching.gradients.factors.sums import ParameterGradient, example_blocks
from batching.gradients.factors.terms import Dense, Lookup, Outer
from batching.kernels import products


def square_sum(gradient: ParameterGradient, room: int | None) -> Tensor:
    term, shape, dtype = gradient.whole_term(), gradient.shape, gradient.dtype.to_real()
    if room is None and isinstance(term, Outer) and term.steps() == 1:
        return _of_one_step(term, dtype).contiguous()
    total = torch.zeros(shape, dtype=dtype, device=gradient.device)
    if isinstance(term, Lookup):
        _add_lookup(total, term, room)
        return total
    for span, part in tiles.bands(gradient, room):
        target, term = total.view(-1)[span], part.whole_term()
        if isinstance(term, Outer) and term.steps() == 1:
            for rows in example_blocks(term.left, tiles.elements_each(term), room):
                own = Outer(term.left[rows], term.right[rows])
                target.view(part.shape).add_(_of_one_step(own, dtype))
            continue
        for block in _squared_blocks(part, room):
            target.add_(block.view(-1) if len(block) == 1 else block.sum(0).view(-1))
    return total


def _of_one_step(term: Outer, dtype: torch.dtype) -> Tensor:
    return products.transposed(*(x[:, 0].to(dtype).square() for x in term.tensors()))


def _squared_blocks(gradient: ParameterGradient, room: int | None) -> Iterator[Tensor]:
    if isinstance(term := gradient.whole_term(), Dense):
        for rows in example_blocks(term.values, gradient.shape.numel(), room):
            values = term.values[rows].to(gradient.dtype).contiguous()
            yield (values.abs() if values.is_complex() else values).square()
    else:
        for _, block in gradient.blocks(room):
            yield (block.abs() if block.is_complex() else block).square_()


def _add_lookup(total: Tensor, term: Lookup, room: int | None) -> None:
    for rows in example_blocks(term.values, tiles.elements_each(term), room):
        own = Lookup(term.indices[rows], term.values[rows], term.rows)
        touched = torch.empty(own.values.shape, dtype=total.dtype, device=total.device)
        Lookup(own.places(), own.values, own.steps()).write(touched, False)
        total.index_add_(0, own.indices.sort().values.flatten(), touched.square_().flatten(0, 1))
