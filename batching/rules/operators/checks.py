"""For rules that check their arguments or agree on a size, and leave the errors to PyTorch."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

import torch
from torch import Tensor

from batching.core import devices, questions
from batching.core.internals import dispatcher, native, operators
from batching.core.internals.dispatcher import Op
from batching.rules import arguments, registry
from batching.rules.generic import fallback

F = TypeVar("F", bound=Callable[..., object])


def checked_rule(*ops: object, when: Callable[..., bool] | None = None) -> Callable[[F], F]:
    """Register a rule that gets all arguments by position, the keyword-only ones included.

    It returns NotImplemented for a call that looks ill-formed. The first example then runs as a
    plain call, which raises the loop's own error. If it raises nothing, the operator is looped.
    """

    def register(function: F) -> F:
        for op in registry.overloads(ops):
            registry.decomposition(op, when=when)(_checked(function, op))
        return function

    return register


def _checked(function: Callable[..., object], op: Op) -> Callable[..., object]:
    keywords = {x.name: x.default_value for x in dispatcher.schema(op).arguments if x.kwarg_only}

    @wraps(function)
    def run(*args: object, **kwargs: object) -> object:
        values = (*args, *{**keywords, **kwargs}.values()) if keywords else args
        result = arguments.run_rule(function, op, values, {})
        if result is not NotImplemented:
            return result
        with native.without_transforms():
            op(
                *map(_first_example, args),
                **{name: _first_example(x) for name, x in kwargs.items()},
            )
        return fallback.run(
            op, args, kwargs, f"the rule for {op.name()} does not cover these arguments"
        )

    return run


def _first_example(value: object) -> object:
    if isinstance(value, (list, tuple)):
        return [_first_example(x) for x in value]
    if not isinstance(value, Tensor):
        return value
    data, numbers = questions.by_level(value)
    return (data[(0,) * len(numbers)] if numbers else data).detach().clone()


def _is_readable(tensor: Tensor) -> bool:
    data = native.plain(tensor)
    is_abstract = dispatcher.is_tracing() or hasattr(data, "fake_mode") or data.is_meta
    return not is_abstract and (data.is_cpu or devices.may_read_values())


def anywhere(flags: Tensor) -> bool:
    """Whether a flag is set in any example of any level. False where no value can be read."""
    if not _is_readable(flags):
        return False
    with native.without_transforms():
        return bool(native.plain(flags).any())


def require(condition: Tensor, message: str) -> None:
    """Raise unless the condition holds in every example of every level."""
    if anywhere(~condition):
        raise RuntimeError(message)
    if not _is_readable(condition):
        # A graph can check only on the device, although on CUDA a failure there ends the context.
        with native.without_transforms():
            operators.assert_async(native.plain(condition).all(), message)


def _agreed(values: Tensor, cause: str, cure: str) -> int:
    answer = questions.agree(native.attach(values, 0, native.depth() + 1), cause, cure)
    with native.without_transforms():
        # Unlike `int`, this keeps a size that is a symbol.
        return cast(int, answer.item())


def agreed_size(sizes: Tensor, what: str, cure: str) -> int:
    """From a rule, the one value of `sizes`, which has an entry for each example."""
    return _agreed(sizes, f"{what} depends on the example", cure)


def fails(flags: Tensor) -> bool:
    """From a rule, whether its examples have a flag set. They lie along dim 0.

    Those that have are split from the others, so that a user's `except` catches only their errors.
    """
    if not anywhere(flags):
        return False
    cause = "an operator rejects some examples"
    return bool(_agreed(flattened(flags).any(1), cause, "Check its arguments first."))


def flattened(tensor: Tensor) -> Tensor:
    """One row for each entry of dim 0."""
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.unsqueeze(1)


def is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)


def position(dim: int, rank: int) -> int | None:
    """Where a dim of one example lies behind the batch dim. None if there is no such dim."""
    rank = max(rank, 1)
    return dim % rank + 1 if -rank <= dim < rank else None
