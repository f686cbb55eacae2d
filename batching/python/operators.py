"""Python's operators: arithmetic, comparisons, truth, identity and subscripts."""

import operator
import types
from typing import Any

from batching.core.annotations import AnyFunction
from batching.core.objects import MISSING
from batching.python import classes, plain, prelude, protocols
from batching.python.attributes import call_special
from batching.python.classes import lookup
from batching.python.machine import Fork, Machine
from batching.python.models.tensors import is_operand
from batching.python.syntax.program import At, Mark
from batching.python.values import ATOMS, TENSORS, Generator, Number, Span, Uncovered, type_of

_NUMBERS = {Number, bool, int, float}
_SCALARS = _NUMBERS | TENSORS
_REFLECTED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
]
# By the function, the names of the methods that it tries, as `classes.attempts` takes them.
_NAMES: dict[AnyFunction, tuple[str, ...]] = {
    **{getattr(operator, x): (f"__{x}__", f"__{y}__") for x, y in _REFLECTED.items()},
    **{getattr(operator, f"__{x}__"): (f"__{x}__", f"__r{x}__") for x in _ARITHMETIC},
    **{getattr(operator, f"i{x}"): (f"__{x}__", f"__r{x}__", f"__i{x}__") for x in _ARITHMETIC},
    divmod: ("__divmod__", "__rdivmod__"),
}
_NOT_IN_PLACE = {getattr(operator, f"i{x}"): getattr(operator, f"__{x}__") for x in _ARITHMETIC}
_UNARY = operator.neg, operator.pos, operator.invert, operator.abs


def apply(machine: Machine, at: At, function: AnyFunction, *values: Any) -> Any:
    left, right = type(values[0]), type(values[-1])
    if left in ATOMS and right in ATOMS:
        return at(function, *values)
    if left in _SCALARS and right in _SCALARS:
        if left in TENSORS or right in TENSORS:
            return machine.call_torch(at, function, values, {})
        return machine.compute(at, function, values)
    return machine.call(at, function, values, {})


def update(machine: Machine, at: At, function: AnyFunction, target: Any, value: Any) -> Any:
    """An augmented assignment."""
    if type(target) in _NUMBERS and type(value) in _SCALARS:
        function = _NOT_IN_PLACE[function]
    return apply(machine, at, function, target, value)


def _binary(machine: Machine, at: At, function: AnyFunction, left: Any, right: Any, /) -> Any:
    names, kind, other = _NAMES[function], type_of(left), type_of(right)
    if len(names) == 3 and not classes.defines(kind, names[2]):
        function, names = _NOT_IN_PLACE[function], names[:2]
    if type(left) in _NUMBERS and type(right) in _NUMBERS:
        return plain.pure(machine, at, function, left, right)
    if (kind in TENSORS or other in TENSORS) and function is not divmod:
        is_sequence = {kind, other} & {list, tuple, str} and function is operator.mul
        changes_left = len(names) == 3 and kind not in TENSORS
        if not (is_sequence or changes_left) and is_operand(left) and is_operand(right):
            return machine.call_torch(at, function, (left, right), {})
    if kind is other and function is operator.add and (kind is list or kind is tuple):
        return machine.heap.adopt([left + right])
    is_carried = names[0] in ("__add__", "__mul__", "__or__") and not ATOMS.issuperset(
        (kind, other)
    )
    if len(names) == 2 and (not is_carried or (_is_simple(left) and _is_simple(right))):
        try:
            return plain.pure(machine, at, function, left, right)
        except Uncovered:
            pass
    if function is operator.eq or function is operator.ne:
        machine.compare(left, right)
    methods = classes.attempts(kind, other, names)
    return machine.call(at, protocols.binary, (methods, function, left, right), {})


def _is_simple(value: object) -> bool:
    """Whether a result cannot hold the items of this operand."""
    if type(value) is tuple:
        return ATOMS.issuperset(map(type, value))
    return type(value) in ATOMS or type(value) is Number or classes.is_inert(value)


def _unary(machine: Machine, at: At, function: AnyFunction, value: Any, /) -> Any:
    function = operator.abs if function is abs else function
    if type(value) in TENSORS:
        return machine.call_torch(at, function, (value,), {})
    if method := classes.in_python(type_of(value), f"__{function.__name__}__"):
        return call_special(machine, at, method, value)
    return plain.pure(machine, at, function, value)


def test(machine: Machine, at: At, value: Any) -> Any:
    """The truth of a value: a bool, a Fork, or the Frame that will give a bool."""
    if value is True or value is False:
        return value
    kind = type(value)
    if kind is Number or kind in TENSORS:
        return machine.truth(at, value)
    if kind in ATOMS or kind is list or kind is tuple or kind is dict:
        return bool(value)
    answer = machine.call(at, bool, (value,), {})
    return machine.truth(at, answer) if type(answer) is Number else answer


def branch(machine: Machine, at: At, answer: Any) -> bool | Fork:
    return machine.truth(at, answer) if type(answer) is Number else answer


def _bool(machine: Machine, at: At, _: Any, value: Any = False, /) -> Any:
    kind = type(value)
    if kind in TENSORS:
        return machine.as_number(at, value, bool)
    if kind is Number:
        return value if value.kind is bool else machine.compute(at, bool, (value,))
    if kind is Span or kind in ATOMS:
        return plain.pure(machine, at, bool, value)
    if (method := lookup(kind, "__bool__")) is not MISSING:
        if type(method) in classes.NATIVE:
            return plain.pure(machine, at, bool, value)
        return machine.call(at, protocols.converted, (bool, method, value), {})
    if (method := lookup(kind, "__len__")) is MISSING:
        return True
    return machine.call(at, protocols.has_length, (method, value), {})


def negate(machine: Machine, at: At, value: Any) -> Any:
    kind = type(value)
    if kind in ATOMS or kind is list or kind is tuple or kind is dict:
        return not value
    if kind is Number or kind in TENSORS:
        truth = _bool(machine, at, bool, value)
        return machine.compute(at, operator.not_, (truth,)) if type(truth) is Number else not truth
    return machine.call(at, protocols.negation, (value,), {})


def identical(machine: Machine, at: At, left: Any, right: Any) -> Any:
    if right is None or right is Mark.EXHAUSTED:
        return left is right
    if (kind := type_of(left)) is not type_of(right):
        if kind in TENSORS and type(right) in TENSORS:
            machine.identify(left, right)
        return False
    machine.compare(left, right)
    if kind in TENSORS:
        if left is not right:
            machine.identify(left, right)
    elif kind is bool:
        return apply(machine, at, operator.eq, left, right)
    elif type(left) is Number or type(right) is Number or type(left) is Span or type(right) is Span:
        if left is not right and _may_be_one(machine, *plain.settled(machine, (left, right))):
            return _is_cached(machine, plain.settled(machine, left))
    elif kind in machine.blurred:
        if issubclass(kind, tuple) or kind is slice:
            is_unsure = kind is slice or len(left) == len(right) > 0
        else:
            is_unsure = kind in (int, float, str, bytes) and _may_be_one(machine, left, right)
        if is_unsure:
            return _is_cached(machine, left)
    return left is right


def _may_be_one(machine: Machine, left: Any, right: Any) -> bool:
    return bool(left == right or (left != left and right != right))


def _is_cached(machine: Machine, value: object) -> bool:
    """Python keeps one object for each small int. Of other equal values we have lost track."""
    if type(value) is not int or not -5 <= value <= 256:
        machine.decline("`is` compares numbers, strings or tuples after a branch", "Use ==.")
    return True


def _same(machine: Machine, at: At, _: Any, item: Any, wanted: Any) -> Any:
    kind = type_of(item)
    if kind is float and type_of(wanted) is float and item is not wanted:
        return machine.call(at, prelude.same_floats, (item, wanted), {})
    if item is wanted:
        return True
    if kind in (int, bool, float, str, bytes, tuple):
        return apply(machine, at, operator.eq, item, wanted)
    raise Uncovered


def contains(machine: Machine, at: At, item: Any, items: Any) -> Any:
    if type(items) is dict and type(item) in ATOMS:
        return item in items
    return machine.call(at, operator.contains, (items, item), {})


def _contains(machine: Machine, at: At, function: AnyFunction, items: Any, item: Any, /) -> Any:
    kind = type(items)
    if kind in ATOMS or kind is Span or kind is Number:
        return plain.pure(machine, at, function, items, item)
    if (method := MISSING if kind is Generator else lookup(kind, "__contains__")) is MISSING:
        return machine.call(at, prelude.contains, (items, item), {})
    if type(method) in classes.NATIVE:
        return machine.call(at, method, (items, item), {})
    return machine.call(at, protocols.holds, (method, items, item), {})


def load_item(machine: Machine, at: At, owner: Any, key: Any) -> Any:
    kind = type(owner)
    if type(key) is int:
        if kind is list or kind is tuple or kind in ATOMS:
            return at(operator.getitem, owner, key)
        if kind in TENSORS:
            return machine.call_torch(at, operator.getitem, (owner, key), {})
    return machine.call(at, operator.getitem, (owner, key), {})


def _subscript(machine: Machine, at: At, function: AnyFunction, owner: Any, /, *args: Any) -> Any:
    """`getitem`, `setitem` and `delitem`."""
    kind = type(owner)
    if kind in TENSORS:
        if not is_operand(args):
            raise Uncovered
        return machine.call_torch(at, function, (owner, *args), {})
    if (method := lookup(type_of(owner), f"__{function.__name__}__")) is MISSING:
        if (
            function is operator.getitem
            and issubclass(kind, type)
            and type(found := lookup(owner, "__class_getitem__")) is classmethod
        ):
            return machine.call(at, found.__func__, (owner, *args), {})
        held = args[0] if type(args[0]) is tuple else args[:1]
        if kind is type and owner in _GENERIC and all(map(_is_annotation, held)):
            return at(function, owner, *args)
        return plain.pure(machine, at, function, owner, *args)
    if kind is Span or kind in ATOMS:
        key = plain.as_int(machine, at, args[0])
        return plain.pure(machine, at, function, owner, key, *args[1:])
    if function is operator.getitem or type(method) is types.WrapperDescriptorType:
        return call_special(machine, at, method, owner, *args)
    return machine.call(at, protocols.without_result, (protocols.special, method, owner, *args), {})


_GENERIC = {list, tuple, dict, set, frozenset, type}


def _is_annotation(value: object) -> bool:
    kind = type(value)
    return kind.__module__ == "typing" or kind in (type, types.GenericAlias, types.UnionType)


def _by_default(machine: Machine, at: At, method: Any, left: Any, right: Any, /) -> Any:
    """The comparisons of `object`."""
    if method is object.__ne__ and lookup(type_of(left), "__eq__") is not object.__eq__:
        return machine.call(at, protocols.unequal, (left, right), {})
    return at(method, left, right)


def _as_model(operation: Any) -> Any:
    return lambda machine, at, _, *args: operation(machine, at, *args)


MODELS: dict[Any, Any] = {
    **dict.fromkeys(_NAMES, _binary),
    **dict.fromkeys((*_UNARY, abs), _unary),
    **dict.fromkeys((operator.getitem, operator.setitem, operator.delitem), _subscript),
    **dict.fromkeys((bool, operator.truth), _bool),
    **{lookup(object, f"__{name}__"): _by_default for name in _REFLECTED},
    operator.not_: _as_model(negate),
    operator.is_: _as_model(identical),
    operator.contains: _contains,
    prelude.same: _same,
}
