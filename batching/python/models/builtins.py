"""The built-in functions about classes, numbers and text, and the making of objects."""

import abc
import builtins
import functools
import math
import operator
import sys
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from batching.core.objects import MISSING
from batching.core.outside import unread
from batching.python import classes, iteration, numbers, plain, prelude, protocols
from batching.python.attributes import call_special
from batching.python.classes import lookup
from batching.python.machine import Machine
from batching.python.syntax.program import At
from batching.python.values import (
    TENSORS,
    Generator,
    Number,
    Span,
    Uncovered,
    kind_of,
    type_of,
)

_STAND_INS = Number, Span, Generator
_ERRORS = [x for x in vars(builtins).values() if type(x) is type and issubclass(x, BaseException)]


def _methods(*kinds: type) -> list[Any]:
    return [x for kind in kinds for x in vars(kind).values() if type(x) in classes.NATIVE]


MODELS: dict[Any, Any] = dict.fromkeys(
    (
        *_methods(str, bytes, int, bool, float, complex, range, slice, *classes.CONSTANTS),
        *(bytes, complex, chr, ord, bin, hex, oct, ascii, numbers.total, sys.intern),
        *(int.from_bytes, float.fromhex, object.__repr__, object.__format__, type.__subclasses__),
        *(BaseException.__repr__, BaseException.__str__, dict.__eq__, dict.__ne__),
    ),
    plain.pure,
)


def _for(*functions: Any) -> Any:
    def register(model: Any) -> Any:
        MODELS.update(dict.fromkeys(functions, model))
        return model

    return register


@_for(protocols.decline)
def _decline(machine: Machine, at: At, _: Any, cause: str) -> None:
    machine.decline(cause)


@_for(locals, globals, vars, dir, eval, exec, super, sys._getframe, breakpoint)
def _inspect(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is vars and args:
        return machine.call(at, getattr, (*args, "__dict__"), {})
    if function is super and args and type(args[-1]) not in _STAND_INS:
        return at(super, *args)
    if len(args) <= (function is not dir) or function is sys._getframe or args[-1] is None:
        machine.decline(f"the function looks at its frame with {function.__name__}")
    raise Uncovered


@_for(sys.exc_info, getattr(sys, "exception", sys.exc_info), slice, object, property)
@_for(types.MethodType, types.MappingProxyType, functools.partial, staticmethod, classmethod)
@_for(operator.itemgetter, operator.attrgetter, object.__init__, object.__init_subclass__)
def _holds(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It only keeps its arguments."""
    if args and type(args[0]) in _STAND_INS and function is not slice:
        raise Uncovered
    return machine.heap.adopt([at(function, *args, **kwargs)])


# Classes.


@_for(type)
def _type(machine: Machine, at: At, _: Any, value: Any, /, *others: Any, **kwargs: Any) -> Any:
    if others or kwargs:
        raise Uncovered
    return type_of(unread.real_of(value))


@_for(callable)
def _callable(machine: Machine, at: At, _: Any, value: Any, /) -> bool:
    return callable(value)


@_for(isinstance, issubclass)
def _is_instance(machine: Machine, at: At, function: Any, value: Any, kind: Any, /) -> Any:
    if function is isinstance and type_of(value) is kind:
        return True
    if type(kind) is tuple or type(kind) is types.UnionType:
        kinds: Any = getattr(kind, "__args__", kind)
        if {type}.issuperset(map(type, kinds)) and function is isinstance:
            return _has_class(machine, at, type.__instancecheck__, kinds, value)
        return machine.call(at, protocols.is_any, (function, value, kinds), {})
    method = lookup(type(kind), f"__{function.__name__[2:]}check__")
    if method is MISSING:
        raise Uncovered
    if method in MODELS:
        return MODELS[method](machine, at, method, kind, value)
    return machine.call(at, protocols.holds, (method, kind, value), {})


@_for(type.__instancecheck__, abc.ABCMeta.__instancecheck__)
def _has_class(machine: Machine, at: At, method: Any, kind: Any, value: Any, /) -> Any:
    own = type_of(unread.real_of(value))
    if lookup(own, "__class__") is not vars(object)["__class__"]:
        raise Uncovered
    if method is abc.ABCMeta.__instancecheck__:
        return at(abc.ABCMeta.__subclasscheck__, kind, own)
    return issubclass(own, kind) if type(kind) is tuple else classes.is_subclass(own, kind)


@_for(type.__subclasscheck__, abc.ABCMeta.__subclasscheck__)
def _inherits(machine: Machine, at: At, method: Any, kind: Any, other: Any, /) -> Any:
    if not issubclass(type(other), type):
        raise Uncovered
    return at(method, kind, other)


@_for(lookup(type, "__call__"))
def _construct(machine: Machine, at: At, _: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if classes.in_python(kind, "__del__"):
        machine.decline(f"a {kind.__name__} has a finalizer, which would run late")
    new, start = lookup(kind, "__new__"), lookup(kind, "__init__")
    if type(new) is not staticmethod and new not in MODELS:
        raise Uncovered
    if issubclass(kind, BaseException) and {type(new), type(start)} <= classes.NATIVE:
        return _make_error(machine, at, kind, *args, **kwargs)
    return machine.call(at, protocols.construct, (kind, *args), kwargs)


_BLANK = object, list, dict, set, deque, defaultdict, OrderedDict, types.SimpleNamespace, property


@_for(*(kind.__new__ for kind in _BLANK))
def _blank(machine: Machine, at: At, new: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    return machine.heap.add(at(new, kind, *args, **kwargs))


@_for(tuple.__new__)
def _new_tuple(machine: Machine, at: At, new: Any, kind: Any, items: Any = (), /, **kw: Any) -> Any:
    if (found := iteration.items_now(machine, at, items)) is None:
        return machine.call(at, prelude.drained, (new, (kind,), items, (), kw), {})
    return machine.heap.adopt([at(new, kind, found, **kw)])


@_for(property.__init__)
def _fill_property(
    machine: Machine, at: At, method: Any, owner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not machine.heap.is_private(owner):
        raise Uncovered
    return at(method, owner, *args, **kwargs)


@_for(types.SimpleNamespace.__init__)
def _fill_namespace(
    machine: Machine, at: At, _: Any, owner: Any, /, *args: Any, **kwargs: Any
) -> None:
    if args:
        raise Uncovered
    for name, value in kwargs.items():
        machine.store(vars(owner), name, value)


@_for(*(lookup(kind, name) for kind in _ERRORS for name in ("__new__", "__init__")))
def _make_error(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(function) is types.WrapperDescriptorType:
        if not machine.heap.is_private(args[0]):
            raise Uncovered
        kind = type(args[0])
    else:
        kind = function if issubclass(type(function), type) else args[0]
    if issubclass(kind, (OSError, SyntaxError, UnicodeError)) and plain.numbers_in(
        machine, args[1:]
    ):
        raise Uncovered  # these look at their arguments
    return machine.heap.adopt([at(function, *args, **kwargs)])


@_for(object.__reduce_ex__)
def _reduce(machine: Machine, at: At, method: Any, owner: Any, protocol: Any, /) -> Any:
    """What `copy` asks of an object."""
    kind = type(owner)
    names = "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__getattr__"
    if kind in _STAND_INS or classes.native_base(kind) is not object:
        raise Uncovered
    if any(classes.in_python(kind, name) for name in (*names, "__getattribute__")):
        raise Uncovered
    return machine.heap.adopt([at(method, owner, protocol)])


@_for(lookup(functools.partial, "__call__"))
def _partial(machine: Machine, at: At, _: Any, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(x is getattr(functools, "Placeholder", MISSING) for x in partial.args):
        raise Uncovered
    return machine.call(at, partial.func, (*partial.args, *args), {**partial.keywords, **kwargs})


@_for(lookup(staticmethod, "__call__"))
def _static(machine: Machine, at: At, _: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return machine.call(at, method.__func__, args, kwargs)


@_for(lookup(types.FunctionType, "__call__"), lookup(types.MethodType, "__call__"))
def _forward(machine: Machine, at: At, _: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return machine.call(at, function, args, kwargs)


@_for(operator.itemgetter.__call__, operator.attrgetter.__call__)
def _fetch_each(machine: Machine, at: At, _: Any, getter: Any, owner: Any, /) -> Any:
    read = operator.getitem if type(getter) is operator.itemgetter else prelude.dotted
    return machine.call(at, prelude.fetch_each, (read, owner, getter.__reduce__()[1]), {})


@_for(id, object.__hash__)
def _id(machine: Machine, at: At, function: Any, value: Any, /) -> int:
    if type(value) in TENSORS:
        machine.identify(value)
    elif type(value) in (Number, Span) or type(value) in machine.blurred:
        machine.decline("the id of a number, a string or a tuple is taken after a branch")
    plain.pin(machine, value)
    return function(value)  # type: ignore[no-any-return]


@_for(hash)
def _hash(machine: Machine, at: At, _: Any, value: Any, /) -> Any:
    if type(value) not in TENSORS and (method := classes.in_python(type_of(value), "__hash__")):
        return machine.call(at, protocols.hashed, (method, value), {})
    return at(hash, plain.as_key(machine, value))


@_for(len)
def _len(machine: Machine, at: At, _: Any, items: Any, /) -> Any:
    kind = type(items)
    if kind in iteration.SEQUENCES or kind is dict:
        return at(len, items)
    if kind in TENSORS:
        return machine.call_torch(at, len, (items,), {})
    if kind is Span or (method := lookup(type_of(items), "__len__")) is MISSING:
        return plain.pure(machine, at, len, items)
    if type(method) in classes.NATIVE:
        return machine.call(at, method, (items,), {})
    return machine.call(at, protocols.length, (method, items), {})


# Numbers and text.


@_for(int, float, operator.index)
def _convert(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        kind, value = float if function is float else int, args[0]
        if type(value) in TENSORS:
            is_index = function is operator.index
            return (
                plain.as_int(machine, at, value) if is_index else machine.as_number(at, value, kind)
            )
        if type(value) is Number and value.kind is kind:
            return value
        is_int = function is operator.index and issubclass(type(value), int)
        if not is_int and (method := classes.in_python(type_of(value), f"__{function.__name__}__")):
            return machine.call(at, protocols.converted, (kind, method, value), {})
    return plain.pure(machine, at, function, *args, **kwargs)


_ON_INTS = math.gcd, math.lcm, math.comb, math.perm, math.factorial, math.isqrt


@_for(*(x for x in vars(math).values() if type(x) is types.BuiltinFunctionType), round)
def _mathematics(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (
        function in (round, math.floor, math.ceil, math.trunc)
        and args
        and not kwargs
        and (method := classes.in_python(type_of(args[0]), f"__{function.__name__}__"))
    ):
        return call_special(machine, at, method, *args)
    if function in _ON_INTS:
        args = tuple([plain.as_int(machine, at, x) for x in args])
    elif function not in (round, math.trunc, math.ldexp, math.dist, getattr(math, "sumprod", None)):
        args = tuple([machine.as_number(at, x, float) if type(x) in TENSORS else x for x in args])
    return plain.pure(machine, at, function, *args, **kwargs)


@_for(pow)
def _pow(machine: Machine, at: At, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 2 and not kwargs:
        return machine.call(at, operator.pow, args, {})
    return plain.pure(machine, at, pow, *args, **kwargs)


@_for(range)
def _range(machine: Machine, at: At, _: Any, /, *args: Any) -> Any:
    bounds = [plain.as_int(machine, at, x) for x in args]
    if Number not in map(type, bounds[:2]) or {*map(kind_of, bounds)} != {int} or len(args) > 3:
        return at(range, *plain.settled(machine, bounds))
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    return Span(start, stop, at(range, 0, 0, plain.settled(machine, step)).step)


@_for(str, repr, format)
def _show(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    kind = (
        type_of(args[0]) if args and not kwargs and len(args) <= 1 + (function is format) else str
    )
    if kind in TENSORS:
        return machine.call_torch(at, function, (args[0], *plain.settled(machine, args[1:])), {})
    if (
        function is format
        and args[1:] in ((), ("",))
        and lookup(kind, "__format__") is object.__format__
    ):
        function, args = str, args[:1]
    if function is str and lookup(kind, "__str__") is object.__str__:
        function = repr
    if method := classes.in_python(kind, f"__{function.__name__}__"):
        given = (*args, "")[:2] if function is format else args
        return machine.call(at, protocols.converted, (str, method, *given), {})
    if issubclass(kind, BaseException) and not plain.numbers_in(machine, args[0].args):
        return at(function, *args)
    return plain.pure(machine, at, function, *args, **kwargs)
