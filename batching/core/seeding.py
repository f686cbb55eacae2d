"""Notices that a function sets the random state, as `manual_seed` and `fork_rng` do.

In a loop its examples would then draw alike, and in one run they would draw apart. No operator
shows such a call, so the evidence is the state of the generator at each draw.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from batching.core import draws, levels
from batching.core.draws import Source
from batching.core.internals import dispatcher, generators, native
from batching.core.levels import Level

CAUSE = "the function sets the random state, so the examples may draw alike"
CURE = 'Seed before the call, or use randomness="same".'

_MOST_PROBES = 8


class Probes:
    """The experiments of one call on generators that carry no mark.

    Such a generator is first seen as it draws, when it may have been set up inside the function or
    before the call. So we move it on and run again: only the function can have put it back.
    """

    def __init__(self, trusted: dict[Hashable, Source]) -> None:
        # The generators that earlier calls found to be from outside.
        self.trusted = trusted
        self.moved: dict[Hashable, tuple[Source, Tensor]] = {}
        self.passed: dict[Hashable, Source] = {}

    def was_put_back(self, state: bytes) -> bool:
        return any(generators.as_bytes(saved) == state for _, saved in self.moved.values())


class SeedDetector:
    """Follows the generators through one vectorised run."""

    def __init__(self, level: Level, probes: Probes, can_repeat: Callable[[], bool]) -> None:
        self.level = level
        self.probes = probes
        self.can_repeat = can_repeat
        self.mark = generators.StateMark.place()
        self.sources: dict[Hashable, Source] = {}
        # The states from which draws have moved on, since we last rewound a generator ourselves.
        self.spent: set[int] = set()
        self.rewinds = draws.rewinds
        self.last: tuple[Hashable, Source, bytes] | None = None
        # The generators that have moved since they were first seen.
        self.advanced: set[Hashable] = set()

    def before_draw(self, key: Hashable, source: Source) -> bool:
        """Whether the function has set the state that the next draw starts from."""
        state = generators.as_bytes(draws.state_of(source))
        if key not in self.sources and not self._is_marked(key):
            if self._fails_probe(key, source, state):
                return True
            state = generators.as_bytes(draws.state_of(source))
        self.sources[key], self.last = source, (key, source, state)
        return self._was_set(key, source, state)

    def after_draw(self, has_drawn: bool = False) -> None:
        """Unless the caller knows that it has, the state shows whether the generator has moved."""
        if self.last is not None:
            (key, source, before), self.last = self.last, None
            if has_drawn or generators.as_bytes(draws.state_of(source)) != before:
                self.spent.add(hash(before))
                self.advanced.add(key)

    def close(self) -> bool:
        """Whether the function has set a state after its last draw, for the next example."""
        try:
            return any(
                self._was_set(key, source, generators.as_bytes(draws.state_of(source)))
                for key, source in self.sources.items()
            )
        finally:
            if self.mark is not None:
                self.mark.release()
                if self.level.draws is not None and not self.mark.holders:
                    for _, saved in self.level.draws.starts.values():
                        self.mark.removed_from(saved)

    def _is_marked(self, key: Hashable) -> bool:
        return self.mark is not None and key == draws.DEFAULT_KEY

    def _was_set(self, key: Hashable, source: Source, state: bytes) -> bool:
        if self.rewinds != draws.rewinds:
            self.rewinds, self.spent, self.advanced = draws.rewinds, set(), set()
        if hash(state) in self.spent:
            return True
        if self.mark is not None and self._is_marked(key):
            return not self.mark.is_on(state)
        return key in self.advanced and _is_just_seeded(source)

    def _fails_probe(self, key: Hashable, source: Source, state: bytes) -> bool:
        probes = self.probes
        if key in probes.passed:
            return False
        if probes.was_put_back(state) or len(probes.moved) >= _MOST_PROBES:
            return True
        if key in probes.moved:
            draws.restore({key: probes.moved.pop(key)})
            if len(probes.trusted) >= _MOST_PROBES:
                probes.trusted.clear()
            probes.trusted[key] = probes.passed[key] = source
            return False
        if (key in probes.trusted and not _is_just_seeded(source)) or not self.can_repeat():
            return False
        probes.moved[key] = source, draws.state_of(source)
        generator = None if isinstance(source, torch.device) else source
        with native.without_modes(), native.without_transforms(), dispatcher.mode_excluded():
            torch.rand(1, generator=generator, device=_device_of(source))
        cause = "a generator is new or just seeded, perhaps by the function itself"
        levels.retry(cause, "Use the default generator of the CPU.", None, level=self.level)


def _device_of(source: Source) -> torch.device:
    return source if isinstance(source, torch.device) else source.device


def _is_just_seeded(source: Source) -> bool:
    now = draws.state_of(source)
    with native.without_modes(), native.without_transforms():
        fresh = torch.Generator(_device_of(source))
        fresh.set_state(now)
        seeded = fresh.manual_seed(fresh.initial_seed()).get_state()
    return generators.as_bytes(now) == generators.as_bytes(seeded)
