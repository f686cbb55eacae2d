"""Shared tensors that the function makes, such as a buffer of zeros.

In `out = torch.zeros(3); out[0] = x.sum()`, a loop has an `out` for each example, and a run has one
for all. The write ends the run, and the next one gives that tensor a mapped dim as it is made.
"""

from collections.abc import Hashable, Set
from typing import NamedTuple

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import native
from batching.core.levels import Level
from batching.rules.aliasing import copies
from batching.rules.arguments import tensors_of

# These may return the memory of an object that lives outside the function.
_BORROWERS = {torch.as_tensor, torch.asarray, torch.from_numpy, torch.frombuffer}
_ATTRIBUTE_READER = type(Tensor.grad.__get__)  # type: ignore[union-attr]
_SITES_BEFORE_KIND = 3
_MANY_CALLS = 200


class Kind(NamedTuple):
    """All the tensors of a dtype that one PyTorch function makes."""

    func: Hashable
    dtype: torch.dtype


class Site(NamedTuple):
    """One tensor, by its place among those of its kind and shape that a run makes."""

    kind: Kind
    shape: torch.Size
    # None for all of them.
    ordinal: int | None


def widened(need: Hashable, known: Set[Hashable], calls: int) -> Hashable:
    """A loop may make any number of buffers, so after a few of a kind we map them all.

    After a run of many PyTorch `calls`, another for each of an optimiser's counts would cost more
    than to map all of that shape.
    """
    if not isinstance(need, Site):
        return need
    alike = sum(isinstance(other, Site) and other.kind == need.kind for other in known)
    if alike >= _SITES_BEFORE_KIND:
        return need.kind
    return need._replace(ordinal=None) if calls > _MANY_CALLS else need


def is_wide(need: Hashable) -> bool:
    """Whether it may map tensors into which no example is written."""
    return isinstance(need, Kind) or (isinstance(need, Site) and need.ordinal is None)


class Sites:
    def __init__(self, level: Level) -> None:
        self.level = level
        self.needs = level.run.needs
        self.counts = level.run.made_counts = level.run.made_counts or {}
        self.made: dict[int, Hashable] = {}
        level.run.made = self.made

    def note(self, result: Tensor, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
        """The shared result of a call, mapped if an earlier run has shown the need."""
        if type(func) is _ATTRIBUTE_READER or result.layout != torch.strided or result.is_nested:
            return result
        storage = native.storage_id(result)
        for given in tensors_of((*args, *kwargs.values())):
            if given is result or native.storage_id(given) == storage:
                return result
        if func in _BORROWERS and not (
            args and isinstance(args[0], (Tensor, list, tuple, int, float))
        ):
            self.made.pop(storage, None)
            return result
        if (found := copies.find(result)) is not None:
            # It stands in for a view, so it is its source that would need the mapped dim.
            self.made.pop(storage, None)
            if found[1].source in self.made:
                self.made[storage] = self.made[found[1].source]
            return result
        kind = Kind(func, result.dtype)
        key = kind, (result.shape if type(native.plain(result)) is Tensor else torch.Size())
        count = self.counts[key] = self.counts.get(key, 0) + 1
        site = Site(*key, count)
        if not self.needs or self.needs.isdisjoint((site, kind, Site(*key, None))):
            self.made[storage] = site
            return result
        self.made.pop(storage, None)
        with native.without_transforms():
            seed = torch.empty(self.level.size, device=result.device)
        # Under nested maps, the result may be mapped at another level already.
        anchor = native.attach(seed, 0, self.level.number) + result.detach().new_zeros(())
        mapped = anchor.new_empty(result.shape, dtype=result.dtype)
        if result.requires_grad and result.is_leaf:
            return mapped.copy_(result.detach()).requires_grad_()
        return mapped.copy_(result)
