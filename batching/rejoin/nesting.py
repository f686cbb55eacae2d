"""Nested maps whose examples disagree, run as one map over every combination of their examples.

The examples that take a branch are then any set of rows. In nested levels they would have to be
the same rows for each example of the outer one.
"""

import contextlib
import math
import weakref
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from batching.core.annotations import Args, TorchFunction
from batching.core.errors import FallbackError, describe
from batching.core.internals import modes, native
from batching.core.levels import Level, Refusal, state
from batching.core.options import Options
from batching.core.values import trees
from batching.rejoin.groups.cuts import Subset, restricted
from batching.schedule import calls
from batching.schedule.plan import Plan, Rejoin
from batching.watch import effects


class CannotFlatten(BaseException):
    """The function does what only the nested levels can."""


def nest_of(level: Level) -> list[Level]:
    """The level and those right around it that can become one with it, outermost first."""
    nest: list[Level] = []
    each: Level | None = level
    while each is not None and each.number == native.depth() - len(nest) and _is_plain(each, level):
        nest.insert(0, each)
        each = each.parent
    return nest


def _is_plain(level: Level, like: Level) -> bool:
    options, run = level.options, level.run
    return (
        level.vectorised
        and run.scheduled
        and not (run.suspended or run.stand_in)
        and (level.draws is None or level.draws.tape is None)
        and (options.owner, options.ragged, options.axis_name) == ("vmap", "error", None)
        and options.randomness == like.options.randomness
        and None not in optree.tree_leaves(options.out_dims, none_is_leaf=True)
    )


class Flattened:
    """Calls a function in a new level, whose one mapped argument numbers the combinations."""

    def __init__(self, func: Callable[..., Any], randomness: str, rejoin: Rejoin) -> None:
        def taking_numbers(function: Any) -> Callable[..., Any]:
            def call(number: Tensor, *, arguments: _Arguments) -> Any:
                if state.top is None or not state.top.vectorised:  # `explain` forbids no loop
                    raise CannotFlatten
                transaction = state.top.run.transaction
                if transaction is not None and transaction.hides_state_of(arguments.nest[0]):
                    raise CannotFlatten
                try:
                    return _Combinations(arguments, number).call(function)
                except Exception as error:
                    arguments.error = error
                    raise

            call.__name__ = getattr(func, "__name__", type(func).__name__)
            return call

        options = Options(taking_numbers(func), randomness=randomness, fallback="error")
        self.plan = Plan(options, lambda _: taking_numbers(rejoin(func)))
        self.plan.start_rejoining()

    def call(self, nest: list[Level], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sizes = [level.size for level in nest]
        with native.without_modes(), native.without_transforms():
            numbers = torch.arange(math.prod(sizes))
        arguments = _Arguments(nest, args, kwargs)
        try:
            for level in nest:
                level.run.suspended = True
            result = calls.call(self.plan, (numbers,), {"arguments": arguments})
        except Exception as error:
            # Results that do not stack may do so for each example of the outer map.
            if isinstance(error, FallbackError) or error is not arguments.error:
                raise CannotFlatten from None
            cause = f"the function catches {describe(error)} that an inner map has raised"
            for level in nest[:-1]:
                signal = Refusal(level, cause, "Catch it inside the inner function.")
                level.run.partial_errors += ((error, level.size, signal),)
            raise
        finally:
            arguments.error = None
            for level in nest:
                level.run.suspended = False

        def nested(tensor: Tensor) -> Tensor:
            with native.without_modes():
                tensor = tensor.unflatten(0, sizes)
            for level in nest:
                tensor = native.attach(tensor, 0, level.number)
            return tensor

        return trees.map_tensors(nested, result)


class _Arguments:
    error: Exception | None = None

    def __init__(self, nest: list[Level], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.nest, self.args, self.kwargs = nest, args, kwargs
        self.subset: Subset | None = state.subset


class _Combinations(modes.Mode):
    """Gives the new level each tensor of the nested ones, however it reaches an operator."""

    def __init__(self, arguments: _Arguments, number: Tensor) -> None:
        assert state.top is not None
        self.arguments, self.nest, self.level = arguments, arguments.nest, state.top
        # By id, a tensor of the nested levels and its copy, and the storages of those copies.
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}
        self.storages = weakref.WeakValueDictionary[int, torch.UntypedStorage]()
        self.rows: list[Tensor] = []
        with native.without_modes(), native.without_transforms():
            rest = native.plain(number)
            for level in reversed(self.nest):
                self.rows.insert(0, rest % level.size)
                rest = rest // level.size

    def call(self, function: Callable[..., Any]) -> Any:
        run, before = self.level.run, self.level.run.stand_in
        try:
            run.stand_in = self.current if before is None else lambda x: before(self.current(x))
            args, kwargs = modes.substitute(
                self.whole, (self.arguments.args, self.arguments.kwargs)
            )
            result = modes.call_over(self, lambda: function(*args, **kwargs))
            return trees.map_tensors(self.whole, result)
        finally:
            run.stand_in = before
            self._report_draws()

    def _report_draws(self) -> None:
        """A nested level that runs again has to rewind the generators."""
        drawn = self.level.draws
        for level in self.nest if drawn is not None and drawn.count else ():
            if drawn is not None and level.draws is not None:
                level.draws.starts = {**drawn.starts, **level.draws.starts}
                level.draws.count += drawn.count

    def _is_nested(self, tensor: Tensor) -> bool:
        return native.level_of(tensor) > 0 and any(
            native.is_mapped_at(tensor, level.number) for level in self.nest
        )

    def whole(self, tensor: Tensor) -> Tensor:
        """The tensor for all the rows of the run."""
        if id(tensor) not in self.copies:
            if not self._is_nested(tensor):
                return tensor
            if native.level_of(tensor) > self.nest[-1].number:
                raise CannotFlatten
            self.copies[id(tensor)] = tensor, self._gathered(tensor)
        return self.copies[id(tensor)][1]

    def _gathered(self, tensor: Tensor) -> Tensor:
        with native.without_modes(), torch.enable_grad(), contextlib.ExitStack() as stack:
            while native.depth() > self.nest[-1].number:
                stack.enter_context(native.innermost_lifted())
            for level in self.nest:
                if level.run.copies is not None:
                    level.run.copies.before_read([tensor])
            data = restricted(tensor, self.arguments.subset)
            index: list[Tensor] = []
            for level, rows in reversed(list(zip(self.nest, self.rows))):
                data, dim = native.detach(data, level.number)
                if dim is not None:
                    data, index = data.movedim(dim, 0), [rows, *index]
            copy = data[tuple(index)]
        return native.attach(self._noted(copy), 0, self.level.number)

    def current(self, tensor: Tensor) -> Tensor:
        whole = self.whole(tensor)
        if whole is tensor:
            return tensor
        return self._noted(restricted(whole, state.subset))

    def _noted(self, copy: Tensor) -> Tensor:
        with native.without_modes():
            self.storages[native.storage_id(copy)] = native.plain(copy).untyped_storage()
        return copy

    def handle(self, func: TorchFunction, args: Args, kwargs: dict[str, Any]) -> Any:
        effect = effects.effect_of(func)
        if effect is effects.Effect.NORMALISES:
            raise CannotFlatten
        for target in effects.written(func, effect, args, kwargs):
            if self._is_nested(target) or native.storage_id(target) in self.storages:
                raise CannotFlatten
        args, kwargs = modes.substitute(self.current, (args, kwargs))
        return self.proceed(func, args, kwargs)
