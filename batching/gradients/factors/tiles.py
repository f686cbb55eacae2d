"""Gradients that are formed a piece at a time: some examples, and a *band* of the first dim."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from batching.gradients.factors.sums import Form, ParameterGradient
from batching.gradients.factors.terms import Dense, Lookup, Outer, Routed, Term

# The most elements in a tile: on a CPU, what its last cache holds.
_TILE_ON_CPU = 1 << 21
_TILE_ELSEWHERE = 1 << 24
# An operation has up to this many tensors of a tile's size at once, counting indices twice.
_COPIES = 6


def room_for(dtype: torch.dtype, max_memory: int | None) -> int | None:
    """The most elements in a tile, if the user has set a limit."""
    return None if max_memory is None else max(1, max_memory // (_COPIES * dtype.itemsize))


def tile_size(device: torch.device, room: int | None) -> int:
    best = _TILE_ON_CPU if device.type == "cpu" else _TILE_ELSEWHERE
    return best if room is None else min(best, room)


def spans(size: int, most: int) -> list[slice]:
    """Even runs of `size` things, of at most `most` and at least one each."""
    step = math.ceil(size / math.ceil(size / max(1, most))) if size else 1
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def has_bands(gradient: ParameterGradient) -> bool:
    """A view of the parameter or a convolution is formed whole."""
    kinds = Dense, Outer, Lookup, Routed
    return len(gradient.shape) > 0 and all(
        region is None and isinstance(term, kinds) for region, term in gradient.parts
    )


def band(gradient: ParameterGradient, rows: slice) -> ParameterGradient:
    """The gradient of `parameter[rows]`."""
    shape, count = gradient.shape, rows.stop - rows.start
    if count == shape[0]:
        return gradient
    form = Form(torch.Size((count, *shape[1:])), gradient.dtype, gradient.device)
    return ParameterGradient(form, [(None, _band(x, shape, rows)) for _, x in gradient.parts])


def _band(term: Term, shape: torch.Size, rows: slice) -> Term:
    count = rows.stop - rows.start
    if isinstance(term, Outer):
        return Outer(term.left[:, :, rows], term.right)
    if isinstance(term, Routed):
        return Routed(term.outer, term.groups - rows.start, count)
    if isinstance(term, Lookup):
        shifted = term.indices - rows.start
        indices = shifted.clamp(0, count - 1)
        return Lookup(indices, term.values.masked_fill((indices != shifted)[..., None], 0), count)
    values = term.tensors()[0]
    return Dense(values.reshape(len(values), *shape)[:, rows])


def bands(
    gradient: ParameterGradient, room: int | None
) -> Iterator[tuple[slice, ParameterGradient]]:
    """Bands of which one example fits a tile, each with its span in the flattened parameter."""
    elements, most = gradient.shape.numel(), tile_size(gradient.device, room)
    if elements <= most or not has_bands(gradient):
        yield slice(0, elements), gradient
        return
    width = elements // gradient.shape[0]
    for rows in spans(gradient.shape[0], most // width):
        yield slice(rows.start * width, rows.stop * width), band(gradient, rows)


def elements_each(term: Term) -> int:
    """The elements of one example's factors."""
    return sum(math.prod(x.shape[1:]) for x in term.tensors())


def real_rows(values: Tensor) -> Tensor:
    """A real matrix with the same dim 0. A complex number counts as a pair."""
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return (
        values if values.ndim == 2 else values.reshape(values.shape[0], math.prod(values.shape[1:]))
    )
