"""The parts of Python's data model that call the user's methods, written in Python.

This code is only ever interpreted. So examples may part inside those methods, and meet again.
"""

import dataclasses
import operator
import sys
from typing import Any, NoReturn

from batching.core.objects import MISSING
from batching.python import classes
from batching.python.classes import lookup

_ABSENT: Any = object()


def decline(cause: str) -> NoReturn:
    """The machine has a model of this function."""
    raise NotImplementedError(cause)


def anything(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def bound(method: Any, value: Any) -> Any:
    getter = lookup(type(method), "__get__")
    return method if getter is MISSING else getter(method, value, type(value))


def special(method: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return bound(method, value)(*args, **kwargs)


def converted(kind: type, method: Any, value: Any, /, *args: Any) -> Any:
    result = bound(method, value)(*args)
    if type(result) is not kind:
        decline(f"a method that should give {kind.__name__} gives another type")
    return result


def hashed(method: Any, value: Any) -> Any:
    result = converted(int, method, value)
    return result if result != -1 and -sys.maxsize - 1 <= result <= sys.maxsize else hash(result)


def length(method: Any, value: Any) -> Any:
    if (result := converted(int, method, value)) < 0:
        raise ValueError("__len__() gave a negative length")
    return result


def has_length(method: Any, value: Any) -> Any:
    return length(method, value) > 0


def negation(value: Any) -> bool:
    return False if value else True  # noqa: SIM211


def binary(methods: Any, function: Any, left: Any, right: Any) -> Any:
    for method, is_reflected in methods:
        result = bound(method, right)(left) if is_reflected else bound(method, left)(right)
        if result is not NotImplemented:
            return result
    if function is operator.eq or function is operator.ne:
        return (left is right) == (function is operator.eq)
    decline("an operator is not defined for its operands")


def unequal(left: Any, right: Any) -> Any:
    result = special(lookup(type(left), "__eq__"), left, right)
    return result if result is NotImplemented else not result


def holds(method: Any, items: Any, item: Any) -> bool:
    return bool(bound(method, items)(item))


def attribute_or(getter: Any, fallback: Any, owner: Any, name: str) -> Any:
    try:
        return getter(owner, name)
    except AttributeError:
        pass
    return bound(fallback, owner)(name)


def attribute_with_default(owner: Any, name: str, default: Any) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        return default


def has_attribute(owner: Any, name: str) -> bool:
    return attribute_with_default(owner, name, _ABSENT) is not _ABSENT


def imported(module: Any, name: str) -> Any:
    if (found := attribute_with_default(module, name, _ABSENT)) is _ABSENT:
        decline(f"{name} cannot be imported")
    return found


def without_result(function: Any, /, *args: Any) -> None:
    function(*args)


def is_any(function: Any, value: Any, kinds: Any) -> bool:
    for kind in kinds:  # noqa: SIM110
        if function(value, kind):
            return True
    return False


def construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = kind.__new__(kind, *args, **kwargs)
    if (
        classes.is_subclass(type(made), kind)
        and bound(lookup(type(made), "__init__"), made)(*args, **kwargs) is not None
    ):
        raise TypeError(f"{kind.__name__}.__init__ returns a value")
    return made


def fill_dataclass(owner: Any, given: Any, fields: Any, is_frozen: bool, has_post: bool) -> None:
    """The `__init__` that `dataclass` writes. A field is `(name, default, factory, is_passed)`."""
    passed = []
    for name, default, factory, is_passed in fields:
        value = given.get(name, default)
        if value is default and factory is not dataclasses.MISSING:
            value = factory()
        if is_passed:
            passed.append(value)
        elif is_frozen:
            object.__setattr__(owner, name, value)
        else:
            setattr(owner, name, value)
    if has_post:
        owner.__post_init__(*passed)


def instance_of_error(error: Any) -> Any:
    made = error()
    if not isinstance(made, BaseException):
        raise TypeError(f"{error.__name__}() is no exception")
    return made


def methods_of_manager(manager: Any) -> Any:
    enter, leave = lookup(type(manager), "__enter__"), lookup(type(manager), "__exit__")
    if enter is MISSING or leave is MISSING:
        decline("a `with` is given no context manager")
    return bound(enter, manager), bound(leave, manager)


def leave_manager(leave: Any, error: Any) -> Any:
    """Whether the error is suppressed."""
    if error is None:
        leave(None, None, None)
        return False
    return leave(type(error), error, error.__traceback__)


def match_sequence(subject: Any, count: int, star: int | None, is_named: bool) -> Any:
    if not classes.matches_as_sequence(type(subject)):
        return None
    if count == 1 and star == 0 and not is_named:
        return (None,)
    if type(subject) not in (list, tuple, range):
        decline("a pattern takes apart a sequence of an unusual class")
    if star is None:
        return tuple(subject) if len(subject) == count else None
    if (end := len(subject) - (count - star - 1)) < star:
        return None
    return *subject[:star], list(subject[star:end]) if is_named else None, *subject[end:]


def match_mapping(subject: Any, keys: Any, rest: str | None) -> Any:
    if not classes.matches_as_mapping(type(subject)) or (keys and len(subject) < len(keys)):
        return None
    if len(set(keys)) < len(keys):
        decline("a pattern has one key twice")
    found = []
    for key in keys:
        found.append(subject.get(key, _ABSENT))
        if found[-1] is _ABSENT:
            return None
    others = None if rest is None else {**subject}
    for key in () if others is None else keys:
        del others[key]  # type: ignore[union-attr]
    return *found, others


def match_class(subject: Any, kind: Any, count: int, names: Any) -> Any:
    if not isinstance(kind, type):
        raise TypeError("a class pattern needs a class")
    if not isinstance(subject, kind):
        return None
    found, positional = [], getattr(kind, "__match_args__", _ABSENT) if count else ()
    if positional is _ABSENT and count == 1 and classes.matches_itself(kind):
        found, positional, count = [subject], (), 0
    if type(positional) is not tuple or len(positional) < count:
        raise TypeError(f"{kind.__name__} takes fewer positional patterns than {count}")
    if len(set(names := positional[:count] + names)) < len(names):
        decline("a pattern has one attribute twice")
    for name in names:
        found.append(getattr(subject, name, _ABSENT))
        if found[-1] is _ABSENT:
            return None
    return tuple(found)
