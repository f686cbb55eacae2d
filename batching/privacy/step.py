"""`private_backward`: the gradient of a step of DP-SGD, left in `.grad`."""

import contextlib
import inspect
import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from batching.core import devices, pickles
from batching.core.errors import describe
from batching.core.internals import compiler, lists, modules, native
from batching.core.levels import state
from batching.distributed import models, seeds
from batching.distributed.sums import Sums
from batching.entry.transform import Fallback, Randomness
from batching.gradients import mistakes
from batching.gradients.functions.base import ChunkSize, GradientFunction, Loss, Patterns
from batching.gradients.functions.clipped import (
    Clipped,
    MaxNorm,
    Nonfinite,
    Round,
    Unit,
    clipped_grad_sum,
    number_of,
)
from batching.gradients.models import ModelSnapshot
from batching.privacy import delivery, noise, scalers

# In elements. Larger noise is added at once, so that no second copy of the gradient builds up.
_MOST_PENDING = 1 << 16


class PrivateBackward(Clipped):
    last: delivery.Delivery | None = None

    def check_arguments(self) -> None:
        super().check_arguments()
        self.deviation = _check_noise(self.options.name, self.arguments)
        self.replicas = models.Replicas(self.model)
        # The clipped sums since the last step, by name, and the units in them.
        self.accumulated: dict[str, Tensor] = {}
        self.units: set[Hashable] = set()
        # While a model that holds this function is unpickled, it is still empty.
        if vars(self.model):
            mistakes.refuse_opacus(self.options.name, list(self.model.modules()))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        while True:
            with self.prepared() as shards:
                done = self.round(shards, args, kwargs)
                if not done.waits:
                    extras = self._extras(done)
                    self._deliver(done)
                    break
                self._keep(done)
        # Outside, where `fully_shard` shows its shards again.
        chosen = set(map(id, done.sums.parameters))
        delivery.clear_others(
            x for x in modules.contents(self.model)[1].values() if id(x) not in chosen
        )
        return extras

    @native.skipped_by_compiler
    def accumulate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Add a micro-batch's clipped sum to the next call's, and leave `.grad` alone."""
        return self.entered(compiler.callback(), self._accumulate, args, kwargs)

    def _accumulate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.prepared() as shards:
            done = self.round(shards, args, kwargs, is_last=False)
            extras = self._extras(done)
            self._keep(done)
        return extras

    def __batching_compared__(self) -> GradientFunction:
        """What `check` runs: the clipping alone."""
        names = inspect.signature(clipped_grad_sum).parameters
        return clipped_grad_sum(**{name: self.arguments[name] for name in names})

    def group(self, has_shards: bool) -> "dist.ProcessGroup | None":
        # Replicas that each took their own step would drift apart without a word.
        return super().group(has_shards) or self.replicas.group()

    def snapshot(self) -> ModelSnapshot:
        snapshot = super().snapshot()
        mistakes.refuse_opacus(self.options.name, snapshot.modules)
        if not snapshot.parameters:
            raise RuntimeError(f"{self.options.name}: {mistakes.ALL_FROZEN}")
        return snapshot

    def check_reached(self, snapshot: ModelSnapshot, size: int, reached: bool) -> None:
        if size and not reached:
            raise RuntimeError(f"{self.options.name}: {mistakes.NOT_REACHED}")

    def check_call(self, is_last: bool) -> None:
        name = self.options.name
        if self._is_secret() and not devices.may_read_values():
            raise RuntimeError(
                f"{name}: a CUDA graph would replay the key of the noise. Capture "
                f"clipped_grad_sum, or pass a generator that is registered with the graph."
            )
        if is_last and self.last is not None and self.last.is_unused():
            raise RuntimeError(
                f"{name}: no update has used the gradient of the last call, and this one would "
                f"overwrite it. For micro-batches, call .accumulate(*batch) on all but the last. "
                f"To drop that gradient, call zero_grad()."
            )

    def check_units(self, ids: list[Hashable]) -> None:
        if self.units and (again := [unit for unit in ids if unit in self.units]):
            raise ValueError(
                f"{self.options.name}: the unit {again[0]!r} was clipped in an earlier call of "
                f"accumulate, and would count twice in this step. Keep each unit's examples in "
                f"one micro-batch."
            )

    @contextlib.contextmanager
    def around_loss(self, snapshot: ModelSnapshot) -> Iterator[None]:
        draws: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._is_secret() and self.options.randomness == "different":
            draws = noise.secret_draws(snapshot.parameters)
        elif self._is_secret() or self.arguments["generator"] is torch.default_generator:
            # What the loss draws or seeds must not show in the draws that follow the call.
            draws = seeds.forked(seeds.draw(), snapshot.parameters if self._is_secret() else ())
        with draws, scalers.refused():
            yield

    def _is_secret(self) -> bool:
        return self.deviation > 0 and self.arguments["generator"] is None

    def terms(self) -> dict[str, object]:
        own = {name: self.arguments[name] for name in ("noise_multiplier", "batch_size")}
        return super().terms() | own

    def add_once(self, sums: Sums) -> None:
        """Every parameter gets noise, or the step would show which ones the examples reached."""
        if self.deviation:
            generator = self.arguments["generator"]
            for number, drawn in noise.for_each(sums.parameters, self.deviation, generator):
                sums.add(number, drawn)
                if drawn.numel() > _MOST_PENDING:
                    sums.commit()
        sums.commit()

    def _extras(self, done: Round) -> Any:
        extras = self.wanted(done.outcome)
        return tuple(extras) if len(extras) > 1 else next(iter(extras), None)

    def _resume(self, done: Round) -> list[str]:
        """Add what has been accumulated to a round's sums. Returns the parameters' names."""
        names = done.outcome.collector.model.names
        for number, name in enumerate(names if self.accumulated else ()):
            if name in self.accumulated:
                done.sums.resume(number, self.accumulated[name])
        return names

    def _keep(self, done: Round) -> None:
        names = self._resume(done)
        self.accumulated = {names[number]: total for number, total in done.sums.totals.items()}
        self.units.update(done.ids)

    def _deliver(self, done: Round) -> None:
        self._resume(done)
        self.accumulated, self.units = {}, set()
        parameters, totals = done.sums.parameters, done.sums.finish()
        # One call cannot take both sharded and plain tensors.
        for kind in set(map(type, totals)):
            lists.divide_each([x for x in totals if type(x) is kind], self.arguments["batch_size"])
        self.last = delivery.Delivery(parameters, list(map(_like, parameters, totals)))
        if state.events is not None:
            # The gradient of a call that `explain` makes is not meant for an update.
            self.last = None

    def combination(self) -> int | str | tuple[int | str, ...]:
        raise ValueError(
            f"shard: {self.options.name} would add noise on every rank. Give it group=, and each "
            f"rank its own examples, in place of shard."
        )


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
    compile: bool = False,
) -> PrivateBackward:
    """Turn a batch loss into a function that takes the place of `loss.backward()` in DP-SGD.

    The function sets each parameter's `.grad` to `(clipped sum + noise) / batch_size`, so that any
    optimizer's `step()` can follow. An empty batch gives noise alone. Its method
    `accumulate(*batch)` adds a micro-batch to the next call's sum. Both return None, or what is
    asked for out of `(losses, norms, aux)`, none of which is private. The other arguments are those
    of `clipped_grad_sum`.

    Args:
        noise_multiplier: The Gaussian noise has the deviation `noise_multiplier * max_norm`. With
            groups of parameters, the L2 norm of their limits stands for `max_norm`.
        batch_size: The expected number of examples, or of units, in a step over all ranks.
        generator: Makes the noise repeatable, and so private only from those who cannot guess its
            state. With None it comes from a cryptographic source. In a group, the first rank
            draws all of it.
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
