"""`x[i]` for a mapped 0-d `i`. A plain call reads it as an int and gives a view, not a copy."""

import weakref
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import native
from batching.core.levels import Level, state
from batching.core.values.selections import versions
from batching.rules.aliasing import copies
from batching.rules.arguments import attach_all

aten = torch.ops.aten

_REASON = (
    "`x[i]` with a mapped `i` is a copy, and has to share a change in place with `x`",
    "Write in one step, as in `x[i, j] = value`, or clone `x[i]` first.",
)


def note(level: Level | None, copy: Tensor, given: tuple[Tensor, list[Any]], dims: Any) -> None:
    """From the rule for `x[indices]`, with those two and their dims."""
    record = copies.note(level, given[0], copy, _REASON, is_shared=dims[0] is None)
    if record is None or level is None or level.run.watched:
        return
    before = versions(given[1])

    def push(whole: Tensor) -> None:
        if versions(given[1]) != before:
            levels.refuse(*_REASON, level=level)
        x, indices = attach_all(given, dims, level.number)
        aten.index_put_(x, indices, native.attach(whole, 0, level.number))

    record.whole, record.push = weakref.ref(copy), push


def _link(copy: Tensor, view: Tensor, indices: list[Tensor | None]) -> None:
    """Give the copy's record the ways to pass a change on, under all the open transforms."""
    if (found := copies.find(copy)) is None:
        return
    owner, record = found
    depth, subset, with_grad = native.depth(), state.subset, torch.is_grad_enabled()

    def prepare() -> None:
        if native.depth() != depth or state.subset is not subset:
            levels.refuse(*_REASON, level=owner)
        owner.run.copies.before_read([view])

    def pull(whole: Tensor) -> None:
        prepare()
        with torch.set_grad_enabled(with_grad):
            whole.copy_(aten.index(view, indices))

    def push(whole: Tensor) -> None:
        prepare()
        aten.index_put_(view, indices, whole)

    record.model = view, tuple(slice(None) if index is None else 0 for index in indices)
    record.whole, record.pull, record.push = weakref.ref(copy), pull, push


def _is_pick(entry: object) -> bool:
    return (
        isinstance(entry, Tensor)
        and entry.ndim == 0
        and entry.dtype in (torch.int64, torch.int32)
        and native.is_mapped(entry)
    )


def _dims_taken(entry: object) -> int | None:
    if entry is None or entry is Ellipsis:
        return 0
    if isinstance(entry, Tensor):
        return (entry.ndim or None) if entry.dtype in (torch.bool, torch.uint8) else 1
    return 1 if type(entry) in (int, slice) else None


def subscript(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor | None:
    """`x[key]` and `x[key] = value` without asking for an int.

    PyTorch asks for one if the index is under `grad`, and in release 2.11 always.
    """
    x, key, *given = args
    if type(key) is int or type(key) is slice:
        return NotImplemented
    key = key if type(key) is tuple else (key,)
    if not any(map(_is_pick, key)):
        return NotImplemented
    taken: list[Any] = [_dims_taken(entry) for entry in key]
    if None in taken or sum(taken) > x.ndim:
        return NotImplemented
    slices: list[Any] = []
    indices: list[Tensor | None] = []
    for entry, count in zip(key, taken):
        if _is_pick(entry) or (isinstance(entry, Tensor) and entry.ndim):
            slices += [slice(None)] * count
            # Autograd keeps the index, which the function may count on with `i += 1`.
            indices.append(entry if entry.ndim else entry.clone())
            continue
        slices.append(entry)
        if not isinstance(entry, (int, Tensor)):
            indices += [None] * (x.ndim - sum(taken) if entry is Ellipsis else 1)
    view = x[tuple(slices)]
    if not given:
        copy = aten.index(view, indices)
        _link(copy, view, indices)
        return copy
    value = given[0]
    if isinstance(value, (int, float, complex)):
        value = torch.full((), value, dtype=x.dtype, device=x.device)
    if not isinstance(value, Tensor):
        return NotImplemented
    if native.storage_id(value) == native.storage_id(x):
        value = value.clone()  # rows that an int picks may overlap, but not those of an index
    while value.shape[:1] == (1,):
        value = value[0]
    aten.index_put_(view, indices, value)
    return None
