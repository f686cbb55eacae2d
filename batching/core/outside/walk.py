"""Finds all that some functions and values can reach, and reads the state of each object.

The walk follows closures, the globals that code names, attributes, items and classes. It handles
whole layers of objects at once, since a model has thousands of them and each call takes a snapshot.
"""

import contextvars
import enum
import functools
import gc
import queue
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Set
from itertools import compress, filterfalse, repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from batching.core import objects
from batching.core.internals import modules
from batching.core.objects import ATOMS, MISSING, State
from batching.core.outside import code, hidden
from batching.core.outside.code import Origin

_CONTAINERS = {dict, list, set, OrderedDict, deque}
# These hold other objects, and never change.
_WRAPPERS = (
    *(tuple, frozenset, types.MethodType, functools.partial, property, classmethod, staticmethod),
    *(types.MappingProxyType, slice),
)
# The modules of the standard library whose objects are data. The others are files, locks, loggers
# and the like, which the function does not read back, and which other threads use.
_DATA = {
    "builtins",
    "types",
    "collections",
    "functools",
    "argparse",
    "contextlib",
    "abc",
    "weakref",
}
_CACHED = type(functools.lru_cache(len))
_LOCKS = type(threading.Lock()), type(threading.RLock()), threading.Semaphore
_SHORT, _IMMUTABLE = 1024, 1 << 8


class Walk:
    def __init__(self, roots: Iterable[object]) -> None:
        # By id, all the objects but the empty containers.
        self.found: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        self.hidden: list[hidden.Hidden] = []
        self.functions: list[types.FunctionType] = []
        # Iterators and queues, whose use cannot be undone, and context variables.
        self.streams: list[object] = []
        self.has_variables = False
        # Whether a parameter has no shape yet. Nothing can take back the one that it gets.
        self.has_lazy = False
        # How many references have been followed.
        self.size = 0
        self.empty: list[Any] = []
        self.dicts: list[dict[Any, Any]] = []
        self.lists: list[list[Any]] = []
        # The other parts with their states, and namespaces with the values of some of their names.
        self.others: list[tuple[Any, State]] = []
        self.named: list[tuple[Any, State]] = []
        self._modules: list[tuple[dict[str, Any], set[str]]] = []
        self._names: list[frozenset[str]] = []
        # The globals that the user's own code names.
        self._globals: list[tuple[str, ...]] = []
        self._locks: list[object] = []
        self.dict_copies: list[dict[Any, Any]] = []
        self.list_copies: list[list[Any]] = []
        self.extend(roots)

    def extend(self, roots: Iterable[object]) -> None:
        self.roots = layer = list(roots)
        while layer:
            layer = self._expand(layer) or (self._from_modules() if self._modules else [])
        # A run that is abandoned between `acquire` and `release` would keep the lock.
        if self._locks and any("acquire" in names for names in self._names):
            self.streams, self._locks = self.streams + self._locks, []
        self.dict_copies += map(dict.copy, self.dicts[len(self.dict_copies) :])
        self.list_copies += map(list.copy, self.lists[len(self.list_copies) :])

    def _expand(self, layer: list[Any]) -> list[Any]:
        self.size += len(layer)
        onward: list[Any] = []
        if len(layer) > 12:
            kinds = list(map(type, layer))
            holders = list(compress(layer, map(_CONTAINERS.__contains__, kinds)))
            self.empty += filterfalse(None, holders)
            others = set(kinds).difference(_CONTAINERS, ATOMS)
            layer = [*filter(None, holders), *compress(layer, map(others.__contains__, kinds))]
        found = self.found
        for value in layer:
            if (kind := type(value)) in ATOMS or id(value) in found:
                continue
            if kind in _CONTAINERS and not value:
                self.empty.append(value)
                continue
            found[id(value)] = value
            if kind is dict:
                self.dicts.append(value)
                onward += value.values()
                if not _STRINGS.issuperset(map(type, value)):
                    onward += value
            else:
                (_READERS.get(kind) or _reader_for(kind))(self, value, onward)
        return onward

    def names_global(self, *names: str) -> bool:
        return any(name in each for each in self._globals for name in names)

    def names_attribute(self, names: Set[str]) -> bool:
        return not all(map(names.isdisjoint, self._names))

    def held_for_good(self) -> set[int]:
        """The ids of the objects that something holds in which no other can take their place."""
        defaults = {id(x.__defaults__) for x in self.functions}
        fixed: list[Any] = []
        for key, value in self.found.items():
            if (kind := type(value)) in (types.BuiltinFunctionType, types.MethodWrapperType):
                fixed += [] if value.__name__ == "append" else [value.__self__]
            elif issubclass(kind, (*_WRAPPERS, deque, set, _CACHED)) and key not in defaults:
                fixed += gc.get_referents(value)
        fixed += [x.__self__ for x in fixed if type(x) is types.BuiltinFunctionType]
        return set(map(id, fixed))

    def held_by_extensions(self) -> set[int]:
        """The ids of all that packages written in C hold. They take its class on trust."""
        kinds = set(map(type, self.found.values()))
        packages = {_package(x) for x in kinds if _reader_for(x) is Walk._extension}
        kinds = {x for x in kinds if _package(x) in packages}
        inside = Walk(x for x in self.found.values() if type(x) in kinds)
        return {*inside.found, *map(id, inside.empty)}

    def _read_names(self, part: Any, namespace: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
        values = tuple(map(namespace.get, names, repeat(MISSING)))
        self.named.append((part, State(names, values)))
        return values

    def _from_modules(self) -> list[Any]:
        """The attributes of modules that any of the code names."""
        onward: list[Any] = []
        names = frozenset().union(*self._names)
        for namespace, done in self._modules:
            if new := tuple(sorted(names.intersection(namespace) - done)):
                done.update(new)
                onward += self._read_names(namespace, namespace, new)
        return onward

    # What each kind of object holds.

    def _list(self, value: list[Any], onward: list[Any]) -> None:
        self.lists.append(value)
        onward += value

    def _part(self, part: Any, onward: list[Any]) -> None:
        self.others.append((part, state := objects.read(part)))
        onward += state.values
        if isinstance(part, (dict, set)):
            onward += state.keys

    def _cell(self, cell: types.CellType, onward: list[Any]) -> None:
        onward.append(value := (gc.get_referents(cell) or UNSET)[0])
        self.others.append((cell, State((None,), (value,))))

    def _tensor(self, value: Tensor, onward: list[Any]) -> None:
        self.tensors.append(value)
        onward.append(value.__dict__)

    def _function(self, function: types.FunctionType, onward: list[Any]) -> None:
        named = code.mentions(function.__code__)
        onward += function.__closure__ or ()
        if named.origin not in (Origin.USER, Origin.INSTALLED):
            return
        self.functions.append(function)
        self._names.append(named.attributes)
        if named.origin is Origin.USER:
            self._globals.append(named.globals)
            if not hidden.SETTING_NAMES.isdisjoint(named.attributes):
                self.hidden += hidden.settings(hidden.SETTING_NAMES & named.attributes)
        onward += function.__defaults__, function.__kwdefaults__, function.__dict__
        values = self._read_names(function.__globals__, function.__globals__, named.globals)
        if named.origin is Origin.USER:
            onward += values
            onward += map(sys.modules.get, named.imports)
        else:
            onward += (x for x in values if not callable(x) and type(x) is not types.ModuleType)

    def _method(self, method: Any, onward: list[Any]) -> None:
        onward.append(method.__self__)

    def _module(self, module: types.ModuleType, onward: list[Any]) -> None:
        if code.origin_of_module(module) in (Origin.USER, Origin.INSTALLED):
            self._modules.append((vars(module), set()))

    def _class(self, kind: type, onward: list[Any]) -> None:
        if (origin := _origin_of_class(kind)) is Origin.USER:
            self._part(kind, onward)
        elif origin is Origin.INSTALLED:
            attributes, module, names = code.variables_of(kind)
            if attributes:
                onward += self._read_names(kind, vars(kind), attributes)
            if names:
                namespace = vars(sys.modules[module])
                onward += self._read_names(namespace, namespace, names)
        else:
            return
        onward += kind.__bases__

    def _instance(self, value: object, onward: list[Any]) -> None:
        onward += type(value), objects.attributes_of(value)

    def _holder(self, value: object, onward: list[Any]) -> None:
        """An instance with slots, or of a subclass of a container."""
        self._part(value, onward)
        self._instance(value, onward)
        onward.append(getattr(value, "default_factory", None) if isinstance(value, dict) else None)

    def _wrapper(self, value: object, onward: list[Any]) -> None:
        onward += gc.get_referents(value)

    def _ours(self, value: object, onward: list[Any]) -> None:
        """Our objects keep what they learn. Only the functions in them are the user's."""
        own = objects.attributes_of(value) or {}
        onward += (x for name, x in own.items() if callable(x) and name != modules.RULE_SLOT)

    def _cache(self, function: Any, onward: list[Any]) -> None:
        self.hidden.append(hidden.of_cache(function))
        # Its own dict must not pass for a part, which would be put back without the order of use.
        is_bounded = function.cache_info().maxsize is not None
        for each in gc.get_referents(function):
            if type(each) is not dict or (is_bounded and _holds_no_links(each)):
                onward.append(each)
            else:
                onward += each.values()

    def _scripted(self, module: Any, onward: list[Any]) -> None:
        self.hidden.append(hidden.of_scripted(module))
        self.tensors += module.parameters(recurse=False)
        onward += module.children()

    def _lazy(self, value: object, onward: list[Any]) -> None:
        self.has_lazy = True

    def _dataset(self, value: object, onward: list[Any]) -> None:
        """Its data is too long to compare at each call, and is only ever read."""
        onward.append(type(value))
        if (attributes := objects.attributes_of(value)) is not None:
            self.found[id(attributes)] = attributes
            self.others.append((attributes, objects.read(attributes)))
            onward += (x for x in attributes.values() if _length(x) <= _SHORT)

    def _extension(self, value: object, onward: list[Any]) -> None:
        """An object of an installed package that is written in C."""
        onward.append(objects.attributes_of(value))
        onward += gc.get_referents(value)

    def _variable(self, variable: Any, onward: list[Any]) -> None:
        self.has_variables = True
        onward.append(variable.get(None))


def _holds_no_links(table: dict[Any, Any]) -> bool:
    return bool(table) and type(next(iter(table.values()))).__name__ != "_lru_list_elem"


def _length(value: Any) -> int:
    is_array = type(value).__name__ == "ndarray"
    return value.size if is_array else len(value) if type(value) in (*_CONTAINERS, tuple) else 0


def _nothing(walk: Walk, value: object, onward: list[Any]) -> None:
    pass


Reader = Callable[[Walk, Any, list[Any]], object]

_STRINGS, UNSET = {str}, [MISSING]
_READERS: dict[type, Reader] = {
    **dict.fromkeys((set, OrderedDict, deque), Walk._part),
    types.CellType: Walk._cell,
    **dict.fromkeys((Tensor, torch.nn.Parameter), Walk._tensor),
    **dict.fromkeys(_WRAPPERS, Walk._wrapper),
    **dict.fromkeys((types.BuiltinFunctionType, types.MethodWrapperType), Walk._method),
    **dict.fromkeys((types.GetSetDescriptorType, types.MemberDescriptorType), _nothing),
    list: Walk._list,
    _CACHED: Walk._cache,
    type: Walk._class,
    types.FunctionType: Walk._function,
    types.ModuleType: Walk._module,
    contextvars.ContextVar: Walk._variable,
    weakref.ref: lambda walk, reference, onward: onward.append(reference()),
}
# By the id of a class, so that none is kept alive.
_known: dict[int, tuple[Reader, Origin]] = {}


def _facts(kind: type) -> tuple[Reader, Origin]:
    if (found := _known.get(id(kind))) is None:
        origin = code.origin_of_class(kind)
        found = _known[id(kind)] = _choose_reader(kind, origin), origin
        weakref.finalize(kind, _known.pop, id(kind), None)
    return found


def _reader_for(kind: type) -> Reader:
    return _facts(kind)[0]


def _origin_of_class(kind: type) -> Origin:
    return _facts(kind)[1]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_compiled(kind: type) -> bool:
    file = str(getattr(sys.modules.get(kind.__module__), "__file__", ""))
    return bool(kind.__flags__ & _IMMUTABLE) or file.endswith((".so", ".pyd"))


def _choose_reader(kind: Any, origin: Origin) -> Reader:
    package = _package(kind)
    if origin is Origin.OURS:
        return vars(kind).get("walked_as", Walk._ours)
    if issubclass(kind, type):
        return Walk._class
    if issubclass(kind, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)):
        return Walk._lazy
    if issubclass(kind, torch.jit.RecursiveScriptModule):
        return Walk._scripted
    if issubclass(kind, Tensor):
        return Walk._tensor
    if issubclass(kind, threading.local):
        return lambda walk, value, onward: onward.append(value.__dict__)
    if (read := hidden.reader_for(kind)) is not None:
        return lambda walk, value, onward: walk.hidden.extend(filter(None, [read(value)]))
    if issubclass(kind, (data.Dataset, data.DataLoader)):
        return Walk._dataset
    if issubclass(kind, (types.ModuleType, enum.Enum)) or package in (
        "tqdm",
        "_pytest",
        "IPython",
        "ipykernel",
    ):
        return _nothing
    if issubclass(kind, _LOCKS):
        return lambda walk, value, onward: walk._locks.append(value)
    is_native = type(getattr(kind, "__next__", None)) is types.WrapperDescriptorType
    if is_native or issubclass(kind, (queue.Queue, queue.SimpleQueue)):
        return lambda walk, value, onward: walk.streams.append(value)
    if origin is Origin.STANDARD and package not in _DATA:
        return _nothing
    if issubclass(kind, _WRAPPERS):
        return Walk._wrapper
    if str(kind.__module__).startswith(("torch._", "torch.library")) and not issubclass(
        kind, torch.nn.Module
    ):
        return Walk._ours  # operators and the like
    if origin is Origin.INSTALLED and not issubclass(kind, objects.CONTAINERS):
        bases = (x for x in kind.__mro__[:-1] if code.origin_of_class(x) is Origin.INSTALLED)
        if any(map(_is_compiled, bases)):
            return Walk._extension
    if issubclass(kind, objects.CONTAINERS) or objects.slots_of(kind):
        return Walk._holder
    return Walk._instance
