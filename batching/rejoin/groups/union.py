"""Joining the tensors of groups that meet."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from batching.core.internals import autograd, native
from batching.core.values import reach
from batching.rejoin.groups import moves
from batching.rejoin.groups.cuts import stand_in
from batching.rejoin.groups.narrowing import Narrowing
from batching.rejoin.groups.rows import Rows, united


class Union:
    """Makes the rows of some parts the ones that run. Use it without modes."""

    def __init__(self, narrowing: Narrowing, parts: Sequence[Rows]) -> None:
        self.narrowing = narrowing
        self.parts = parts
        self.rows = united(parts)
        self._indices: dict[int, Tensor] = {}
        first = parts[0]
        # If the parts are the two sides of one branch: its mask, and its value in the first part.
        self.choice = first.choice if len(parts) == 2 and first.parent is self.rows else None
        narrowing.enter(self.rows)

    def index(self, n: int) -> Tensor:
        """Where a part's rows are among all."""
        if n not in self._indices:
            with native.without_transforms():
                self._indices[n] = self.parts[n].index_in(self.rows)
        return self._indices[n]

    def tensor(self, values: Sequence[Tensor], place: Hashable) -> Tensor:
        """One tensor that has each part's value in its rows. They have one shape and dtype."""
        joined, narrowing = self.copy(values), self.narrowing
        narrowing.aliases.note((joined, *values), place)
        if (
            joined.ndim
            and not all(map(Tensor.is_contiguous, values))
            and not all(moves.is_dense(x) for x in values)
        ):
            narrowing.note_compacted(joined, place)
        return joined

    def copy(self, values: Sequence[Tensor]) -> Tensor:
        first = values[0]
        if not native.is_wrapped(first) and all(_are_equal_constants(first, x) for x in values):
            return first
        try:
            if torch.is_grad_enabled():
                joined = moves.in_order(self._copy, *values)
            else:
                with torch.enable_grad():  # under `no_grad` the values keep their history too
                    joined = moves.in_order(self._copy, *values)
        except RuntimeError as error:
            self.narrowing.fail_to_move(error)
        members = self.narrowing.level.run.members
        if members is not None and native.plain(joined).requires_grad:
            members.has_joins = True
            reach.note_join(joined, values, [part.members for part in self.parts])
        return joined

    def _copy(self, *given: Tensor) -> Tensor:
        narrowing, rows, number = self.narrowing, self.rows, self.narrowing.number
        values = [narrowing.from_outside(stand_in(value)) for value in given]
        # A value from before the parts were made has all the rows, and need not be cut first.
        base, covers = None, 0
        for value, part in zip(values, self.parts):
            home = narrowing.home(value, part)
            has_all = home is None or rows.is_within(home)
            narrowing.prepare_move(value, leaves_rows=has_all)
            if has_all:
                base, covers = value if base is None else base, covers + 1
        if covers == 2 and self.choice is not None:
            mask, holds = self.choice
            first, second = map(narrowing.cut, values if holds else values[::-1])
            return moves.choose(mask, number, first, second)
        rest = [n for n, value in enumerate(values) if value is not base]
        indices = [self.index(n) for n in rest]
        pieces = [narrowing.cut(values[n], self.parts[n]) for n in rest]
        if base is None:
            return moves.join(number, rows.size, indices, pieces)
        if not rest:
            return narrowing.cut(base)
        return moves.put(narrowing.cut(base), number, rows.size, indices, pieces)


def _are_equal_constants(one: Tensor, other: Tensor) -> bool:
    """By sign too, since the two zeros are equal."""
    if native.is_wrapped(other) or other.requires_grad or other.layout is not torch.strided:
        return False
    if one.requires_grad or one.is_complex() or autograd.in_forward_mode():
        return False
    if one.is_meta or not torch.equal(one, other):
        return one.is_meta
    return not one.is_floating_point() or torch.equal(one.signbit(), other.signbit())
