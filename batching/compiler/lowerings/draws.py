"""Random operators in terms of uniform numbers.

The kernel and the second run of an example that has left it both draw by these, so they agree. Each
element of a draw takes the next count of its example.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.compiler.ir.graph import Unsupported
from batching.compiler.lowerings.kinds import require

# From a shape to two tensors of float64 with independent multiples of 2**-53 below 1.
Source = Callable[[Sequence[int]], Sequence[Tensor]]


def uniform_bits(word: Any) -> Any:
    """An int that is such a multiple, from 64 random bits."""
    return (word >> 11) & (2**53 - 1)


def _uniform(source: Source, like: Tensor) -> Tensor:
    """One that stays below 1 in the dtype."""
    found = source(like.shape)[0]
    return (found * 2**24).floor().float() * 2**-24 if like.dtype is torch.float32 else found


def _normal(source: Source, like: Tensor) -> Tensor:
    """By Box and Muller's transform."""
    radius, angle = source(like.shape)
    return (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * angle).cos()


def _exponential(source: Source, like: Tensor) -> Tensor:
    """It is never 0."""
    return -(source(like.shape)[0] + 2**-54).clamp(max=1 - 2**-53).log()


def _between(source: Source, like: Tensor, **bounds: Any) -> Tensor:
    low, high = bounds["from"], bounds["to"]
    found = (_uniform(source, like) * (high - low) + low).to(like.dtype)
    return found if (low, high) == (0, 1) else found.masked_fill(found == high, low)


def _integers(source: Source, like: Tensor, **bounds: Any) -> Tensor:
    low, high = bounds.get("low", bounds.get("from", 0)), bounds.get("high", bounds.get("to"))
    if not isinstance(high, int) or high - low > 2**32:
        raise Unsupported("a kernel draws no integers from so wide a range")
    return (source(like.shape)[0] * (high - low)).long() + low


def _gaussian(source: Source, like: Tensor, mean: Any = 0, std: Any = 1, **_: Any) -> Tensor:
    if isinstance(std, Tensor):
        require(std >= 0)
    return _normal(source, like) * std + mean  # type: ignore[no-any-return]


def _bernoulli(source: Source, like: Tensor, self: Tensor, p: Any = None) -> Tensor:
    if isinstance(p := self if p is None else p, Tensor):
        require((p >= 0) & (p <= 1))
    return source(like.shape)[0] < p  # type: ignore[no-any-return]


def _multinomial(
    source: Source, like: Tensor, self: Tensor, num_samples: int, replacement: bool
) -> Tensor:
    require((self >= 0) & (self < math.inf))
    sums = self.double().cumsum(-1)
    require(sums[..., -1] > 0)
    if replacement or num_samples == 1:
        return (sums[..., None, :-1] <= (source(like.shape)[0] * sums[..., -1:])[..., None]).sum(-1)
    # The order in which exponential clocks with these rates ring.
    return (_exponential(source, self) / self).argsort(-1)[..., :num_samples]


def _cauchy(source: Source, like: Tensor, median: float, sigma: float, **_: Any) -> Tensor:
    return median + sigma * (math.pi * (source(like.shape)[0] - 0.5)).tan()


# `draw(source, like, **arguments)`, where `like` has the shape and the dtype of the result.
DRAWS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda source, like, **_: _uniform(source, like)),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_"), _gaussian),
    **dict.fromkeys(("randint", "randint_like", "random_"), _integers),
    **dict.fromkeys(("bernoulli", "bernoulli_"), _bernoulli),
    "uniform_": _between,
    "multinomial": _multinomial,
    "cauchy_": _cauchy,
    "exponential_": lambda source, like, lambd, **_: _exponential(source, like) / lambd,
    "log_normal_": lambda source, like, **given: _gaussian(source, like, **given).exp(),
    "geometric_": lambda source, like, p, **_: (
        _exponential(source, like) / -math.log1p(-p)
    ).ceil(),
    "randperm": lambda source, like, **_: source(like.shape)[0].argsort(),
}
