"""What a call does: a model answers it, or it is interpreted, or the machine makes it natively."""

import inspect
import types
import weakref
from typing import Any

from batching.core.annotations import Args, Kwargs
from batching.core.errors import name_of
from batching.core.internals import callers
from batching.core.objects import MISSING
from batching.python import attributes, classes, iteration, operators, prelude, protocols, records
from batching.python.classes import lookup
from batching.python.machine import Machine
from batching.python.models import builtins, containers, iterators, library, tensors
from batching.python.syntax.program import GLOBALS, At, Program
from batching.python.syntax.statements import program_of
from batching.python.values import Frame, Generator, Uncovered, type_of

# `model(machine, at, function, *args, **kwargs)` does what the call would, or raises Uncovered
# before it has changed anything.
MODELS: dict[Any, Any] = {
    **containers.MODELS,
    **library.MODELS,
    **builtins.MODELS,
    **iterators.MODELS,
    **iteration.MODELS,
    **attributes.MODELS,
    **operators.MODELS,
    **tensors.MODELS,
}

_BOUND = types.BuiltinFunctionType, types.MethodWrapperType
_KEYED = {*classes.NATIVE, types.FunctionType, type}
_binders: weakref.WeakKeyDictionary[types.CodeType, types.CodeType] = weakref.WeakKeyDictionary()


def call(machine: Machine, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result, or the Frame that will give it."""
    kind = type(function)
    if kind is types.MethodType:
        return call(machine, at, function.__func__, (function.__self__, *args), kwargs)
    if kind in _BOUND and (method := unbound(function)) is not None:
        function, args, kind = method, (function.__self__, *args), type(method)
    if kind in _KEYED:
        model = MODELS.get(function) or tensors.model_of(function) or library.model_of(function)
    else:
        model = tensors.BY_CLASS.get(kind) or library.model_of_instance(kind)
    try:
        if model is not None:
            return model(machine, at, function, *args, **kwargs)
        if kind not in _KEYED or kind is type:
            return _instance(machine, at, function, args, kwargs)
    except Uncovered:
        pass
    if kind is types.FunctionType:
        return _function(machine, at, function, args, kwargs)
    why = f"it calls {getattr(function, '__qualname__', kind.__name__)}, which may change anything"
    return machine.call_unknown(at, function, args, kwargs, why)


def unbound(method: Any) -> Any:
    """The descriptor that has given a method in C. None for a function, or a method of a class."""
    owner = method.__self__
    if owner is None or type(owner) is types.ModuleType:
        return None
    for base in type(owner).__mro__:
        found = base.__dict__.get(method.__name__)
        if (
            type(found) is types.MethodDescriptorType or type(found) is types.WrapperDescriptorType
        ) and found.__get__(owner) == method:
            return found
    return None


def _instance(machine: Machine, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
    method = lookup(type_of(function), "__call__")
    if (
        method is callers.MODULE_CALL
        and callers.only_forwards(function)
        and type(forward := lookup(type(function), "forward")) is types.FunctionType
    ):
        return call(machine, at, forward, (function, *args), kwargs)
    if type(method) is types.FunctionType or method in MODELS:
        return call(machine, at, method, (function, *args), kwargs)
    if method is MISSING or type(method) in classes.NATIVE:
        raise Uncovered
    return call(machine, at, protocols.special, (method, function, *args), kwargs)


def program_for(function: types.FunctionType) -> Program | str:
    return program_of(function.__code__, function.__globals__)


def _function(
    machine: Machine, at: At, function: types.FunctionType, args: Args, kwargs: Kwargs
) -> Any:
    namespace, code = function.__globals__, function.__code__
    if namespace is vars(classes):
        return machine.heap.adopt([at(function, *args, **kwargs)])
    is_ours = namespace is vars(prelude) or namespace is vars(protocols)
    if not is_ours and machine.runs_natively(function, args, kwargs):
        return machine.call_unknown(at, function, args, kwargs, "")
    if isinstance(program := program_of(code, namespace), Program):
        return start(machine, at, program, function, args, kwargs)
    if records.only_packs(function):
        return at(function, *args, **kwargs)
    if args and (layout := records.layout_of(function, type(args[0]))) is not None:
        names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
        owner, *values = at(_binder(function), *args, **kwargs)
        given = machine.heap.add(dict(zip(names, values)))
        return call(machine, at, protocols.fill_dataclass, (owner, given, *layout), {})
    why = f"it calls {name_of(function)}, which {program}"
    return machine.call_unknown(at, function, args, kwargs, why)


def start_anything(machine: Machine, function: Any, args: Args, kwargs: Kwargs) -> Frame:
    anything: Any = protocols.anything
    program = program_for(anything)
    assert isinstance(program, Program), program
    return start(machine, _no_line, program, anything, (function, args, kwargs), {})  # type: ignore[return-value]


def _no_line() -> None:
    raise AssertionError


def start(
    machine: Machine, at: At, program: Program, function: Any, args: Args, kwargs: Kwargs
) -> Frame | Generator:
    code, registers = function.__code__, program.registers.copy()
    if kwargs or not len(args) == code.co_argcount == len(program.parameters):
        args = at(_binder(function), *args, **kwargs)
        if code.co_flags & inspect.CO_VARKEYWORDS:
            machine.heap.add(args[-1])
    registers[GLOBALS] = function.__globals__
    for n, value in zip(program.parameters, args):
        registers[n] = value
    for n, cell in zip(program.closure, function.__closure__ or ()):
        registers[n] = cell
    if not program.is_generator:
        return Frame(program, registers)
    values = tuple([registers[n] for n in program.live(0)])
    generator = Generator(machine, program, function.__globals__, values)
    generator.kind = iterators.CLASSES.get(function, types.GeneratorType)
    return machine.heap.add(generator)


def _binder(function: types.FunctionType) -> types.FunctionType:
    """A function with the same signature, which returns its parameters."""
    code = function.__code__
    if (known := _binders.get(code)) is None:
        named = code.co_argcount + code.co_kwonlyargcount
        stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        names = code.co_varnames[: named + stars.bit_count()]
        rest, parts = list(names[named:]), list(names[: code.co_argcount])
        if code.co_posonlyargcount:
            parts.insert(code.co_posonlyargcount, "/")
        if code.co_flags & inspect.CO_VARARGS:
            parts.append(f"*{rest.pop(0)}")
        elif code.co_kwonlyargcount:
            parts.append("*")
        parts += [*names[code.co_argcount : named], *(f"**{name}" for name in rest)]
        text = f"lambda {', '.join(parts)}: ({''.join(name + ',' for name in names)})"
        known = _binders[code] = eval(text).__code__.replace(co_name=code.co_name)
    binder = types.FunctionType(known, {}, None, function.__defaults__)
    binder.__kwdefaults__, binder.__qualname__ = function.__kwdefaults__, function.__qualname__
    return binder
