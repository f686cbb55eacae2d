"""What a call does: it is interpreted, or answered with Numbers, or made natively."""

import contextvars
import dataclasses
import functools
import inspect
import re
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from batching.core.annotations import AnyFunction
from batching.core.internals import callers, patches
from batching.rejoin.groups.effects import PURE_NAMES
from batching.rejoin.interpreter import direct, natives, prelude
from batching.rejoin.interpreter.iteration import Frame, Generator
from batching.rejoin.interpreter.natives import Origin, origin_of
from batching.rejoin.interpreter.objects import ATOMS, CONTAINERS
from batching.rejoin.numbers import readings
from batching.rejoin.numbers.number import concrete, holds_number
from batching.rejoin.syntax.program import GLOBALS, At, Program
from batching.rejoin.syntax.statements import program_of

if TYPE_CHECKING:
    from batching.rejoin.interpreter.machine import Machine

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Built-in functions that need more than a native call. Each may return NotImplemented.
SUBSTITUTES: dict[object, Any] = {}

_MODULE_CALL = torch.nn.Module.__call__
_SETTERS = {torch.manual_seed, torch.seed, torch.set_rng_state, torch.set_default_dtype}
_READS = {"get", "keys", "values", "items", "copy", "index", "count", "__getitem__", "__len__"}
_STORES = {"append", "appendleft", "insert", "pop", "popleft", "clear", "reverse"}
_DRAINS = {"extend", "update", "join"}
_KEYED = {"get", "add", "discard", "remove", "pop", "setdefault"}
# The methods of these change nothing that a branch could leave behind.
_CONSTANT = (tuple, frozenset, re.Pattern, re.Match, contextvars.ContextVar, type)
# Modules whose functions put a Number into a container, and never look at it.
_CARRIERS = ("copy", "dataclasses", "collections", "batching.rejoin.interpreter.operations")
_TAKE_NUMBERS = ("builtins", "_operator", "_heapq", "_bisect")
_CACHED = type(functools.lru_cache(len))
_binders: weakref.WeakKeyDictionary[Program, types.CodeType] = weakref.WeakKeyDictionary()


def call(machine: "Machine", at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result, or the Frame that will give it."""
    kind = type(function)
    if kind is types.BuiltinFunctionType or kind is type:
        if isinstance(owner := getattr(function, "__self__", None), Tensor):
            return _tensor_method(machine, at, function, args, kwargs)
        if (substitute := SUBSTITUTES.get(function)) is not None:
            if (result := substitute(machine, at, *args, **kwargs)) is not NotImplemented:
                return result
        elif kind is not type and (function.__module__ or "").partition(".")[0] == "torch":
            if function.__name__ in PURE_NAMES:
                result = direct.call(machine, at, function, args, kwargs)
                if result is not None:
                    return result
            return _torch_function(machine, at, function, args, kwargs)
        if patches.is_apply(function):
            return _custom_function(machine, at, function, args, kwargs)
        if kind is not type:
            return _builtin(machine, at, function, owner, args, kwargs)
    if kind is types.FunctionType:
        return _function(machine, at, function, args, kwargs)
    if kind is types.MethodType:
        if patches.is_apply(function):
            return _custom_function(machine, at, function, args, kwargs)
        if function.__func__ is Tensor.norm:
            return _tensor_method(machine, at, function, args, kwargs)
        return call(machine, at, function.__func__, (function.__self__, *args), kwargs)
    if kind is functools.partial:
        merged = {**function.keywords, **kwargs}
        return call(machine, at, function.func, (*function.args, *args), merged)
    if kind is types.MethodDescriptorType and args and isinstance(args[0], function.__objclass__):
        return call(machine, at, function.__get__(args[0]), args[1:], kwargs)
    if type(method := inspect.getattr_static(kind, "__call__", None)) is types.FunctionType:
        return _function(machine, at, method, (function, *args), kwargs)
    if isinstance(function, type):
        return _construct(machine, at, function, args, kwargs)
    return _builtin(machine, at, function, getattr(function, "__self__", None), args, kwargs)


def _custom_function(machine: "Machine", at: At, apply: Any, args: Args, kwargs: Kwargs) -> Any:
    """It runs the user's code, whose `ctx` keeps values for after the run."""
    args, kwargs = concrete(args), concrete(kwargs)
    _check_iterators(machine, at, args)
    return natives.call(machine, at, apply, args, kwargs, False)


def _tensor_method(machine: "Machine", at: At, method: Any, args: Args, kwargs: Kwargs) -> Any:
    if method.__name__ in PURE_NAMES:
        unbound = getattr(Tensor, method.__name__)
        result = direct.call(machine, at, unbound, (method.__self__, *args), kwargs)
        if result is not None:
            return result
    elif method.__name__ in ("item", "tolist") and not (args or kwargs):
        reader: Any = readings.read if method.__name__ == "item" else readings.read_list
        if (result := reader(machine, method.__self__)) is not None:
            machine.has_numbers = True
            return machine.heap.add_all(result)
    return _torch_function(machine, at, method, args, kwargs)


def _torch_function(
    machine: "Machine", at: At, function: AnyFunction, args: Args, kwargs: Kwargs
) -> Any:
    drawn = machine.level.draws
    count = drawn and drawn.count
    try:
        return machine.heap.adopt([at(function, *args, **kwargs)])
    except BaseException as error:
        if count != (drawn and drawn.count):
            machine.passing = machine.level.run.signal
        is_ours = isinstance(error, TypeError) and machine.level.run.signal is None
        if not (is_ours and holds_number((args, kwargs))):
            raise
    return machine.heap.adopt([at(function, *concrete(args), **concrete(kwargs))])


def _builtin(
    machine: "Machine", at: At, function: AnyFunction, owner: object, args: Args, kwargs: Kwargs
) -> Any:
    name, is_container = getattr(function, "__name__", ""), isinstance(owner, CONTAINERS)
    if args and name in _DRAINS and hasattr(type(args[0]), "__next__"):
        return call(machine, at, prelude.drained, (function, *args), kwargs)
    if args and name in _KEYED and isinstance(owner, (dict, set)):
        args = (at(machine.as_key, args[0]), *args[1:])
    if is_container and name in _READS:
        return machine.heap.adopt([at(function, *args, **kwargs)])
    if is_container and name in _STORES:
        machine.heap.change(owner, args)
        return at(function, *args, **kwargs)
    if is_container and name == "sort":
        return call(machine, at, prelude.sort, (owner, *args), kwargs)
    is_known = is_container or type(owner) in ATOMS or isinstance(owner, _CONSTANT)
    is_known = is_known or name in _READS or name in ("__setattr__", "__init__")
    if not is_known and machine.rows is not machine.all and not _is_array_reader(owner, name):
        cause = f"a branch calls {name} of a {type(owner).__name__}, which may change it"
        at(machine.give_up, cause, "Move that call out of the branch.")
    if not (is_container or getattr(function, "__module__", None) in _TAKE_NUMBERS) and (
        name not in ("__setattr__", "__init__")
    ):
        args, kwargs = concrete(args), concrete(kwargs)
        if isinstance(function, (torch.ScriptFunction, torch.ScriptMethod)):
            return natives.call_script(machine, at, function, args, kwargs)
    _check_iterators(machine, at, args)
    is_plain = not any(
        hasattr(type(x), "__next__") or is_users(x) for x in (*args, *kwargs.values())
    )
    is_repeatable = is_known and is_plain and type(function) is not _CACHED
    return natives.call(machine, at, function, args, kwargs, is_repeatable)


def _is_array_reader(owner: object, name: str) -> bool:
    in_place = ("fill", "sort", "put", "resize", "partition", "setfield", "__setitem__")
    return type(owner).__module__ == "numpy" and name not in in_place


def _check_iterators(machine: "Machine", at: At, args: Args) -> None:
    for x in args:
        if (
            hasattr(type(x), "__next__")
            and type(x) is not Generator
            and machine.streams.is_shared(x)
        ):
            cause = "native code gets an iterator that the examples read at different paces"
            at(machine.give_up, cause, "Make a list of it first.")


def _construct(machine: "Machine", at: At, kind: Any, args: Args, kwargs: Kwargs) -> Any:
    start = inspect.getattr_static(kind, "__init__")
    if (
        kind.__new__ is object.__new__
        and is_users(start)
        and _wants(machine, start, args)
        and isinstance(program_of(start.__code__, start.__globals__), Program)
    ):
        return call(machine, at, prelude.construct, (kind, *args), kwargs)
    is_record = dataclasses.is_dataclass(kind) or kind is types.SimpleNamespace
    is_builtin = kind.__module__ in ("builtins", "collections", "itertools")
    is_from_torch = kind.__module__.partition(".")[0] == "torch"
    if not (is_record or is_from_torch or issubclass(kind, (tuple, *CONTAINERS))):
        args, kwargs = concrete(args), concrete(kwargs)
    _check_iterators(machine, at, args)
    is_repeatable = (is_builtin or is_from_torch) and not any(hasattr(x, "__next__") for x in args)
    return natives.call(machine, at, kind, args, kwargs, is_repeatable)


def is_users(value: object) -> bool:
    code = getattr(value, "__code__", None) if callable(value) else None
    return type(code) is types.CodeType and origin_of(code.co_filename) is Origin.USER


def _wants(machine: "Machine", function: types.FunctionType, args: Args) -> bool:
    """Whether a function is to be interpreted, if it can be."""
    code, branching = function.__code__, machine.lessons.branching
    origin, is_generator = origin_of(code.co_filename), bool(code.co_flags & inspect.CO_GENERATOR)
    if origin is Origin.USER:
        return machine.is_careful or is_generator or not machine.stack or code in branching
    if origin is not Origin.CALLER or is_generator:
        return origin is Origin.PRELUDE
    if code in branching or not machine.is_careful:
        return code in branching
    if code in callers.CALL_CODES:
        return True
    if args and isinstance(args[0], torch.nn.Module) and function is type(args[0]).forward:
        return next(args[0].children(), None) is not None
    cells = (x.cell_contents for x in function.__closure__ or () if x != types.CellType())
    return any(is_users(x) or isinstance(x, torch.nn.Module) for x in (*args[:1], *cells))


def _function(
    machine: "Machine", at: At, function: types.FunctionType, args: Args, kwargs: Kwargs
) -> Any:
    if function is _MODULE_CALL and args and callers.only_forwards(args[0]):
        return call(machine, at, args[0].forward, args[1:], kwargs)
    code = function.__code__
    origin = origin_of(code.co_filename)
    if _wants(machine, function, args):
        program = program_of(code, function.__globals__)
        if isinstance(program, Program):
            return start(machine, at, program, function, args, kwargs)
        if machine.rows is not machine.all and not code.co_flags & inspect.CO_GENERATOR:
            cause = f"a branch calls {code.co_name}, which {program}"
            at(machine.give_up, cause, "Move that call out of the branch, or use batching.cond.")
    is_from_torch = origin in (Origin.TORCH, Origin.CALLER)
    if not (is_from_torch or function.__module__ in _CARRIERS):
        args, kwargs = concrete(args), concrete(kwargs)
    if machine.rows is not machine.all and function in _SETTERS:
        at(machine.give_up, "a branch changes a setting of PyTorch", "Move it out of the branch.")
    _check_iterators(machine, at, args)
    is_repeatable = is_from_torch and not any(map(callable, (*args[1:], *kwargs.values())))
    is_repeatable = is_repeatable and not function.__closure__ and not (args and is_users(args[0]))
    return natives.call(machine, at, function, args, kwargs, is_repeatable)


def start(
    machine: "Machine",
    at: At,
    program: Program,
    function: types.FunctionType,
    args: Args,
    kwargs: Kwargs,
) -> Frame | Generator:
    code, registers = function.__code__, program.registers.copy()
    if kwargs or not len(args) == code.co_argcount == len(program.parameters):
        args = at(_binder(program, function), *args, **kwargs)
        if code.co_flags & inspect.CO_VARKEYWORDS:
            machine.heap.add(args[-1])
    registers[GLOBALS] = function.__globals__
    for n, value in zip(program.parameters, args):
        registers[n] = value
    for n, cell in zip(program.closure, function.__closure__ or ()):
        registers[n] = cell
    frame = Frame(program, registers)
    return machine.heap.add(Generator(machine, frame)) if program.is_generator else frame


def _binder(program: Program, function: types.FunctionType) -> types.FunctionType:
    """A function with the same signature, which returns its parameters."""
    code = function.__code__
    if program not in _binders:
        names = code.co_varnames[: len(program.parameters)]
        named = code.co_argcount + code.co_kwonlyargcount
        rest, parts = list(names[named:]), list(names[: code.co_argcount])
        parts[code.co_posonlyargcount : code.co_posonlyargcount] = ["/"] * bool(
            code.co_posonlyargcount
        )
        if code.co_flags & inspect.CO_VARARGS:
            parts.append(f"*{rest.pop(0)}")
        elif code.co_kwonlyargcount:
            parts.append("*")
        parts += [*names[code.co_argcount : named], *(f"**{name}" for name in rest)]
        text = f"lambda {', '.join(parts)}: ({''.join(name + ',' for name in names)})"
        _binders[program] = eval(text).__code__.replace(co_name=code.co_name)
    binder = types.FunctionType(_binders[program], {}, None, function.__defaults__)
    binder.__kwdefaults__, binder.__qualname__ = function.__kwdefaults__, function.__qualname__
    return binder
