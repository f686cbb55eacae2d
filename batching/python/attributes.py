"""Reading, setting and deleting attributes, with descriptors and the methods that take over."""

import contextvars
import functools
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from batching.core import objects
from batching.core.objects import MISSING
from batching.python import classes, plain, protocols
from batching.python.classes import lookup
from batching.python.machine import Machine
from batching.python.syntax.program import At
from batching.python.values import (
    ATOMS,
    TENSORS,
    Generator,
    Number,
    Span,
    Uncovered,
    throw,
    type_of,
)

_METHODS = {
    *(types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    types.ClassMethodDescriptorType,
}
# They are written in C, and read a field. The last is that of a named tuple.
_FIELDS = {types.MemberDescriptorType, types.GetSetDescriptorType, type(vars(Span)["start"])}
_BUILT_IN = {*ATOMS, tuple, list, dict, set, frozenset, deque, slice, *classes.NATIVE, *plain.VIEWS}
# Their `__getattribute__`, `__setattr__` and `__delattr__` are those of `object`.
_ORDINARY = (
    *(object, tuple, list, dict, set, frozenset, deque, defaultdict, OrderedDict, int, float, str),
    contextvars.ContextVar,
    *(BaseException, types.SimpleNamespace, functools.partial, property, types.MappingProxyType),
)


def _like_objects(name: str, *others: type) -> set[Any]:
    return {lookup(kind, name) for kind in (*_ORDINARY, *others)}


_GETTERS = _like_objects("__getattribute__")
_SETTERS = _like_objects("__setattr__", types.ModuleType) | {type.__setattr__}
_DELETERS = _like_objects("__delattr__", types.ModuleType)


def call_special(machine: Machine, at: At, method: Any, value: Any, /, *args: Any) -> Any:
    """Call a special method as the class has it."""
    if type(method) in _METHODS:
        return machine.call(at, method, (value, *args), {})
    return machine.call(at, protocols.special, (method, value, *args), {})


def load(machine: Machine, at: At, owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind in TENSORS:
        if type(found := lookup(kind, name)) in _METHODS or found is MISSING:
            return at(getattr, owner, name)
        return machine.call_torch(at, getattr, (owner, name), {})
    if kind in _BUILT_IN:
        return at(getattr, owner, name)
    if kind is Number or kind is Span or kind is Generator:
        return _of_stand_in(machine, at, owner, name)
    if (
        issubclass(kind, types.ModuleType)
        and name in vars(owner)
        and lookup(kind, name) is MISSING
        and type(lookup(kind, "__getattribute__")) is types.WrapperDescriptorType
    ):
        return vars(owner)[name]
    getter, fallback = lookup(kind, "__getattribute__"), lookup(kind, "__getattr__")
    if getter in _GETTERS:
        found = lookup(kind, name)
        if fallback is MISSING or type(found) in _METHODS:
            return _ordinary(machine, at, owner, name, found)
        if found is MISSING:
            if (value := (objects.attributes_of(owner) or {}).get(name, MISSING)) is not MISSING:
                return value
            return call_special(machine, at, fallback, owner, name)
    if fallback is not MISSING:
        return machine.call(at, protocols.attribute_or, (getter, fallback, owner, name), {})
    if getter in MODELS:
        return MODELS[getter](machine, at, getter, owner, name)
    if type(getter) is types.FunctionType:
        return machine.call(at, getter, (owner, name), {})
    if classes.is_inert(owner) or kind in classes.CONSTANTS:
        return at(getattr, owner, name)
    raise Uncovered


def _of_stand_in(machine: Machine, at: At, owner: Any, name: str) -> Any:
    kind = type_of(owner)
    if name == "__class__":
        return kind
    if (found := lookup(kind, name)) is MISSING:
        message = f"{kind.__name__!r} object has no attribute {name!r}"
        at(throw, AttributeError(message, name=name))
    if type(owner) is not Generator:
        return at(getattr, plain.settled(machine, owner), name)
    if type(found) not in _METHODS:
        machine.decline(f"the function looks into an iterator, for {name}")
    return types.MethodType(found, owner)


def _ordinary(machine: Machine, at: At, owner: Any, name: str, found: Any) -> Any:
    kind = type(found)
    if found is MISSING or kind in _METHODS or not _is_data_descriptor(kind):
        if (value := (objects.attributes_of(owner) or {}).get(name, MISSING)) is not MISSING:
            return value
        if found is MISSING:
            return at(object.__getattribute__, owner, name)
    return _described(machine, at, found, owner, type(owner))


def _is_data_descriptor(kind: type) -> bool:
    sets = classes.defines(kind, "__set__") or classes.defines(kind, "__delete__")
    return sets and classes.defines(kind, "__get__")


def _described(machine: Machine, at: At, found: Any, owner: Any, kind: Any) -> Any:
    """What an entry of a class gives, for an instance or with None for the class itself."""
    if type(found) is types.FunctionType:
        return found if owner is None else types.MethodType(found, owner)
    if (getter := lookup(type(found), "__get__")) is MISSING:
        return found
    return machine.call(at, getter, (found, owner, kind), {})


def _get(machine: Machine, at: At, getter: Any, found: Any, owner: Any, kind: Any = None) -> Any:
    """`__get__` of the descriptors that are written in C."""
    sort = getter.__objclass__
    if sort is property and owner is not None and found.fget is not None:
        return machine.call(at, found.fget, (owner,), {})
    if sort is classmethod and type(found.__func__) not in (types.FunctionType, type):
        raise Uncovered
    if type(owner) in (Number, Span, Generator):
        if sort not in _METHODS:
            raise Uncovered
        return types.MethodType(found, owner)
    if sort in _FIELDS and type(owner) in TENSORS:
        return machine.call_torch(at, getattr, (owner, found.__name__), {})
    if type(owner) in (types.TracebackType, types.FrameType, types.GeneratorType):
        machine.decline("the function looks at a frame")
    return at(getter, found, owner, kind)


def _of_object(machine: Machine, at: At, getter: Any, owner: Any, name: str) -> Any:
    if type(owner) in (Number, Span, Generator) or not isinstance(owner, getter.__objclass__):
        raise Uncovered
    return _ordinary(machine, at, owner, name, lookup(type(owner), name))


def _of_class(machine: Machine, at: At, getter: Any, kind: Any, name: str) -> Any:
    above = lookup(type(kind), name)
    if above is MISSING or not _is_data_descriptor(type(above)):
        if (found := lookup(kind, name)) is not MISSING:
            return _described(machine, at, found, None, kind)
        if above is MISSING:
            return at(getter, kind, name)
    return _described(machine, at, above, kind, type(kind))


def _of_super(machine: Machine, at: At, getter: Any, proxy: Any, name: str) -> Any:
    owner, kind = proxy.__self__, proxy.__self_class__
    if kind is None or name == "__class__":
        raise Uncovered
    if (found := lookup(kind, name, after=proxy.__thisclass__)) is MISSING:
        return at(getter, proxy, name)
    return _described(machine, at, found, None if owner is kind else owner, kind)


def _of_module(machine: Machine, at: At, getter: Any, module: Any, name: str) -> Any:
    found, own = lookup(type(module), name), vars(module)
    if found is MISSING and name not in own and "__getattr__" in own:
        return machine.call(at, own["__getattr__"], (name,), {})
    if found is MISSING:
        return at(getter, module, name)
    return _ordinary(machine, at, module, name, found)


def _of_method(machine: Machine, at: At, getter: Any, method: Any, name: str) -> Any:
    if classes.defines(types.MethodType, name):
        return at(getter, method, name)
    return machine.call(at, getattr, (method.__func__, name), {})


def store(machine: Machine, at: At, owner: Any, name: str, value: Any = MISSING) -> Any:
    """Without a value, delete it."""
    given = (name,) if value is MISSING else (name, value)
    setter = lookup(type_of(owner), "__delattr__" if value is MISSING else "__setattr__")
    if type(setter) not in classes.NATIVE:
        return machine.call(
            at, protocols.without_result, (protocols.special, setter, owner, *given), {}
        )
    return machine.call(at, setter, (owner, *given), {})


def _set(machine: Machine, at: At, setter: Any, owner: Any, name: str, value: Any = MISSING) -> Any:
    kind, given = type(owner), () if value is MISSING else (value,)
    if kind in (Number, Span, Generator) or type(name) is not str:
        raise Uncovered
    if issubclass(kind, type) != (setter is type.__setattr__):
        raise Uncovered
    found = lookup(kind, name)
    method = lookup(type(found), "__set__" if given else "__delete__")
    if method is not MISSING:
        return machine.call(at, protocols.without_result, (method, found, owner, *given), {})
    if kind in TENSORS:
        machine.identify(owner)
    part: Any = owner if issubclass(kind, type) else objects.attributes_of(owner)
    if part is None or _is_data_descriptor(type(found)):
        return at(setter, owner, name, *given)  # it fails
    if part is owner and (name.startswith("__") or classes.native_base(owner) is owner):
        raise Uncovered
    machine.before_attribute(owner, part, given)
    if given:
        return machine.store(part, name, value)
    machine.heap.change(part)
    return at(setter, owner, name)


def _set_by(machine: Machine, at: At, method: Any, found: Any, owner: Any, *given: Any) -> Any:
    """`__set__` and `__delete__` of the descriptors that are written in C."""
    if isinstance(found, property):
        if (function := found.fset if given else found.fdel) is None:
            return at(method, found, owner, *given)  # it fails
        return machine.call(at, protocols.without_result, (function, owner, *given), {})
    if type(owner) in TENSORS:
        return machine.call_torch(at, method, (found, owner, *given), {})
    is_slot = found in objects.slots_of(type(owner)) and objects.base_of(type(owner)) is object
    if is_slot and (given or objects.get(owner, found) is not MISSING):
        return machine.store(owner, found, given[0] if given else MISSING)
    is_described = isinstance(owner, (types.FunctionType, BaseException))
    if not (is_described and machine.heap.is_private(owner)) or found.__name__ == "__dict__":
        raise Uncovered
    if given and type(given[0]) in (Number, Span, Generator):
        raise Uncovered
    return at(method, found, owner, *given)


def _getattr(
    machine: Machine, at: At, function: Any, owner: Any, name: Any, /, *default: Any
) -> Any:
    if type(name) is not str:
        raise Uncovered
    if function is getattr and not default:
        return load(machine, at, owner, name)
    if function is hasattr and not default:
        return machine.call(at, protocols.has_attribute, (owner, name), {})
    (value,) = default
    if _lacks(owner, name):
        return value
    return machine.call(at, protocols.attribute_with_default, (owner, name, value), {})


def _lacks(owner: Any, name: str) -> bool:
    kind = type(owner)
    if lookup(kind, "__getattribute__") not in _GETTERS or classes.defines(kind, "__getattr__"):
        return False
    is_real = kind is not Span and kind is not Generator
    return (
        is_real
        and not classes.defines(kind, name)
        and name not in (objects.attributes_of(owner) or ())
    )


def _setattr(machine: Machine, at: At, function: Any, owner: Any, name: Any, /, *value: Any) -> Any:
    if type(name) is not str or len(value) != (function is setattr):
        raise Uncovered
    return store(machine, at, owner, name, *value)


_CACHED = type(functools.lru_cache(len))
_DESCRIPTORS: Any = *_METHODS, *_FIELDS, property, classmethod, staticmethod, _CACHED
_WRITABLE = property, types.MemberDescriptorType, types.GetSetDescriptorType
MODELS: dict[Any, Any] = {
    **dict.fromkeys((getattr, hasattr), _getattr),
    **dict.fromkeys((setattr, delattr), _setattr),
    **dict.fromkeys(_GETTERS, _of_object),
    **dict.fromkeys(_SETTERS | _DELETERS, _set),
    lookup(type, "__getattribute__"): _of_class,
    lookup(super, "__getattribute__"): _of_super,
    lookup(types.ModuleType, "__getattribute__"): _of_module,
    lookup(types.MethodType, "__getattribute__"): _of_method,
    **{lookup(x, "__get__"): _get for x in _DESCRIPTORS},
    **{lookup(x, name): _set_by for x in _WRITABLE for name in ("__set__", "__delete__")},
}
MODELS.pop(MISSING, None)
