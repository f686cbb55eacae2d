"""Lists that grow in a loop. Their items, all of one form, are rows of scratch buffers."""

import math
import operator
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import torch

from batching.compiler.arrays import Again, Array, Storage, buffer_for, dense_strides
from batching.compiler.ir.graph import Space
from batching.compiler.ir.values import INT, Value, constant
from batching.compiler.staging import aliases
from batching.compiler.staging.state import KINDS, State
from batching.python.syntax.program import At
from batching.python.values import TENSORS, kind_of

# The ways to hold a list, in the order in which they are tried.
PLAIN, ALL_IN_ROWS, REST_IN_ROWS, UNROLLED = range(4)
# A list whose length is not known beforehand is full with so many items, or elements.
_MOST_ITEMS, _MOST_ELEMENTS = 4096, 1 << 15
_MOST_LISTED = 256
_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Rows:
    def __init__(self, machine: State, site: Hashable) -> None:
        self.machine, self.site = machine, site
        self.form: Hashable = None
        # An item, with a column in the place of each of its leaves.
        self.layout: Any = None
        self.columns: list[Array] = []
        # It becomes a constant once the lengths are known that the function has needed.
        self.capacity = Value("param", INT)
        self.lengths: list[int] = []

    def give_up(self, way: int = UNROLLED) -> NoReturn:
        lists = self.machine.lessons.lists
        lists[self.site] = max(way, lists[self.site] + 1)
        raise Again

    def close(self) -> Value:
        width = sum(math.prod(x.shape[1:]) for x in self.columns)
        count = (
            max(self.lengths) + 1
            if self.lengths
            else max(16, min(_MOST_ITEMS, _MOST_ELEMENTS // max(width, 1)))
        )
        for column in self.columns:
            assert column.storage.buffer is not None
            column.storage.buffer.size = max(1, count * math.prod(column.shape[1:]))
        return constant(count, INT)

    def _form(self, item: Any) -> Hashable:
        if (
            isinstance(item, tuple)
            and not type(item).__dictoffset__
            and type(item).__module__ != "torch"
        ):
            return type(item), *map(self._form, item)
        if type(item) not in TENSORS and kind_of(item) is None:
            self.give_up(REST_IN_ROWS)
        return kind_of(item) or self.machine.form_of_tensor(item, None)

    def _lay_out(self, item: Any) -> Any:
        if isinstance(item, tuple):
            return type(item), [self._lay_out(x) for x in item]
        like = self.machine.array(item) if type(item) in TENSORS else None
        dtype, shape = (like.dtype, like.shape) if like else (_DTYPES[kind_of(item)], ())  # type: ignore[index]
        storage = Storage(self.machine.ledger, dtype, _MOST_ELEMENTS)
        storage.buffer, storage.born = buffer_for(Space.SCRATCH, dtype, 1), -1
        strides = dense_strides(shape, like.strides if like else None)
        self.columns.append(column := Array(storage, (0, *shape), (math.prod(shape), *strides)))
        return column, like is None

    def _row(self, column: Array, index: Any) -> Array:
        offset = self.machine.lift(index) * column.strides[0]
        return Array(column.storage, column.shape[1:], column.strides[1:], offset)

    def put(self, index: Any, item: Any) -> None:
        machine, e = self.machine, self.machine.emitter
        if self.form is None:
            self.form, self.layout = self._form(item), self._lay_out(item)
        if self._form(item) != self.form:
            self.give_up(REST_IN_ROWS)
        e.guard(machine.lift(index) < self.capacity)
        for column, leaf in zip(self.columns, _leaves(item)):
            if type(leaf) not in TENSORS:
                e.write(self._row(column, index), (), machine.lift(leaf))
                continue
            aliases.split(machine, (array := machine.array(leaf)).storage, ("list", self.site))
            if array.is_tracked:
                machine.ledger.track(column.storage)
            e.copy(self._row(column, index), array)

    def get(self, index: Any, layout: Any = None) -> Any:
        machine, e = self.machine, self.machine.emitter
        if self.form is None:
            machine.leave("an item is read from an empty list")
        first, second = layout or self.layout
        if type(first) is not Array:
            return tuple.__new__(first, [self.get(index, x) for x in second])
        row = self._row(first, index)
        if second:
            assert row.type in KINDS
            return machine.number(e.read(row))
        e.copy(item := e.new(row.shape, row.dtype, row.strides), row)
        item.storage.is_tracked = row.is_tracked
        aliases.split(machine, item.storage, ("list", self.site))
        return machine.tensor(item)


def _leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, tuple):
        yield from (x for each in item for x in _leaves(each))
    else:
        yield item


def put(rows: Rows, index: Any, item: Any) -> None:
    """The machine has models of this function and the next three."""
    rows.give_up()


def get(rows: Rows, index: Any) -> Any:
    rows.give_up()


def give_up(rows: Rows) -> Any:
    rows.give_up()


def listed(series: "Series") -> Any:
    series._rows.give_up()


def _unknown(self: "Series", *args: Any, **kwargs: Any) -> Any:
    return give_up(self._rows)


class Series:
    """Its methods are interpreted. `_first` are items from its making, kept as they are."""

    __slots__ = ("_count", "_first", "_rows")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, rows: Rows, first: tuple[Any, ...]) -> None:
        self._rows, self._first, self._count = rows, first, 0

    def __len__(self) -> int:
        return len(self._first) + self._count

    def _place(self, index: Any) -> Any:
        index = operator.index(index)
        if index < 0:
            index += len(self._first) + self._count
        if index < 0 or index >= len(self._first) + self._count:
            raise IndexError("The list has no such item.")
        return index - len(self._first)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return listed(self)[index]
        place = self._place(index)
        return self._first[place] if self._first and place < 0 else get(self._rows, place)

    def __setitem__(self, index: Any, item: Any) -> None:
        if type(index) is slice or self._first:
            give_up(self._rows)
        put(self._rows, self._place(index), item)

    def __iter__(self) -> Any:
        for item in self._first:  # noqa: UP028
            yield item
        place = 0
        while place < self._count:
            yield get(self._rows, place)
            place += 1

    def append(self, item: Any) -> None:
        put(self._rows, self._count, item)
        self._count += 1

    def extend(self, items: Any) -> None:
        for item in listed(self) if items is self else items:
            self.append(item)

    def __iadd__(self, items: Any) -> Any:
        self.extend(items)
        return self

    def __add__(self, other: Any) -> Any:
        return listed(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + listed(self)

    def pop(self, index: Any = -1) -> Any:
        if self._first:
            give_up(self._rows)
        item = get(self._rows, place := self._place(index))
        if index != -1:
            for n in range(place, self._count - 1):
                put(self._rows, n, get(self._rows, n + 1))
        self._count -= 1
        return item

    __getattr__ = __delitem__ = __mul__ = __rmul__ = __imul__ = __repr__ = __reduce_ex__ = _unknown
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown


def joined(result: Series, left: Any, right: Any) -> Series:
    """This and the next are interpreted."""
    result.extend(left)
    result.extend(right)
    return result


def repeated(result: Series, items: Any, count: Any) -> Series:
    for _ in range(count):
        result.extend(items)
    return result


def length(machine: State, series: Series) -> int:
    """The number of its rows, which all the examples that run then have."""
    count: int = machine.settle(machine.lift(series._count))
    machine.store(series, vars(Series)["_count"], count)
    series._rows.lengths.append(count)
    return count


def as_list(machine: State, at: At, series: Series) -> list[Any]:
    if (count := length(machine, series)) > _MOST_LISTED:
        machine.decline("a long list that a loop has built is used item by item", "Stack it first.")
    return machine.heap.add([*series._first, *map(series._rows.get, range(count))])


def stacked(machine: State, series: Series) -> Array | None:
    """A view of all its rows, if each is one tensor or one number."""
    rows, count = series._rows, length(machine, series)
    if not count or type(column := rows.layout[0]) is not Array:
        return None
    return column._replace(shape=(count, *column.shape[1:]))


MODELS = {
    put: lambda machine, at, rows, index, item: rows.put(index, item),
    get: lambda machine, at, rows, index: rows.get(index),
    give_up: lambda machine, at, rows: rows.give_up(),
    listed: as_list,
}
