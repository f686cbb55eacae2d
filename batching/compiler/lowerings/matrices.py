"""Products, and the factorisations of small matrices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batching.compiler.arrays import SMALL, Array, Emitter, Index
from batching.compiler.ir.graph import Unsupported
from batching.compiler.ir.values import Value, constant, make
from batching.compiler.lowerings.kinds import Table, require

TABLE = Table()

_LARGEST_FACTORISED = 8


def _multiply(e: Emitter, out: Array, a: Array, b: Array) -> None:
    """Batches of matrices. Several results at a time share the loads of one factor."""
    count = a.shape[-1]
    axis = -1 if out.shape[-1] >= out.shape[-2] else -2
    block = next(n for n in (4, 3, 2, 1) if out.shape[axis] % n == 0)
    shape = list(out.shape)
    shape[axis] //= block

    def visit(index: Index) -> None:
        *batch, row, column = index
        rows = [row * block + n if axis == -2 else row for n in range(block)]
        columns = [column * block + n if axis == -1 else column for n in range(block)]

        def step(inner: Index, sums: Sequence[Value]) -> Sequence[Value]:
            left = {x: e.read(a, (*batch, x, *inner)) for x in dict.fromkeys(rows)}
            right = {x: e.read(b, (*batch, *inner, x)) for x in dict.fromkeys(columns)}
            pairs = [(left[x], right[y]) for x, y in zip(rows, columns)]
            if type(inner[0]) is int and inner[0] == 0:
                return [x * y for x, y in pairs]
            if out.type.is_float:
                return [make("fma", x, y, total) for (x, y), total in zip(pairs, sums)]
            return [total + x * y for (x, y), total in zip(pairs, sums)]

        sums = e.fold(
            [count], [constant(0, out.type)] * block, step, max(4, 64 // max(out.size, 1))
        )
        for x, y, total in zip(rows, columns, sums):
            e.write(out, (*batch, x, y), e.convert(total, out.dtype))

    e.each(shape, visit, SMALL if out.size <= SMALL else 1)


def _as_matrix(x: Array, *dims: int) -> Array:
    """With dims of size 1 in these places."""
    shape, strides = list(x.shape), list(x.strides)
    for dim in dims:
        shape.insert(dim, 1)
        strides.insert(dim, 0)
    return x._replace(shape=tuple(shape), strides=tuple(strides))


@TABLE.lowering("mm bmm")
def _mm(e: Emitter, out: Array, /, self: Array, mat2: Array) -> None:
    _multiply(e, out, self, mat2)


@TABLE.lowering("mv")
def _mv(e: Emitter, out: Array, /, self: Array, vec: Array) -> None:
    _multiply(e, _as_matrix(out, 1), self, _as_matrix(vec, 1))


@TABLE.lowering("dot")
def _dot(e: Emitter, out: Array, /, self: Array, tensor: Array) -> None:
    _multiply(e, _as_matrix(out, 0, 0), _as_matrix(self, 0), _as_matrix(tensor, 1))


TABLE.composite("vdot")(lambda self, other: self @ other)


@TABLE.composite("addmm addmv baddbmm")
def _add_product(self: Tensor, beta: Any, alpha: Any, **factors: Tensor) -> Tensor:
    product = torch.matmul(*factors.values())
    if not product.is_floating_point():
        alpha, beta = int(alpha), int(beta)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (self if beta == 1 else self * beta)


@TABLE.composite("convolution")
def _convolve(input: Tensor, weight: Tensor, bias: Any, **options: Any) -> Tensor:
    if options["transposed"]:
        raise Unsupported("a kernel has no transposed convolution")
    rank, groups = input.ndim - 2, options["groups"]
    strides, paddings, dilations = (
        [*options[key]] * (rank // len(options[key])) for key in ("stride", "padding", "dilation")
    )
    x = torch.nn.functional.pad(input, [n for n in paddings[::-1] for _ in "ab"])
    for dim, (size, stride, gap) in enumerate(zip(weight.shape[2:], strides, dilations), 2):
        x = x.unfold(dim, (size - 1) * gap + 1, stride)[..., ::gap]
    places = x.shape[2 : 2 + rank]
    windows = x.flatten(-rank).flatten(2, -2).mT.unflatten(1, (groups, -1)).flatten(2, 3)
    found = weight.flatten(1).unflatten(0, (groups, -1)) @ windows
    found = found.flatten(1, 2) if bias is None else found.flatten(1, 2) + bias[:, None]
    return found.unflatten(2, places)  # type: ignore[no-any-return, no-untyped-call]


def _rows(a: Tensor) -> list[Tensor]:
    if not 0 < a.shape[-1] <= _LARGEST_FACTORISED:
        raise Unsupported(f"a kernel factorises no matrix of size {a.shape[-1]}")
    return list(a.unbind(-2))


def _eliminate(a: Tensor, b: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Gauss's method with partial pivoting: the rows of both sides, and the sign of the swaps.

    A row of the triangle starts at the diagonal. An example whose matrix is singular leaves.
    """
    left, right, sign = _rows(a), list(b.unbind(-2)), torch.ones(a.shape[:-2], dtype=a.dtype)
    for k in range(len(left)):
        for i in range(k + 1, len(left)):
            swaps = left[i][..., :1].abs() > left[k][..., :1].abs()
            for rows in left, right:
                rows[k], rows[i] = rows[i].where(swaps, rows[k]), rows[k].where(swaps, rows[i])
            sign = sign.where(~swaps[..., 0], -sign)
        # Rounding decides whether LAPACK finds a pivot this small to be zero.
        require(
            left[k][..., 0].abs() > a[..., k].detach().abs().sum(-1) * 16 * torch.finfo(a.dtype).eps
        )
        for i in range(k + 1, len(left)):
            factor = left[i][..., :1] / left[k][..., :1]
            left[i], right[i] = (
                left[i][..., 1:] - factor * left[k][..., 1:],
                right[i] - factor * right[k],
            )
    return left, right, sign


def _substitute(left: list[Tensor], right: list[Tensor]) -> Tensor:
    found: list[Tensor] = []
    for row, value in zip(left[::-1], right[::-1]):
        for n, known in enumerate(found, 1):
            value = value - row[..., n : n + 1] * known
        found.insert(0, value / row[..., :1])
    return torch.stack(found, -2)


def _solve(a: Tensor, b: Tensor) -> Tensor:
    return _substitute(*_eliminate(a, b)[:2])


# PyTorch's public functions drop the factors that these return, so None stands for them.


@TABLE.composite("_linalg_solve_ex")
def _solve_ex(A: Tensor, B: Tensor, left: bool, check_errors: bool) -> Any:
    if B.ndim == 1 or (B.ndim == A.ndim - 1 and B.shape == A.shape[:-1]):
        return _solve(A if left else A.mT, B[..., None])[..., 0], None, None, None
    return _solve(A, B) if left else _solve(A.mT, B.mT).mT, None, None, None


@TABLE.composite("linalg_inv_ex")
def _inverse(A: Tensor, check_errors: bool) -> Any:
    return _solve(A, torch.eye(A.shape[-1], dtype=A.dtype)), None


def _pivots(a: Tensor) -> tuple[Tensor, Tensor]:
    rows, _, sign = _eliminate(a, a[..., :0])
    return torch.stack([row[..., 0] for row in rows], -1), sign


@TABLE.composite("_linalg_det")
def _det(A: Tensor) -> Any:
    pivots, sign = _pivots(A)
    return pivots.prod(-1) * sign, None, None


@TABLE.composite("_linalg_slogdet")
def _slogdet(A: Tensor) -> Any:
    pivots, sign = _pivots(A)
    return pivots.sign().prod(-1) * sign, pivots.abs().log().sum(-1), None, None


@TABLE.composite("_linalg_check_errors")
def _check_errors(info: Tensor, **_: Any) -> None:
    require(info == 0)


@TABLE.composite("linalg_solve_triangular")
def _solve_triangular(
    self: Tensor, B: Tensor, upper: bool, left: bool, unitriangular: bool
) -> Tensor:
    if not left:
        return _solve_triangular(self.mT, B.mT, not upper, True, unitriangular).mT
    if not upper:
        return _solve_triangular(self.flip(-1, -2), B.flip(-2), True, True, unitriangular).flip(-2)
    if unitriangular:
        self = self.triu(1) + torch.eye(self.shape[-1], dtype=self.dtype)
    require(self.diagonal(0, -2, -1) != 0)
    return _substitute([row[..., n:] for n, row in enumerate(_rows(self))], list(B.unbind(-2)))


@TABLE.composite("cholesky_solve")
def _cholesky_solve(self: Tensor, input2: Tensor, upper: bool) -> Tensor:
    lower = input2.mT if upper else input2
    # It reads one triangle, and gives a gradient to both.
    used, whole = lower.detach().tril(), lower @ lower.mT
    return _solve(used @ used.mT + (whole - whole.detach()), self)


@TABLE.composite("linalg_cholesky_ex")
def _cholesky(self: Tensor, upper: bool, check_errors: bool) -> Any:
    # It reads one triangle, and shares the gradient between the two.
    mean = (self + self.mT) / 2
    rest, columns = (self.mT if upper else self).detach() + (mean - mean.detach()), []
    for k in range(len(_rows(self))):
        require(rest[..., 0, 0] > 0)
        column = rest[..., 0] / rest[..., :1, 0].sqrt()
        columns.append(torch.nn.functional.pad(column, (k, 0)))
        rest = rest[..., 1:, 1:] - column[..., 1:, None] * column[..., None, 1:]
    return torch.stack(columns, -2 if upper else -1), None
