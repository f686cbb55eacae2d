"""Per-sample gradients, their norms and their clipped sum."""

import numbers
import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from batching import rejoin
from batching.core import levels
from batching.core.errors import describe, user_place
from batching.core.internals import native
from batching.core.options import Options
from batching.entry.transform import Fallback, Randomness
from batching.gradients import batches, clipping, collectors
from batching.gradients.models import ModelSnapshot
from batching.rules.dispatch import loader
from batching.schedule import foresight
from batching.schedule.plan import Plan

ChunkSize = int | Literal["auto"] | None


class PerSample:
    """A function of a batch. `settings` go to the collector, and `extras` follow its result."""

    def __init__(
        self,
        options: Options,
        model: nn.Module,
        collector: type[collectors.Collector],
        settings: dict[str, Any],
        extras: dict[str, bool],
    ) -> None:
        if not callable(options.func) or not isinstance(model, nn.Module):
            raise TypeError(
                f"{options.owner}: expected a loss function and then the torch.nn.Module that it "
                f"calls, but got {describe(options.func)} and {describe(model)}."
            )
        options.check()
        self.__batching_plan__ = Plan(options, rejoin.interpreted)
        self._parts = options, model, collector, settings, extras
        self._warned = False

    @native.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        options, model, kind, settings, extras = self._parts
        loader.load()
        # It imports rules, which importing the package must not, and which load in one order.
        from batching.gradients import engine

        if native.depth():
            self._refuse_transforms()
        if self.__batching_plan__.hooks_made < 0:
            foresight.look(self.__batching_plan__, [model])
        survey = ModelSnapshot(model, options.name)
        if not self._warned and survey.normalises_over_batch():
            self._warn_of_batch_norm()
        with torch.inference_mode(False), torch.enable_grad(), survey.preserved():
            batch = batches.read(options, args, kwargs)
            collector = kind(survey, batch.size, **settings)
            losses = engine.GradientCall(self.__batching_plan__, batch, collector).run()
            result = [collector.result()]
        if extras["losses"]:
            result.append(losses)
        if isinstance(collector, clipping.ClippedSum) and extras["norms"]:
            result.append(collector.norms)
        return tuple(result) if len(result) > 1 else result[0]

    def combination(self) -> Any:
        """How results for parts of a batch join: 0 where they concatenate, "sum" where they add."""
        _, _, kind, _, extras = self._parts
        first, count = (
            "sum" if kind is clipping.ClippedSum else 0,
            sum(map(bool, extras.values())),
        )
        return (first, *[0] * count) if count else first

    def _refuse_transforms(self) -> None:
        name = self.__batching_plan__.options.name
        cure = "Call it outside, or use vmap of torch.func.grad."
        level = levels.current()
        if level is not None:
            levels.refuse(f"{name} is called inside the map", cure, level=level)
        raise RuntimeError(f"{name} runs autograd itself, and so not under a transform. {cure}")

    def _warn_of_batch_norm(self) -> None:
        self._warned = True
        warnings.warn_explicit(
            f"{self.__batching_plan__.options.name}: the model has batch norm in training mode. "
            f"Each example is normalised alone, and the running statistics do not move. Call "
            f"model.eval(), or use GroupNorm.",
            UserWarning,
            *user_place(),
        )

    def __reduce__(self) -> Any:
        return type(self), self._parts

    def __repr__(self) -> str:
        return f"<{self.__batching_plan__.options.name}>"


def _options(owner: str, loss: Any, *given: Any) -> Options:
    names = "chunk_size", "randomness", "fallback", "max_memory"
    return Options(loss, out_dims=None, owner=owner, **dict(zip(names, given)))


def per_sample_grad(
    loss: Callable[..., Tensor],
    model: nn.Module,
    *,
    chunk_size: ChunkSize = "auto",
    randomness: Randomness = "different",
    fallback: Fallback = "warn",
    max_memory: int | str | None = None,
    return_losses: bool = False,
) -> PerSample:
    """Turn a batch loss into a function that gives each example's gradient.

    The function takes the arguments of `loss` and returns `{name: tensor [examples, *shape]}` for
    the trainable parameters, where row `i` is the gradient of `loss(x[i:i+1], y[i:i+1])`. Tensors
    anywhere in the arguments hold the examples in dim 0, and other values pass through. The model
    and its `.grad` stay as they were.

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
    options = _options("per_sample_grad", loss, chunk_size, randomness, fallback, max_memory)
    return PerSample(options, model, collectors.Gradients, {}, {"losses": return_losses})


def per_sample_grad_norm(
    loss: Callable[..., Tensor],
    model: nn.Module,
    *,
    by_parameter: bool = False,
    chunk_size: ChunkSize = "auto",
    randomness: Randomness = "different",
    fallback: Fallback = "warn",
    max_memory: int | str | None = None,
    return_losses: bool = False,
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
    options = _options("per_sample_grad_norm", loss, chunk_size, randomness, fallback, max_memory)
    settings = {"by_parameter": by_parameter}
    return PerSample(options, model, collectors.Norms, settings, {"losses": return_losses})


def clipped_grad_sum(
    loss: Callable[..., Tensor],
    model: nn.Module,
    max_norm: float,
    *,
    return_norms: bool = False,
    chunk_size: ChunkSize = "auto",
    randomness: Randomness = "different",
    fallback: Fallback = "warn",
    max_memory: int | str | None = None,
    return_losses: bool = False,
) -> PerSample:
    """Turn a batch loss into a function that adds up the examples' gradients, each one clipped.

    The function returns `{name: sum of g * min(1, max_norm / |g|)}`, where `|g|` is the L2 norm of
    an example's gradient over all parameters. An example whose norm is not finite puts NaN in the
    sum. The losses and the norms before clipping follow on request, as `(sums, losses, norms)`.
    The other arguments are those of `per_sample_grad`.

    Example:
        >>> import torch
        >>> from batching import clipped_grad_sum
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> clipped = clipped_grad_sum(lambda x: model(x).sum(), model, max_norm=1.0)
        >>> clipped(torch.tensor([[3.0, 4], [0, 0.5]]))
        {'weight': tensor([[0.6000, 1.3000]])}
    """
    options = _options("clipped_grad_sum", loss, chunk_size, randomness, fallback, max_memory)
    limit: Any = max_norm.item() if isinstance(max_norm, Tensor) and not max_norm.ndim else max_norm
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) > 0:
        raise ValueError(
            f"{options.name}: max_norm is {describe(limit)}. Give a positive number, or "
            f'float("inf") to clip nothing.'
        )
    extras = {"losses": return_losses, "norms": return_norms}
    return PerSample(options, model, clipping.ClippedSum, {"max_norm": float(limit)}, extras)
