"""Inner products of each example's gradient of a parameter, with tensors or other gradients."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.gradients.factors import norms, tiles
from batching.gradients.factors.sums import Form, ParameterGradient, example_blocks
from batching.gradients.factors.terms import Dense, Lookup, Outer, Patches, Term
from batching.kernels import precision, products

# Writing an element and reading it back takes as long as this many multiplications.
_TRAFFIC = 32
# A band with fewer rows would make its product slow.
_LEAST_BAND = 32
# The fewest elements for which two products beat one.
_LEAST_HALVED = 1 << 18
# Without a limit, how many tiles may be held so that none has to be formed twice.
_TILES_HELD = 8


class Portion(NamedTuple):
    """The gradients of some consecutive examples."""

    rows: slice
    gradient: ParameterGradient


def add_dots_with_tensors(
    out: Tensor, gradient: ParameterGradient, tensors: Tensor, room: int | None
) -> None:
    """`out` is [examples, count], and `tensors` a contiguous [count, *shape]."""
    count = len(tensors)
    for region, term in gradient.parts:
        own = tensors if region is None else region.of(tensors)
        steps = term.steps()
        if region is None and isinstance(term, Dense) and _is_formed(term, gradient.dtype):
            _add_product(out, term.values, tensors)
        elif isinstance(term, Lookup) or (
            isinstance(term, Outer) and count * steps <= count + steps + _TRAFFIC
        ):
            _through_factors(out, term, own, room)
        elif isinstance(term, Patches) and count == 1:
            for rows in example_blocks(term.grads, tiles.elements_each(term), room):
                out[rows, 0].add_(_convolved(term, rows, own[0]).to(out))
        else:
            form = Form(own.shape[1:], gradient.dtype, gradient.device)
            _through_tiles(out, ParameterGradient(form, [(None, term)]), own, room)


def _through_factors(out: Tensor, term: Outer | Lookup, tensors: Tensor, room: int | None) -> None:
    if isinstance(term, Lookup):
        wide, narrow = term.indices, term.values
    elif term.left.shape[2] > term.right.shape[2]:
        wide, narrow = term.left, term.right
    else:
        wide, narrow, tensors = term.right, term.left, tensors.mT
    most, each = tiles.tile_size(out.device, room), max(1, narrow.shape[1:].numel())
    is_copied = wide.dtype != tensors.dtype or not wide.is_contiguous()
    for rows in tiles.spans(len(out), most // (each + is_copied * wide.shape[1:].numel())):
        given, other = wide[rows], narrow[rows].to(tensors.dtype)
        for some in tiles.spans(len(tensors), most // (each * len(given))):
            if isinstance(term, Lookup):
                images = tensors[some][:, given]
            elif some.stop - some.start == 1:
                images = products.linear(given.to(tensors.dtype), tensors[some.start].T)[None]
            else:
                flat = given.to(tensors.dtype).flatten(0, 1)
                images = torch.bmm(flat.expand(len(tensors[some]), -1, -1), tensors[some])
                images = images.unflatten(1, given.shape[:2])
            out[rows, some].add_(images.mul_(other).sum((2, 3)).T.to(out))


def _convolved(term: Patches, rows: slice, weight: Tensor) -> Tensor:
    inputs, grads = term.inputs[rows].flatten(0, 1).to(weight.dtype), term.grads[rows]
    layout = term.stride, term.padding, term.dilation, term.transposed, term.output_padding
    images = torch.convolution(inputs, weight, None, *layout, term.groups)
    return images.unflatten(0, grads.shape[:2]).mul_(grads).sum([*range(1, grads.ndim)])


def _through_tiles(
    out: Tensor, gradient: ParameterGradient, tensors: Tensor, room: int | None
) -> None:
    flat = tensors.reshape(len(tensors), -1)
    for span, part in tiles.bands(gradient, room):
        for rows, block in part.blocks(room):
            _add_product(out[rows], block, flat[:, span])


def _add_product(out: Tensor, first: Tensor, second: Tensor) -> None:
    out.add_(F.linear(tiles.real_rows(first), tiles.real_rows(second)).to(out))


def _is_formed(term: Term | None, dtype: torch.dtype) -> bool:
    return isinstance(term, Dense) and term.values.dtype == dtype and term.values.is_contiguous()


def add_dots(
    out: Tensor, ours: Sequence[Portion], theirs: Sequence[Portion], room: int | None
) -> None:
    """`out` is [our examples, their examples]. For a Gram matrix, pass the same pieces twice."""
    if not (ours and theirs):
        return
    fewer, more = sorted((ours, theirs), key=_count_steps)
    # Steps that cancel on one side cost no more digits than they cost that gradient itself.
    if _are_steps_cheaper(ours, theirs) and not (_cancels(fewer, room) and _cancels(more, room)):
        _add_by_steps(out, ours, theirs, room)
    else:
        _add_by_tiles(out, ours, theirs, room)


def _count_steps(pieces: Sequence[Portion]) -> int:
    return sum(len(x) * term.steps() for _, x in pieces for _, term in x.parts)


def _are_steps_cheaper(ours: Sequence[Portion], theirs: Sequence[Portion]) -> bool:
    parts = [part for _, gradient in (*ours, *theirs) for part in gradient.parts]
    if not all(region is None and isinstance(term, (Outer, Lookup)) for region, term in parts):
        return False
    (rows, columns), steps = ours[0].gradient.shape, (_count_steps(ours), _count_steps(theirs))
    sizes = [sum(len(gradient) for _, gradient in side) for side in (ours, theirs)]
    has_products = any(isinstance(term, Outer) for _, term in parts)
    by_steps = steps[0] * steps[1] * (rows * has_products + columns + _TRAFFIC)
    each = sum(steps) * has_products + sizes[0] * sizes[1] + sum(sizes) * _TRAFFIC
    return by_steps <= each * rows * columns


def _cancels(pieces: Sequence[Portion], room: int | None) -> bool:
    for _, gradient in pieces:
        is_sum = sum(term.steps() for _, term in gradient.parts) > 1
        if not (is_sum and precision.is_readable(gradient.tensors()[0])):
            continue
        most = len(gradient) if room is None else room // norms.scratch_each(gradient)
        for rows in tiles.spans(len(gradient), most):
            found = norms.measure(gradient.take(rows), bounded=True)
            if isinstance(found, norms.Measure) and found.is_delicate:
                return True
    return False


def _add_by_steps(
    out: Tensor, ours: Sequence[Portion], theirs: Sequence[Portion], room: int | None
) -> None:
    """The inner product of two outer products is that of their left sides times their right."""
    dtype, device = ours[0].gradient.dtype, ours[0].gradient.device
    side = int(tiles.tile_size(device, room) ** 0.5) // 2
    blocks = [list(_blocks_of_steps(pieces, side, room)) for pieces in (ours, theirs)]
    for (m, (rows, first)), (n, (columns, second)) in itertools.product(*map(enumerate, blocks)):
        if ours is theirs and n < m:
            continue
        second = second.map(lambda x: x.to(device))
        kernel = _pairs(_right(first), _right(second), dtype).mul_(_lefts(first, second, dtype))
        count = rows.stop - rows.start, columns.stop - columns.start
        if first.steps() != 1:
            kernel = kernel.view(count[0], first.steps(), kernel.shape[1]).sum(1)
        if second.steps() != 1:
            kernel = kernel.view(*count, second.steps()).sum(2)
        out[rows, columns].add_(kernel := kernel.to(out))
        if ours is theirs and n > m:
            out[columns, rows].add_(kernel.T)


def _blocks_of_steps(
    pieces: Sequence[Portion], side: int, room: int | None
) -> Iterator[tuple[slice, Term]]:
    for place, gradient in pieces:
        for _, term in gradient.parts:
            most = side // max(1, term.steps())
            if room is not None:
                most = min(most, room // max(1, tiles.elements_each(term)))
            for rows in tiles.spans(len(gradient), most):
                own = term.rebuilt(*(x[rows] for x in term.tensors()))
                yield slice(place.start + rows.start, place.start + rows.stop), own


def _right(term: Term) -> Tensor:
    return term.right if isinstance(term, Outer) else term.tensors()[0]


def _lefts(first: Term, second: Term, dtype: torch.dtype) -> Tensor:
    """A lookup's left factor is one-hot, and is kept as indices."""
    if isinstance(first, Outer) and isinstance(second, Outer):
        return _pairs(first.left, second.left, dtype)
    if isinstance(first, Lookup) and isinstance(second, Lookup):
        return first.indices.reshape(-1, 1) == second.indices.flatten()
    if isinstance(first, Outer) and isinstance(second, Lookup):
        return first.left.flatten(0, 1).index_select(1, second.indices.flatten())
    return _lefts(second, first, dtype).T


def _pairs(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    """The inner product of each step of one factor with each step of another."""
    first, second = first.flatten(0, 1), second.flatten(0, 1)
    if dtype == torch.float32 and precision.multiplies_halves(first, second):
        return precision.batched_product(first[None], second.T[None], dtype)[0]
    return products.linear(first.to(dtype), second.to(dtype))


def _add_by_tiles(
    out: Tensor, ours: Sequence[Portion], theirs: Sequence[Portion], room: int | None
) -> None:
    like = ours[0].gradient
    most, elements = tiles.tile_size(like.device, room), max(1, like.shape.numel())
    held = room or most * _TILES_HELD
    bands: Sequence[slice | None] = [None]
    is_ready = len(ours) == len(theirs) == 1 and all(
        _is_formed(x.whole_term(), like.dtype) for _, x in (*ours, *theirs)
    )
    if not is_ready and all(tiles.has_bands(gradient) for _, gradient in (*ours, *theirs)):
        width = max(1, like.shape[1:].numel())
        count = max(most // (max(out.shape) * width), min(_LEAST_BAND, held // width), 1)
        bands, elements = tiles.spans(like.shape[0], count), min(elements, count * width)
    groups = [tiles.spans(size, size if is_ready else held // elements) for size in out.shape]
    for band, rows in itertools.product(bands, groups[0]):
        first = _formed(ours, rows, band, like)
        for columns in groups[1]:
            if ours is theirs and columns.start < rows.start:
                continue
            is_same = ours is theirs and columns == rows
            second = first if is_same else _formed(theirs, columns, band, like)
            found = _gram(first) if is_same else products.linear(first, second)
            out[rows, columns].add_(found := found.to(out))
            if ours is theirs and not is_same:
                out[columns, rows].add_(found.T)


def _gram(rows: Tensor) -> Tensor:
    """`rows @ rows.T`, without the quarter that mirrors another."""
    half = len(rows) // 2
    if half < _LEAST_BAND or rows.numel() < _LEAST_HALVED:
        return products.linear(rows, rows)
    found = rows.new_empty(len(rows), len(rows))
    found[:, :half] = products.linear(rows, rows[:half])
    found[half:, half:] = products.linear(rows[half:], rows[half:])
    found[:half, half:] = found[half:, :half].T
    return found


def _formed(
    pieces: Sequence[Portion], rows: slice, band: slice | None, like: ParameterGradient
) -> Tensor:
    """A real matrix of the gradients of some examples. Those that no piece has get zeros."""
    size, parts = rows.stop - rows.start, []
    for place, gradient in pieces:
        start, stop = max(place.start, rows.start), min(place.stop, rows.stop)
        if start < stop:
            if stop - start < len(gradient):
                gradient = gradient.take(slice(start - place.start, stop - place.start))
            if gradient.device != like.device:
                gradient = ParameterGradient(like, gradient.map(lambda x: x.to(like.device)).parts)
            gradient = gradient if band is None else tiles.band(gradient, band)
            parts.append(Portion(slice(start - rows.start, stop - rows.start), gradient))
    covered = sum(len(gradient) for _, gradient in parts)
    if covered == size and len(parts) == 1:
        return tiles.real_rows(parts[0].gradient.dense().to(like.dtype))
    shape = like.shape if band is None else (band.stop - band.start, *like.shape[1:])
    make = torch.empty if covered == size else torch.zeros
    values = make((size, *shape), dtype=like.dtype, device=like.device)
    for place, gradient in parts:
        gradient.write(values[place])
    return tiles.real_rows(values)
