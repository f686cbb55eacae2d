"""The `.grad` of a leaf that the function made, where only some rows have filled or cleared it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from batching.core import questions
from batching.core.internals import native
from batching.core.values import trees
from batching.core.values.selections import as_list
from batching.rejoin.groups import moves
from batching.rejoin.groups.rows import Rows
from batching.watch.differentiation.own_grads import Entry, copy_of

_DIFFERS = "a .grad is None for only some examples", "Fill or clear it on all paths."
_FROZEN = "a branch freezes or unfreezes a tensor from before it", "Do that before the branch."


class Table:
    """For each row of the run, which value it has."""

    def __init__(self, value: Tensor | None, rows: Rows) -> None:
        # Each value with the rows for which it was set, by a key that `keys` has for each row.
        self.values: dict[int, tuple[Tensor | None, Rows]] = {0: (value, rows)}
        self.keys = [0] * rows.size
        self.last = 0

    def put(self, value: Tensor | None, rows: Rows) -> None:
        if self.values[self.last][1] is not rows:
            self.last += 1
            for row in _members(rows):
                self.keys[row] = self.last
            self.values = {key: self.values[key] for key in set(self.keys) - {self.last}}
        self.values[self.last] = value, rows

    def by_value(self, rows: Rows) -> dict[int, list[int]]:
        """By key, the places among these rows that have its value."""
        found: dict[int, list[int]] = {}
        for n, row in enumerate(_members(rows)):
            found.setdefault(self.keys[row], []).append(n)
        return found


def _members(rows: Rows) -> Sequence[int]:
    with native.without_modes():
        return range(rows.size) if rows.members is None else as_list(rows.members)


class Grads:
    """What `OwnGrads` asks while a Narrowing is open. The modes are off."""

    def __init__(self, narrowing: Any) -> None:
        self.narrowing = narrowing
        self.entries: list[Entry] = []
        # Ends the run if a row of zeros may stand for a gradient that the loop does not have.
        self.doubt: Callable[[], NoReturn] | None = None
        # The leaves that require grad only in some rows, and those rows.
        self.unfrozen = WeakIdKeyDictionary()
        # The rows that have frozen a tensor which has others too. That is harmless until those take
        # a gradient, and so `may_wait` if the narrowing stays open to the end of the run.
        self.frozen_by: list[Rows] = []
        self.may_wait = False

    def note_flag(self, tensor: Tensor, wanted: bool) -> None:
        """Call before a branch sets `requires_grad`, of which a tensor has one for all its rows."""
        narrowing = self.narrowing
        rows, is_set = narrowing.rows, native.needs_grad(tensor)
        if narrowing.home(tensor, rows) is rows:
            return
        if wanted and not is_set:
            self.unfrozen[tensor] = rows
        elif is_set and not wanted and self.unfrozen.pop(tensor, None) is not rows:
            self.frozen_by += [rows] * (rows not in self.frozen_by[-1:])
            if not self.may_wait:
                narrowing.end_in_groups([rows], *_FROZEN)

    def check_frozen(self) -> None:
        """Call before a backward pass."""
        for rows in self.frozen_by:
            if not self.narrowing.rows.is_within(rows):
                self.narrowing.end_in_groups([rows], *_FROZEN)

    def reaches(self, leaf: Tensor) -> bool:
        """A joined tensor also leads back to leaves that other groups have made."""
        narrowing = self.narrowing
        size = native.mapped_size(leaf, narrowing.number)
        if size is not None and narrowing.rows.ancestor(size) is None:
            return False
        if leaf in self.unfrozen and not narrowing.rows.is_within(self.unfrozen[leaf]):
            narrowing.end_in_groups([self.unfrozen[leaf]], *_FROZEN)
        return True

    def get(self, entry: Entry) -> Tensor | None:
        table: Table | None = entry.by_rows
        if table is None:
            return entry.value
        value, part = table.values[table.last]
        if self.narrowing.rows.is_within(part):
            return value
        with native.without_modes():
            value = self._gathered(table)
        self.set(entry, value)
        return value

    def read(self, entry: Entry) -> Tensor | None:
        value = self.get(entry)
        if entry.is_doubtful and value is not None and value.numel():
            with native.without_modes():
                filled = native.plain(self.narrowing.cut(value).detach().any())
                with native.without_transforms():
                    is_certain = bool(filled.all())
            if not is_certain and self.doubt is not None:
                self.doubt()
        return value

    def set(self, entry: Entry, value: Tensor | None) -> None:
        narrowing = self.narrowing
        if narrowing.rows is narrowing.all:
            entry.value, entry.by_rows = value, None
            return
        if entry.by_rows is None:
            entry.by_rows = Table(entry.value, narrowing.all)
            self.entries.append(entry)
        entry.by_rows.put(value, narrowing.rows)

    def add(self, entry: Entry, grad: Tensor, create_graph: bool) -> None:
        narrowing, before = self.narrowing, self.get(entry)
        own = narrowing.cut(grad)
        if before is None:
            self.set(entry, copy_of(narrowing.level, own) if own is grad else own)
            if self.doubt is not None and not entry.is_doubtful:
                entry.is_doubtful = True
                self.entries.append(entry)
        elif create_graph:
            self.set(entry, narrowing.cut(before) + own)
        else:
            with torch.no_grad():
                narrowing.handle(Tensor.add_, (before, own), {})

    def _gathered(self, table: Table) -> Tensor | None:
        narrowing, rows = self.narrowing, self.narrowing.rows
        places = table.by_value(rows)
        found = [table.values[key] for key in places]
        values = [value for value, _ in found if value is not None]
        if not values or (len(found) == 1 and rows.is_within(found[0][1])):
            return found[0][0]
        with native.without_transforms():
            indices = [torch.tensor(each, device="cpu") for each in places.values()]
            is_empty = torch.zeros(rows.size, dtype=torch.bool, device="cpu")
            for index in (x for x, (value, _) in zip(indices, found) if value is None):
                is_empty[index] = True
        if len(values) < len(found):
            questions.agree(native.attach(is_empty, 0, narrowing.number), *_DIFFERS)
        pieces = []
        for value, (_, part), index in zip(values, found, indices):
            if (home := narrowing.home(value, part)) is not None:
                with native.without_transforms():
                    members = index if rows.members is None else rows.members[index]
                    at = Rows(len(index), rows.depth, narrowing.all, members).index_in(home)
            pieces.append(moves.take(value, narrowing.number, home.size, at) if home else value)
        joined = moves.join(narrowing.number, rows.size, indices, pieces)
        narrowing.aliases.note((joined, *values), None)
        return joined

    def settle(self, result: object) -> None:
        """With all the rows running again, join each `.grad` that may outlive the run."""
        leaves = [] if isinstance(result, Tensor) else trees.flatten(result)[0]
        modules = [x for x in leaves if isinstance(x, torch.nn.Module)]
        with native.without_modes():
            returned = {native.storage_id(x) for module in modules for x in module.parameters()}
        for entry in self.entries:
            if entry.is_member or entry.storage in returned:
                self.read(entry)
