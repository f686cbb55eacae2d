"""Joined tensors, which are copies where the loop has the very tensors that they were made from.

That makes no difference until one of them is written while another can still be read.
"""

import functools
import weakref
from collections.abc import Hashable, Iterable

from torch import Tensor, UntypedStorage, strided

from batching.core.internals import native
from batching.core.levels import state


class _Family:
    """Storages that are one in the loop, for some example, and the places that copied them."""

    __slots__ = ("places", "storages")

    def __init__(self) -> None:
        self.storages: dict[int, weakref.ref[UntypedStorage]] = {}
        self.places: set[Hashable] = set()


class Aliases:
    def __init__(self) -> None:
        self.families: dict[int, _Family] = {}

    def _storages(self, tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
        """Their own and, for a copy that stands in for a view as `x[i]` does, that of its base."""
        found = {native.storage_id(x): x.untyped_storage() for x in map(native.plain, tensors)}
        level = state.top
        while level is not None:
            records = {} if level.run.copies is None else level.run.copies.records
            for key in list(found) if records else ():
                while (copy := records.get(key)) and (base := copy.source_storage()) is not None:
                    found[key := copy.source] = base
            level = level.parent
        return found

    def note(self, tensors: Iterable[Tensor], place: Hashable) -> None:
        """Call this without modes."""
        families, storages = self.families, self._storages(tensors)
        family: _Family | None = None
        for other in map(families.get, storages):
            if family is None or other is None or other is family:
                family = family or other
                continue
            small, family = sorted((family, other), key=lambda each: len(each.storages))
            family.storages.update(small.storages)
            family.places |= small.places
            families.update(dict.fromkeys(small.storages, family))
        family = family or _Family()
        family.places.add(place)
        for key, storage in storages.items():
            if key not in families:
                families[key] = family
                family.storages[key] = weakref.ref(storage, functools.partial(self._forget, key))

    def _forget(self, key: int, _: object) -> None:
        if (family := self.families.pop(key, None)) is not None:
            del family.storages[key]

    def places_of(self, tensor: Tensor) -> set[Hashable]:
        """Where the tensor was parted from others that are still alive."""
        with native.without_modes():
            own = self._storages([tensor] if tensor.layout is strided else []).keys()
        for family in map(self.families.get, own):
            if family is not None and not family.storages.keys() <= own:
                return family.places
        return set()

    def close(self) -> None:
        for family in list(self.families.values()):
            family.storages.clear()
        self.families.clear()
