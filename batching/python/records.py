"""The constructors that the standard library writes for records. They have no source."""

import collections
import dataclasses
import inspect
import types
import weakref
from typing import Any, NamedTuple

_PAIR = collections.namedtuple("_PAIR", "first second").__new__


class Layout(NamedTuple):
    """The last arguments of `protocols.fill_dataclass`."""

    fields: tuple[tuple[str, Any, Any, bool], ...]
    is_frozen: bool
    has_post: bool


_layouts: "weakref.WeakKeyDictionary[Any, Layout | None]" = weakref.WeakKeyDictionary()


def only_packs(function: types.FunctionType) -> bool:
    """Whether it is the `__new__` of a named tuple, which only holds its arguments."""
    names = function.__code__.co_names
    return names == _PAIR.__code__.co_names and function.__globals__.get(names[0]) == tuple.__new__


def layout_of(function: types.FunctionType, kind: type) -> Layout | None:
    """Unless this is an `__init__` that `dataclass` has written for the class or a base, None."""
    if _layouts.get(function) is None:
        owners = (x for x in kind.__mro__ if "__dataclass_params__" in vars(x))
        _layouts[function] = next(filter(None, (_layout(function, x) for x in owners)), None)
    return _layouts[function]


def _layout(function: types.FunctionType, owner: Any) -> Layout | None:
    code, real = function.__code__, dataclasses.fields(owner)
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    listed = [x for x in owner.__dataclass_fields__.values() if x in real or x.name in parameters]
    has_post, is_frozen = "__post_init__" in code.co_names, owner.__dataclass_params__.frozen
    written = _written_for(listed, real, has_post, is_frozen, "__slots__" in vars(owner))
    if _steps(written) != _steps(code):
        return None
    fields = [
        (
            x.name,
            parameters[x.name].default if x.init else x.default,
            x.default_factory,
            x not in real,
        )
        for x in listed
        if x.init or x.name in code.co_names + code.co_consts
    ]
    return Layout(tuple(fields), is_frozen, has_post)


def _written_for(
    listed: Any, real: Any, has_post: bool, frozen: bool, slots: bool
) -> types.CodeType:
    def twin(field: Any) -> tuple[str, Any, Any]:
        options = {x: getattr(field, x) for x in ("default", "default_factory", "init", "kw_only")}
        return (
            field.name,
            object if field in real else dataclasses.InitVar,
            dataclasses.field(**options),
        )

    namespace = {"__post_init__": print} if has_post else {}
    kind = dataclasses.make_dataclass(
        "Twin",
        map(twin, listed),
        namespace=namespace,
        frozen=frozen,
        slots=slots,
        eq=False,
        repr=False,
    )
    code: types.CodeType = vars(kind)["__init__"].__code__
    return code


def _steps(code: types.CodeType) -> object:
    return code.co_code, code.co_names, code.co_consts, code.co_varnames, code.co_freevars
