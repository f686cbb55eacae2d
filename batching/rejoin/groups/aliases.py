"""Joined tensors, which are copies where the loop has the very tensors that they were made from.

That makes no difference until one of them is written while another can still be read.
"""

import weakref
from collections.abc import Hashable, Iterable

from torch import Tensor

from batching.core.internals import native


class _Family:
    """Storages that are one in the loop, for some example, and the places that copied them."""

    def __init__(self) -> None:
        self.storages: dict[int, weakref.ref[object]] = {}
        self.places: set[Hashable] = set()


class Aliases:
    def __init__(self) -> None:
        self.families: dict[int, _Family] = {}

    def note(self, tensors: Iterable[Tensor], place: Hashable) -> None:
        """Call this without modes."""
        families = self.families
        family: _Family | None = None
        new = []
        for tensor in tensors:
            other = families.get(key := native.storage_id(tensor))
            if other is None:
                new.append((key, tensor))
            elif family is None:
                family = other
            elif other is not family:
                small, family = sorted((family, other), key=lambda each: len(each.storages))
                family.storages.update(small.storages)
                family.places |= small.places
                families.update(dict.fromkeys(small.storages, family))
        family = family or _Family()
        family.places.add(place)
        for key, tensor in new:
            families[key] = family
            family.storages[key] = weakref.ref(
                native.plain(tensor).untyped_storage(),
                lambda _, key=key: families.pop(key).storages.pop(key),  # type: ignore[misc]
            )

    def places_of(self, tensor: Tensor) -> set[Hashable]:
        """Where the tensor was parted from others that are still alive."""
        family = self.families.get(native.storage_id(tensor))
        return family.places if family is not None and len(family.storages) > 1 else set()

    def close(self) -> None:
        for family in list(self.families.values()):
            family.storages.clear()
