"""Joining the tensors of groups that meet."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from batching.core.internals import native
from batching.rejoin.groups import moves
from batching.rejoin.groups.narrowing import Narrowing, stand_in
from batching.rejoin.groups.rows import Rows, united


class Union:
    """Makes the rows of some parts the ones that run. Use it without modes."""

    def __init__(self, narrowing: Narrowing, parts: Sequence[Rows]) -> None:
        self.narrowing = narrowing
        self.parts = parts
        with native.without_transforms():
            self.rows = united(parts)
            self.indices = [part.index_in(self.rows) for part in parts]
        self._order: Tensor | None = None
        self._mask: Tensor | None = None
        narrowing.enter(self.rows)

    @property
    def order(self) -> Tensor:
        """For each row, its position among the rows of the parts laid end to end."""
        if self._order is None:
            with native.without_transforms():
                rows = torch.cat(self.indices)
                self._order = torch.empty_like(rows).index_copy_(0, rows, torch.arange(len(rows)))
        return self._order

    @property
    def mask(self) -> Tensor:
        """Which rows are the first part's."""
        if self._mask is None:
            with native.without_transforms():
                blank = torch.zeros(self.rows.size, dtype=torch.bool, device="cpu")
                self._mask = blank.index_fill_(0, self.indices[0], True)
        return self._mask

    def tensor(self, values: Sequence[Tensor], place: Hashable) -> Tensor:
        """One tensor that has each part's value in its rows. They have one shape and dtype."""
        joined = self.copy(values)
        self.narrowing.aliases.note((joined, *values), place)
        return joined

    def copy(self, values: Sequence[Tensor]) -> Tensor:
        if not any(native.is_wrapped(x) or x.requires_grad for x in values):
            if all(torch.equal(x, values[0]) for x in values[1:]):
                return values[0]
        # Under `no_grad` the values keep their history too.
        with torch.enable_grad():
            return self._copy(values)

    def _copy(self, values: Sequence[Tensor]) -> Tensor:
        narrowing, rows, number = self.narrowing, self.rows, self.narrowing.number
        values = [narrowing.from_outside(stand_in(value)) for value in values]
        # A value from before the parts were made has all the rows, and need not be cut first.
        covers = []
        for value, part in zip(values, self.parts):
            home = narrowing.home(value, part)
            covers.append(home is None or rows.is_within(home))
            narrowing.prepare_move(value, leaves_rows=covers[-1])
        if covers == [True, True]:
            mask = self.mask if values[0].is_cpu else self.mask.to(values[0].device)
            first, second = (narrowing.cut(value) for value in values)
            return torch.where(native.attach(mask, 0, number), first, second)
        base = next((value for value, has_all in zip(values, covers) if has_all), None)
        rest = [n for n, value in enumerate(values) if value is not base]
        indices = [self.indices[n] for n in rest]
        pieces = [narrowing.cut(values[n], self.parts[n]) for n in rest]
        if base is None:
            return moves.Join(number, rows.size, indices)(*pieces)
        if not rest:
            return narrowing.cut(base)
        return moves.put(narrowing.cut(base), number, rows.size, indices, pieces)
