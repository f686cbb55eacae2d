"""What a class says about its instances. Looking that up runs none of their code."""

import enum
import re
import sys
import types
from collections import deque
from typing import Any

import torch

from batching.core import objects
from batching.core.objects import MISSING

# The kinds of functions and methods that are written in C.
NATIVE = {
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.MethodWrapperType, types.ClassMethodDescriptorType),
}
# Their instances never change, and their methods run no other code.
CONSTANTS: set[type] = {
    *(re.Pattern, re.Match, torch.finfo, torch.iinfo),
    *(types.GenericAlias, types.UnionType),
}
_SEQUENCES = list, tuple, str, bytes, deque
_NUMBERS = bool, int, float, complex, type(None)
# A function that only computes with a value, or shows it, calls none of these.
_NEVER_IMPLIED = {
    f"__{name}__"
    for name in [
        "init",
        "new",
        "post_init",
        "call",
        "enter",
        "exit",
        "setattr",
        "delattr",
        "get",
        "set",
        "set_name",
        "init_subclass",
        "class_getitem",
        "getstate",
        "setstate",
        "reduce",
        "reduce_ex",
        "copy",
        "deepcopy",
        "dir",
        "annotate_func",
    ]
}
_HEAP_TYPE, _IMMUTABLE_TYPE, _SEQUENCE, _MAPPING = 1 << 9, 1 << 8, 1 << 5, 1 << 6
_MATCHES_ITSELF = 1 << 22


def lookup(kind: type, name: str, after: type | None = None) -> Any:
    """An attribute as the first class in the method resolution order stores it, or MISSING."""
    bases = kind.__mro__
    for base in bases if after is None else bases[bases.index(after) + 1 :]:
        if name in (found := base.__dict__):
            return found[name]
    return MISSING


def defines(kind: type, name: str) -> bool:
    return lookup(kind, name) is not MISSING


def in_python(kind: type, name: str) -> Any:
    """A special method, unless the class lacks it or has it in C."""
    found = lookup(kind, name)
    return None if found is MISSING or type(found) in NATIVE else found


def native_base(kind: type) -> type:
    """The first of its bases that is written in C."""
    return next(x for x in kind.__mro__ if not x.__flags__ & _HEAP_TYPE or _is_extension(x))


def _is_extension(kind: type) -> bool:
    own = vars(kind).get("__new__")
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or type(own) is types.BuiltinFunctionType


def is_inert(value: object) -> bool:
    """Whether comparing, hashing, showing or computing with it is known to change nothing."""
    kind = type(value)
    if (
        kind in CONSTANTS
        or kind in NATIVE
        or kind in (types.FunctionType, types.ModuleType, torch.Generator)
    ):
        return True
    if (numpy := sys.modules.get("numpy")) and kind.__module__.partition(".")[0] == "numpy":
        is_array = kind is numpy.ndarray or isinstance(value, numpy.generic)
        return not value.dtype.hasobject if is_array else isinstance(value, numpy.dtype)  # type: ignore[attr-defined]
    if native_base(kind) not in (object, type, int, float, str):
        return False
    written = (
        x for x in kind.__mro__ if x.__flags__ & _HEAP_TYPE and x.__module__ != enum.__name__
    )
    return not any(
        name.startswith("__")
        and name.endswith("__")
        and name not in _NEVER_IMPLIED
        and type(method) is types.FunctionType
        and method.__module__ not in (enum.__name__, "abc")
        for base in written
        for name, method in vars(base).items()
    )


def attempts(left: type, right: type, names: tuple[str, ...]) -> tuple[tuple[Any, bool], ...]:
    """The methods that a binary operator tries, in order, each with whether it is the right's.

    `names` has the method's name, that of its reflection, and for `+=` and its kin a third.
    """
    name, reflected, *in_place = names
    own, other = lookup(left, name), lookup(right, reflected)
    is_comparison = not reflected.startswith("__r")
    order = [(own, False), (other, True)] if is_comparison or left is not right else [(own, False)]
    if left is not right and left in right.__mro__:
        order = order[::-1] if is_comparison or other is not lookup(left, reflected) else order
    order[:0] = [(lookup(left, each), False) for each in in_place]
    kinds = (left, right), (right, left)
    order = [x for x in order if x[0] is not MISSING and not _rejects(x[0], *kinds[x[1]])]
    # Python joins and repeats its own sequences only once all arithmetic has declined.
    return tuple(sorted(order, key=lambda pair: _is_for_sequences(pair[0])))


def _rejects(method: Any, kind: type, other: type) -> bool:
    """Whether the method is sure to return NotImplemented, whatever the values."""
    if method in (vars(object)["__eq__"], vars(object)["__lt__"], vars(object)["__gt__"]):
        return True
    is_tensor = kind is torch.Tensor or kind is torch.nn.Parameter
    if not (is_tensor or kind in _NUMBERS) or defines(other, "__torch_function__"):
        return False
    return native_base(other) in (object, tuple, str, type(None), *objects.CONTAINERS)


def _is_for_sequences(method: Any) -> bool:
    if type(method) is not types.WrapperDescriptorType or method.__objclass__ not in _SEQUENCES:
        return False
    return method.__name__.endswith(("add__", "mul__"))


def is_subclass(kind: type, base: type) -> bool:
    return any(each is base for each in kind.__mro__)


def matches_as_sequence(kind: type) -> bool:
    return bool(kind.__flags__ & _SEQUENCE)


def matches_as_mapping(kind: type) -> bool:
    return bool(kind.__flags__ & _MAPPING)


def matches_itself(kind: type) -> bool:
    """Whether `case kind(x)` binds the subject itself, as it does for int."""
    return bool(kind.__flags__ & _MATCHES_ITSELF)


def arrange(values: Any, count: int, star: int | None) -> tuple[Any, ...]:
    """The values for `count` targets of an assignment, of which one may have a star."""
    if len(values) < count - (star is not None):
        least = count if star is None else f"at least {count - 1}"
        raise ValueError(f"not enough values to unpack (expected {least}, got {len(values)})")
    if star is None and len(values) > count:
        raise ValueError(f"too many values to unpack (expected {count})")
    if star is None:
        return tuple(values)
    end = len(values) - (count - star - 1)
    return *values[:star], list(values[star:end]), *values[end:]
