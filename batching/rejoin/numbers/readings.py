"""From a mapped tensor to Numbers: `.item()`, `.tolist()`, `int`, `float` and `bool`."""

from typing import Any

import torch
from torch import Tensor

from batching.core import questions
from batching.core.internals import native
from batching.rejoin.groups.narrowing import Narrowing, stand_in
from batching.rejoin.numbers import arithmetic
from batching.rejoin.numbers.number import DTYPES, Number

_LONGEST_LIST = 1024


def _data(narrowing: Narrowing, tensor: Any) -> Tensor | None:
    """A plain copy with the rows that run now in dim 0, if only this level maps the tensor."""
    if type(tensor) is not Tensor or not native.is_wrapped(tensor):
        return None
    if native.level_of(tensor) < narrowing.number:
        tensor = stand_in(tensor)
    data, numbers = questions.by_level(tensor)
    if numbers != [narrowing.number] or type(data) is not Tensor or data.is_meta:
        return None
    rows = narrowing.rows
    if (home := rows.ancestor(data.shape[0])) is None or data.dtype == torch.uint64:
        return None
    narrowing.prepare_move(tensor, leaves_rows=False)
    with native.without_transforms():
        data = data.detach() if data.requires_grad else data
        data = data if data.is_cpu else data.cpu()
        return data if home is rows else data.index_select(0, rows.index_in(home))


def _kind(data: Tensor) -> type:
    return float if data.is_floating_point() else bool if data.dtype == torch.bool else int


def read(narrowing: Narrowing, value: object, kind: type | None = None) -> Number | None:
    """`kind(value)`, or `value.item()`. None unless that differs between the level's examples."""
    if type(value) is not Number:
        with native.without_modes():
            data = _data(narrowing, value)
            if data is None or data.numel() != data.shape[0] or data.is_complex():
                return None
            with native.without_transforms():
                data = data if data.ndim == 1 else data.reshape(-1)
                if kind is bool:
                    return Number(
                        data != 0 if data.dtype != torch.bool else data.clone(), narrowing
                    )
                value = Number(data.to(DTYPES[_kind(data)], copy=True), narrowing)
    if value.narrowing is not narrowing:
        return None
    number: Number = value if kind in (None, value.kind) else arithmetic.compute(kind, value)
    return number


def truth(narrowing: Narrowing, value: object) -> Tensor | None:
    """A mask of the rows for which the value is true, maybe its own data. Call it without modes."""
    if type(value) is Tensor and narrowing.number == 1 and narrowing.level.run.copies is None:
        data, dim = native.detach(value, 1)
        is_mask = dim == 0 and data.dtype is torch.bool and data.shape == (narrowing.rows.size,)
        if is_mask and type(data) is Tensor and data.is_cpu:
            return data
    number = read(narrowing, value, bool)
    return None if number is None else number.values()


def read_list(narrowing: Narrowing, tensor: Tensor) -> object:
    """`tensor.tolist()`, or None."""

    def nest(data: Tensor) -> object:
        return Number(data, narrowing) if data.ndim == 1 else [nest(x) for x in data.unbind(0)]

    with native.without_modes():
        data = _data(narrowing, tensor)
        if data is None or data.is_complex() or data.numel() > _LONGEST_LIST * data.shape[0]:
            return None
        with native.without_transforms():
            kept = data.movedim(0, -1).to(DTYPES[_kind(data)])
            return nest(kept.clone(memory_format=torch.contiguous_format))
