"""Per-sample gradients and their norms, and what all the gradient functions share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from batching import rejoin
from batching.core import levels
from batching.core.errors import describe
from batching.core.internals import native
from batching.core.options import Options
from batching.core.values.inputs import Batch
from batching.distributed import models
from batching.entry.transform import Fallback, Randomness
from batching.gradients import batches, clipping, collectors, mistakes, patterns
from batching.gradients.models import ModelSnapshot
from batching.rules.dispatch import loader
from batching.schedule.plan import Plan

ChunkSize = int | Literal["auto"] | None
# It returns a scalar tensor, or with `has_aux` that and anything else.
Loss = Callable[..., Tensor | tuple[Tensor, Any]]
Patterns = str | Iterable[str] | None


class Outcome(NamedTuple):
    """What running a batch leaves. `reached` says that some example's loss has a gradient."""

    collector: collectors.Collector
    losses: Tensor
    aux: Any
    reached: bool


class PerSample:
    """A function of a batch. `settings` go to the collector, and `extras` follow its result."""

    def __init__(
        self,
        options: Options,
        model: nn.Module,
        collector: type[collectors.Collector],
        settings: dict[str, Any],
        extras: dict[str, bool],
        parameters: Patterns = None,
    ) -> None:
        if not callable(options.func) or not isinstance(model, nn.Module):
            raise TypeError(
                f"{options.owner}: expected a loss function and then the torch.nn.Module that it "
                f"calls, but got {describe(options.func)} and {describe(model)}."
            )
        options.check()
        self.__batching_plan__ = Plan(options, rejoin.interpreted)
        self.options, self.model = options, model
        self.collector, self.settings, self.extras = collector, settings, extras
        self.parameters = (
            None if parameters is None else patterns.checked(options.name, "parameters", parameters)
        )
        self.warner = mistakes.Warner(options.name)

    @native.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.prepared():
            snapshot, batch = self.snapshot(), self.read(args, kwargs)
            outcome = self.run(batch, self.collector(snapshot, batch.size, **self.settings))
            self.check_reached(snapshot, batch.size, outcome.reached)
            return self.result(outcome)

    @contextlib.contextmanager
    def prepared(self) -> Iterator[dict[str, Tensor]]:
        """Around a call. Gives the parameters as `fully_shard` holds them, if it does."""
        loader.load()
        if native.depth():
            self._refuse_transforms()
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            models.unwrapped(self.options.name, self.model) as shards,
        ):
            yield shards

    def snapshot(self) -> ModelSnapshot:
        name = self.options.name
        chosen = self.parameters and patterns.chosen(name, self.parameters, self.model)
        snapshot = ModelSnapshot(self.model, name, chosen)
        if "batch norm" not in self.warner.given and snapshot.normalises_over_batch():
            self.warner.warn("batch norm", mistakes.BATCH_NORM)
        return snapshot

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        batch = batches.read(self.options, args, kwargs)
        if batch.size > 1 and None in batch.dims:
            name = batches.unmapped_list(self.options.func, args, kwargs, batch.size)
            if name is not None:
                self.warner.warn(f"list {name}", mistakes.unmapped_list(name, batch.size))
        return batch

    def run(self, batch: Batch, collector: collectors.Collector) -> Outcome:
        # It imports rules, which importing the package must not, and which load in one order.
        from batching.gradients import engine

        has_aux = self.extras.get("aux", False)
        with collector.model.preserved():
            call = engine.GradientCall(self.__batching_plan__, batch, collector, has_aux)
            losses = call.run()
        return Outcome(collector, losses, call.aux(), call.reached)

    def check_reached(self, snapshot: ModelSnapshot, size: int, reached: bool) -> None:
        if size and not reached:
            cause = mistakes.NOT_REACHED if snapshot.parameters else mistakes.ALL_FROZEN
            self.warner.warn("not reached", cause)

    def result(self, outcome: Outcome) -> Any:
        results = outcome.collector.result(), *self.wanted(outcome)
        return results if len(results) > 1 else results[0]

    def wanted(self, outcome: Outcome) -> list[Any]:
        """The extras that were asked for, in the order in which they are returned."""
        found: list[Any] = [outcome.losses] if self.extras.get("losses") else []
        if self.extras.get("norms") and isinstance(outcome.collector, clipping.ClippedSum):
            found.append(outcome.collector.reported_norms())
        return [*found, outcome.aux] if self.extras.get("aux") else found

    def combination(self) -> int | str | tuple[int | str, ...]:
        """How results for parts of a batch join: 0 where they concatenate, "sum" where they add."""
        first = "sum" if issubclass(self.collector, clipping.ClippedSum) else 0
        count = sum(map(bool, self.extras.values()))
        return (first, *[0] * count) if count else first

    def _refuse_transforms(self) -> None:
        name = self.options.name
        cure = "Call it outside, or use vmap of torch.func.grad."
        level = levels.current()
        if level is not None:
            levels.refuse(f"{name} is called inside the map", cure, level=level)
        raise RuntimeError(f"{name} runs autograd itself, and so not under a transform. {cure}")

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self.options, self.model, self.collector, self.settings, self.extras
        return type(self), (*parts, self.parameters)

    def __repr__(self) -> str:
        return f"<{self.options.name}>"


def gradient_options(
    owner: str,
    loss: Loss,
    chunk_size: ChunkSize,
    randomness: Randomness,
    fallback: Fallback,
    max_memory: int | str | None,
    progress: bool,
) -> Options:
    return Options(
        loss,
        chunk_size=chunk_size,
        randomness=randomness,
        fallback=fallback,
        max_memory=max_memory,
        progress=progress,
        owner=owner,
    )


def per_sample_grad(
    loss: Loss,
    model: nn.Module,
    *,
    chunk_size: ChunkSize = "auto",
    randomness: Randomness = "different",
    fallback: Fallback = "warn",
    max_memory: int | str | None = None,
    return_losses: bool = False,
    has_aux: bool = False,
    parameters: Patterns = None,
    progress: bool = False,
) -> PerSample:
    """Turn a batch loss into a function that gives each example's gradient.

    The function takes the arguments of `loss` and returns `{name: tensor [examples, *shape]}` for
    the trainable parameters, where row `i` is the gradient of `loss(x[i:i+1], y[i:i+1])`. Tensors
    anywhere in the arguments hold the examples in dim 0, and other values pass through, as does
    a tensor marked with `shared`. The model and its `.grad` stay as they were.

    Args:
        loss: Your ordinary loss, which calls `model` itself and returns a scalar.
        model: The module whose parameters are differentiated.
        chunk_size: How many examples run together. None means all of them.
        randomness: Whether dropout and other draws are "different" or the "same" for each example,
            or an "error".
        fallback: Whether running one example at a time should "warn", be an "error", or be
            silent ("allow").
        max_memory: The memory that "auto" chunks may use, in bytes or as text such as "2GB".
        return_losses: Return `(gradients, losses)`, with the loss of each example.
        has_aux: The loss returns `(loss, aux)`. The examples' aux comes last in the result,
            stacked and detached.
        parameters: Patterns such as `["conv.*"]`. Only parameters whose names match one are
            differentiated.
        progress: Show a progress bar over the examples. It needs tqdm.

    Example:
        >>> import torch
        >>> from batching import per_sample_grad
        >>> model = torch.nn.Linear(3, 2)
        >>> def loss(x, y):
        ...     return torch.nn.functional.cross_entropy(model(x), y)
        >>> grads = per_sample_grad(loss, model)(torch.randn(5, 3), torch.randint(2, (5,)))
        >>> grads["weight"].shape
        torch.Size([5, 2, 3])
    """
    options = gradient_options(
        "per_sample_grad", loss, chunk_size, randomness, fallback, max_memory, progress
    )
    extras = {"losses": return_losses, "aux": has_aux}
    return PerSample(options, model, collectors.Gradients, {}, extras, parameters)


def per_sample_grad_norm(
    loss: Loss,
    model: nn.Module,
    *,
    by_parameter: bool = False,
    chunk_size: ChunkSize = "auto",
    randomness: Randomness = "different",
    fallback: Fallback = "warn",
    max_memory: int | str | None = None,
    return_losses: bool = False,
    has_aux: bool = False,
    parameters: Patterns = None,
    progress: bool = False,
) -> PerSample:
    """Turn a batch loss into a function that gives the L2 norm of each example's gradient.

    The function returns a tensor `[examples]`, or with `by_parameter` a dict of them by name. It
    never holds all the gradients. The other arguments are those of `per_sample_grad`.

    Example:
        >>> import torch
        >>> from batching import per_sample_grad_norm
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> per_sample_grad_norm(lambda x: model(x).sum(), model)(torch.tensor([[3.0, 4], [0, 1]]))
        tensor([5., 1.])
    """
    options = gradient_options(
        "per_sample_grad_norm", loss, chunk_size, randomness, fallback, max_memory, progress
    )
    settings, extras = {"by_parameter": by_parameter}, {"losses": return_losses, "aux": has_aux}
    return PerSample(options, model, collectors.Norms, settings, extras, parameters)
