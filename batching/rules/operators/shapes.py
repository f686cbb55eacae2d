"""Operators that move elements, where the native kernels miss a case."""

from functools import partial

import torch
from torch import Tensor

from batching.core.internals.dispatcher import Op
from batching.rules import registry
from batching.rules.arguments import batch_first
from batching.rules.generic import pointwise
from batching.rules.operators.annotations import Dims, Result
from batching.rules.registry import Info, decomposition, rule


@decomposition("roll", when=lambda x, shifts, dims: x.ndim == 0)
def roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if dims:
        raise IndexError(f"roll got dims={dims} for a 0-d tensor, which has none. Leave them out.")
    return x.unsqueeze(0).roll(shifts).squeeze(0)


@decomposition("flip", when=lambda x, dims: x.ndim == 0)
def flip(x: Tensor, dims: list[int]) -> Tensor:
    return x.unsqueeze(0).flip(dims).squeeze(0)


def _with_source_cast(op: Op, x: Tensor, source: Tensor, *args: int | None) -> Tensor:
    return op(x, source.to(x.dtype), *args)


def _differ_in_dtype(x: Tensor, source: Tensor, *args: int | None) -> bool:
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


@decomposition("block_diag")
def block_diag(tensors: list[Tensor]) -> Tensor:
    """The native kernel loops over the examples."""
    if any(x.ndim > 2 for x in tensors):
        shapes = [list(x.shape) for x in tensors]
        raise RuntimeError(f"block_diag takes tensors of 2 or fewer dimensions, but got {shapes}.")
    blocks = [torch.atleast_2d(x) for x in pointwise.promote(tensors)]
    rows, left, width = [], 0, sum(block.shape[1] for block in blocks)
    for block in blocks:
        rows.append(torch.constant_pad_nd(block, (left, width - left - block.shape[1])))
        left += block.shape[1]
    return torch.cat(rows)


@rule("grid_sampler_2d", "grid_sampler_3d", when=lambda x, grid, *_: 2 < x.ndim == grid.ndim)
def grid_sampler(info: Info, in_dims: Dims, x: Tensor, grid: Tensor, *options: int) -> Result:
    """The examples join the channels, the first dim of the grid, or the batch of both."""
    size, (x_dim, grid_dim) = info.batch_size, in_dims[:2]
    if grid_dim is None:
        x = batch_first(x, x_dim, size).transpose(0, 1)
        return info.op(x.flatten(1, 2), grid, *options).unflatten(1, x.shape[1:3]), 1
    if x_dim is None:
        grid = grid.movedim(grid_dim, 1)
        return info.op(x, grid.flatten(1, 2), *options).unflatten(2, grid.shape[1:3]), 2
    x, grid = batch_first(x, x_dim, size), batch_first(grid, grid_dim, size)
    return info.op(x.flatten(0, 1), grid.flatten(0, 1), *options).unflatten(0, x.shape[:2]), 0
