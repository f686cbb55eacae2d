"""Reads and writes at indices that are tensors. All come down to `index` and `index_put_`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.compiler.arrays import SMALL, Array, Emitter, Index, Position
from batching.compiler.ir.graph import Unsupported
from batching.compiler.ir.values import BOOL, INT, constant, select
from batching.compiler.lowerings.kinds import Table, require

TABLE = Table()


def _indexed(
    e: Emitter, x: Array, indices: Sequence[Array | None]
) -> tuple[tuple[int, ...], Callable[[Index], Index]]:
    """The shape of `x[indices]`, and the way from an index in that to one in `x`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    rank = max(len(index.shape) for index in given.values())
    columns = zip(*((1,) * (rank - len(index.shape)) + index.shape for index in given.values()))
    common = tuple([0 if 0 in sizes else max(sizes) for sizes in columns])
    others = [dim for dim in range(len(x.shape)) if dim not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    rest = tuple([x.shape[dim] for dim in others])

    def source(index: Index) -> Index:
        found: dict[int, Position] = dict(zip(others, index[:start] + index[start + rank :]))
        for dim, each in given.items():
            found[dim] = e.checked(e.read(each, index[start : start + rank]), x.shape[dim])
        return tuple([found[dim] for dim in range(len(x.shape))])

    return rest[:start] + common + rest[start:], source


@TABLE.lowering("index _unsafe_index")
def _index(e: Emitter, out: Array, /, self: Array, indices: Sequence[Array | None]) -> None:
    source = _indexed(e, self, indices)[1]
    e.fill(out, lambda index: e.read(self, source(index)))


@TABLE.lowering("index_put_ _index_put_impl_")
def _put(
    e: Emitter, out: Array, /, self: Array, indices: Any, values: Array, accumulate: bool, **_: Any
) -> None:
    shape, target = _indexed(e, out, indices)
    if values.is_tracked and not accumulate and any(x and x.size > 1 for x in indices):
        _require_distinct(e, out, shape, target)

    def visit(index: Index) -> None:
        value, place = e.read(values, index), target(index)
        if accumulate:
            old = e.read(out, place)
            value = old | value if value.type is BOOL else old + value
        e.write(out, place, e.convert(value, out.dtype))

    e.each(shape, visit, SMALL if out.storage.buffer else 4 * SMALL)


def _require_distinct(
    e: Emitter, x: Array, shape: Sequence[int], target: Callable[[Index], Index]
) -> None:
    """Of several writes to one place PyTorch gives each a gradient, and not only the last."""
    seen = e.new(x.shape, torch.bool)
    e.copy(seen, e.constant(torch.tensor(False)))

    def visit(index: Index) -> None:
        e.guard(~(was_seen := e.read(seen, place := target(index))))
        e.write(seen, place, ~was_seen)

    e.each(shape, visit, SMALL if seen.storage.buffer else 4 * SMALL)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def has_masks(indices: Sequence[Tensor | None]) -> bool:
    return any(map(_is_mask, indices))


def without_masks(name: str, given: dict[str, Any], call: Callable[..., Any]) -> Any:
    """With the places at which each mask holds in its stead, unless one value is filled in."""
    x, indices = given["self"], given["indices"]
    *others, last = indices
    fills = name.endswith("_") and given["values"].numel() == 1 and not given["accumulate"]
    if fills and all(index is None for index in others):
        mask = last.bool().view(*last.shape, *[1] * (x.ndim - len(others) - last.ndim))
        return x.masked_fill_(mask, given["values"].reshape(()))
    places: list[Tensor | None] = []
    dim = 0
    for index in indices:
        is_mask = _is_mask(index)
        if is_mask and index.shape != x.shape[dim : dim + index.ndim]:
            raise IndexError("The mask does not fit.")
        places += _nonzero(index).unbind(1) if is_mask else [index]
        dim = len(places)
    return call({**given, "indices": places})


def _nonzero(self: Tensor) -> Tensor:
    """The examples part by how many there are."""
    if self.numel() > SMALL:
        raise Unsupported("the shape of a tensor depends on many values")
    holds = (self != 0).flatten()
    ranks, count = holds.cumsum(0), int(holds.sum())
    flat = (ranks <= torch.arange(count)[:, None]).sum(1)
    return torch.ones(self.shape).nonzero()[flat]


# These have no result whose shape a trial could show.
SHAPED_BY_DATA: dict[str, Callable[..., Tensor]] = {
    "nonzero": _nonzero,
    "masked_select": lambda self, mask: (both := torch.broadcast_tensors(self, mask))[0][both[1]],
}


def _along(x: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    """The indices for `gather` and `scatter`."""
    require(index >= 0)
    index = torch.atleast_1d(index)
    ranges = [
        torch.arange(n).view(-1, *[1] * (index.ndim - 1 - d)) for d, n in enumerate(index.shape)
    ]
    ranges[dim] = index
    return ranges


def _at(x: Tensor, dim: int, index: Tensor) -> list[Any]:
    require(index >= 0)
    return [*[None] * (dim % max(x.ndim, 1)), index.flatten()]


_get, _set = torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default


@TABLE.composite("gather")
def _gather(self: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    if not index.numel():
        return self.flatten()[:0].reshape(index.shape)
    return torch.atleast_1d(self)[tuple(_along(self, dim, index))].view(index.shape)


@TABLE.composite("index_select")
def _index_select(self: Tensor, dim: int, index: Tensor) -> Tensor:
    found: Tensor = _get(torch.atleast_1d(self), _at(self, dim, index))
    return found if self.ndim else found.view(())


@TABLE.composite("embedding")
def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Tensor:
    if scale_grad_by_freq or sparse:
        raise Unsupported("a kernel gives no sparse or scaled gradient")
    require(indices >= 0)
    rows: Tensor = _get(weight, [indices])
    return rows if padding_idx < 0 else rows.where(indices[..., None] != padding_idx, rows.detach())


@TABLE.composite("take")
def _take(self: Tensor, index: Tensor) -> Tensor:
    return _get(self.flatten(), [index])  # type: ignore[no-any-return]


@TABLE.composite("scatter_ scatter_add_")
def _scatter(
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Any = None,
    value: Any = None,
    adds: bool = False,
    reduce: str | None = None,
) -> Tensor:
    if reduce is not None:
        raise Unsupported("a kernel has no scatter that reduces")
    if src is None:
        src = torch.tensor(value, dtype=self.dtype)
    src = src[tuple(map(slice, index.shape))] if src.ndim else src
    _set(torch.atleast_1d(self), _along(self, dim, index), src, adds)
    return self


TABLE.composite("scatter_add_")(
    lambda self, dim, index, src: _scatter(self, dim, index, src, adds=True)
)


@TABLE.composite("index_add_")
def _index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    _set(
        torch.atleast_1d(self),
        _at(self, dim, index),
        source if alpha == 1 else source * alpha,
        True,
    )
    return self


@TABLE.composite("index_copy_")
def _index_copy(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    _set(torch.atleast_1d(self), _at(self, dim, index), source)
    return self


@TABLE.composite("index_fill_")
def _index_fill(self: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    places = [*[None] * (dim % max(self.ndim, 1)), index.flatten()]
    _set(torch.atleast_1d(self), places, torch.as_tensor(value, dtype=self.dtype))
    return self


def _search(e: Emitter, out: Array, table: Array, x: Any, is_right: bool) -> None:
    """PyTorch's own bisection, so that the answer is its own for a table that is not sorted too."""
    size = table.shape[-1]
    x = (
        x
        if isinstance(x, Array)
        else e.constant(torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None))
    )
    if x.dtype != table.dtype and (x.type, table.type) != (INT, INT):
        raise Unsupported("a search compares different dtypes")

    def element(index: Index) -> Any:
        value = e.read(x, index)

        def step(_: Index, ends: Sequence[Any]) -> Sequence[Any]:
            low, high = ends
            middle = (low + high) >> 1
            found = e.read(table, (*index[:-1], middle))
            goes_up = ~(found > value if is_right else found >= value) & (low < high)
            return select(goes_up, middle + 1, low), select(goes_up, high, middle)

        return e.fold([size.bit_length()], [constant(0, INT), constant(size, INT)], step, 4)[0]

    e.fill(out, element)


@TABLE.lowering("searchsorted")
def _searchsorted(
    e: Emitter, out: Array, /, sorted_sequence: Array, self: Any, **options: Any
) -> None:
    if options["sorter"] is not None:
        raise Unsupported("a search has a sorter")
    _search(e, out, sorted_sequence, self, options["right"] or options["side"] == "right")


@TABLE.lowering("bucketize")
def _bucketize(
    e: Emitter, out: Array, /, self: Any, boundaries: Array, right: bool, **_: Any
) -> None:
    _search(e, out, boundaries, self, right)
