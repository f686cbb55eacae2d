"""Stand-ins that prove state to be written only: a count, a log, or a slot that is overwritten.

One takes the place of the real object for a run, and notes what is added to it. Any other use ends
the run, since the examples would then see what those before them have written.
"""

import operator
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from batching.core.internals import native, tensors


class Watched:
    """A real object, and what has been added to its stand-in.

    `note` gives the record of what is added, and `on_read` ends the run.
    """

    def __init__(
        self, real: Any, note: Callable[[Any], Any], on_read: Callable[["Watched"], object]
    ) -> None:
        self.real = real
        self.note = note
        self.on_read = on_read
        # Off duty and for other threads, the stand-in passes every use on.
        self.thread: int | None = threading.get_ident()
        # The records of a log, or the steps of a tensor. They are in a list of their own, where a
        # map inside the function can put a stand-in in turn.
        self.box: list[Any] = [[]]

    def retire(self) -> None:
        self.thread = None
        del self.note, self.on_read

    @property
    def is_on_duty(self) -> bool:
        return self.thread == threading.get_ident()


class Unread:
    """Stands for the real object, plus `step` if that is a count."""

    __slots__ = ("step", "watched")
    is_stand_in = True

    def __init__(self, watched: Watched, step: float = 0) -> None:
        object.__setattr__(self, "watched", watched)
        object.__setattr__(self, "step", step)

    @staticmethod
    def walked_as(snapshot: object, value: object, onward: list[Any]) -> None:
        if watched_by(value).is_on_duty:
            onward.append(watched_by(value).box)

    def __getattribute__(self, name: str) -> Any:
        if name in ("append", "extend") and _takes(self, name):
            return vars(Unread)[name].__get__(self)
        # The class is the same for every example. Code in C believes that of other objects.
        if name == "__class__":
            return (
                type(real_of(self))
                if type(real_of(self)) in _BUILT_IN_CLASSES
                else _class_read(self)
            )
        getattr(real_of(self), name)
        return getattr(read(self), name)

    def append(self, entry: object) -> None:
        if not _takes(self, "append"):
            return read(self).append(entry)  # type: ignore[no-any-return]
        watched = watched_by(self)
        watched.box[0].append(watched.note(entry))

    def extend(self, entries: Any) -> None:
        for entry in entries:
            Unread.append(self, entry)

    def __add__(self, step: Any) -> Any:
        if type(step) in (int, float, bool) and _takes(self, "__float__"):
            watched_by(self).note(step)
            return Unread(watched_by(self), step_of(self) + step)
        return read(self) + step

    def __iadd__(self, other: Any) -> Any:
        if _takes(self, "extend"):
            Unread.extend(self, other)
            return self
        return self + other if _takes(self, "__float__") else operator.iadd(read(self), other)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_read_all(args), **{key: _read_all(x) for key, x in (kwargs or {}).items()})


class UnreadTensor(Tensor):
    """Stands for a plain tensor. It is one itself, without data, since code in C may get it."""

    watched: Watched
    is_stand_in = True
    walked_as = staticmethod(Unread.walked_as)

    def add_(self, step: Any, **options: Any) -> Any:  # type: ignore[override]
        if options or type(step) not in (int, float) or not self.watched.is_on_duty:
            return read(self).add_(step, **options)
        self.watched.box[0].append(self.watched.note(step))
        return self

    __iadd__ = add_

    @staticmethod
    def before_modes(args: Any, kwargs: Any) -> tuple[Any, Any]:
        """A mode may compute with its operands, and never ask their class."""
        return _read_all(args), {key: _read_all(x) for key, x in (kwargs or {}).items()}

    __torch_function__ = __torch_dispatch__ = vars(Unread)["__torch_function__"]


STAND_INS = Unread, UnreadTensor
_BUILT_IN_CLASSES = {int, float, str, list, deque, tuple, dict}


def stand_in_for(watched: Watched) -> Unread | UnreadTensor:
    if type(watched.real) not in (Tensor, UnreadTensor):
        return Unread(watched)
    with native.without_modes(), native.without_transforms():
        stand_in: UnreadTensor = tensors.without_data(UnreadTensor, watched.real)
    stand_in.watched = watched
    return stand_in


def watched_by(stand_in: Any) -> Watched:
    watched: Watched = object.__getattribute__(stand_in, "watched")
    return watched


def step_of(stand_in: Any) -> float:
    return object.__getattribute__(stand_in, "step") if type(stand_in) is Unread else 0


def _class_read(stand_in: Unread) -> type:
    read(stand_in)
    return Unread


def real_of(value: Any) -> Any:
    """Past the stand-ins of all the open maps."""
    while type(value) in STAND_INS:
        value = watched_by(value).real
    return value


def _takes(stand_in: Unread, method: str) -> bool:
    real = real_of(stand_in)
    is_known = type(real) in (list, deque, int, float)
    return is_known and hasattr(real, method) and watched_by(stand_in).is_on_duty


def read(stand_in: Any) -> Any:
    watched = watched_by(stand_in)
    if watched.is_on_duty:
        watched.on_read(watched)
    return watched.real + step_of(stand_in) if step_of(stand_in) else watched.real


def _read_all(value: Any) -> Any:
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_read_all, value))
    return read(value) if type(value) in STAND_INS else value


def _reading(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    if is_reflected:
        return lambda stand_in, other: function(other, read(stand_in))
    return lambda stand_in, *args: function(read(stand_in), *args)


_BINARY = [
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
_OTHERS = [
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "neg",
    "pos",
    "abs",
    "invert",
    "index",
    "contains",
    "getitem",
    "setitem",
    "delitem",
]
_BUILT_IN = bool, int, float, complex, str, repr, format, hash, len, iter, next, reversed, round
for _name in (*_BINARY[1:], *_OTHERS):
    setattr(Unread, f"__{_name}__", _reading(getattr(operator, f"__{_name}__")))
for _name in _BINARY:
    setattr(Unread, f"__r{_name}__", _reading(getattr(operator, f"__{_name}__"), True))
for _function in (*_BUILT_IN, divmod, setattr, delattr):
    setattr(Unread, f"__{_function.__name__}__", _reading(_function))  # type: ignore[arg-type]
