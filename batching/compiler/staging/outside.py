"""Notes each read of an object from outside, and puts Numbers in the place of its floats."""

import enum
import functools
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from batching.compiler import reads
from batching.compiler.ir.graph import Buffer, Space, Unsupported
from batching.compiler.ir.values import DOUBLE, INT, Value, constant, make
from batching.compiler.reads import Reads, Step
from batching.core import objects
from batching.core.internals import callers
from batching.python import calls, classes, plain
from batching.python.values import TENSORS, Number

_MOST_STEPS = 20_000
_MUTABLE_CLASS = 1 << 9
_IMMUTABLE_CLASS = 1 << 8
_CONTAINERS = tuple, list, dict, set, frozenset, deque


def _is_written_in_python(kind: type) -> bool:
    return kind.__flags__ & (_MUTABLE_CLASS | _IMMUTABLE_CLASS) == _MUTABLE_CLASS


def _has_model(function: types.FunctionType) -> bool:
    """A model knows its function by identity, and reads nothing of it."""
    return function in calls.MODELS or function in callers.operators()


class Outside:
    """The floats at the `pinned` paths are constants, and the ints at the `moving` ones are not."""

    def __init__(
        self,
        machine: Any,
        call: object,
        leaves: dict[int, int],
        pinned: set[Hashable],
        moving: set[Hashable],
    ) -> None:
        self.machine = machine
        # By id, the places of the mapped tensors among the leaves of the batch.
        self.leaves = leaves
        self.pinned, self.moving = pinned, moving
        self.reads = Reads()
        self.values: list[Any] = [call]
        self.paths: list[Hashable] = [()]
        # By id, the number of each object that can change.
        self.numbers: dict[int, int] = {}
        # What the function gets: by the id of such an object, and by each step that has been taken.
        self.stand_ins: dict[tuple[int, bool], Any] = {}
        self.taken: dict[Hashable, Any] = {}
        self.tables = {float: Buffer(Space.SHARED, DOUBLE, 0), int: Buffer(Space.SHARED, INT, 0)}
        # The number of each value that the kernel reads from those.
        self.arguments: dict[Value, int] = {}

    def _add(self, parent: int, read: Any, key: Any, view: Callable[[Any], Any], value: Any) -> int:
        if len(self.values) > _MOST_STEPS:
            raise Unsupported("the function reads too many objects from outside")
        self.reads.steps.append(Step(parent, read, key, view, view(value)))
        if view is id:
            self.reads.kept.append(value)
        self.values.append(value)
        self.paths.append((self.paths[parent], read, id(key) if read is reads.given else key))
        return len(self.values) - 1

    def take(self, parent: int, read: Any, key: Any, is_fixed: bool = False) -> Any:
        """Take a step. The function is to get the result: if `is_fixed`, the value itself."""
        name = parent, read, id(key) if read is reads.given else key, is_fixed
        if name not in self.taken:
            value = read(self.values[parent], key)
            self.taken[name] = self._adopt(
                value, functools.partial(self._add, parent, read, key), is_fixed
            )
        return self.taken[name]

    def number_of(self, value: object) -> int:
        """That of an object which is known by its identity, if no step has led to it."""
        if id(value) not in self.numbers:
            self.take(0, reads.given, value, True)
        return self.numbers[id(value)]

    def fix(self, value: object) -> None:
        """It is used as it is, and not by way of a copy that holds Numbers."""
        if self.values[number := self.number_of(value)] is value:
            self.take(number, reads.itself, None, True)

    def _adopt(self, value: Any, add: Callable[..., int], is_fixed: bool) -> Any:
        kind = type(value)
        if isinstance(value, reads.ATOMS) and not kind.__dictoffset__:
            return self._atom(value, add, is_fixed)
        if kind is tuple:
            return self._items(add(type, value), is_fixed)
        if (number := self.numbers.get(id(value))) is not None:
            self.reads.same.append((add(type, value), number))
        else:
            number = self.numbers[id(value)] = add(self._view(value), value)
            self.reads.distinct.append(number)
            self._note(value, number)
        if (key := (id(value), is_fixed)) not in self.stand_ins:
            self.stand_ins[key] = value  # for a container that holds itself
            self.stand_ins[key] = found = self._opened(value, number, is_fixed)
            self.numbers.setdefault(id(found), number)
        return self.stand_ins[key]

    def _atom(self, value: Any, add: Callable[..., int], is_fixed: bool) -> Any:
        kind, number = type(value), add(reads.of_atom, value)
        if is_fixed or self.paths[number] in self.pinned:
            return value
        if kind is not float and not (reads.of_int(value) and self.paths[number] in self.moving):
            return value
        view, numbers = (
            (type, self.reads.floats) if kind is float else (reads.of_int, self.reads.ints)
        )
        self.reads.steps[-1] = self.reads.steps[-1]._replace(view=view, expected=view(value))  # type: ignore[operator]
        table = self.tables[kind]
        data = make("read", constant(table.size, INT), type=table.type, detail=table)
        table.size += 1
        numbers.append(number)
        self.arguments[data] = number
        return Number(kind, data, self.machine)

    def pin(self, argument: Value) -> Any:
        """The value of a number from outside. The kernel will be for that value alone."""
        value, steps = self.values[number := self.arguments[argument]], self.reads.steps
        self.pinned.add(self.paths[number])
        steps[number - 1] = steps[number - 1]._replace(
            view=reads.of_atom, expected=reads.of_atom(value)
        )
        return value

    def _view(self, value: Any) -> Callable[[Any], Any]:
        kind = type(value)
        if issubclass(kind, Tensor):
            return type if id(value) in self.leaves else reads.of_tensor
        if kind is types.FunctionType and _has_model(value):
            return id
        if kind is types.FunctionType:
            self.reads.kept += value.__code__, value.__globals__
            return reads.of_function
        if reads.of_array(value) is not objects.MISSING:
            return reads.of_array
        if issubclass(kind, (type, types.ModuleType, enum.Enum)):
            return id
        is_open = classes.native_base(kind) in (object, types.SimpleNamespace, functools.partial)
        is_open |= kind in (
            types.CellType,
            types.MethodType,
            torch.Generator,
            types.MappingProxyType,
        )
        is_open |= kind in classes.NATIVE and self._owner_of(value) is not None
        return type if (is_open and kind is not object) or issubclass(kind, _CONTAINERS) else id

    def _owner_of(self, method: Any) -> Any:
        owner = getattr(method, "__self__", None)
        return None if isinstance(owner, (types.ModuleType, type)) else owner

    def _note(self, value: Any, number: int) -> None:
        if id(value) in self.leaves:
            self.reads.mapped.append((number, self.leaves[id(value)]))
        self.note_class(type(value))
        if isinstance(value, type):
            self.note_class(value)

    def note_class(self, kind: type) -> None:
        for base in () if kind in TENSORS else filter(_is_written_in_python, kind.__mro__):
            if (name := (reads.methods_of, id(base))) not in self.taken:
                self.taken[name] = self._add(0, reads.given, base, reads.methods_of, base)

    def _opened(self, value: Any, number: int, is_fixed: bool) -> Any:
        """Read what native code may look at. The result is a copy, if that has to hold Numbers."""
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            return self._items(number, is_fixed)
        if kind is types.FunctionType and not _has_model(value):
            return self._function(value, number, is_fixed)
        if kind in (types.MethodType, functools.partial):
            names = (
                ("__func__", "__self__")
                if kind is types.MethodType
                else ("func", "args", "keywords")
            )
            first, *rest = parts = [self.take(number, getattr, name, is_fixed) for name in names]
            if not objects.are_identical(parts, [getattr(value, name) for name in names]):
                return (
                    kind(*parts) if kind is types.MethodType else kind(first, *rest[0], **rest[1])
                )
        elif kind in classes.NATIVE and self._owner_of(value) is not None:
            self.take(number, getattr, "__self__", True)
            self.take(number, getattr, "__name__")
        elif kind is types.MappingProxyType:
            self.take(number, _copied, None, True)
        elif kind in plain.VIEWS:
            self.take(number, _listed, None, True)
        elif issubclass(kind, weakref.ref):
            self.take(number, _followed, None, True)
        elif kind is ContextVar:
            self.take(number, ContextVar.get, objects.MISSING, True)
        elif issubclass(kind, (functools.partial, operator.itemgetter, operator.attrgetter)):
            self.take(number, _reduced, None, True)
        elif (
            (numpy := sys.modules.get("numpy")) and kind is numpy.ndarray and value.dtype.hasobject
        ):
            raise Unsupported("the function reads an array of objects")
        return value

    def _items(self, number: int, is_fixed: bool) -> Any:
        value = self.values[number]
        kind, items = type(value), reads.entries(value, None)
        is_fixed |= kind not in (list, dict) and not (
            issubclass(kind, tuple) and not kind.__dictoffset__
        )
        is_fixed |= classes.native_base(kind) not in _CONTAINERS
        listed, keys = (
            self._add(number, reads.entries, None, len, items),
            len(items) // 2 * (kind is dict),
        )
        found = [
            self.take(listed, operator.getitem, n, is_fixed or n < keys) for n in range(len(items))
        ]
        if objects.are_identical(found, items):
            return value
        if kind is dict:
            return dict(zip(found[:keys], found[keys:]))
        return found if kind is list else tuple.__new__(kind, found)

    def _function(self, function: types.FunctionType, number: int, is_fixed: bool) -> Any:
        if function.__closure__:
            self.take(number, getattr, "__closure__")
        if not (function.__defaults__ or function.__kwdefaults__):
            return function
        defaults, keywords = (
            self.take(number, getattr, x, is_fixed) for x in ("__defaults__", "__kwdefaults__")
        )
        if defaults is function.__defaults__ and keywords is function.__kwdefaults__:
            return function
        twin = types.FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            defaults,
            function.__closure__,
        )
        twin.__kwdefaults__, twin.__qualname__, twin.__dict__ = (
            keywords,
            function.__qualname__,
            function.__dict__,
        )
        return twin

    def namespace(self, namespace: dict[str, Any], name: str) -> Any:
        """A global variable, or an attribute of a module."""
        if (key := (reads.given, id(namespace))) not in self.taken:
            self.taken[key] = self._add(0, reads.given, namespace, id, namespace)
        return self.take(self.taken[key], reads.slot, name)

    def of_tensors(self, name: str) -> None:
        """A program may add a method to `Tensor`, or replace one."""
        if (key := (reads.of_tensors, name)) not in self.taken:
            self.taken[key] = self._add(0, reads.of_tensors, name, id, reads.of_tensors(None, name))

    def attribute(self, owner: Any, name: str) -> list[tuple[Any, Any]]:
        """Each value that a read of this attribute may give, and what is to take its place."""
        kind, found = type(owner), []
        if kind is super:
            owner, kind = owner.__self__, owner.__self_class__
        if kind is types.MethodType:
            owner, kind = owner.__func__, type(owner.__func__)
        if name in ("__globals__", "__builtins__") or (
            name == "__dict__" and issubclass(kind, (type, types.ModuleType))
        ):
            raise Unsupported("the function looks into a namespace")
        if issubclass(kind, types.ModuleType):
            if name not in vars(owner) and owner.__name__ in ("batching", "torch"):
                getattr(owner, name, None)  # it may be imported at its first use
            found.append((vars(owner).get(name), self.namespace(vars(owner), name)))
        elif (number := self.numbers.get(id(owner))) is not None and not issubclass(kind, type):
            read = getattr if name == "__dict__" and kind.__dictoffset__ else reads.attribute
            found.append((read(owner, name), self.take(number, read, name, name == "__dict__")))
        for each in (owner, kind) if issubclass(kind, type) else (kind,):
            if (
                _is_written_in_python(each)
                and each not in TENSORS
                and "batching.compiler" not in each.__module__
            ):
                found += zip(
                    reads.inherited(each, name),
                    self.take(self.number_of(each), reads.inherited, name),
                )
        return found

    def whole(self, owner: Any) -> None:
        """Native code is about to read all its attributes."""
        if id(owner) in self.numbers:
            self.attribute(owner, "__dict__")
            for slot in objects.slots_of(type(owner)):
                self.take(self.numbers[id(owner)], reads.slot, slot, True)


def _copied(proxy: types.MappingProxyType[Any, Any], _: object) -> tuple[Any, ...]:
    return tuple(proxy.items())


def _listed(view: Any, _: object) -> tuple[Any, ...]:
    return tuple(view)


def _followed(reference: Any, _: object) -> Any:
    return weakref.ref.__call__(reference)


def _reduced(value: Any, _: object) -> Any:
    return value.__reduce__()[1:]
