"""Gaussian noise, and the other draws of a private step, which nobody can repeat."""

import contextlib
import math
import random
import secrets
import ssl
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from batching.core.internals import generators
from batching.distributed import seeds
from batching.distributed.sums import wide_dtype

# In pairs of numbers. The tensors of a block stay in the cache.
_BLOCK = 1 << 15
# In elements. Smaller parameters are drawn for together.
_SMALL = 1 << 12
_FEW_DIGITS = 1 << 12


def for_each(
    parameters: Sequence[Tensor], deviation: float, generator: torch.Generator | None
) -> Iterator[tuple[int, Tensor]]:
    """Each parameter's number and its noise, in memory of its own."""
    small: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for number, parameter in enumerate(parameters):
        kind = wide_dtype(parameter), parameter.device
        if generator is None and parameter.numel() < _SMALL:
            small.setdefault(kind, []).append(number)
        else:
            yield number, _drawn(parameter.shape, *kind, deviation, generator)
    for kind, numbers in small.items():
        sizes = [parameters[number].numel() for number in numbers]
        parts = _drawn([sum(sizes)], *kind, deviation, None).split(sizes)
        for number, part in zip(numbers, parts):
            yield number, part.view(parameters[number].shape).clone()


def _drawn(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    deviation: float,
    generator: torch.Generator | None,
) -> Tensor:
    noise = torch.empty(shape, dtype=dtype, device=generator.device if generator else device)
    # A complex number is two coordinates, and each needs the whole deviation.
    coordinates = torch.view_as_real(noise) if noise.is_complex() else noise
    if generator is not None:
        coordinates.normal_(0, deviation, generator=generator)
    elif noise.is_cpu:
        for block in coordinates.view(-1).split(2 * _BLOCK) if noise.numel() else ():
            _fill(block, deviation)
    elif not noise.is_meta:
        keyed = torch.Generator(device).manual_seed(secrets.randbits(64))
        coordinates.normal_(0, deviation, generator=keyed)
    return noise.to(device)


def _fill(block: Tensor, deviation: float) -> None:
    """Box and Muller's method. The smallest uniform number is 2**-62, which is 9.3 deviations."""
    pairs = (len(block) + 1) // 2
    uniform, unit = _uniform(2 * pairs, block.dtype)
    radii, angles = uniform[:pairs].abs_(), uniform[pairs:].mul_(math.pi * unit)
    # The far tail comes from numbers near zero, which need more digits.
    if radii.min() < _FEW_DIGITS:
        radii.add_(_uniform(pairs, block.dtype)[0].abs_().clamp_min_(1), alpha=unit)
    radii.mul_(unit).clamp_(2.0**-62, 1).log_().mul_(-2).sqrt_().mul_(deviation)
    torch.cos(angles, out=block[:pairs]).mul_(radii)
    torch.sin(angles[: len(block) - pairs], out=block[pairs:]).mul_(radii[: len(block) - pairs])


def _uniform(count: int, dtype: torch.dtype) -> tuple[Tensor, float]:
    """Random integers in a floating-point dtype, and the factor that takes them to [-1, 1]."""
    kind = torch.int64 if dtype == torch.float64 else torch.int32
    data = bytearray(ssl.RAND_bytes(count * kind.itemsize))
    return torch.frombuffer(data, dtype=kind).to(dtype), 2.0 ** (1 - 8 * kind.itemsize)


@contextlib.contextmanager
def secret_draws(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Seed the global generators from the operating system, for a while.

    Removing an example moves the others along the stream of draws. Whoever knows that stream
    would see all their dropout masks change, and so the sum by more than one example's share.
    """
    with seeds.forked(secrets.randbits(63), parameters), contextlib.ExitStack() as stack:
        generators.fill_default(ssl.RAND_bytes)
        stack.callback(random.setstate, random.getstate())
        random.seed(secrets.randbits(256))
        if (numpy := sys.modules.get("numpy.random")) is not None:
            stack.callback(numpy.set_state, numpy.get_state(legacy=False))
            numpy.seed([secrets.randbits(32) for _ in range(8)])
        yield
