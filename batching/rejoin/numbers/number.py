"""A bool, an int or a float that has a value for each example."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core import questions
from batching.core.internals import native
from batching.rejoin.groups.narrowing import Narrowing
from batching.rejoin.groups.rows import Rows

KINDS: dict[torch.dtype, type] = {torch.bool: bool, torch.int64: int, torch.float64: float}
DTYPES = {kind: dtype for dtype, kind in KINDS.items()}
INT_LIMIT = 2**63

_CURE = "Keep the value in a tensor, or move that part into batching.per_example."


class Number:
    """It passes for its kind in `isinstance`. Its operators are set by `arithmetic`.

    Where only a real Python value will do, it asks the examples, and those that differ part.
    """

    __slots__ = ("_bound", "_cut", "data", "kind", "narrowing", "token")

    def __init__(self, data: Tensor, narrowing: Narrowing, bound: int | None = None) -> None:
        # A plain tensor on the CPU, with an entry for each of the rows that it was made for.
        self.data = data
        self.kind = KINDS[data.dtype]
        self.narrowing = narrowing
        self.token = narrowing.token
        self._bound = 1 if self.kind is bool else bound
        self._cut: tuple[Any, Tensor] = None, data

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return self.kind

    def home(self, rows: Rows) -> Rows:
        """The ancestor of these rows that it was made for."""
        if (home := rows.ancestor(self.data.shape[0])) is None:
            cause = "a number that was made in a branch gets out of it by an unknown road"
            self.narrowing.give_up(cause, "Keep it in a variable.")
        return home

    def values(self, rows: Rows | None = None) -> Tensor:
        """Those of these rows, by default the ones that run now. Call it without modes."""
        rows = rows or self.narrowing.rows
        if self.data.shape[0] == rows.size:
            return self.data
        if self._cut[0] is not rows:
            with native.without_transforms():
                self._cut = rows, self.data.index_select(0, rows.index_in(self.home(rows)))
        return self._cut[1]

    def bound(self) -> int:
        """For an int, a limit on its magnitude."""
        if self._bound is None:
            self._bound = magnitude(self.data)
        return self._bound

    def value(self) -> Any:
        """The Python value on which the rows that run now agree."""
        narrowing = self.narrowing
        with native.without_modes():
            if narrowing.is_over:  # it was left in an object, where the loop leaves one example's
                with native.without_transforms():
                    return self.data[-1].item()
            with native.without_transforms():
                values = self.values()
                bits = values.view(torch.int64) if self.kind is float else values
                is_loop = self.kind is float and len(bits.unique()) == narrowing.all.size > 1
            cause = f"Python needs the value of a mapped {self.kind.__name__}"
            if is_loop:
                narrowing.give_up(cause, _CURE)
            questions.agree(native.attach(bits, 0, narrowing.number), cause, _CURE)
            with native.without_transforms():
                return values[0].item()

    def __bool__(self) -> bool:
        truth = self if self.kind is bool else self != 0
        return bool(concrete(truth))

    def __index__(self) -> int:
        value: Any = 0.0 if self.kind is float else self.value()
        return operator.index(value)

    def __getattr__(self, name: str) -> Any:
        getattr(self.kind, name)
        return getattr(self.value(), name)

    def __copy__(self) -> "Number":
        return self

    def __deepcopy__(self, memo: object) -> "Number":
        return self

    # NumPy leaves operators to us, and asks for the value otherwise.
    __array_ufunc__ = None

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        import numpy

        return numpy.array(self.value(), *args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*concrete(args), **concrete(kwargs or {}))


def magnitude(data: Tensor) -> int:
    return max(abs(int(end)) for end in data.aminmax())


def _ask_first(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda number, *args: function(number.value(), *args)


for _function in int, float, complex, str, repr, format, hash, math.floor, math.ceil, math.trunc:
    setattr(Number, f"__{_function.__name__}__", _ask_first(_function))


def substitute(replace: Callable[[Number], object], value: Any) -> Any:
    """The value with each number replaced, also in plain containers. Itself if it holds none."""
    kind = type(value)
    if kind is Number:
        return replace(value)
    if not holds_number(value):
        return value
    if kind is dict:
        return {key: substitute(replace, inner) for key, inner in value.items()}
    if kind is slice:
        return slice(*substitute(replace, (value.start, value.stop, value.step)))
    return kind([substitute(replace, inner) for inner in value])


def holds_number(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is list:
        return any(map(holds_number, value))
    if kind is dict:
        return any(map(holds_number, value.values()))
    if kind is slice:
        return holds_number((value.start, value.stop, value.step))
    return kind is Number


def concrete(value: object) -> Any:
    return substitute(Number.value, value)


def kind_of(value: object) -> type | None:
    """bool, int or float, for a value that can be part of a Number."""
    kind = type(value)
    if kind is Number:
        return value.__class__
    if kind is int:
        return int if -INT_LIMIT <= value < INT_LIMIT else None  # type: ignore[operator]
    return kind if kind is float or kind is bool else None


def stacked(values: Sequence[Any], narrowing: Narrowing) -> Tensor:
    """Numbers of one kind as the columns of a plain tensor. Call it without modes or transforms."""
    known = [0 if type(x) is Number else x for x in values]
    row = torch.tensor(known, dtype=DTYPES[values[0].__class__], device="cpu")
    table = row.repeat(narrowing.rows.size, 1)
    for n, value in enumerate(values):
        if type(value) is Number:
            table[:, n] = value.values()
    return table
