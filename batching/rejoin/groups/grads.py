"""The `.grad` of a leaf that the function made, where only some rows have filled or cleared it."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from batching.core import questions
from batching.core.internals import native
from batching.core.values import trees
from batching.rejoin.groups import moves
from batching.rejoin.groups.rows import Rows
from batching.watch.differentiation.own_grads import Entry

_DIFFERS = "a .grad is None for only some examples", "Fill or clear it on all paths."


class Table:
    """For each row of the run, which value it has."""

    def __init__(self, size: int, value: Tensor | None, rows: Rows) -> None:
        # Each value with the rows for which it was set. Later ones cover the earlier ones.
        self.values: list[tuple[Tensor | None, Rows]] = [(value, rows)]
        self.size = size

    def put(self, value: Tensor | None, rows: Rows) -> None:
        while len(self.values) > 1 and self.values[-1][1].is_within(rows):
            self.values.pop()
        self.values.append((value, rows))

    def places(self, rows: Rows) -> Tensor:
        """For each of these rows, the place of its value. Call it without modes or transforms."""
        places = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        for n, (_, part) in enumerate(self.values):
            places[... if part.members is None else part.members] = n
        return places if rows.members is None else places[rows.members]


class Grads:
    """What `OwnGrads` asks while a Narrowing is open. The modes are off."""

    def __init__(self, narrowing: Any) -> None:
        self.narrowing = narrowing
        self.entries: list[Entry] = []
        # Ends the run if a row of zeros may stand for a gradient that the loop does not have.
        self.doubt: Callable[[], NoReturn] | None = None

    def reaches(self, leaf: Tensor) -> bool:
        """A joined tensor also leads back to leaves that other groups have made."""
        size = native.mapped_size(leaf, self.narrowing.number)
        return size is None or self.narrowing.rows.ancestor(size) is not None

    def get(self, entry: Entry) -> Tensor | None:
        table: Table | None = entry.by_rows
        if table is None:
            return entry.value
        value, part = table.values[-1]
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
            entry.by_rows = Table(narrowing.all.size, entry.value, narrowing.all)
            self.entries.append(entry)
        entry.by_rows.put(value, narrowing.rows)

    def add(self, entry: Entry, grad: Tensor, create_graph: bool) -> None:
        narrowing, before = self.narrowing, self.get(entry)
        own = narrowing.cut(grad)
        if before is None:
            self.set(entry, own.clone() if own is grad else own)
            entry.is_doubtful |= self.doubt is not None
        elif create_graph:
            self.set(entry, narrowing.cut(before) + own)
        else:
            with torch.no_grad():
                narrowing.handle(Tensor.add_, (before, own), {})

    def _gathered(self, table: Table) -> Tensor | None:
        narrowing, rows = self.narrowing, self.narrowing.rows
        with native.without_transforms():
            places = table.places(rows)
            indices = questions.groups(places)
            found = [table.values[int(places[index[0]])] for index in indices]
            is_empty = torch.tensor([value is None for value, _ in table.values])[places]
        questions.agree(native.attach(is_empty, 0, narrowing.number), *_DIFFERS)
        values = [value for value, _ in found if value is not None]
        if not values or (len(found) == 1 and rows.is_within(found[0][1])):
            return found[0][0]
        pieces = []
        for (value, part), index in zip(found, indices):
            home = narrowing.home(value, part)
            with native.without_transforms():
                members = index if rows.members is None else rows.members[index]
                at = Rows(len(index), rows.depth, narrowing.all, members).index_in(home or part)
            assert value is not None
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
            if entry.by_rows is not None and (entry.is_member or entry.storage in returned):
                self.read(entry)
