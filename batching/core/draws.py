"""The random draws of a run, kept so that running again does not change the answer."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from batching.core.devices import may_read_values
from batching.core.internals import native, tensors
from batching.core.values.selections import as_list

_EACH = "each example"

Source = torch.Generator | torch.device
States = dict[Hashable, tuple[Source, Tensor]]
DEFAULT_KEY = tensors.identity(torch.default_generator)

# How often we have put a generator back, which must not be taken for the function's doing.
rewinds = 0


class Draw(NamedTuple):
    family: str
    # The examples are in dim 0. Where they ran one at a time, it is a list of their own tapes.
    value: Any
    # Which examples made the draw, unless all did.
    drawn: Tensor | None


class DrawObserver(Protocol):
    """What `Draws` needs of the `SeedDetector` in seeding.py."""

    def before_draw(self, key: Hashable, source: Source) -> bool: ...

    def after_draw(self, has_drawn: bool = False) -> None: ...

    def close(self) -> bool: ...


class Draws:
    """Where each generator stood before the first draw and, on request, a tape of what was drawn.

    Going back to the start gives the same draws to the same examples. A part of the examples needs
    the tape: it replays their rows up to the split, and the generators supply what comes after.
    """

    seed_detector: DrawObserver | None = None

    def __init__(self, tape: list[Draw] | None = None) -> None:
        self.starts: States = {}
        self.tape = tape
        self.position = 0
        self.count = 0
        self.longest: tuple[int, States] = 0, {}

    def note(self, generator: torch.Generator | None, device: torch.device) -> bool:
        """Call before each draw. False if, in a loop, all examples may make it from one state."""
        if device.type != "meta" and may_read_values():
            key, source = source_of(generator, device)
            if self.seed_detector is not None and self.seed_detector.before_draw(key, source):
                return False
            if key not in self.starts:
                self.starts[key] = source, state_of(source)
        self.count += 1
        return True

    def dismiss_seed_detector(self) -> bool:
        """Whether it saw a state set. It refers to the level, and would keep its tensors alive."""
        seed_detector, self.seed_detector = self.seed_detector, None
        return seed_detector is not None and seed_detector.close()

    def rewind(self) -> None:
        if self.count > self.longest[0]:
            now = {key: (source, state_of(source)) for key, (source, _) in self.starts.items()}
            self.longest = self.count, now
        if self.count:
            restore(self.starts)
        self.count = 0

    def fast_forward(self) -> None:
        """Leave the generators past the longest run, so that later draws repeat none of it."""
        if self.longest[0] > self.count:
            restore(self.longest[1])

    def settle(
        self, family: str, fresh: Tensor, rows: Tensor | None = None, full_size: int = 0
    ) -> Tensor:
        """The value of a draw: the taped one while this run follows the tape, else `fresh`.

        Inside `cond`, the draw is only for some `rows` out of `full_size`.
        """
        if self.seed_detector is not None:
            self.seed_detector.after_draw()
        if self.tape is None:
            return fresh
        self.position += 1
        if self.position <= len(self.tape):
            taped = self.tape[self.position - 1]
            if taped.family == family:
                value: Tensor = taped.value if rows is None else taped.value[rows]
                if (value.shape, value.dtype) == (fresh.shape, fresh.dtype):
                    return value.clone()
            del self.tape[self.position - 1 :]
        if rows is None:
            self.tape.append(Draw(family, fresh.clone(), None))
        else:
            value = fresh.new_zeros(full_size, *fresh.shape[1:])
            value = value.index_copy(0, rows.to(fresh.device), fresh)
            self.tape.append(Draw(family, value, _mask(rows, full_size)))
        return fresh

    def tapes_for_each(
        self, size: int, rows: Tensor | None, full_size: int
    ) -> list[list[Draw]] | None:
        """A tape for each example of a call that runs them one at a time."""
        if self.tape is None:
            return None
        self.position += 1
        if self.position > len(self.tape) or self.tape[self.position - 1].family != _EACH:
            tapes: list[list[Draw]] = [[] for _ in range(size if rows is None else full_size)]
            drawn = None if rows is None else _mask(rows, full_size)
            self.tape[self.position - 1 :] = [Draw(_EACH, tapes, drawn)]
        tapes = self.tape[self.position - 1].value
        return tapes if rows is None else [tapes[row] for row in as_list(rows)]


def _mask(rows: Tensor, size: int) -> Tensor:
    with native.without_transforms():
        return torch.zeros(size, dtype=torch.bool).index_fill_(0, rows, True)


def tape_for(tape: list[Draw], rows: Tensor | int) -> list[Draw]:
    """The part of a tape that belongs to some of its examples, or to one."""
    part = []
    for family, value, drawn in tape:
        with native.without_transforms():
            mine = None if drawn is None else drawn[rows]
            if mine is not None and not mine.any():
                continue
        if family != _EACH:
            part.append(Draw(family, value[rows], mine))
        elif isinstance(rows, int):
            part += value[rows]
        else:
            part.append(Draw(family, [value[row] for row in as_list(rows)], mine))
    return part


def source_of(generator: torch.Generator | None, device: torch.device) -> tuple[Hashable, Source]:
    """A key for what a draw takes its numbers from, and that source."""
    if generator is not None:
        return key_of(generator), generator
    if device.type == "cpu":
        return DEFAULT_KEY, torch.default_generator
    if device.index is None:
        with native.without_modes(), native.without_transforms():
            device = torch.empty(0, device=device).device
    return device, device


def key_of(source: Source) -> Hashable:
    return source if isinstance(source, torch.device) else tensors.identity(source)


def restore(states: States) -> None:
    global rewinds
    rewinds += bool(states)
    for source, saved in states.values():
        with native.without_modes(), native.without_transforms():
            if isinstance(source, torch.device):
                torch.get_device_module(source).set_rng_state(saved, source)
            else:
                source.set_state(saved)


def state_of(source: Source) -> Tensor:
    if not isinstance(source, torch.device):
        return source.get_state()
    with native.without_modes(), native.without_transforms():
        saved: Tensor = torch.get_device_module(source).get_rng_state(source)
        return saved
