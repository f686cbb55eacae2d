"""Sets of a level's examples. Each is part of a larger one, up to the set of all."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from batching.core.internals import native


class Rows:
    """A mapped value that these rows can reach was made for them or for one of their ancestors.

    Each ancestor is larger than the last, so the length of a value tells for which. Call the
    methods that give or take an index without modes and transforms.
    """

    __slots__ = (
        *("_ancestors", "_indices", "_members", "_positions"),
        *("choice", "depth", "parent", "size"),
    )

    def __init__(
        self, size: int, depth: int, parent: "Rows | None" = None, members: Tensor | None = None
    ) -> None:
        self.size = size
        # How many transforms were open when these rows parted from the others.
        self.depth = depth
        self.parent = parent
        # For one side of a branch: a mask over the parent's rows, and its value in these.
        self.choice: tuple[Tensor, bool] | None = None
        self._members = members
        self._ancestors: dict[int, Rows | None] = {}
        self._indices: dict[int, Tensor] = {}
        self._positions: Tensor | None = None

    def part(self, index: Tensor) -> "Rows":
        part = Rows(index.shape[0], native.depth(), self)
        part._indices[self.size] = index
        return part

    def sides(self, mask: Tensor, count: int) -> list["Rows"]:
        """The `count` rows where the mask holds, and the others. Often neither needs an index."""
        depth = native.depth()
        yes, no = Rows(count, depth, self), Rows(self.size - count, depth, self)
        yes.choice, no.choice = (mask, True), (mask, False)
        return [yes, no]

    @property
    def members(self) -> Tensor | None:
        """Their numbers among all the examples of the run. None if they are all."""
        if self._members is None and self.parent is not None:
            above = self.parent.members
            with native.without_modes(), native.without_transforms():
                index = self.index_in(self.parent)
                self._members = index if above is None else above.index_select(0, index)
        return self._members

    def ancestor(self, size: int) -> "Rows | None":
        """These rows or the ancestor with that size."""
        if size == self.size:
            return self
        rows = self.parent
        if rows is None or rows.size == size:
            return rows
        if size not in self._ancestors:
            while rows is not None and rows.size < size and size not in rows._ancestors:
                rows = rows.parent
            if rows is not None and rows.size != size:
                rows = rows._ancestors.get(size)
            self._ancestors[size] = rows
        return self._ancestors[size]

    def is_within(self, other: "Rows") -> bool:
        return self.ancestor(other.size) is other

    def meets(self, other: "Rows") -> bool:
        mine, theirs = self.members, other.members
        if mine is None or theirs is None:
            return True
        with native.without_transforms():
            return bool(torch.isin(mine, theirs).any())

    def index_in(self, wider: "Rows") -> Tensor:
        """Where these rows are among rows that include them."""
        if not self.is_within(wider):
            return wider._positions_of(self)
        if (index := self._indices.get(wider.size)) is None:
            index = self._indices[wider.size] = self._find_index(wider)
        return index

    def _find_index(self, ancestor: "Rows") -> Tensor:
        parent = self.parent
        assert parent is not None
        if ancestor is parent and self.choice is not None:
            mask, value = self.choice
            return (mask if value else mask.logical_not()).nonzero().view(-1)
        if ancestor.parent is not None and ancestor.size in parent._indices:
            return parent._indices[ancestor.size].index_select(0, self.index_in(parent))
        return ancestor._positions_of(self)

    def _positions_of(self, rows: "Rows") -> Tensor:
        mine, theirs = self.members, rows.members
        assert theirs is not None
        if mine is None:
            return theirs
        if self._positions is None:
            blank = mine.new_empty(int(mine.max()) + 1)
            self._positions = blank.index_copy_(0, mine, torch.arange(self.size, device="cpu"))
        return self._positions.index_select(0, theirs)


def united(parts: Sequence[Rows]) -> Rows:
    """The rows of parts that have none in common."""
    size, common = sum([part.size for part in parts]), parts[0].parent
    if common is not None and common.size == size and all(x.parent is common for x in parts):
        return common
    common, *others = sorted((part.parent or part for part in parts), key=attrgetter("size"))
    for other in others:
        while common is not other:
            if common.size <= other.size:
                common = common.parent or other
            else:
                other = other.parent or common
    if size == common.size:
        return common
    with native.without_transforms():
        members = torch.cat([x for part in parts if (x := part.members) is not None])
    return Rows(size, min(part.depth for part in parts), common, members)
