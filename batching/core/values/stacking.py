"""The items of `each` as one value, whose tensors are mapped.

A *column* is what stands at one place in each of the items. The walk goes column by column, so that
Python takes a step for each place in one item, and the steps over the items are taken in C.
"""

import enum
import functools
import numbers
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from operator import attrgetter, countOf, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.core import objects
from batching.core.internals import native
from batching.core.values import trees

Column = Sequence[Any]

# Two equal values of one of these types cannot be told apart.
ATOMS = {type(None), bool, int, str, bytes, range, torch.Size, torch.dtype, torch.device}
DICTS = dict, OrderedDict, defaultdict
_UNCHECKED_FORM = attrgetter("dtype", "requires_grad", "is_leaf")
_NAMES = attrgetter("__code__", "__name__", "__qualname__", "__module__")
# Values that cannot change, but that the interpreter has no numbers for.
_SCALAR_MODULES, _SCALARS = {"numpy", "fractions", "decimal"}, (numbers.Number, str)
_IS_WRITTEN_IN_PYTHON = 1 << 9
_IS_FROZEN_IN_C = 1 << 8


class Differ(Exception):
    """The items cannot run together. Those with equal labels may."""

    def __init__(self, labels: Iterable[Hashable], kind: type | None = None) -> None:
        """`kind` is that of values which differ, if no values of it can be stacked."""
        self.labels = list(labels)
        self.kind = kind


class Container(NamedTuple):
    """A list, set, dict or cell that stands for a column of them, and what it held at first."""

    stand_in: Any
    column: Column
    before: Any


def forms(columns: Sequence[Column], maps_numbers: bool) -> list[int]:
    """A label for each row, equal where the rows can be stacked."""
    labels = [0] * len(columns[0])
    pending = [list(range(len(labels)))]
    while pending:
        rows = pending.pop()
        try:
            stacker = Stacker(_first, _first if maps_numbers else None)
            for column in columns:
                stacker.value([column[row] for row in rows])
        except Differ as differ:
            groups: dict[Hashable, list[int]] = {}
            for row, label in zip(rows, differ.labels):
                groups.setdefault(label, []).append(row)
            pending += groups.values()
        else:
            for row in rows:
                labels[row] = rows[0]
    return labels


def _full_form(x: Tensor) -> Hashable:
    return _UNCHECKED_FORM(x), x.device, x.layout, None if x.is_nested else x.shape


def _first(column: Column) -> Any:
    return column[0]


def is_made_of_attributes(kind: Any) -> bool:
    """Whether an instance is nothing but its `__dict__`, so that a copy of that is as good."""
    if kind is types.SimpleNamespace:
        return True
    bases = kind.__mro__[:-1]
    return (
        bool(kind.__dictoffset__)
        and kind.__new__ is object.__new__
        and not (hasattr(kind, "__del__") or issubclass(kind, enum.Enum))
        and all(x.__flags__ & _IS_WRITTEN_IN_PYTHON for x in bases)
        and not any(x.__flags__ & _IS_FROZEN_IN_C or vars(x).get("__slots__") for x in bases)
    )


def blank(like: Any) -> Any:
    """An empty container or object of the same type."""
    kind: Any = type(like)
    return defaultdict(like.default_factory) if kind is defaultdict else kind.__new__(kind)


def is_tuple(kind: type) -> bool:
    is_named = issubclass(kind, tuple) and hasattr(kind, "_make") and not kind.__dictoffset__
    return kind is tuple or is_named


class Stacker:
    """`stack` makes one value of a column of tensors, and `number` of numbers that differ."""

    def __init__(
        self, stack: Callable[[Column], Any], number: Callable[[Column], Any] | None
    ) -> None:
        self.stack = stack
        self.number = number
        # By the ids of its objects, each column that has been met and what stands for it.
        self.met: dict[tuple[int, ...], tuple[Column, Any]] = {}
        self.ids: set[int] = set()
        self.empties: dict[int, Any] = {}
        self.containers: list[Container] = []
        # The objects that are the same in all the items, and so stand for themselves.
        self.shared: list[Any] = []
        # The classes and functions of the items, which may name state outside them.
        self.code: dict[Any, Any] = {}

    def value(self, column: Column, is_setting: bool = False) -> Any:
        """With `is_setting`, numbers that differ are different forms."""
        first, kind = column[0], type(column[0])
        if countOf(map(type, column), kind) != len(column):
            raise Differ(map(type, column))
        if kind in ATOMS or kind is float or kind is complex:
            return self._atom(column, is_setting)
        if kind.__module__ in _SCALAR_MODULES and isinstance(first, _SCALARS):
            _agree(list(zip(column, map(repr, column))), kind)
            return first
        is_one = len(column) > 1 and first is column[-1] and len(set(map(id, column))) == 1
        if kind in (*DICTS, list, set) and not (is_one or any(column)) and kind is not defaultdict:
            # A module has a dozen of these, for hooks.
            if id(first) not in self.empties:
                self.empties[id(first)] = self._filled(kind(), column, is_setting)
            return self.empties[id(first)]
        if is_tuple(kind) and not is_one:
            _agree(list(map(len, column)))
            return tuple.__new__(kind, [self.value(x, is_setting) for x in zip(*column)])
        if (ids := tuple(map(id, column))) in self.met:
            return self.met[ids][1]
        self._check_ties(ids, column)
        try:
            if not is_one:
                return self._object(ids, column, is_setting)
        except Differ:
            if len(column) > 1:
                raise
        self.shared.append(first)
        return self._remember(ids, column, first)

    def _atom(self, column: Column, is_setting: bool) -> Any:
        first = column[0]
        # By their text, the two zeros differ, and NaN equals NaN.
        is_doubtful = type(first) is complex or (type(first) is float and not abs(first) > 0)
        labels = list(map(repr, column) if is_doubtful else column)
        if labels.count(labels[0]) == len(labels):
            return first
        if self.number is None or is_setting or type(first) not in (bool, int, float):
            raise Differ(map(repr, column) if type(first) is float else labels)
        if type(first) is int and max(map(abs, column)) >= 2**63:
            raise Differ(labels)
        return self.number(column)

    def _check_ties(self, ids: tuple[int, ...], column: Column) -> None:
        """Two places may hold one object in some items, as tied weights do, and not in others."""
        if not self.ids.isdisjoint(ids):
            for other, _ in self.met.values():
                _agree(list(map(is_, column, other)))
        self.ids.update(ids)

    def _remember(self, ids: tuple[int, ...], column: Column, stand_in: Any) -> Any:
        self.met[ids] = column, stand_in
        return stand_in

    def _object(self, ids: tuple[int, ...], column: Column, is_setting: bool) -> Any:
        first, kind = column[0], type(column[0])
        if kind in trees.TENSOR_TYPES:
            stand_in = self._remember(ids, column, self._tensor(column))
            if any(attributes := list(map(vars, column))):
                is_real = stand_in is not first
                self._filled(vars(stand_in) if is_real else {}, attributes, True)
            return stand_in
        if kind in (*DICTS, list, set):
            _agree([getattr(x, "default_factory", None) for x in column])
            return self._filled(self._remember(ids, column, blank(first)), column, is_setting)
        if is_made_of_attributes(kind):
            stand_in = self._remember(ids, column, blank(first))
            self.code[kind] = kind
            # A module's own code hands its settings to PyTorch, which needs their values.
            is_setting = is_setting or isinstance(first, torch.nn.Module)
            self._filled(vars(stand_in), list(map(vars, column)), is_setting)
            return stand_in
        if kind is weakref.ref and all(x() is not None for x in column):
            return weakref.ref(self.value([x() for x in column], is_setting))
        if kind is types.MethodType:
            _agree([x.__func__ for x in column])
            return kind(first.__func__, self.value([x.__self__ for x in column], is_setting))
        if kind is types.FunctionType:
            return self._function(ids, column, is_setting)
        if kind is functools.partial and not any(map(vars, column)):
            parts = [(x.func, x.args, x.keywords) for x in column]
            func, args, keywords = self.value(parts, is_setting)
            return self._remember(ids, column, kind(func, *args, **keywords))
        if kind is types.CellType:
            stand_in = self._remember(ids, column, kind())
            held = self.value([objects.get(x, None) for x in column], is_setting)
            objects.put(stand_in, None, held)
            self.containers.append(Container(stand_in, column, held))
            return stand_in
        raise Differ(ids, kind)

    def _function(self, ids: tuple[int, ...], column: Column, is_setting: bool) -> Any:
        """One that was made for each item, as a scheduler makes one for its optimiser's `step`."""
        _agree([(*_NAMES(x), id(x.__globals__)) for x in column])
        first, cells = column[0], self.value([x.__closure__ for x in column], is_setting)
        if ids in self.met:  # it holds itself
            return self.met[ids][1]
        make = functools.partial(types.FunctionType, first.__code__, first.__globals__)
        self.code[first.__code__] = make(closure=cells and tuple(types.CellType() for _ in cells))
        stand_in = self._remember(ids, column, make(first.__name__, closure=cells))
        stand_in.__qualname__, stand_in.__module__ = first.__qualname__, first.__module__
        for name in "__defaults__", "__kwdefaults__":
            setattr(stand_in, name, self.value([getattr(x, name) for x in column], is_setting))
        self._filled(vars(stand_in), list(map(vars, column)), is_setting)
        return stand_in

    def _filled(self, stand_in: Any, column: Column, is_setting: bool) -> Any:
        if isinstance(stand_in, set):
            if any(column):
                _agree([tuple(x) if set(map(type, x)) <= {str} else id(x) for x in column])
                stand_in.update(column[0])
        elif any(column):
            _agree(list(map(len, column)))
            if isinstance(stand_in, list):
                stand_in += [self.value(x, is_setting) for x in _transposed(column)]
            else:
                keys, values = self._keys(column), _transposed(column, type(column[0]).values)
                stand_in.update(zip(keys, [self.value(x, is_setting) for x in values]))
        self.containers.append(Container(stand_in, column, stand_in.copy()))
        return stand_in

    def _keys(self, column: Column) -> Sequence[Any]:
        keys = list(column[0])
        if set(map(type, keys)) == {str} and list(chain.from_iterable(column)) == keys * len(
            column
        ):
            return keys
        return [self.value(x, True) for x in _transposed(column)]

    def _tensor(self, column: Column) -> Any:
        # `torch.stack` checks the rest, in a third of the time.
        _agree(list(map(_full_form if self.stack is _first else _UNCHECKED_FORM, column)))
        if column[0].layout is not torch.strided or column[0].is_nested or column[0].is_quantized:
            raise Differ(map(id, column))
        if native.depth():
            _agree(list(map(native.level_of, column)))
        if not all(map(Tensor.is_contiguous, column)):
            _agree(list(map(dense_strides, column)))
        try:
            return self.stack(column)
        except RuntimeError:
            _agree(list(map(_full_form, column)))
            raise


def _transposed(column: Column, entries: Callable[[Any], Iterable[Any]] = iter) -> list[Column]:
    """Like `zip`, for containers of one length, without an iterator alive for each."""
    flat, length = list(chain.from_iterable(map(entries, column))), len(column[0])
    return [flat[n::length] for n in range(length)]


def dense_strides(tensor: Tensor) -> tuple[int, ...] | None:
    """Those of a copy without gaps. None if the tensor is contiguous."""
    if tensor.is_contiguous():
        return None
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(like).stride()


def _agree(labels: list[Any], kind: type | None = None) -> None:
    if labels.count(labels[0]) != len(labels):
        raise Differ(labels, kind)
