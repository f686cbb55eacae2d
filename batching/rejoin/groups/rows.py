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

    __slots__ = ("_ancestors", "_indices", "_positions", "depth", "members", "parent", "size")

    def __init__(
        self, size: int, depth: int, parent: "Rows | None" = None, members: Tensor | None = None
    ) -> None:
        self.size = size
        # How many transforms were open when these rows parted from the others.
        self.depth = depth
        self.parent = parent
        # Their numbers among all the examples of the run. None if they are all.
        self.members = members
        self._ancestors: dict[int, Rows | None] = {}
        self._indices: dict[int, Tensor] = {}
        self._positions: Tensor | None = None

    def part(self, index: Tensor) -> "Rows":
        members = index if self.members is None else self.members.index_select(0, index)
        part = Rows(index.shape[0], native.depth(), self, members)
        part._indices[self.size] = index
        return part

    def ancestor(self, size: int) -> "Rows | None":
        """These rows or the ancestor with that size."""
        if size == self.size:
            return self
        if size not in self._ancestors:
            rows = self.parent
            while rows is not None and rows.size < size and size not in rows._ancestors:
                rows = rows.parent
            if rows is not None and rows.size != size:
                rows = rows._ancestors.get(size)
            self._ancestors[size] = rows
        return self._ancestors[size]

    def is_within(self, other: "Rows") -> bool:
        return self.ancestor(other.size) is other

    def index_in(self, wider: "Rows") -> Tensor:
        """Where these rows are among rows that include them."""
        assert self.members is not None
        if wider.members is None:
            return self.members
        if not self.is_within(wider):
            return wider._positions_of(self.members)
        if wider.size not in self._indices:
            self._indices[wider.size] = wider._positions_of(self.members)
        return self._indices[wider.size]

    def _positions_of(self, members: Tensor) -> Tensor:
        assert self.members is not None
        if self._positions is None:
            blank = self.members.new_empty(int(self.members.max()) + 1)
            self._positions = blank.index_copy_(0, self.members, torch.arange(self.size))
        return self._positions.index_select(0, members)


def united(parts: Sequence[Rows]) -> Rows:
    """The rows of parts that have none in common."""
    common, *others = sorted((part.parent or part for part in parts), key=attrgetter("size"))
    for other in others:
        while common is not other:
            if common.size <= other.size:
                common = common.parent or other
            else:
                other = other.parent or common
    size = sum(part.size for part in parts)
    if size == common.size:
        return common
    members = torch.cat([part.members for part in parts if part.members is not None])
    return Rows(size, min(part.depth for part in parts), common, members)
