"""Operators that move elements, where the native kernels miss a case."""

from functools import partial
from typing import Any

from torch import Tensor

from batching.core.dispatcher import Op
from batching.rules import registry
from batching.rules.registry import decomposition


@decomposition("roll", when=lambda x, shifts, dims: x.ndim == 0)
def roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if dims:
        raise IndexError(f"roll got dims={dims} for a 0-d tensor, which has none. Leave them out.")
    return x.unsqueeze(0).roll(shifts).squeeze(0)


@decomposition("flip", when=lambda x, dims: x.ndim == 0)
def flip(x: Tensor, dims: list[int]) -> Tensor:
    return x.unsqueeze(0).flip(dims).squeeze(0)


def _with_source_cast(op: Op, x: Tensor, source: Tensor, *args: Any) -> Tensor:
    return op(x, source.to(x.dtype), *args)


def _differ_in_dtype(x: Tensor, source: Tensor, *args: Any) -> bool:
    return x.dtype != source.dtype


for _op in registry.overloads(["select_scatter", "slice_scatter", "diagonal_scatter"]):
    decomposition(_op, when=_differ_in_dtype)(partial(_with_source_cast, _op))


@decomposition("tril", "triu", when=lambda x, diagonal: x.ndim < 2)
def triangle(x: Tensor, diagonal: int) -> Tensor:
    """The native kernels would take the dim of the examples for the rows."""
    raise RuntimeError(f"tril and triu need at least 2 dimensions, but got shape {list(x.shape)}.")


@decomposition("fill_.Tensor", when=lambda x, value: value.ndim > 0)
def fill_(x: Tensor, value: Tensor) -> Tensor:
    raise RuntimeError(f"fill_ takes a 0-d value, but got shape {list(value.shape)}. Use copy_.")
