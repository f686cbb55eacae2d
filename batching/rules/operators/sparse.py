"""A shared sparse matrix times a mapped dense one: the examples become more columns, or rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from batching.core.internals import operators
from batching.rules.arguments import batch_first, is_mapped
from batching.rules.operators.annotations import Dims, Number, Result
from batching.rules.registry import Info, decomposition, rule


def _is_sparse_product(a: Tensor, b: Tensor, *rest: str) -> bool:
    return (
        a.layout != b.layout
        and torch.strided in (a.layout, b.layout)
        and is_mapped(b if b.layout == torch.strided else a)
    )


def _side_by_side(multiply: Callable[[Tensor], Tensor], dense: Tensor, dim: int | None) -> Result:
    columns = batch_first(dense, dim, 1).movedim(0, -2)
    product = multiply(columns.flatten(-2))
    return product.unflatten(-1, columns.shape[-2:]), product.ndim - 1


@rule("mm.default", "bmm.default", "_sparse_mm", when=_is_sparse_product)
def mm(info: Info, in_dims: Dims, a: Tensor, b: Tensor, *reduce: str) -> Result:
    if b.layout == torch.strided:
        return _side_by_side(lambda columns: info.op(a, columns, *reduce), b, in_dims[1])
    rows = batch_first(a, in_dims[0], info.batch_size).movedim(0, -3)
    product = info.op(rows.flatten(-3, -2), b, *reduce)
    return product.unflatten(-2, rows.shape[-3:-1]), product.ndim - 2


@rule("mv", when=lambda a, x: a.layout != torch.strided and x.ndim == 1)
def mv(info: Info, in_dims: Dims, a: Tensor, x: Tensor) -> Result:
    return torch.mm(a, batch_first(x, in_dims[1], info.batch_size).T), 1


def _is_unusual(x: Tensor, a: Tensor, b: Tensor, beta: Number = 1, alpha: Number = 1) -> bool:
    """The native kernel multiplies `x` by beta even if that is 0, and so lets a NaN through."""
    return (a.layout != b.layout or beta == 0) and x.layout == torch.strided


def _plus(x: Tensor, product: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """As in the plain operators, `x` is ignored if beta is 0, even where it is NaN."""
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else torch.add(product, x.expand_as(product), alpha=beta)


@decomposition("addmm.default", when=_is_unusual)
def addmm(x: Tensor, a: Tensor, b: Tensor, **scales: Number) -> Tensor:
    return _plus(x, torch.mm(a, b), **scales)


@decomposition("_sparse_addmm", when=lambda x, a, b, **scales: x.layout == torch.strided)
def sparse_addmm(x: Tensor, a: Tensor, b: Tensor, **scales: Number) -> Tensor:
    is_sparse = a.layout != torch.strided or b.layout != torch.strided
    return _plus(x, operators.sparse_mm(a, b) if is_sparse else torch.mm(a, b), **scales)
