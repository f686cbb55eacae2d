"""The kernel that we put on an operator: it picks the first way to run that applies."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from batching.core import dispatcher, levels, native
from batching.core.dispatcher import Kernel, Op
from batching.core.levels import state
from batching.rules import arguments, generic, registry, twins

_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "mps": "AutocastMPS"}


class Gate:
    """Stands in for an operator's kernel at one key, and defers to it outside our levels."""

    def __init__(self, name: str, key: str, is_native: bool) -> None:
        self.name = name
        self.key = key
        # Without a native kernel, the previous one is PyTorch's own loop, or a way through.
        self.is_native = is_native
        self.previous: Kernel = dispatcher.kernel_of(
            name, dispatcher.BATCHED if key == dispatcher.BATCHED_DEFAULT else key
        )
        self.handlers = registry.handlers.setdefault(name, [])

    @cached_property
    def signature(self) -> "_Signature":
        return _Signature(dispatcher.find(self.name))

    def __call__(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.name.startswith("aten::"):
            self.__dict__.pop("signature", None)  # a notebook may have defined it anew
        signature = self.signature
        for n in signature.tensor_slots:
            if type(args[n]) in _WIDEST:
                args = signature.numbers_as_tensors(args)
                break
        if state.top is None:
            return self._defer(keys, args, kwargs)
        if self.key == dispatcher.FRONT or self.key == dispatcher.MODE:
            return self._run_early(keys, args, kwargs)
        return self._run(keys, args, kwargs)

    def _defer(self, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.key == dispatcher.MODE and not (self.is_native and dispatcher.at_vmap_level()):
            return dispatcher.skip_mode(self.signature.op, keys, *args, **kwargs)
        return self.previous(keys, *args, **kwargs)

    def _run_early(self, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """PyTorch takes a few operators apart before it looks at their arguments."""
        op = self.signature.op
        for handler in self.handlers:
            if handler.kind == "kernel":
                result = handler.function(op, keys, *self.signature.complete(args), **kwargs)
            elif self.key == dispatcher.FRONT:
                result = self._handle_in_front(handler, args, kwargs)
            elif dispatcher.at_vmap_level():
                result = self._handle(handler, args, kwargs)
            else:
                continue
            if result is not NotImplemented:
                return result
        return self._defer(keys, args, kwargs)

    def _handle_in_front(self, handler: registry.Handler, args: Any, kwargs: dict[str, Any]) -> Any:
        if handler.kind == "decomposition" or native.innermost_is_vmap():
            return self._handle(handler, args, kwargs)
        return NotImplemented

    def _run(self, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        signature = self.signature
        op = signature.op
        number = native.depth()
        if not _any_mapped(args, number) and not _any_mapped(kwargs.values(), number):
            if self.is_native:
                return self.previous(keys, *args, **kwargs)
            return dispatcher.skip_level(op, *args, **kwargs)
        shared_target = signature.writes and _shared_target(signature, args, kwargs, number)
        if dispatcher.any_autocast() and (cast := self._autocast_kernel(args)) is not None:
            # It casts, turns autocast off and calls the operator again, as in a plain call.
            return cast(keys, *args, **kwargs)
        for handler in self.handlers:
            if not shared_target or handler.shared_writes:
                result = self._handle(handler, args, kwargs)
                if result is not NotImplemented:
                    return result
        if shared_target:
            levels.refuse_write(shared_target[0])
        if signature.twin_handlers and self._twin_is_handled(args, kwargs):
            result = generic.attempt(twins.run, op, signature.complete(args), kwargs)
            if result is not NotImplemented:
                return result
        if self.is_native:
            return self.previous(keys, *args, **kwargs)
        return generic.run(op, signature.ways, signature.complete(args), kwargs)

    def _twin_is_handled(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Where the native kernel of an operator needs our help, so does its in-place form."""
        args = self.signature.complete(args)
        return any(
            handler.kind != "kernel" and (handler.when is None or handler.when(*args, **kwargs))
            for handler in self.signature.twin_handlers
        )

    def _handle(self, handler: registry.Handler, args: Any, kwargs: dict[str, Any]) -> Any:
        if not handler.from_user:
            args = self.signature.complete(args)
        if handler.when is not None and not handler.when(*args, **kwargs):
            return NotImplemented
        if handler.kind == "decomposition":
            return handler.function(*args, **kwargs)
        if not _any_mapped(args, native.depth()):
            return NotImplemented
        return arguments.run_rule(handler.function, self.signature.op, args, kwargs)

    def _autocast_kernel(self, args: Any) -> Kernel | None:
        device = next(arguments.tensors_of(args), _NOWHERE).device.type
        key = _AUTOCAST_KEYS.get(device)
        if key and torch.is_autocast_enabled(device) and dispatcher.has_autocast(self.name, key):
            return dispatcher.kernel_of(self.name, key)
        return None


class _Nowhere:
    device = torch.device("meta")


_NOWHERE = _Nowhere()


class _Signature:
    def __init__(self, op: Op) -> None:
        self.op = op
        schema = op._schema.arguments
        positional = [argument for argument in schema if not argument.kwarg_only]
        self.defaults = tuple(argument.default_value for argument in positional)
        self.tensor_slots = [
            n
            for n, argument in enumerate(positional)
            if isinstance(argument.type, torch.TensorType) and not argument.has_default_value()
        ]
        self.writes: list[int | str] = [
            argument.name if argument.kwarg_only else n
            for n, argument in enumerate(schema)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        twin = twins.functional(op) if self.writes == [0] and op.namespace == "aten" else None
        self.twin_handlers = [] if twin is None else registry.handlers.setdefault(twin.name(), [])

    @cached_property
    def ways(self) -> list[generic.Way]:
        return generic.ways_for(self.op)

    def complete(self, args: Any) -> Any:
        """The dispatcher drops trailing arguments that equal their defaults."""
        return (*args, *self.defaults[len(args) :])

    def numbers_as_tensors(self, args: Any) -> Any:
        """In `x * 2`, the 2 reaches a Python kernel as a number, but other kernels want a tensor."""
        values = list(args)
        tensors = [args[n] for n in self.tensor_slots if isinstance(args[n], Tensor)]
        for n in self.tensor_slots:
            if type(args[n]) in _WIDEST:
                with native.without_transforms():
                    values[n] = torch.scalar_tensor(args[n], dtype=_WIDEST[type(args[n])])
                    if tensors and not (self.writes and tensors[0].ndim):
                        values[n] = values[n].to(dispatcher.promoted(tensors[0].dtype, args[n]))
        return values


def _any_mapped(values: Any, number: int) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if native.level_of(value) == number:
                return True
        elif type(value) is list and _any_mapped(value, number):
            return True
    return False


def _shared_target(signature: _Signature, args: Any, kwargs: Any, number: int) -> list[Tensor]:
    """The first shared tensor that the operator writes, as a list of at most one."""
    for slot in signature.writes:
        value = kwargs.get(slot) if isinstance(slot, str) else signature.complete(args)[slot]
        for tensor in value if type(value) is list else (value,):
            if tensor is None:
                continue
            if native.level_of(tensor) != number:
                return [tensor]
            if torch.is_inference_mode_enabled() and (level := levels.find(number)):
                level.written |= {native.storage_id(tensor)}
    return []
