"""Per-sample gradients and their norms."""

from torch import nn

from batching.core import pickles
from batching.entry.transform import Fallback, Randomness
from batching.gradients.collect import collectors
from batching.gradients.functions.base import ChunkSize, GradientFunction, Loss, Patterns
from batching.gradients.models import ModelSnapshot


class _Gradients(GradientFunction):
    def collector(self, snapshot: ModelSnapshot, size: int) -> collectors.Collector:
        return collectors.Gradients(snapshot, size)


class _Norms(GradientFunction):
    def collector(self, snapshot: ModelSnapshot, size: int) -> collectors.Collector:
        return collectors.Norms(snapshot, size, self.arguments["by_parameter"])


@pickles.public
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
    compile: bool = False,
) -> GradientFunction:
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
        compile: Record the computation once, and run it as `torch.compile` would. The first call
            takes seconds.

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
    return _Gradients(per_sample_grad, locals())


@pickles.public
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
    compile: bool = False,
) -> GradientFunction:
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
    return _Norms(per_sample_grad_norm, locals())
