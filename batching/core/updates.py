"""Moving averages in tensors that examples share, advanced by each in the order of the loop."""

import torch
from torch import Tensor

from batching.core import levels, questions
from batching.core.internals import native, tensors
from batching.core.levels import Level, Sharing, Update


def advance(*moves: tuple[Tensor, float, Tensor]) -> None:
    """For each `(target, keep, add)`, have every example do `target = keep * target + add`.

    Where they share the target, the move waits until they have all run. So a run that is given up
    leaves no trace, and groups and repeated calls fall into the loop's order.
    """
    numbers = native.open_vmaps()
    checked = [_maps_of(target, numbers) for target, _, _ in moves]
    with native.without_transforms(), torch.no_grad():
        for (target, keep, add), maps in zip(moves, checked):
            for level in (each.level for each in maps if each.level and not each.shares):
                level.run.note_written([target])
            target, add = (_by_map(tensor, numbers) for tensor in (target, add))
            add = add.detach().to(torch.promote_types(add.dtype, torch.float32))
            counts = [_count(each.level) for each in maps]
            add = add.expand(*counts, *target.shape[len(maps) :])
            kept = torch.tensor(keep, dtype=torch.float64)
            _pass_on(target, kept, add, maps, not all(each.shares for each in maps))


def is_pending(target: Tensor) -> Level | None:
    """The open level that has yet to move the tensor, if there is one."""
    level = levels.state.top
    while level is not None:
        if any(_address(each.target) == _address(target) for each in level.run.updates):
            return level
        level = level.parent
    return None


def apply(updates: list[Update]) -> None:
    """Carry out the updates of a level that has closed, in the order of their rows."""
    by_target: dict[object, list[Update]] = {}
    for update in updates:
        by_target.setdefault((_address(update.target), update.target.shape), []).append(update)
    with native.without_transforms(), torch.no_grad():
        for group in by_target.values():
            first = group[0]
            dim = len(first.maps) - 1
            order = torch.cat([update.rows.cpu() for update in group]).argsort(stable=True)
            keep = torch.cat([update.keep for update in group])[order]
            add = torch.cat([update.add for update in group], dim)
            keep, add = _compose(keep, add.index_select(dim, order.to(add.device)), dim)
            _pass_on(first.target.squeeze(dim), keep, add, first.maps[:-1], first.counted)


def apply_before(pending: list[Update], row: int) -> None:
    """Carry out the part of the updates that precedes a row, and leave the rest in the list."""
    with native.without_transforms():
        early = [_of_rows(update, update.rows < row) for update in pending]
        pending[:] = [_of_rows(update, update.rows > row) for update in pending]
    apply(early)


def _of_rows(update: Update, chosen: Tensor) -> Update:
    add = update.add[(slice(None),) * (len(update.maps) - 1) + (chosen.to(update.add.device),)]
    return update._replace(keep=update.keep[chosen.cpu()], add=add, rows=update.rows[chosen])


def _address(tensor: Tensor) -> tuple[int, int]:
    return native.storage_id(tensor), int(native.plain(tensor).storage_offset())


def _maps_of(target: Tensor, numbers: list[int]) -> tuple[Sharing, ...]:
    maps = tuple(Sharing(levels.find(n), native.mapped_size(target, n) is None) for n in numbers)
    for n, (level, shares) in enumerate(maps):
        if level is None or not (shares and level.run.scheduled):
            continue
        # A tensor made inside the function is each example's own.
        if native.storage_id(target) in level.run.made:
            levels.refuse_write(target, level)
        if any(not inner.shares and inner.level and inner.level.partial for inner in maps[n:]):
            cause = "an inner map runs in parts, and moves statistics that this map shares"
            levels.refuse(cause, "Map the statistics in this map too.", level=level)
    return maps


def _count(level: Level | None) -> int:
    """For `expand`. A level of torch.vmap, as in `jacfwd`, counts only where it maps the step."""
    if level is None:
        return -1
    return level.size if level.rows is None else len(level.rows)


def _by_map(tensor: Tensor, numbers: list[int]) -> Tensor:
    data, mapped = questions.by_level(tensor)
    return data[tuple(slice(None) if number in mapped else None for number in numbers)]


def _compose(keep: Tensor, add: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """One step that equals the steps along `dim`, taken in order."""
    # What is left of each step once all the later ones have been taken.
    left = torch.cat([keep, keep.new_ones(1)]).flip(0).cumprod(0).flip(0)
    weights = left[1:].to(add.device, add.dtype).view(-1, *[1] * (add.ndim - dim - 1))
    return left[0], (weights * add).sum(dim)


def _pass_on(
    target: Tensor, keep: Tensor, add: Tensor, maps: tuple[Sharing, ...], counted: bool
) -> None:
    for dim, (level, shares) in reversed(list(enumerate(maps))):
        if not shares:
            continue
        keep = keep.expand(add.shape[dim])
        if level is not None and level.run.scheduled:
            rows = torch.arange(len(keep)) if level.rows is None else level.rows
            level.run.updates += (Update(target, keep, add, rows, maps[: dim + 1], counted),)
            return
        keep, add = _compose(keep, add, dim)
        target = target.squeeze(dim)
    # Batch norm's own kernel leaves the version counter alone, and autograd relies on that.
    hidden = () if target.is_inference() else (target,)
    with tensors.keeping_versions(*hidden):
        if target.is_floating_point():
            target.copy_(target * keep.to(add.dtype) + add)
        else:
            target.mul_(keep.to(target.dtype)).add_(add.round().to(target.dtype))
    if counted and hidden:
        torch.autograd.graph.increment_version(target)
