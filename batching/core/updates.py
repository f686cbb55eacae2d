"""Moving averages in shared tensors, advanced by every example in the order of the loop."""

from typing import NamedTuple

import torch
from torch import Tensor

from batching.core import levels, native


class Update(NamedTuple):
    """Each example does `target = keep * target + add`, with its own row of `add`."""

    target: Tensor
    keep: Tensor
    add: Tensor
    rows: Tensor


def advance(level: levels.Level | None, target: Tensor, keep: float | Tensor, add: Tensor) -> None:
    """From a rule, have each example of the level move a tensor that they share.

    `add` has the examples in dim 0. The move waits until they have all run, so that a run that is
    given up leaves no trace, and so that groups and repeated calls fall into the loop's order.
    """
    with native.without_transforms():
        rows = torch.arange(len(add)) if level is None or level.rows is None else level.rows
    keep = torch.as_tensor(keep, dtype=torch.float64).expand(len(add))
    update = Update(target, keep, add.detach(), rows)
    if level is not None and level.scheduled:
        level.updates += (update,)
    else:
        apply([update])


def apply(updates: list[Update]) -> None:
    """Carry out the updates of a level that has closed, in the order of their rows."""
    by_target: dict[tuple[int, int], list[Update]] = {}
    for update in updates:
        key = native.storage_id(update.target), native.plain(update.target).storage_offset()
        by_target.setdefault(key, []).append(update)  # type: ignore[arg-type]
    with torch.no_grad():
        for group in by_target.values():
            order = torch.cat([update.rows for update in group]).argsort(stable=True)
            keep = torch.cat([update.keep for update in group])[order]
            add = torch.cat([update.add for update in group])[order]
            # What is left of each step once all the later ones have been taken.
            left = torch.cat([keep, torch.ones(1, dtype=keep.dtype)]).flip(0).cumprod(0).flip(0)
            exact = torch.promote_types(add.dtype, torch.float32)
            weights = left[1:].to(add.device, exact).view(-1, *[1] * (add.ndim - 1))
            _move(group[0].target, left[0], (weights * add).sum(0))


def _move(target: Tensor, keep: Tensor, add: Tensor) -> None:
    numbers = [n for n in native.open_vmaps() if native.mapped_size(target, n) is None]
    outer = levels.find(numbers[-1]) if numbers else None
    if outer is not None and outer.scheduled:
        rows = torch.arange(outer.size) if outer.rows is None else outer.rows
        keep, add = (_with_rows(x, outer) for x in (keep, add))
        outer.updates += (Update(target, keep, add, native.plain(rows)),)
        return
    # Batch norm's own kernel moves its statistics unseen by the version counter, and by autograd.
    target, keep, add = (_without_grad_levels(x) for x in (target, keep, add))
    with torch.autograd._unsafe_preserve_version_counter(_counted(target)):
        moved = target * keep.to(add.device, add.dtype) + add
        if native.is_wrapped(target) or native.is_wrapped(moved := _without_grad_levels(moved)):
            target.copy_(moved)
        else:
            with native.without_transforms():
                target.copy_(moved)


def _counted(target: Tensor) -> tuple[Tensor, ...]:
    return () if native.plain(target).is_inference() else (native.plain(target),)


def _without_grad_levels(tensor: Tensor) -> Tensor:
    while native.is_wrapped(tensor) and not native.is_batched(tensor):
        tensor = native.unwrapped(tensor)
    return tensor


def _with_rows(tensor: Tensor, level: levels.Level) -> Tensor:
    inner, dim = native.detach(_without_grad_levels(tensor), level.number)
    moved = inner.expand(level.size, *inner.shape) if dim is None else inner.movedim(dim, 0)
    return _without_grad_levels(moved)
