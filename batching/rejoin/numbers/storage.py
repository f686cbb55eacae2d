"""Where the interpreter keeps a Number: in a plain tensor, with an entry for each of some rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core import questions
from batching.core.internals import native
from batching.python.values import Number, type_of
from batching.rejoin.context import Context
from batching.rejoin.groups.rows import Rows

KINDS: dict[torch.dtype, type] = {torch.bool: bool, torch.int64: int, torch.float64: float}
DTYPES = {kind: dtype for dtype, kind in KINDS.items()}

_CURE = "Keep the value in a tensor, or move that part into batching.per_example."


class Data:
    __slots__ = ("bound", "cut", "tensor", "token")

    def __init__(self, tensor: Tensor, token: object, bound: int | None) -> None:
        self.tensor = tensor
        self.token = token
        # For an int, a limit on its magnitude.
        self.bound = bound
        self.cut: tuple[Rows | None, Tensor] = None, tensor


def number_of(context: Context, tensor: Tensor, bound: int | None = None) -> Number:
    context.has_numbers = True
    kind = KINDS[tensor.dtype]
    return Number(kind, Data(tensor, context.token, 1 if kind is bool else bound), context)


def home_of(context: Context, number: Number, rows: Rows) -> Rows:
    """The ancestor of these rows that it was made for."""
    if (
        number.machine is not context
        or (home := rows.ancestor(number.data.tensor.shape[0])) is None
    ):
        number.machine.decline("a number gets out of its branch by an unknown road")
    return home


def values_of(context: Context, number: Number, rows: Rows | None = None) -> Tensor:
    """Those of these rows, by default the ones that run now. Call it without modes."""
    rows = rows or context.rows
    data: Data = number.data
    if data.tensor.shape[0] == rows.size and number.machine is context:
        return data.tensor
    if data.cut[0] is not rows:
        with native.without_transforms():
            index = rows.index_in(home_of(context, number, rows))
            data.cut = rows, data.tensor.index_select(0, index)
    return data.cut[1]


def magnitude(tensor: Tensor) -> int:
    return max(abs(int(end)) for end in tensor.aminmax())


def bound_of(number: Number) -> int:
    data: Data = number.data
    if data.bound is None:
        data.bound = magnitude(data.tensor)
    return data.bound


def value_of(context: Context, number: Number, asked: type | None = None) -> Any:
    """The Python value on which the rows that run now agree. It stands for one of kind `asked`."""
    asked = asked or number.kind
    with native.without_modes():
        with native.without_transforms():
            values = values_of(context, number)
            bits = values.view(torch.int64) if number.kind is float else values
            if torch.equal(bits, bits[:1].expand_as(bits)):
                return values[0].item()
            is_loop = asked is float and len(bits.unique()) == context.all.size
        cause = f"Python needs the value of a mapped {asked.__name__}"
        if is_loop:
            context.give_way(cause, _CURE)
        questions.agree(native.attach(bits, 0, context.number), cause, _CURE)
    raise AssertionError


def substitute(replace: Callable[[Number], object], value: Any) -> Any:
    """The operands of a call with each number replaced. Themselves if they hold none."""
    kind = type(value)
    if kind is Number:
        return replace(value)
    if not holds_number(value):
        return value
    if kind is dict:
        return {key: substitute(replace, inner) for key, inner in value.items()}
    if kind is slice:
        return slice(*substitute(replace, (value.start, value.stop, value.step)))
    items = [substitute(replace, inner) for inner in value]
    return items if kind is list else tuple.__new__(kind, items)


def holds_number(value: Any) -> bool:
    kind = type(value)
    if kind is list or issubclass(kind, tuple):
        return any(map(holds_number, value))
    if kind is dict:
        return any(map(holds_number, value.values()))
    if kind is slice:
        return holds_number((value.start, value.stop, value.step))
    return kind is Number


def stacked(context: Context, values: Sequence[Any]) -> Tensor:
    """Numbers of one kind as the columns of a plain tensor. Call it without modes or transforms."""
    known = [0 if type(x) is Number else x for x in values]
    row = torch.tensor(known, dtype=DTYPES[type_of(values[0])], device="cpu")
    table = row.repeat(context.rows.size, 1)
    for n, value in enumerate(values):
        if type(value) is Number:
            table[:, n] = values_of(context, value)
    return table
