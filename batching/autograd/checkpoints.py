"""Activation checkpointing inside a map.

Below the maps, autograd records the plain tensors of all the examples, and PyTorch's checkpoint
drops and restores those. It only needs the function to be called again as it was the first time:
in the same maps, with the same draws.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from batching.autograd import functions
from batching.autograd.operands import any_needs_grad
from batching.autograd.replay import Replay, can_replay
from batching.core.annotations import Args
from batching.core.internals import autograd, dispatcher, native, patches
from batching.core.levels import Level, state
from batching.core.outside.snapshot import Snapshot
from batching.core.values import trees
from batching.watch.differentiation import flags_and_hooks

_PARAMETERS = inspect.signature(torch.utils.checkpoint.checkpoint).parameters.values()
_OPTIONS = {each.name for each in _PARAMETERS if each.kind is each.KEYWORD_ONLY}
_OPTIONS |= {"preserve_rng_state"}


def _is_inside() -> bool:
    if state.top is None:
        return functions.state.in_jacobian
    compiled = (level.vectorised and not level.run.scheduled for level in _open_levels())
    return not (dispatcher.inside_kernel() or any(compiled))


def _open_levels() -> Iterator[Level]:
    level = state.top
    while level is not None:
        yield level
        level = level.parent


@native.never_compiled
def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    stack = list(_open_levels())[::-1]
    if not native.depth():
        return _in_loops(stack, function, args, kwargs)
    if not (functions.state.in_jacobian or any(level.vectorised for level in stack)):
        return _plain(function, *args, **kwargs)
    options = {key: x for key, x in kwargs.items() if key in _OPTIONS}
    function = partial(function, **{key: x for key, x in kwargs.items() if key not in options})
    if options.get("use_reentrant") is not False:
        function = _as_reentrant(function, args, kwargs)
    if not (torch.is_grad_enabled() and can_replay(stack)):
        # Right, but it keeps its activations.
        with options["context_fn"]()[0] if "context_fn" in options else nullcontext():
            return function(*args)
    if "context_fn" in options:
        options["context_fn"] = partial(_without_selection, options["context_fn"])
    return _Region(stack, function, args).run(options | {"use_reentrant": False})


def _in_loops(
    stack: list[Level], function: Callable[..., Any], args: Args, kwargs: dict[str, Any]
) -> Any:
    """Plain calls need nothing from us, except that a loop has its own way to draw."""
    loops = [level for level in stack if not level.vectorised and level.number == 0]
    if all(level.options.randomness == "error" for level in loops):
        return _plain(function, *args, **kwargs)
    replay = Replay(loops)

    def first_or_again(*args: object, **kwargs: object) -> Any:
        call = partial(function, *args, **kwargs)
        return replay.again(call) if replay.has_run else replay.first(call)

    return _plain(first_or_again, *args, **kwargs)


def _as_reentrant(
    function: Callable[..., Any], args: Args, kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """That kind has gradients only if an argument has, and only for the tensors that it returns."""
    has_gradient = any_needs_grad(args)
    with native.without_modes(), autograd.outside_transforms(), torch.no_grad():
        # For PyTorch's own complaints about the call.
        _plain(lambda x: None, torch.empty(0, requires_grad=has_gradient), **kwargs)

    def detached(value: object) -> object:
        return value if isinstance(value, Tensor) else trees.map_tensors(Tensor.detach, value)

    def call(*args: object) -> Any:
        with torch.set_grad_enabled(has_gradient and torch.is_grad_enabled()):
            result = function(*args)
        if type(result) is tuple:
            return tuple(map(detached, result))
        return result if isinstance(result, tuple) else detached(result)

    return call


def _without_selection(make_contexts: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
    """A selective policy is written for one example's operators, and would meet others."""
    contexts = make_contexts()
    return (nullcontext(), nullcontext()) if autograd.is_selective(contexts[0]) else contexts


class _Region:
    """One call of a checkpointed function. It holds no activation, not even its arguments."""

    def __init__(self, stack: list[Level], function: Callable[..., Any], args: Any) -> None:
        self.replay = Replay(stack)
        self.function = function
        self.args = args
        self.outcome: list[Any] = []
        self.writes_outside = any(x.run.transaction and x.run.transaction.suspects for x in stack)

    def run(self, options: dict[str, Any]) -> Any:
        args = self.args = [
            self.replay.narrowed(x) if isinstance(x, Tensor) else x for x in self.args
        ]
        # PyTorch saves the mapped arguments. Shared ones, such as parameters, keep their identity.
        self.wrappers = [_wrappers(x) if isinstance(x, Tensor) else [] for x in args]
        self.shared = [None if found else x for x, found in zip(args, self.wrappers)]
        saved = [native.plain(x) if isinstance(x, Tensor) else None for x in args]
        # Older releases save them with a Function, which is no business of the maps.
        with autograd.outside_transforms() as self.until_called:
            self.until_called.enter_context(native.without_modes())
            _plain(self, *saved, **options)
        result, error = self.outcome.pop()
        if error is not None:
            raise error
        return result

    def __call__(self, *saved: Tensor | None) -> None:
        if self.replay.has_run:
            self.replay.again(partial(self._call_again, saved))
            return
        self.until_called.close()
        args, self.args = self.args, None
        flags_and_hooks.accept_hooks()
        try:
            self.outcome.append((self.replay.first(partial(self.function, *args)), None))
        except BaseException as error:
            # Some releases leave their hooks in place until a traceback through them is freed.
            self.outcome.append((None, error))

    def _call_again(self, saved: tuple[Tensor | None, ...]) -> None:
        args = []
        for tensor, wrappers, shared in zip(saved, self.wrappers, self.shared):
            for dim, number in wrappers:
                assert tensor is not None
                tensor = native.attach(tensor, dim, number)
            args.append(tensor if wrappers else shared)
        # What it stores outside, the first call has stored already, and for each example.
        snapshot = Snapshot([self.function, args] if self.writes_outside else ())
        try:
            self.function(*args)
        finally:
            snapshot.restore()


def _wrappers(tensor: Tensor) -> list[tuple[int, int]]:
    """The mapped dim and the level of each wrapper, innermost first."""
    layers = filter(native.is_batched, native.layers(tensor))
    return [(native.batch_dim_of(x), native.level_of(x)) for x in layers][::-1]


_plain = patches.divert_checkpoint(_call, _is_inside)
