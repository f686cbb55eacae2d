"""The random state of a call over ranks: apart on each rank for "different", shared for "same"."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from batching.core import draws
from batching.core.draws import Source
from batching.core.internals import dispatcher, native
from batching.core.levels import state


@contextlib.contextmanager
def apart(rank: int, devices: list[torch.device]) -> Iterator[None]:
    """Give each generator a stream of this rank's own, seeded by one draw from the old stream.

    The devices' generators take that draw on every rank, so ranks that were in step stay in step.
    """
    after: dict[Any, tuple[Source, Tensor]] = {}

    def reseed(generator: torch.Generator | None, device: torch.device) -> None:
        key, source = draws.source_of(generator, device)
        if key in after or device.type == "meta":
            return
        with native.without_modes(), native.without_transforms(), dispatcher.mode_excluded():
            seed = int(torch.randint(2**62, (), generator=generator, device=device))
            after[key] = source, draws.state_of(source)
            fresh = torch.Generator(device).manual_seed(seed + rank)
            draws.restore({key: (source, fresh.get_state())})

    outer = state.before_draw
    try:
        for device in devices:
            reseed(None, device)
        state.before_draw = reseed
        yield
    finally:
        state.before_draw = outer
        draws.restore(after)


def draw() -> int:
    """A seed from the default generator."""
    return int(torch.randint(2**62, (), device="cpu"))


@contextlib.contextmanager
def forked(seed: int, tensors: Iterable[Tensor]) -> Iterator[None]:
    """Seed the default generators of the CPU and of the tensors' devices, for a while."""
    before: dict[Any, tuple[Source, Tensor]] = {}
    try:
        for device in {torch.device("cpu"), *(tensor.device for tensor in tensors)}:
            key, source = draws.source_of(None, device)
            before[key] = source, draws.state_of(source)
            draws.restore({key: (source, torch.Generator(device).manual_seed(seed).get_state())})
        yield
    finally:
        draws.restore(before)


def states(devices: list[torch.device]) -> list[bytes]:
    sources = (draws.source_of(None, device)[1] for device in devices)
    return [bytes(draws.state_of(source).tolist()) for source in sources]


def adopt(devices: list[torch.device], saved: list[bytes]) -> None:
    for device, data in zip(devices, saved):
        key, source = draws.source_of(None, device)
        draws.restore({key: (source, torch.frombuffer(bytearray(data), dtype=torch.uint8))})
