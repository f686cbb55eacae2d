"""A gate: the Python kernel that we register for an operator in PyTorch's dispatcher.

It tries a user's rule, our rules, PyTorch's batching kernel and the generic rules, in that order.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Kernel
from batching.core.levels import state
from batching.rules import arguments, registry
from batching.rules.dispatch import casts
from batching.rules.dispatch.signatures import Signature
from batching.rules.generic import table, twins, ways


class Gate:
    """Stands in for an operator's kernel at one key, and defers to it outside our levels."""

    def __init__(
        self, name: str, key: str, is_native: bool, step_aside: Callable[[str, str], None]
    ) -> None:
        self.name = name
        self.key = key
        # Without a native kernel, the previous one is PyTorch's own loop, or a way through.
        self.is_native = is_native
        self.is_early = key in (dispatcher.FRONT, dispatcher.MODE)
        self.may_pass = is_native and not self.is_early
        self.minds_autocast = name in registry.autocast_gates
        self.is_custom = not name.startswith("aten::")
        self.previous = _kernel_in_place(name, key)
        self.handlers = registry.handlers.setdefault(name, [])
        self.signature: Signature = None  # type: ignore[assignment]
        self.step_aside = step_aside
        # The calls in a row from outside our levels, and how many of them it lets by.
        self.foreign_calls, self.patience = 0, 32

    def come_back(self) -> None:
        self.previous = _kernel_in_place(self.name, self.key)
        self.patience *= 2

    def __call__(self, keys: torch.DispatchKeySet, /, *args: object, **kwargs: object) -> Any:
        signature = self.signature
        # A notebook may have defined a custom operator anew.
        if signature is None or (self.is_custom and signature.op is not dispatcher.find(self.name)):
            signature = self.signature = Signature(dispatcher.find(self.name))
        if state.top is None:
            self.foreign_calls += 1
            if self.foreign_calls > self.patience and not self.is_custom:
                self.foreign_calls = 0
                self.step_aside(self.name, self.key)
            return self._defer(keys, args, kwargs)
        self.foreign_calls = 0
        if not signature.writes or (level := levels.current()) is None:
            return self._choose(keys, args, kwargs)
        if (copies := level.run.copies) is not None:
            copies.before_write(self.name, signature.writes, args, kwargs)
        result = self._choose(keys, args, kwargs)
        if copies is not None:
            copies.after_write()
        level.run.note_written(_targets(signature, args, kwargs))
        return result

    def _choose(self, keys: torch.DispatchKeySet, args: Args, kwargs: Kwargs) -> Any:
        signature = self.signature
        if self.may_pass and self._passes(ready := signature.with_tensors(args), kwargs):
            return self.previous(keys, *ready, **kwargs)
        if self.is_early:
            return self._run_early(keys, args, kwargs)
        number = native.depth()
        if not _any_mapped(args, number) and not _any_mapped(kwargs.values(), number):
            # Some native kernels that we replace refuse a tensor of an outer level too.
            if self.is_native and not self.handlers:
                return self._defer(keys, args, kwargs)
            return dispatcher.skip_level(signature.op, *signature.with_tensors(args), **kwargs)
        if dispatcher.any_autocast():
            result = casts.run(signature.op, keys, signature.with_tensors(args), kwargs)
            if result is not NotImplemented:
                return result
        return self._run(keys, args, kwargs, number)

    def _passes(self, args: Args, kwargs: Kwargs) -> bool:
        """The short way for hot operators: whether the native kernel can take the call as it is."""
        if self.minds_autocast and dispatcher.any_autocast():
            return False
        signature = self.signature
        if signature.writes and (
            signature.writes != [0] or native.level_of(args[0]) != native.depth()
        ):
            return False
        if len(args) < len(signature.defaults):
            args = signature.complete(args)
        for handler in self.handlers:
            if handler.when is None or handler.when(*args, **kwargs):
                return False
        return not signature.twin_handlers

    def _defer(self, keys: torch.DispatchKeySet, args: Args, kwargs: Kwargs) -> Any:
        signature = self.signature
        args = signature.with_tensors(args)
        if self.key == dispatcher.MODE and not (self.is_native and dispatcher.at_vmap_level()):
            return dispatcher.skip_mode(signature.op, keys, *args, **kwargs)
        return self.previous(keys, *args, **kwargs)

    def _run_early(self, keys: torch.DispatchKeySet, args: Args, kwargs: Kwargs) -> Any:
        """PyTorch takes a few operators apart before it looks at their arguments."""
        signature, in_front = self.signature, self.key == dispatcher.FRONT
        if in_front and dispatcher.any_autocast() and (cast := casts.kernel_for(self.name, args)):
            return cast(keys, *args, **kwargs)
        ready = signature.complete(signature.with_tensors(args))
        for handler in self.handlers:
            if handler.kind == "kernel":
                result = handler.function(signature.op, keys, *signature.complete(args), **kwargs)
            elif (
                handler.kind == "decomposition" or native.innermost_is_vmap()
                if in_front
                else dispatcher.at_vmap_level()
            ):
                result = self._handle(handler, args if handler.from_user else ready, kwargs)
            else:
                continue
            if result is not NotImplemented:
                return result
        return self._defer(keys, args, kwargs)

    def _run(self, keys: torch.DispatchKeySet, args: Args, kwargs: Kwargs, number: int) -> Any:
        signature = self.signature
        targets = _targets(signature, args, kwargs) if signature.writes else ()
        shared = next((x for x in targets if native.level_of(x) != number), None)
        ready = signature.complete(signature.with_tensors(args))
        for handler in self.handlers:
            if shared is None or handler.shared_writes:
                result = self._handle(handler, args if handler.from_user else ready, kwargs)
                if result is not NotImplemented:
                    return result
        if shared is not None:
            levels.refuse_write(shared)
        if signature.twin_handlers and self._twin_is_handled(ready, kwargs):
            result = ways.once(twins.run, signature.op, signature.complete(args), kwargs)
            if result is not NotImplemented:
                return result
        if self.is_native:
            return self._defer(keys, args, kwargs)
        return ways.run(signature.op, signature.ways, ready, kwargs)

    def _twin_is_handled(self, args: Args, kwargs: Kwargs) -> bool:
        """Where the native kernel of an operator needs our help, so does its in-place form."""
        return any(
            handler.kind != "kernel" and (handler.when is None or handler.when(*args, **kwargs))
            for handler in self.signature.twin_handlers
        )

    def _handle(self, handler: registry.Handler, args: Args, kwargs: Kwargs) -> Any:
        if handler.when is not None and not handler.when(*args, **kwargs):
            return NotImplemented
        if handler.kind == "decomposition":
            return handler.function(*args, **kwargs)
        if not _any_mapped(args, native.depth()):
            return NotImplemented
        return arguments.run_rule(handler.function, self.signature.op, args, kwargs)


def _kernel_in_place(name: str, key: str) -> Kernel:
    if key == dispatcher.BATCHED and native.is_decomposed_in_python(name):
        # Under a dispatch mode, a Python kernel looks up the latest one for its key: our gate.
        function = table.known()[dispatcher.find(name)]
        return lambda keys, /, *args, **kwargs: function(*args, **kwargs)
    return dispatcher.kernel_of(name, key)


def _any_mapped(values: Iterable[object], number: int) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if native.level_of(value) == number:
                return True
        elif type(value) is list and _any_mapped(value, number):
            return True
    return False


def _targets(signature: Signature, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that the operator writes."""
    if signature.writes == [0] and isinstance(args[0], Tensor):
        return [args[0]]
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    return list(arguments.tensors_of(map(given.get, signature.writes)))
