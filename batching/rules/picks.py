"""`x[i]` for a mapped 0-d `i`. A plain call reads it as an int and gives a view, not a copy."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from batching.core import levels, native
from batching.core.levels import Level, Refusal
from batching.rules.arguments import tensors_of

aten = torch.ops.aten

_CAUSE = "`x[i]` with a mapped `i` is changed in place, which has to change `x` too"
_CURE = "Write in one step, as in `x[i, j] = value`, or clone `x[i]` first."


class _Pick(NamedTuple):
    source: int
    source_is_shared: bool
    # While this lives, no other storage gets the id of the copy's.
    guard: StorageWeakRef


class _Written(Refusal):
    pick: int


def note(level: Level | None, pick: Tensor, source: Tensor, is_shared: bool) -> None:
    """Remember a copy that stands for a view of the source."""
    if level is not None and level.scheduled:
        guard = StorageWeakRef(native.plain(pick).untyped_storage())
        level.picks = level.picks or {}
        level.picks[native.storage_id(pick)] = _Pick(native.storage_id(source), is_shared, guard)


def note_writes(slots: list[int | str], args: Any, kwargs: dict[str, Any]) -> None:
    """From a kernel. A write into such a copy voids the run, unless `note_return` follows."""
    level = levels.current()
    if level is None or not level.picks:
        return
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    for target in tensors_of(given.get(slot) for slot in slots):
        pick = level.picks.get(storage := native.storage_id(target))
        if pick is not None and level.signal is None:
            level.signal = signal = _Written(level, _CAUSE, _CURE)
            signal.pick, signal.target = storage, pick.source
            signal.remedy = "watch" if pick.source_is_shared else None


def note_return(level: Level | None, pick: Tensor, source: Tensor) -> None:
    """`x[i] += 1` ends by writing the copy back."""
    if level is None or not isinstance(signal := level.signal, _Written):
        return
    if (signal.pick, signal.target) == (native.storage_id(pick), native.storage_id(source)):
        level.signal = None


def _is_pick(entry: Any) -> bool:
    return (
        isinstance(entry, Tensor)
        and entry.ndim == 0
        and entry.dtype in (torch.int64, torch.int32)
        and native.is_mapped(entry)
    )


def _dims_taken(entry: Any) -> int | None:
    if entry is None or entry is Ellipsis:
        return 0
    if isinstance(entry, Tensor):
        return (entry.ndim or None) if entry.dtype in (torch.bool, torch.uint8) else 1
    return 1 if type(entry) in (int, slice) else None


def subscript(level: Level, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """In a watched run, `x[key]` and `x[key] = value` without asking for an int.

    PyTorch asks for one if the index is under `grad`, and in release 2.11 always.
    """
    x, key, *given = args
    key = key if type(key) is tuple else (key,)
    taken: list[Any] = [_dims_taken(entry) for entry in key]
    if not any(map(_is_pick, key)) or None in taken or sum(taken) > x.ndim:
        return NotImplemented
    slices: list[Any] = []
    indices: list[Tensor | None] = []
    for entry, count in zip(key, taken):
        if _is_pick(entry) or (isinstance(entry, Tensor) and entry.ndim):
            slices += [slice(None)] * count
            indices.append(entry)
            continue
        slices.append(entry)
        if not isinstance(entry, (int, Tensor)):
            indices += [None] * (x.ndim - sum(taken) if entry is Ellipsis else 1)
    view = x[tuple(slices)]
    if not given:
        return aten.index(view, indices)
    value = given[0]
    if isinstance(value, (int, float, complex)):
        value = torch.full((), value, dtype=x.dtype, device=x.device)
    if not isinstance(value, Tensor):
        return NotImplemented
    while value.shape[:1] == (1,):
        value = value[0]
    aten.index_put_(view, indices, value)
    return None
