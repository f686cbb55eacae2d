"""All that some functions and values can reach, as it is now: to compare later, and to put back.

The walk follows closures, the globals that code names, attributes, items and classes. It handles
whole layers of objects at once, since a model has thousands of them and each call takes a snapshot.
"""

import contextvars
import enum
import functools
import gc
import io
import queue
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, filterfalse, repeat
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import data

from batching.core import objects
from batching.core.objects import ATOMS, MISSING, State
from batching.core.outside import code, hidden
from batching.core.outside.code import Origin

_flat = chain.from_iterable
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
_SOURCES_OF_DATA = data.Dataset, data.DataLoader


class Change(NamedTuple):
    """A part that differs, and its state then and now. For globals, those are of the named ones."""

    part: Any
    before: State
    after: State


class Snapshot:
    def __init__(self, roots: Iterable[object]) -> None:
        # By id, all the objects but the empty containers.
        self.found: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        self.hidden: list[hidden.Hidden] = []
        self.functions: list[types.FunctionType] = []
        # Iterators and queues, whose use cannot be undone, and context variables.
        self.streams: list[object] = []
        self.has_variables = False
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
        self.dict_copies: list[dict[Any, Any]] = []
        self.list_copies: list[list[Any]] = []
        self.extend(roots)

    def extend(self, roots: Iterable[object]) -> None:
        self.roots = layer = list(roots)
        while layer:
            layer = self._expand(layer) or (self._from_modules() if self._modules else [])
        self.dict_copies += map(dict.copy, self.dicts[len(self.dict_copies) :])
        self.list_copies += map(list.copy, self.lists[len(self.list_copies) :])

    def _expand(self, layer: list[Any]) -> list[Any]:
        self.size += len(layer)
        onward: list[Any] = []
        if len(layer) > 32:
            kinds = list(map(type, layer))
            holders = list(compress(layer, map(_CONTAINERS.__contains__, kinds)))
            self.empty += filterfalse(None, holders)
            others = set(kinds) - _CONTAINERS - ATOMS
            layer = [*filter(None, holders), *compress(layer, map(others.__contains__, kinds))]
        found = self.found
        for value in layer:
            if (kind := type(value)) not in ATOMS and id(value) not in found:
                found[id(value)] = value
                if kind is dict:
                    self.dicts.append(value)
                    onward += value.values()
                    if not _STRINGS.issuperset(map(type, value)):
                        onward += value
                else:
                    (_READERS.get(kind) or _reader_for(kind))(self, value, onward)
        return onward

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

    def _tensor(self, value: Tensor, onward: list[Any]) -> None:
        self.tensors.append(value)
        onward.append(value.__dict__)

    def _function(self, function: types.FunctionType, onward: list[Any]) -> None:
        named = code.mentions(function.__code__)
        onward += function.__closure__ or ()
        if named.origin not in (Origin.USER, Origin.INSTALLED):
            return
        self.functions.append(function)
        self._names.append(named.names)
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
        onward += filter(callable, (objects.attributes_of(value) or {}).values())

    def _variable(self, variable: Any, onward: list[Any]) -> None:
        self.has_variables = True
        onward.append(variable.get(None))

    # Comparing.

    def _are_flat_parts_unchanged(self) -> bool:
        dicts, copies, lists = self.dicts, self.dict_copies, self.lists
        return (
            not any(self.empty)
            and list(map(len, chain(dicts, lists)))
            == list(map(len, chain(copies, self.list_copies)))
            and all(map(is_, _flat(map(dict.values, dicts)), _flat(map(dict.values, copies))))
            and all(map(is_, _flat(chain(dicts, lists)), _flat(chain(copies, self.list_copies))))
        )

    def flat_parts(self) -> Iterator[tuple[Any, State]]:
        yield from zip(self.empty, repeat(State((), ())))
        copies = map(objects.read, chain(self.dict_copies, self.list_copies))
        yield from zip(chain(self.dicts, self.lists), copies)

    def changes(self) -> list[Change]:
        """Those of objects. The values of tensors are not kept, and `hidden` is apart."""
        found = {}
        flat = () if self._are_flat_parts_unchanged() else self.flat_parts()
        for part, before in chain(flat, self.others):
            after = objects.read(part)
            if not _is_same(before, after) and not _is_same_set(part, before):
                found[id(part)] = Change(part, before, after)
        changes = list(found.values())
        for part, before in self.named:
            namespace = part if type(part) is dict else vars(part)
            if not all(map(is_, map(namespace.get, before.keys, repeat(MISSING)), before.values)):
                values = tuple(map(namespace.get, before.keys, repeat(MISSING)))
                changes.append(Change(part, before, State(before.keys, values)))
        return changes

    def serves(self, roots: list[object]) -> bool:
        """Whether a new one of these roots would be the same. Comparing is faster than walking."""
        if self.hidden or self.streams or self.has_variables:
            return False
        return objects.are_identical(_holders(roots), _holders(self.roots)) and not self.changes()

    def moved(self) -> list[hidden.Hidden]:
        return [each for each in self.hidden if each.mark() != each.before]

    def covers(self, part: object) -> bool:
        return id(part) in self.found or any(
            x is part for x in (*self.empty, *(x for x, _ in self.named))
        )

    def restore(self) -> None:
        self.restore_objects(lambda change: False)
        for each in self.moved():
            each.put_back()

    def restore_objects(self, skips: Callable[[Change], bool]) -> None:
        for part, before, after in filterfalse(skips, self.changes()):
            if before.keys and objects.are_identical(before.keys, after.keys):
                for key, old, new in zip(before.keys, before.values, after.values):
                    if old is not new:
                        objects.put(part, key, old)
            else:
                objects.write(part, before)

    def slots_holding(self, test: Callable[[Any], bool]) -> Iterator[tuple[Any, Any, Any]]:
        """The parts, keys and values of the slots whose value passes a test."""
        for part, (keys, values) in chain(self.flat_parts(), self.others, self.named):
            for n in (
                () if isinstance(part, deque) else compress(range(len(values)), map(test, values))
            ):
                yield part, keys[n] if keys else n, values[n]

    def accept(self, part: Any, key: Any, value: object) -> None:
        """Take a new value in one slot for the old one."""
        for parts, copies in (self.dicts, self.dict_copies), (self.lists, self.list_copies):
            for copy in compress(copies, map(is_, parts, repeat(part))):
                objects.put(copy, key, value)
        for table in self.others, self.named:
            for n, (other, (keys, values)) in enumerate(table):
                if other is part and (key in keys or not keys):
                    place = keys.index(key) if keys else key
                    table[n] = part, State(keys, (*values[:place], value, *values[place + 1 :]))


def _holders(values: list[object]) -> list[object]:
    return [x for x in values if type(x) not in ATOMS]


def _is_same(one: State, other: State) -> bool:
    return objects.are_identical(one.keys, other.keys) and objects.are_identical(
        one.values, other.values
    )


def _is_same_set(part: object, before: State) -> bool:
    return isinstance(part, set) and set(map(id, set.__iter__(part))) == set(map(id, before.keys))


def _nothing(snapshot: Snapshot, value: object, onward: list[Any]) -> None:
    pass


Reader = Callable[[Snapshot, Any, list[Any]], object]

_STRINGS = {str}
_READERS: dict[type, Reader] = {
    **dict.fromkeys((set, OrderedDict, deque, types.CellType), Snapshot._part),
    **dict.fromkeys((Tensor, torch.nn.Parameter), Snapshot._tensor),
    **dict.fromkeys(_WRAPPERS, Snapshot._wrapper),
    **dict.fromkeys((types.BuiltinFunctionType, types.MethodWrapperType), Snapshot._method),
    **dict.fromkeys((types.GetSetDescriptorType, types.MemberDescriptorType), _nothing),
    list: Snapshot._list,
    type: Snapshot._class,
    types.FunctionType: Snapshot._function,
    types.ModuleType: Snapshot._module,
    contextvars.ContextVar: Snapshot._variable,
    weakref.ref: lambda snapshot, reference, onward: onward.append(reference()),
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


def _choose_reader(kind: Any, origin: Origin) -> Reader:
    package = str(kind.__module__).partition(".")[0]
    if origin is Origin.OURS:
        return vars(kind).get("walked_as", Snapshot._ours)
    if issubclass(kind, type):
        return Snapshot._class
    if issubclass(kind, Tensor):
        return Snapshot._tensor
    if issubclass(kind, threading.local):
        return lambda snapshot, value, onward: onward.append(value.__dict__)
    if (read := hidden.reader_for(kind)) is not None:
        return lambda snapshot, value, onward: snapshot.hidden.extend(filter(None, [read(value)]))
    is_opaque = issubclass(kind, (types.ModuleType, io.IOBase, enum.Enum, *_SOURCES_OF_DATA))
    if is_opaque or package in ("tqdm", "_pytest", "IPython", "ipykernel"):
        return _nothing
    is_native = type(getattr(kind, "__next__", None)) is types.WrapperDescriptorType
    if is_native or issubclass(kind, (queue.Queue, queue.SimpleQueue)):
        return lambda snapshot, value, onward: snapshot.streams.append(value)
    if origin is Origin.STANDARD and package not in _DATA:
        return _nothing
    if issubclass(kind, _WRAPPERS):
        return Snapshot._wrapper
    if str(kind.__module__).startswith(("torch._", "torch.library")) and not issubclass(
        kind, torch.nn.Module
    ):
        return Snapshot._ours  # operators and the like
    if issubclass(kind, objects.CONTAINERS) or objects.slots_of(kind):
        return Snapshot._holder
    return Snapshot._instance


def is_quiet(function: Any) -> bool:
    """A quick test, for the simplest cases, of whether a call can change nothing but tensors."""
    if type(function) is not types.FunctionType:
        return id(function) in _quiet or _is_operator(function)
    named = code.mentions(function.__code__)
    if named.stores or named.imports or function.__defaults__ or function.__kwdefaults__:
        return False
    values = map(function.__globals__.get, named.globals)
    if function.__closure__:
        values = chain(values, gc.get_referents(*function.__closure__))  # type: ignore[assignment]
    for value in values:
        if (
            id(value) not in _quiet
            and (kind := type(value)) not in ATOMS
            and not ((kind in objects.TENSORS and not value.__dict__) or _is_operator(value))
        ):
            return False
    return True


_quiet = set(map(id, (torch, torch.nn.functional, torch.linalg, sys.modules["math"])))


def _is_operator(value: Any) -> bool:
    return (
        type(value) is types.BuiltinFunctionType and getattr(torch, value.__name__, None) is value
    )
