"""The values that stand in for Python's own, and the types that need no stand-in."""

import types
from typing import Any, NamedTuple, NoReturn, Protocol

from batching.core import objects
from batching.core.internals.hollow import Staged
from batching.python.syntax.program import Label, Mark, Pause, Program

INT_LIMIT = 2**63

TENSORS: set[type] = {*objects.TENSORS, Staged}
ATOMS: set[type] = {*objects.ATOMS, Mark, Label, Pause}


class Owner(Protocol):
    """What a stand-in needs of its machine."""

    def decline(self, cause: str, cure: str = "") -> NoReturn: ...


class Number:
    """A bool, an int or a float that has a value for each example. `data` is the machine's own.

    Only a machine can compute with one. Should other code get hold of it, any use ends the run.
    """

    __slots__ = ("data", "kind", "machine")
    is_stand_in = True

    def __init__(self, kind: type, data: Any, machine: Owner) -> None:
        self.kind = kind
        self.data = data
        self.machine = machine

    def _escaped(self, *args: object, **kwargs: object) -> NoReturn:
        self.machine.decline("code that is not interpreted uses a number that differs between them")


_BINARY = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHERS = (
    "getattr bool eq ne lt le gt ge hash repr format index int float complex round neg pos abs"
)
for _name in (*_OTHERS.split(), *(side + x for x in _BINARY.split() for side in ("", "r"))):
    setattr(Number, f"__{_name}__", Number._escaped)


class Span(NamedTuple):
    """A `range` with a Number among its bounds."""

    start: Any
    stop: Any
    step: int


class Frame(NamedTuple):
    """A call that is ready to be interpreted, from its start or from a `yield`."""

    program: Program
    registers: list[Any]
    position: int = 0


class Generator:
    """An interpreted generator, or an iterator of the built-in class `kind` that is written as one.

    `state` has where it goes on and its live registers there, or None and what it has returned.
    """

    __slots__ = ("kind", "machine", "namespace", "program", "state")
    is_stand_in = True

    def __init__(self, machine: Owner, program: Program, namespace: Any, values: Any) -> None:
        self.kind: type = types.GeneratorType
        self.machine = machine
        self.program = program
        self.namespace = namespace
        self.state: tuple[Any, Any] = program.start, values

    def __next__(self) -> NoReturn:
        self.machine.decline("code that is not interpreted uses an interpreted iterator")

    __iter__ = __next__


class Callback:
    """Native code gets this in place of the user's function, which is then interpreted."""

    __slots__ = ("__weakref__", "function", "machine")

    def __init__(self, machine: Any, function: Any) -> None:
        self.machine = machine
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.machine.call_back(self.function, *args, **kwargs)


class Uncovered(Exception):
    """The model of a call does not know what it would do with these arguments."""


def throw(error: BaseException) -> NoReturn:
    try:
        raise error
    finally:
        del error  # its traceback holds this frame


def type_of(value: Any) -> Any:
    """The class that the value has in a plain call."""
    kind = type(value)
    return value.kind if kind is Number or kind is Generator else range if kind is Span else kind


def kind_of(value: Any) -> type | None:
    """bool, int or float, for a value that can be part of a Number."""
    kind = type(value)
    if kind is int:
        return int if -INT_LIMIT <= value < INT_LIMIT else None
    return value.kind if kind is Number else kind if kind is float or kind is bool else None
