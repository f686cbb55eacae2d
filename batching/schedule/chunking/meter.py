"""Counts the memory and the operators that some code uses."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.core.internals import dispatcher, tensors
from batching.core.levels import state
from batching.rules.arguments import tensors_of


class Cost(NamedTuple):
    """Bytes that any chunk needs, and bytes for each of its examples."""

    fixed: float
    each: float


class Usage(NamedTuple):
    # What was alive at each moment when that was at a high.
    peaks: list[Cost]
    # All that operators read and wrote.
    traffic: Cost
    operators: int


class Meter(dispatcher.DispatchMode):
    """Watches the run of `size` examples.

    With a prime size, a tensor grows with the examples if its length is a multiple of that size.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Else torch.compile would skip every function, which is an error with `fullgraph`."""
        return True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        # Splits run groups of other sizes.
        self.sizes = [size]
        self.outer = state.top
        self.operators = 0
        # Where the function has moved tensors from the CPU to, if it has.
        self.destination: torch.device | None = None
        # Whether the mapped function has changed a tensor from before the measurement.
        self.wrote_outside = False
        self.traffic = [0.0, 0.0]
        self.costs: list[Cost] = []
        # An index into `costs` for an allocation, and its complement for the release.
        self.events: list[int] = []
        self.alive: dict[int, tuple[int, Any]] = {}

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.operators += 1
        level = state.top
        if (
            level
            and level.parent is self.outer
            and level.vectorised
            and level.size not in self.sizes
        ):
            self.sizes = sorted([*self.sizes, level.size], reverse=True)
        if (
            level is not self.outer
            and isinstance(func, dispatcher.Op)
            and dispatcher.is_mutable(func)
        ):
            written = [x for x in tensors_of([args[:1], kwargs.get("out")]) if _is_dense(x)]
            self.wrote_outside |= any(_storage(x) not in self.alive for x in written)
        if not getattr(func, "is_view", False):
            given = [x for x in tensors_of((*args, *kwargs.values())) if _is_dense(x)]
            made = [x for x in tensors_of([result]) if _is_dense(x)]
            is_factory = not given or "empty" in func.name()
            for tensor in () if is_factory else given + made:
                length = min(tensor.numel(), _stored(tensor))
                for n, amount in enumerate(self._cost(length, tensor)):
                    self.traffic[n] += amount
            old = {_storage(tensor) for tensor in given}
            for tensor in made:
                if _storage(tensor) not in old:
                    self._allocated(tensor)
                    if not tensor.is_cpu and given and given[0].is_cpu:
                        self.destination = tensor.device
        return result

    def _cost(self, length: int, tensor: Tensor) -> Cost:
        amount = length * tensor.element_size()
        level = state.top
        running = level.size if level and level.parent is self.outer and level.vectorised else 0
        sizes = [running] if running and length % running == 0 else self.sizes
        size = next((size for size in sizes if size and length % size == 0), None)
        return Cost(amount, 0) if size is None else Cost(0, amount / size)

    def _allocated(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key, index, events, alive = (
            tensors.identity(storage),
            len(self.costs),
            self.events,
            self.alive,
        )

        def released(_: object) -> None:
            events.append(~index)
            alive.pop(key, None)

        if key not in alive:
            self.costs.append(self._cost(_stored(tensor), tensor))
            events.append(index)
            alive[key] = index, weakref.ref(storage, released)

    def kept(self) -> float:
        """The bytes that were allocated here and are still in use."""
        storages = [reference() for _, reference in list(self.alive.values())]
        return sum(storage.nbytes() for storage in storages if storage is not None)

    def usage(self) -> Usage:
        """What was needed beside the memory that is kept."""
        skipped = {index for index, _ in list(self.alive.values())}
        fixed = each = 0.0
        peaks = [Cost(0, 0)]
        rising = False
        for event in list(self.events):
            if event in skipped:
                continue
            cost, sign = (self.costs[event], 1) if event >= 0 else (self.costs[~event], -1)
            fixed, each = fixed + sign * cost.fixed, each + sign * cost.each
            if sign > 0:
                peaks[len(peaks) - rising :] = [Cost(fixed, each)]
            rising = sign > 0
        return Usage(peaks, Cost(*self.traffic), self.operators)


def is_running() -> bool:
    return any(isinstance(mode, Meter) for mode in dispatcher.dispatch_modes())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _storage(tensor: Tensor) -> int:
    return tensors.identity(tensor.untyped_storage())


def _stored(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().nbytes()) // tensor.element_size()
