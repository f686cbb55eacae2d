"""Each example's own `.grad` attributes, in a run with a grad level.

In the loop, the `.grad` of a parameter passes from one example to the next. The examples can run
together if none of them depends on that: they only add to it, or they clear it first or last.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core import levels, updates
from batching.core.annotations import TorchFunction
from batching.core.internals import autograd, native
from batching.core.levels import Level
from batching.core.needs import Need
from batching.core.outside.records import Inseparable
from batching.watch.differentiation.ledger import Ledger, refuse

_CARRIED_OVER = "the function uses a .grad that the examples before it have added to"
# What `zero_grad` does to a gradient before it zeroes it.
_CLEARERS = {Tensor.zero_, Tensor.requires_grad_, Tensor.detach_}


class Entry:
    """The `.grad` of one leaf."""

    value: Tensor | None = None
    # Whether it was set before anything else, and so owes nothing to earlier examples.
    is_reset = False
    is_filled = False
    is_read = False
    # Whether it was asked for before it was filled or set, and what the function then got.
    is_peeked = False
    shown: Tensor | None = None
    # Whether the leaf stands for one in each item of `each`.
    is_member = False
    # Once examples have parted: the values of its groups, which `run.row_grads` keeps, and whether
    # a row of zeros may be one that the backward pass of a loop would not have reached.
    by_rows: Any = None
    is_doubtful = False
    storage = 0

    def __init__(self, parameter: Tensor | None) -> None:
        """`parameter` is the leaf from outside that all the examples share, if this is one."""
        self.parameter = parameter
        with native.without_modes():
            self.before = None if parameter is None else parameter.grad


class OwnGrads:
    def __init__(
        self,
        ledger: Ledger,
        stand_in: Callable[[Tensor], Tensor],
        original: Callable[[Tensor], Tensor | None],
    ) -> None:
        self.ledger = ledger
        self.level = ledger.level
        self.stand_in = stand_in
        self.original = original
        # By the id of a leaf at the grad level.
        self.entries: dict[int, tuple[Tensor, Entry]] = {}
        # By the id of what stands in for a gradient that the function has peeked at.
        self.shown: dict[int, Entry] = {}
        self.level.run.when_done += (self,)

    def __call__(self) -> None:
        """Let go of the run's tensors once it is done."""
        self.entries, self.shown = {}, {}
        del self.stand_in, self.original

    def _entry(self, leaf: Tensor) -> Entry:
        if id(leaf) not in self.entries:
            original = self.original(leaf)
            with native.without_modes():
                is_shared = original is not None and not native.is_wrapped(original)
                is_parameter = is_shared and original.is_leaf and original.requires_grad  # type: ignore[union-attr]
            self.entries[id(leaf)] = leaf, (entry := Entry(original if is_parameter else None))
            entry.storage = native.storage_id(leaf)
            if original is not None and (column := leaves_of(self.level, original)):
                entry.is_member, entry.value = True, self._stacked_grads(column)
        return self.entries[id(leaf)][1]

    def _stacked_grads(self, leaves: Sequence[Tensor]) -> Tensor | None:
        with native.without_modes(), native.without_transforms():
            grads = [leaf.grad for leaf in leaves if leaf.grad is not None]
            if any(map(autograd.has_gradient_hooks, leaves)) or 0 < len(grads) < len(leaves):
                refuse(self.level, "only some items have a .grad, or one has a gradient hook")
            stacked = torch.stack(grads) if grads else None
        if stacked is None:
            return None
        return self.stand_in(native.attach(stacked, 0, self.level.number))

    def held_by(self, tensor: Tensor) -> Tensor | None:
        """Once the level has closed, the `.grad` of a leaf that the function made."""
        for leaf, entry in self.entries.values():
            if leaf is tensor or self.original(leaf) is tensor:
                if entry.by_rows is not None:
                    raise Inseparable("a .grad that only some examples have")
                return entry.value
        return None

    def note_use(self, func: TorchFunction, tensors: Iterable[Tensor]) -> None:
        """Call before an operator, with its arguments at the grad level."""
        for tensor in tensors:
            if id(tensor) in self.shown and func not in _CLEARERS:
                self.shown[id(tensor)].is_read = True

    def _groups_for(self, entry: Entry) -> Any:
        """What keeps the entry's value for each group, while the examples may part."""
        if entry.parameter is None:
            return self.level.run.row_grads
        if self.level.rows is not None:
            refuse(self.level, "a branch uses the .grad of a tensor that all the examples share")
        return None

    def get(self, tensor: Tensor) -> Tensor | None:
        entry = self._entry(self.stand_in(tensor))
        if (groups := self._groups_for(entry)) is not None:
            value: Tensor | None = groups.read(entry)
            return value
        if entry.parameter is None or entry.is_reset:
            return entry.value
        self.ledger.looked_at.add(id(entry.parameter))
        if entry.is_filled:
            entry.is_read = True
            return entry.value
        if not entry.is_peeked:
            entry.is_peeked, entry.shown = True, entry.before
            if entry.before is None and Need.FILLED_GRADS in self.level.run.needs:
                with native.without_modes(), autograd.outside_transforms():
                    entry.shown = torch.zeros_like(entry.parameter)
            if entry.shown is not None:
                self.shown[id(self.stand_in(entry.shown))] = entry
        return entry.shown

    def set(self, tensor: Tensor, value: Tensor | None) -> None:
        self._set(self._entry(self.stand_in(tensor)), value)

    def _set(self, entry: Entry, value: Tensor | None) -> None:
        value = None if value is None else self.stand_in(value)
        if (groups := self._groups_for(entry)) is not None:
            return groups.set(entry, value)
        entry.is_reset, entry.value = entry.is_reset or not entry.is_read, value
        self.ledger.looked_at.discard(id(entry.parameter))

    def zero(self, tensor: Tensor) -> Tensor | None:
        if (entry := self.shown.get(id(tensor))) is None:
            return NotImplemented
        self._set(entry, torch.zeros_like(tensor))
        return entry.value

    def backward(
        self,
        outputs: Sequence[Tensor],
        seeds: Sequence[Tensor],
        inputs: Sequence[Tensor] | None,
        retain: bool,
        create_graph: bool,
    ) -> None:
        leaves = autograd.leaves(outputs) if inputs is None else inputs
        if (groups := self.level.run.row_grads) is not None:
            leaves = list(filter(groups.reaches, leaves))
            # The examples may part here, and must do so before anything has changed.
            for leaf in leaves:
                groups.get(self._entry(leaf))
        if not leaves:
            return
        self.ledger.check_hooks(leaves)
        grads = torch.autograd.grad(outputs, leaves, seeds, retain, create_graph, allow_unused=True)
        for leaf, grad in zip(leaves, grads):
            if grad is not None:
                entry = self._entry(leaf)
                if self._has_history(leaf, entry):
                    self._owe(leaf, grad)
                    continue
                if groups is not None and entry.parameter is None:
                    groups.add(entry, grad, create_graph)
                else:
                    self._add(entry, grad, create_graph)

    def _add(self, entry: Entry, grad: Tensor, create_graph: bool) -> None:
        before, entry.is_filled = entry.value, True
        if before is None:
            entry.value = copy_of(self.level, grad)
        elif create_graph or not native.is_mapped_at(before, self.level.number):
            entry.value = before + grad
        else:
            with torch.no_grad():
                before.add_(grad)

    def _has_history(self, leaf: Tensor, entry: Entry) -> bool:
        """Whether the gradient passes on through this tensor in the loop, where it is no leaf."""
        original = self.original(leaf)
        is_leaf = entry.parameter is not None or entry.is_member
        return not is_leaf and original is not None and native.needs_grad(original)

    def _owe(self, leaf: Tensor, grad: Tensor) -> None:
        original, number = self.original(leaf), self.level.number
        assert original is not None
        plain, dim = native.detach(original, number)
        rows, grad_dim = native.detach(native.detach_grad(grad, number + 1), number)
        with native.without_modes(), autograd.outside_transforms():
            self.ledger.check_hooks(autograd.leaves([plain]))
            if grad_dim is None:
                rows, grad_dim = rows.expand(self.level.size, *rows.shape), 0
            self.ledger.add(
                [plain], [rows.sum(grad_dim) if dim is None else rows.movedim(grad_dim, dim)]
            )

    def close(self) -> None:
        """Once the function has returned, leave in each parameter what the last example would."""
        for leaf, entry in self.entries.values():
            if entry.is_member and self.level.run.members is not None:
                self.level.run.members.grads[id(native.plain(leaf))] = entry.value
        shared = [pair for pair in self.entries.values() if pair[1].parameter is not None]
        if any(id(entry.parameter) in self.ledger.filled for _, entry in shared):
            refuse(self.level, _CARRIED_OVER)
        for _, entry in shared:
            self._check(entry)
        for leaf, entry in shared:
            if entry.is_reset or (entry.is_read and entry.is_filled):
                self._leave(entry)
            elif entry.value is not None:
                self._owe(leaf, entry.value)

    def _check(self, entry: Entry) -> None:
        is_cleared_last = entry.before is None and entry.value is None
        is_invented = entry.shown is not None and entry.before is None
        if is_invented and not entry.is_reset:
            refuse(self.level, _CARRIED_OVER)
        if is_cleared_last or not (entry.is_filled or entry.value is not None):
            return
        if entry.is_peeked and entry.shown is None:
            cause = "the function asks whether a .grad is empty"
            levels.retry(cause, "Set it to None instead.", Need.FILLED_GRADS, level=self.level)
        if not entry.is_reset and (entry.is_read or entry.is_peeked):
            refuse(self.level, _CARRIED_OVER)

    def _leave(self, entry: Entry) -> None:
        parameter = entry.parameter
        assert parameter is not None
        with native.without_modes():
            with autograd.outside_transforms():
                # The groups of a chunk, which have no inputs of their own, move one tensor.
                if entry.value is None:
                    parameter.grad = None
                elif parameter.grad is None or self.level.run.inputs:
                    parameter.grad = torch.zeros_like(parameter)
                target = parameter.grad
            if entry.value is not None and target is not None:
                updates.advance((target, 0.0, entry.value))


def copy_of(level: Level, grad: Tensor) -> Tensor:
    """The function may change it in place. If it is shared, the watcher can then map it."""
    if level.run.watch is None or native.is_mapped_at(grad, level.number):
        return grad.clone()
    copy: Tensor = level.run.watch(Tensor.clone, grad)
    return copy


def leaves_of(level: Level, tensor: Tensor) -> Sequence[Tensor] | None:
    """The leaves in the items of `each` for which a tensor stands."""
    run = level.run
    if run.members is None or native.level_of(tensor) > level.number + (
        Need.GRAD_LEVEL in run.needs
    ):
        return None
    leaves: Sequence[Tensor] | None = run.members.leaves_of(tensor)
    return leaves


def own_grads_of(level: Level) -> OwnGrads | None:
    """None in a run without a grad level."""
    return next((x for x in level.run.when_done if isinstance(x, OwnGrads)), None)
