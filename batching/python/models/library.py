"""Functions of the standard library and of NumPy. Those written in Python need no model."""

import bisect
import builtins
import cmath
import contextvars
import copy
import functools
import gc
import heapq
import inspect
import logging
import re
import sys
import time
import types
import warnings
import weakref
from collections import OrderedDict
from functools import partial
from typing import Any

import torch

from batching.core import objects
from batching.python import plain
from batching.python.heap import reachable
from batching.python.machine import Machine, sinks
from batching.python.syntax.program import At
from batching.python.values import TENSORS, Number, Uncovered

_ARRAY_READERS = [
    "__getitem__",
    "__len__",
    "item",
    "tolist",
    "sum",
    "mean",
    "min",
    "max",
    "dot",
    "astype",
    "copy",
    "reshape",
]
_ARRAY_MAKERS = [
    "array",
    "asarray",
    "arange",
    "linspace",
    "zeros",
    "ones",
    "full",
    "eye",
    "prod",
    "sum",
    "mean",
    "std",
    "min",
    "max",
    "argmin",
    "argmax",
    "cumsum",
    "dot",
    "sort",
    "float32",
    "float64",
]
_CACHED = type(functools.lru_cache(len))


def _writes_out(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Printing, logging and warning, which the function cannot read back."""
    if not objects.are_identical(sinks(), machine.sinks) or kwargs.get("file") not in (
        None,
        *sinks(),
    ):
        raise Uncovered
    first = int(
        type(function) is types.FunctionType or (bool(args) and isinstance(args[0], Warning))
    )
    if (
        first
        and isinstance(args[0], logging.Logger)
        and not args[0].isEnabledFor(logging.getLevelName(function.__name__.upper()))
    ):
        return None
    options = {key: x if key == "file" else plain.settled(machine, x) for key, x in kwargs.items()}
    shown = [x if type(x) in TENSORS else plain.settled(machine, x) for x in args[first:]]
    shown = [
        machine.call_torch(at, str, (x,), {}) if type(x) in TENSORS and not first else x
        for x in shown
    ]
    return at(function, *args[:first], *shown, **options)


def _reads_only(machine: Machine, at: At, function: Any, /, *args: Any) -> Any:
    return at(function, *args)


def enters(machine: Machine, at: At, method: Any, owner: Any, /, *args: Any) -> Any:
    if not machine.heap.is_apart:
        raise Uncovered
    result = at(method, owner, *args)
    machine.scopes.append(owner)
    return result


def leaves(machine: Machine, at: At, method: Any, owner: Any, /, *args: Any) -> Any:
    if not machine.scopes or machine.scopes[-1] is not owner:
        raise Uncovered
    result = at(method, owner, *args)
    machine.scopes.pop()
    return result


def _follow(machine: Machine, at: At, _: Any, reference: Any, /) -> Any:
    """Other groups, and the heap itself, keep alive what the function has made.

    What a variable of an open call leads to would be alive in a plain call too.
    """
    if id(target := weakref.ref.__call__(reference)) in machine.heap.made:
        held = [x for call in machine.stack for x in call.group.registers]
        is_held = any(x is target for x in held)
        if not is_held and id(target) not in reachable(held, machine.outside()[0]):
            machine.decline("a weak reference leads to an object that the function has made")
    return target


def _watches_lifetime(machine: Machine, at: At, function: Any, /, *args: Any) -> None:
    machine.decline(f"{function.__name__} would show how long objects live")


def _copy(machine: Machine, at: At, function: Any, value: Any, /, *memo: Any) -> Any:
    if type(value) is Number or type(value) in (bool, int, float, str, type(None)):
        return value
    if function is not copy.deepcopy or memo:
        raise Uncovered
    found = reachable([value], ()).values()
    numbers = {id(x): x for x in found if type(x) is Number}
    if {Number, tuple, list, dict, OrderedDict}.issuperset(map(type, found)):
        copier = partial(_deep_copy, value, numbers)
        return machine.heap.adopt([machine.call_torch(at, copier, (), {})])
    if numbers:
        raise Uncovered
    return machine.call_checked(at, function, (value,), {})


def _deep_copy(value: Any, numbers: dict[int, Any]) -> Any:
    return copy.deepcopy(value, dict(numbers))


@functools.cache
def _in_python(module: types.ModuleType) -> dict[str, Any]:
    """The module as it is where its part in C cannot be imported, which does the same (PEP 399)."""

    def refuse(name: str, *args: object) -> None:
        raise ImportError(name)

    namespace = {
        "__name__": module.__name__,
        "__builtins__": {**vars(builtins), "__import__": refuse},
    }
    exec(compile(inspect.getsource(module), inspect.getfile(module), "exec"), namespace)
    return namespace


def _twin(module: types.ModuleType) -> Any:
    def model(
        machine: Machine, at: At, function: Any, items: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if type(items) is not list and (module is heapq or type(items) is not tuple):
            raise Uncovered
        return machine.call(at, _in_python(module)[function.__name__], (items, *args), kwargs)

    return model


def _natives(module: types.ModuleType) -> list[Any]:
    named = (x for name, x in vars(module).items() if not name.startswith("_"))
    return [x for x in named if type(x) is types.BuiltinFunctionType]


_LOGGERS = [getattr(logging.Logger, x) for x in ("debug", "info", "warning", "error", "critical")]
_PATTERNS = re.compile, re.match, re.fullmatch, re.search, re.split, re.findall, re.escape

MODELS: dict[Any, Any] = {
    **dict.fromkeys((*_natives(cmath), *_PATTERNS), plain.pure),
    **dict.fromkeys((time.time, time.perf_counter, time.monotonic), plain.pure),
    **dict.fromkeys((print, warnings.warn, *_LOGGERS), _writes_out),
    **dict.fromkeys((copy.copy, copy.deepcopy), _copy),
    **dict.fromkeys(_natives(heapq), _twin(heapq)),
    **dict.fromkeys(_natives(bisect), _twin(bisect)),
    **dict.fromkeys((contextvars.ContextVar.get, weakref.ref), _reads_only),
    weakref.ref.__call__: _follow,
    **dict.fromkeys((weakref.proxy, gc.collect, sys.getrefcount), _watches_lifetime),
    contextvars.ContextVar.set: enters,
    torch.inference_mode.__enter__: enters,
    torch.inference_mode.__exit__: leaves,
    contextvars.ContextVar.reset: leaves,
}

# Each call of one of these has an effect, or an answer, of its own.
UNREPEATABLE = {
    *(print, warnings.warn, *_LOGGERS, time.time, time.perf_counter, time.monotonic),
    *(weakref.ref.__call__, contextvars.ContextVar.set, contextvars.ContextVar.reset),
}


def _of_numpy(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An array never changes while groups are apart, since no model changes one."""
    most = getattr(function, "nin", 2)
    if not kwargs.keys() <= {"dtype", "axis"} or (
        len(args) > most and function.__name__ != "linspace"
    ):
        raise Uncovered
    return plain.pure(machine, at, function, *args, **kwargs)


@functools.cache
def _numpy_functions(numpy: Any) -> set[Any]:
    methods = {
        getattr(x, name, None) for x in (numpy.ndarray, numpy.generic) for name in _ARRAY_READERS
    }
    return methods | {getattr(numpy, name) for name in _ARRAY_MAKERS}


def model_of(function: Any) -> Any:
    numpy = sys.modules.get("numpy")
    return _of_numpy if numpy and function in _numpy_functions(numpy) else None


def _dispatched(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if model_of(function) is None:
        raise Uncovered
    return _of_numpy(machine, at, function, *args, **kwargs)


def _cached(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What a cache holds serves every example in the loop too, if no example went into it."""
    inner = function.__wrapped__
    is_local = type(inner) is not types.FunctionType or inner.__code__.co_flags & inspect.CO_NESTED
    if is_local and id(function) not in machine.outside()[0]:
        raise Uncovered
    args, kwargs = plain.as_key(machine, args), plain.settled(machine, kwargs)
    if not TENSORS.isdisjoint(map(type, args)):
        raise Uncovered
    return machine.call_checked(at, function, args, kwargs)


def model_of_instance(kind: type) -> Any:
    if kind is _CACHED:
        return _cached
    if (numpy := sys.modules.get("numpy")) is None:
        return None
    return _of_numpy if kind is numpy.ufunc else _dispatched if kind is type(numpy.sum) else None
