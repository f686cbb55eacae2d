"""`private_backward`: the gradient of a step of DP-SGD, left in `.grad`."""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from batching.core import pickles
from batching.core.errors import describe
from batching.core.internals import lists
from batching.distributed import models, seeds
from batching.distributed.sums import Sums, wide_dtype
from batching.entry.transform import Fallback, Randomness
from batching.gradients import mistakes
from batching.gradients.collect.clipping import ClippedSum
from batching.gradients.functions.base import ChunkSize, GradientFunction, Loss, Outcome, Patterns
from batching.gradients.functions.clipped import (
    Clipped,
    MaxNorm,
    Nonfinite,
    Unit,
    clipped_grad_sum,
    number_of,
)
from batching.gradients.models import ModelSnapshot


class PrivateBackward(Clipped):
    def check_arguments(self) -> None:
        super().check_arguments()
        self.deviation = _check_noise(self.options.name, self.arguments)
        # While a model that holds this function is unpickled, it is still empty.
        if vars(self.model):
            mistakes.refuse_opacus(self.options.name, list(self.model.modules()))

    def __batching_compared__(self) -> GradientFunction:
        """What `check` runs: the clipping alone."""
        names = inspect.signature(clipped_grad_sum).parameters
        return clipped_grad_sum(**{name: self.arguments[name] for name in names})

    def group(self, has_shards: bool) -> "dist.ProcessGroup | None":
        # Replicas that each took their own step would drift apart without a word.
        return super().group(has_shards) or models.replicas_group(self.model)

    def snapshot(self) -> ModelSnapshot:
        snapshot = super().snapshot()
        mistakes.refuse_opacus(self.options.name, snapshot.modules)
        if not snapshot.parameters:
            raise RuntimeError(f"{self.options.name}: {mistakes.ALL_FROZEN}")
        return snapshot

    def check_reached(self, snapshot: ModelSnapshot, size: int, reached: bool) -> None:
        if size and not reached:
            raise RuntimeError(f"{self.options.name}: {mistakes.NOT_REACHED}")

    def own_draws(self, snapshot: ModelSnapshot) -> contextlib.AbstractContextManager[None]:
        """A loss that seeds or rewinds the default generators must not make the noise repeat."""
        if self.arguments["generator"] not in (None, torch.default_generator):
            return contextlib.nullcontext()
        return seeds.forked(seeds.draw(), snapshot.parameters)

    def terms(self) -> dict[str, object]:
        own = {name: self.arguments[name] for name in ("noise_multiplier", "batch_size")}
        return super().terms() | own

    def add_once(self, sums: Sums) -> None:
        """Every parameter gets noise, or the step would show which ones the examples reached."""
        deviation, generator = self.deviation, self.arguments["generator"]
        for number, parameter in enumerate(sums.parameters if deviation else ()):
            sums.add(number, _noise(parameter, deviation, generator))
        sums.commit()

    def result(self, outcome: Outcome) -> Any:
        assert isinstance(outcome.collector, ClippedSum)
        sums = outcome.collector.sums
        totals = sums.finish()
        # One call cannot take both sharded and plain tensors.
        for kind in set(map(type, totals)):
            lists.divide_each([x for x in totals if type(x) is kind], self.arguments["batch_size"])
        grads = list(map(_like, sums.parameters, totals))
        extras = self.wanted(outcome)
        for parameter, grad in zip(sums.parameters, grads):
            parameter.grad = grad
        return tuple(extras) if len(extras) > 1 else next(iter(extras), None)

    def combination(self) -> int | str | tuple[int | str, ...]:
        raise ValueError(
            f"shard: {self.options.name} would add noise on every rank. Give it group=, and each "
            f"rank its own examples, in place of shard."
        )


def _noise(parameter: Tensor, deviation: float, generator: torch.Generator | None) -> Tensor:
    device = parameter.device if generator is None else generator.device
    noise = torch.empty(parameter.shape, dtype=wide_dtype(parameter), device=device)
    # A complex number is two coordinates, and each needs the whole deviation.
    coordinates = torch.view_as_real(noise) if noise.is_complex() else noise
    coordinates.normal_(0, deviation, generator=generator)
    return noise.to(parameter.device)


def _like(parameter: Tensor, grad: Tensor) -> Tensor:
    """In the parameter's own memory layout, which fused optimizers rely on."""
    grad = grad.to(parameter.device, parameter.grad_dtype or parameter.dtype)
    if parameter.layout != torch.strided or grad.stride() == parameter.stride():
        return grad
    return torch.empty_like(parameter, dtype=grad.dtype).copy_(grad)


def _check_noise(name: str, arguments: dict[str, Any]) -> float:
    """Returns its deviation."""
    multiplier, batch_size = arguments["noise_multiplier"], arguments["batch_size"]
    max_norm, generator = arguments["max_norm"], arguments["generator"]
    factor, size = number_of(multiplier), number_of(batch_size)
    if factor is None or not 0 <= factor < math.inf:
        raise ValueError(
            f"{name}: noise_multiplier is {describe(multiplier)}. Give a finite number of at "
            f"least 0."
        )
    if size is None or not 0 < size < math.inf:
        raise ValueError(
            f"{name}: batch_size is {describe(batch_size)}. Give the expected number of examples "
            f"in a step over all ranks, which is the sampling rate times the size of the data set."
        )
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(
            f"{name}: generator is {describe(generator)}. Give a torch.Generator, such as "
            f"torch.Generator().manual_seed(seed)."
        )
    # An example can reach the limits of all the groups at once.
    bound = max_norm if isinstance(max_norm, (int, float)) else math.hypot(*max_norm.values())
    if factor and bound == math.inf:
        raise ValueError(
            f"{name}: max_norm is infinite, so no noise can hide an example. Give a finite one."
        )
    arguments.update(noise_multiplier=factor, batch_size=size)
    return factor and factor * bound


@pickles.public
def private_backward(
    loss: Loss,
    model: nn.Module,
    max_norm: MaxNorm,
    noise_multiplier: float,
    batch_size: float,
    *,
    generator: torch.Generator | None = None,
    nonfinite: Nonfinite = "zero",
    unit: Unit = None,
    group: "dist.ProcessGroup | None" = None,
    return_norms: bool = False,
    chunk_size: ChunkSize = "auto",
    randomness: Randomness = "different",
    fallback: Fallback = "warn",
    max_memory: int | str | None = None,
    return_losses: bool = False,
    has_aux: bool = False,
    parameters: Patterns = None,
    progress: bool = False,
) -> Callable[..., Any]:
    """Turn a batch loss into a function that takes the place of `loss.backward()` in DP-SGD.

    The function sets each parameter's `.grad` to `(clipped sum + noise) / batch_size`, so that any
    optimizer's `step()` can follow. An empty batch gives noise alone. It returns None, or what is
    asked for out of `(losses, norms, aux)`, none of which is private. The other arguments are those
    of `clipped_grad_sum`.

    Args:
        noise_multiplier: The Gaussian noise has the deviation `noise_multiplier * max_norm`. With
            groups of parameters, the L2 norm of their limits stands for `max_norm`.
        batch_size: The expected number of examples, or of units, in a step over all ranks.
        generator: Where the noise comes from. In a group, the first rank draws all of it.
        group: For a model under DistributedDataParallel or `fully_shard`, None means its ranks.

    Example:
        >>> import torch
        >>> from batching import private_backward
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> def loss(x, y):
        ...     return torch.nn.functional.cross_entropy(model(x), y)
        >>> backward = private_backward(loss, model, 1.0, noise_multiplier=1.1, batch_size=32)
        >>> backward(torch.randn(29, 3), torch.randint(2, (29,)))
        >>> optimizer.step()
    """
    return PrivateBackward(private_backward, locals())
