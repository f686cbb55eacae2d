"""The functions of PyTorch. What they do with tensors is for the machine to say."""

import functools
import types
from typing import Any

import torch
from torch import Tensor
from torch.autograd.profiler import record_function

from batching.core import objects, settings
from batching.core.internals import callers, dispatcher
from batching.core.objects import MISSING
from batching.python import classes, plain
from batching.python.machine import Machine
from batching.python.syntax.program import At
from batching.python.values import ATOMS, TENSORS, Callback, Number, Span, Uncovered

_SIMPLE = {*ATOMS, *TENSORS, Number, torch.Generator}
_GRAD_MODES: tuple[Any, ...] = torch.no_grad, torch.enable_grad, torch.set_grad_enabled


def is_operand(value: Any) -> bool:
    """Whether PyTorch would run none of the user's code for it."""
    kind = type(value)
    if kind in _SIMPLE:
        return True
    if kind is slice:
        return _SIMPLE.issuperset(map(type, (value.start, value.stop, value.step)))
    if kind is list or (issubclass(kind, tuple) and kind is not Span and not kind.__dictoffset__):
        return _SIMPLE.issuperset(map(type, value)) or all(map(is_operand, value))
    return issubclass(kind, type) or (not callable(value) and classes.is_inert(value))


def _operator(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_operand(args) or (kwargs and not is_operand(tuple(kwargs.values()))):
        raise Uncovered
    return machine.call_torch(at, function, args, kwargs)


def model_of(function: Any) -> Any:
    if type(function) is types.FunctionType and callers.without_compiler_guard(function):
        return _unguarded
    return _operator if function in callers.operators() else None


def _unguarded(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return machine.call(at, callers.without_compiler_guard(function), args, kwargs)


def _label(machine: Machine, at: At, _: Any, label: Any, /, *error: Any) -> Any:
    """A range for the profiler, which groups would open and close out of order."""
    if error:
        return None
    machine.store(vars(label), "run_callbacks_on_exit", False)
    return label


def _new_label(machine: Machine, at: At, kind: Any, /, *args: Any) -> Any:
    return machine.heap.add(at(kind, *plain.settled(machine, args)))


def _nothing(machine: Machine, at: At, _: Any, owner: Any, /) -> None:
    """A check for the capture of a CUDA graph, during which no function is interpreted."""


def _as_number(kind: type | None) -> Any:
    def model(machine: Machine, at: At, _: Any, tensor: Any, /) -> Any:
        if type(tensor) not in TENSORS:
            raise Uncovered
        return machine.as_number(at, tensor, kind)

    return model


def _like(function: Any) -> Any:
    def model(machine: Machine, at: At, _: Any, tensor: Any, /) -> Any:
        if type(tensor) not in TENSORS:
            raise Uncovered
        return machine.call(at, function, (tensor,), {})

    return model


def _has_override(machine: Machine, at: At, function: Any, /, *values: Any) -> bool:
    """The answer of a plain call, in which none of our modes is open."""
    if not is_operand(values):
        raise Uncovered
    return False


def _question(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [x if type(x) in TENSORS else plain.settled(machine, x) for x in args]
    return at(function, *given, **plain.settled(machine, kwargs))


def _setting(machine: Machine, at: At, function: Any, /, *args: Any) -> Any:
    args = plain.settled(machine, args)
    if machine.settings is None and machine.heap.is_apart:
        machine.settings = settings.complete()
    result = at(function, *args)
    if machine.settings is not None:
        machine.world.settings = settings.complete()
    return result


def _new_grad_mode(machine: Machine, at: At, kind: Any, /, *args: Any) -> Any:
    """Solvers enter these at each step, where interpreting them takes a fifth of the time."""
    args = tuple(machine.value_of(x) if type(x) is Number else x for x in args)
    if not all(type(x) is bool for x in args):
        raise Uncovered
    is_set = kind is torch.set_grad_enabled
    return machine.heap.add(_setting(machine, at, kind, *args) if is_set else at(kind, *args))


def _switch_grad_mode(machine: Machine, at: At, method: Any, owner: Any, /, *error: Any) -> Any:
    if type(owner) not in _GRAD_MODES or not ATOMS.issuperset(map(type, vars(owner).values())):
        raise Uncovered
    machine.heap.change(vars(owner))
    return _setting(machine, at, lambda: method(owner, *error))


def _of_module(machine: Machine, at: At, function: Any, module: Any, name: Any) -> Any:
    found = callers.registered(objects.attributes_of(module) or {}, name, MISSING)
    return at(function, module, name) if found is MISSING else found


def _copied(machine: Machine, at: At, function: Any, tensor: Any, memo: Any, /) -> Any:
    if type(tensor) not in TENSORS or type(memo) is not dict:
        raise Uncovered
    machine.heap.change(memo)
    return machine.call_torch(at, functools.partial(function, tensor, memo), (), {})


def _grouped(machine: Machine, at: At, function: Any, /, *args: Any) -> Any:
    if not is_operand(args):
        raise Uncovered
    return machine.heap.adopt([at(function, *args)])


def _size(machine: Machine, at: At, function: Any, /, *args: Any) -> Any:
    return at(function, *plain.settled(machine, args))


def transform(
    machine: Machine, at: At, function: Any, user: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A function that opens a transform, calls its first argument, and closes it again."""
    return machine.call_checked(at, function, (Callback(machine, user), *args), kwargs)


def _checked(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return machine.call_checked(at, function, args, kwargs)


MODELS: dict[Any, Any] = {
    **dict.fromkeys(callers.QUESTIONS, _question),
    **dict.fromkeys(callers.OVERRIDE_TESTS, _has_override),
    **dict.fromkeys(settings.SETTERS, _setting),
    **dict.fromkeys(callers.TRANSFORMS, transform),
    **dict.fromkeys(callers.SELF_CONTAINED, _checked),
    **dict.fromkeys((torch.Size, torch.device, torch.finfo, torch.iinfo), _size),
    **{x: plain.pure for x in vars(torch.Size).values() if type(x) in classes.NATIVE},
    **dict.fromkeys((record_function.__enter__, record_function.__exit__), _label),
    Tensor.__deepcopy__: _copied,
    record_function: _new_label,
    **dict.fromkeys(_GRAD_MODES, _new_grad_mode),
    **{x: _switch_grad_mode for kind in _GRAD_MODES for x in (kind.__enter__, kind.__exit__)},
    **dict.fromkeys((torch.compiler.is_compiling, torch.jit.is_scripting), plain.pure),
    **dict.fromkeys(callers.CAPTURE_CHECKS, _nothing),
    callers.group_tensors: _grouped,
    Tensor.item: _as_number(None),
    Tensor.__bool__: _as_number(bool),
    Tensor.__int__: _as_number(int),
    Tensor.__float__: _as_number(float),
    Tensor.__iter__: _like(iter),
    Tensor.__hash__: _like(id),
    torch.nn.Module.__getattr__: _of_module,
}
BY_CLASS: dict[type, Any] = {
    **dict.fromkeys((dispatcher.Op, dispatcher.Packet), _operator),
    **dict.fromkeys((torch.ScriptFunction, torch.ScriptMethod), _checked),
}
