"""Errors in a run. A kernel raises for all its examples, even if only one is at fault."""

from collections.abc import Callable

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.errors import BadRule, CannotRunAgain, FallbackError, describe, user_place
from batching.core.internals import dispatcher, messages, modes, native
from batching.core.internals.messages import Message
from batching.core.levels import Failure, Level, Refusal, Signal, state
from batching.core.values import outputs
from batching.rules.arguments import tensors_of
from batching.watch import layouts, refusals


class Failures:
    """The PyTorch calls of one run that have raised."""

    def __init__(self, level: Level, has_grad_level: bool) -> None:
        self.level = level
        self.has_grad_level = has_grad_level
        self.last: Exception | None = None
        # Errors on mapped tensors, each with the number of examples that meet it, and with a test
        # of whether every one of them would raise it.
        self.doubts: list[tuple[Exception, int, Callable[[], bool]]] = []

    def note(self, error: Exception, func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
        """Call as the error leaves a PyTorch call, before any `except` of the function sees it."""
        level, self.last = self.level, error
        if isinstance(error, (FallbackError, CannotRunAgain, BadRule)):
            return
        tensors = list(tensors_of((*args, *kwargs.values())))
        message = refusals.refused_with(error)
        if message is Message.ESCAPED and any(map(_has_leaked, tensors)):
            place = user_place(error.__traceback__)
            raise outputs.leaked(level.options, f"a value at {place}") from error
        if message is None:
            if messages.identify(error) is Message.CAPTURED_WRITE:
                return  # whatever the values, and a Jacobian catches it
            if any((native.mapped_size(x, level.number) or 0) > 1 for x in tensors):
                is_for_all = _test_without_data(type(error), func, args, kwargs)
                self.doubts.append((error, level.size, is_for_all))
            return
        if not _is_innermost(level):
            return
        # One example may be unable to take that view either.
        if (
            message is Message.VIEW_STRIDES
            and _test_without_data(type(error), func, args, kwargs)()
        ):
            return
        if (signal := refusals.signal_for(message, error, level, self.has_grad_level)) is not None:
            levels.send(signal)

    def outcome(self, error: Exception | None) -> Signal | None:
        """What is to be done once the function has returned, or raised this error."""
        for caught, size, signal in self.level.run.partial_errors:
            if not self._ends_all(caught, size, error):
                return signal
        for caught, size, is_for_all in self.doubts:
            if not self._ends_all(caught, size, error) and not is_for_all():
                cause = f"the function catches {describe(caught)} that only some examples may cause"
                cure = "Test for the cause with an `if` instead."
                return Refusal(self.level, cause, cure, user_place(caught.__traceback__))
        if error is not None and self._may_blame(error):
            cause = f"a kernel raises {describe(error)} for the batch, and for no example alone"
            return Failure(self.level, cause, refusals.PER_EXAMPLE, user_place(error.__traceback__))
        if error is None or error is self.last:
            return None
        # Functions, extensions and other threads reach PyTorch without passing a mode.
        message = refusals.refused_with(error)
        if message is None or message is Message.CANNOT_BATCH:
            return None
        return refusals.signal_for(message, error, self.level, self.has_grad_level)

    def _may_blame(self, error: Exception) -> bool:
        """Whether the error may be the fault of one example, and plain calls can show which."""
        options = self.level.options
        if options.owner != "vmap" or options.axis_name is not None or self.level.parent:
            return False
        if state.shapes_only or dispatcher.is_tracing():
            return False
        if messages.identify(error) is Message.OUT_OF_MEMORY:
            return False
        return any(_led_to(x, error) and not is_for_all() for x, _, is_for_all in self.doubts)

    def _ends_all(self, caught: Exception, size: int, error: Exception | None) -> bool:
        """Whether all the examples that met `caught`, and so the one at fault, raise `error`."""
        run = self.level.run
        if not _led_to(caught, error) or (run.failing or size) < size:
            return False
        later = (x for x, *_ in run.partial_errors if x is not caught)
        return not any(_led_to(caught, x) and _led_to(x, error) for x in later)


def _has_leaked(tensor: Tensor) -> bool:
    return any(native.level_of(layer) > native.depth() for layer in native.layers(tensor))


def _led_to(cause: BaseException, error: BaseException | None) -> bool:
    while error is not None and error is not cause:
        error = error.__cause__ or error.__context__
    return error is not None


def _is_innermost(level: Level) -> bool:
    """A refusal is first for the innermost map to answer, which may spare those around it."""
    inner = state.top
    while inner is not None and not (inner.vectorised and inner.run.scheduled):
        inner = inner.parent
    return inner is level


def _test_without_data(
    kind: type[Exception], func: TorchFunction, args: Args, kwargs: Kwargs
) -> Callable[[], bool]:
    """A test of whether the call fails for the shapes and dtypes alone, on meta tensors."""
    try:
        args, kwargs = modes.substitute(layouts.example_of, (args, kwargs))
    except RuntimeError:  # a tensor without strides
        return lambda: False

    def fails() -> bool:
        # Any other function may run code of the user's.
        if func is Tensor.backward or torch.overrides.resolve_name(func) is None:
            return False
        try:
            with native.without_modes(), native.without_transforms():
                func(*args, **kwargs)
        except Exception as error:
            needs_data = messages.identify(error) is Message.META_HAS_NO_DATA
            return type(error) is kind and not (needs_data or kind is NotImplementedError)
        return False

    return fails
