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
    kinds = set(map(type, snapshot.found.values()))
    return PerExample in kinds or any(hasattr(kind, "is_stand_in") for kind in kinds)


def in_order(records: list[Record], number: int, for_each: bool) -> list[Any]:
    """The entries of a log, `for_each` example or once for those that ran together."""
    if not for_each:
        return [record.value for record in records]
    if not all(record.rows for record in records):
        raise Inseparable
    entries = [
        pair
        for record in records
        for pair in zip(record.rows, separate(record, number) or _repeated(record))
    ]
    return [value for _, value in sorted(entries, key=lambda entry: entry[0])]


def _repeated(record: Record) -> list[Any]:
    leaves, tree = trees.flatten(record.value)
    return [trees.unflatten(tree, leaves) for _ in record.rows]


def total(records: list[Record], for_each: bool) -> Any:
    """The sum of the steps of a count."""
    return sum(x.value * (len(x.rows) or 1) if for_each else x.value for x in records)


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
