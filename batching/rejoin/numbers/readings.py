"""From a mapped tensor to Numbers: `.item()`, `.tolist()`, `int`, `float` and `bool`."""

from typing import Any

import torch
from torch import Tensor

from batching.core import questions
from batching.core.internals import native
from batching.python.values import Number, type_of
from batching.rejoin.context import Context
from batching.rejoin.groups.cuts import stand_in
from batching.rejoin.numbers.storage import DTYPES, number_of, stacked, values_of

_LONGEST_LIST = 1024


def _data(context: Context, tensor: Any) -> Tensor | None:
    """A plain copy with the rows that run now in dim 0, if only this level maps the tensor."""
    if type(tensor) is not Tensor or not native.is_wrapped(tensor):
        return None
    if native.level_of(tensor) < context.number:
        tensor = stand_in(tensor)
    data, numbers = questions.by_level(tensor)
    if numbers != [context.number] or type(data) is not Tensor or data.is_meta:
        return None
    rows = context.rows
    if (home := rows.ancestor(data.shape[0])) is None or data.dtype == torch.uint64:
        return None
    context.prepare_move(tensor, leaves_rows=False)
    with native.without_transforms():
        data = data.detach() if data.requires_grad else data
        data = data if data.is_cpu else data.cpu()
        return data if home is rows else data.index_select(0, rows.index_in(home))


def _kind(data: Tensor) -> type:
    return float if data.is_floating_point() else bool if data.dtype == torch.bool else int


def read(context: Context, tensor: Tensor, as_bool: bool = False) -> Number | None:
    """`tensor.item()`, or `bool(tensor)`. None unless the level maps that one element."""
    with native.without_modes():
        data = _data(context, tensor)
        if data is None or data.numel() != data.shape[0] or data.is_complex():
            return None
        with native.without_transforms():
            data = data if data.ndim == 1 else data.reshape(-1)
            return number_of(
                context, data.to(torch.bool if as_bool else DTYPES[_kind(data)], copy=True)
            )


def truth(context: Context, value: Any) -> Tensor | None:
    """A mask of the rows for which the value is true, maybe its own data. Call it without modes."""
    if type(value) is Tensor and context.number == 1 and context.level.run.copies is None:
        data, dim = native.detach(native.detach_grad(value, 2), 1)
        is_mask = dim == 0 and data.dtype is torch.bool and data.shape == (context.rows.size,)
        if is_mask and type(data) is Tensor and data.is_cpu:
            return data
    if (number := value if type(value) is Number else read(context, value, True)) is None:
        return None
    with native.without_transforms():
        return values_of(context, number).to(torch.bool)


def read_list(context: Context, tensor: Tensor) -> Any:
    """`tensor.tolist()`, or None."""

    def nest(data: Tensor) -> object:
        return number_of(context, data) if data.ndim == 1 else [nest(x) for x in data.unbind(0)]

    with native.without_modes():
        data = _data(context, tensor)
        if data is None or data.is_complex() or data.numel() > _LONGEST_LIST * data.shape[0]:
            return None
        with native.without_transforms():
            kept = data.movedim(0, -1).to(DTYPES[_kind(data)])
            return nest(kept.clone(memory_format=torch.contiguous_format))


def look_up(context: Context, table: Any, index: Number) -> Number | None:
    """`table[index]` without parting the examples, where the table holds numbers of one kind."""
    context.tally.references += (10 + context.rows.size // 8) * len(table)
    context.tally.leaves += 2
    with native.without_modes(), native.without_transforms():
        rows = values_of(context, index).long()
        if not -len(table) <= rows.min() <= rows.max() < len(table):
            return None
        if Number in map(type, table):
            context.tally.leaves += len(table) // 4
            data = stacked(context, table).gather(1, (rows % len(table))[:, None])[:, 0]
        else:
            data = torch.tensor(table, dtype=DTYPES[type_of(table[0])], device="cpu")[rows]
        return number_of(context, data)
