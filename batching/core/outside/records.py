"""What examples leave behind in an outside object, as each of them would have left it."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from batching.core.internals import native
from batching.core.outside.snapshot import Snapshot
from batching.core.values import trees


class PerExample:
    """In a record, a Python number that differs between its examples."""

    __slots__ = ("values",)

    def __init__(self, values: list[Any]) -> None:
        self.values = values


class Record(NamedTuple):
    # The examples that have written the value, counted in their chunk. Empty if that is not known.
    rows: Sequence[int]
    value: Any


class Inseparable(Exception):
    """The value holds mapped tensors where they cannot be replaced."""


def _examples(leaf: object, number: int, size: int) -> Sequence[Any] | None:
    if type(leaf) is PerExample:
        return leaf.values
    if type(leaf) is not Tensor or not native.is_mapped_at(leaf, number):
        return None
    while native.level_of(leaf) != number:
        if native.is_batched(leaf):
            raise Inseparable
        leaf = native.unwrapped(leaf)
    data, dim = native.detach(leaf, number)
    assert dim is not None
    if data.shape[dim] != size:
        raise Inseparable
    # The results of `unbind` could not be changed in place under autograd.
    return [data.select(dim, n) for n in range(size)] if data.requires_grad else data.unbind(dim)


def separate(record: Record, number: int, only_last: bool = False) -> list[Any] | None:
    """The value for each of its rows, or None if that is one for all. The level is closed."""
    if not is_mapped(record.value, number):
        return None
    leaves, tree = trees.flatten(record.value)
    columns = [_examples(leaf, number, len(record.rows)) for leaf in leaves]
    rest = [leaf for leaf, column in zip(leaves, columns) if column is None]
    if is_mapped(rest, number):
        raise Inseparable
    places = range(len(record.rows))
    return [
        trees.unflatten(
            tree, [x if column is None else column[n] for x, column in zip(leaves, columns)]
        )
        for n in ([max(places, key=record.rows.__getitem__)] if only_last else places)
    ]


def is_mapped(value: object, number: int) -> bool:
    snapshot = Snapshot([value])
    if any(native.is_mapped_at(x, number) for x in snapshot.tensors):
        return True
    return PerExample in map(type, snapshot.found.values())


def in_order(records: list[Record], number: int) -> list[Any]:
    """The entries of a log. Unless one of them differs between examples, each stands once."""
    columns = [separate(record, number) for record in records]
    if not any(columns):
        return [record.value for record in records]
    if not all(record.rows for record in records):
        raise Inseparable
    entries = [
        (row, value)
        for record, column in zip(records, columns)
        for row, value in zip(record.rows, column or [record.value] * len(record.rows))
    ]
    return [value for _, value in sorted(entries, key=lambda entry: entry[0])]


def last(records: list[Record], number: int) -> Any:
    """What the last example that wrote into a slot has left there."""
    if not all(record.rows for record in records):
        raise Inseparable
    record = max(records, key=lambda each: max(each.rows))
    return record.value if (found := separate(record, number, True)) is None else found[0]


def first(records: list[Record], number: int) -> list[Any]:
    """One entry for each record of a log, where it has one."""
    entries = []
    for record in records:
        with contextlib.suppress(Inseparable):
            entries += (separate(record, number) or [record.value])[:1]
    return entries
