"""Linear algebra. A shared matrix is factorised once, and solves all examples as more columns."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.annotations import Dims, Result, Results
from batching.rules.operators.checks import agreed_size, checked_rule, fails, flattened
from batching.rules.registry import Info, rule


def _broadcast(
    info: Info, tensors: Sequence[Tensor], dims: Dims, ranks: Sequence[int]
) -> list[Tensor]:
    """The tensors with equal leading dims, the examples first. Each keeps its last `rank` dims."""
    fronts = [batch_first(x, dim, info.batch_size) for x, dim in zip(tensors, dims)]
    leading = max(x.ndim - rank for x, rank in zip(fronts, ranks))
    fronts = [
        x[(slice(None),) + (None,) * (leading + rank - x.ndim)] for x, rank in zip(fronts, ranks)
    ]
    shape = torch.broadcast_shapes(*(x.shape[:leading] for x in fronts))
    return [x.expand(*shape, *x.shape[leading:]) for x in fronts]


def _have_ranks(tensors: Sequence[Tensor], dims: Dims, ranks: Sequence[int]) -> bool:
    return all(len(example_shape(x, dim)) >= rank for x, dim, rank in zip(tensors, dims, ranks))


def _as_columns(solve: Callable[[Tensor], Tensor], b: Tensor, left: bool) -> Tensor:
    """Apply a shared linear map to all examples of `b`, which are in dim 0 before and after."""
    if left:
        return (
            solve(b.movedim(0, -2).flatten(-2))
            .unflatten(-1, (b.shape[0], b.shape[-1]))
            .movedim(-2, 0)
        )
    return (
        solve(b.movedim(0, -3).flatten(-3, -2))
        .unflatten(-2, (b.shape[0], b.shape[-2]))
        .movedim(-3, 0)
    )


def _with_factors(
    info: Info,
    in_dims: Dims,
    factors: Sequence[Tensor],
    b: Tensor,
    left: bool,
    solve: Callable[..., Tensor],
) -> Result:
    """`solve(*factors, b)`, for a matrix and perhaps a vector that goes with it."""
    tensors, ranks = (*factors, b), (*(2, 1)[: len(factors)], 2)
    if not _have_ranks(tensors, in_dims, ranks):
        return NotImplemented
    if all(dim is None for dim in in_dims[: len(factors)]):
        b = batch_first(b, in_dims[len(factors)], info.batch_size)
        return _as_columns(lambda columns: solve(*factors, columns), b, left), 0
    return solve(*_broadcast(info, tensors, in_dims, ranks)), 0


@checked_rule("linalg_lu_solve")
def lu_solve(
    info: Info, in_dims: Dims, lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool
) -> Result:
    def solve(*args: Tensor) -> Tensor:
        return info.op(*args, left=left, adjoint=adjoint)

    return _with_factors(info, in_dims, (lu, pivots), b, left, solve)


@checked_rule("linalg_ldl_solve")
def ldl_solve(
    info: Info, in_dims: Dims, ld: Tensor, pivots: Tensor, b: Tensor, hermitian: bool
) -> Result:
    def solve(*args: Tensor) -> Tensor:
        return info.op(*args, hermitian=hermitian)

    return _with_factors(info, in_dims, (ld, pivots), b, True, solve)


@checked_rule("linalg_solve_triangular")
def solve_triangular(
    info: Info, in_dims: Dims, a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool
) -> Result:
    def solve(*args: Tensor) -> Tensor:
        return info.op(*args, upper=upper, left=left, unitriangular=unit)

    return _with_factors(info, in_dims, (a,), b, left, solve)


@checked_rule("cholesky_solve")
def cholesky_solve(info: Info, in_dims: Dims, b: Tensor, factor: Tensor, upper: bool) -> Result:
    def solve(factor: Tensor, b: Tensor) -> Tensor:
        return info.op(b, factor, upper)

    return _with_factors(info, (in_dims[1], in_dims[0]), (factor,), b, True, solve)


@checked_rule("ormqr")
def ormqr(
    info: Info, in_dims: Dims, a: Tensor, tau: Tensor, b: Tensor, left: bool, transpose: bool
) -> Result:
    def multiply(*args: Tensor) -> Tensor:
        return info.op(*args, left, transpose)

    return _with_factors(info, in_dims, (a, tau), b, left, multiply)


@checked_rule("linalg_lu")
def lu(info: Info, in_dims: Dims, a: Tensor, pivot: bool) -> Results:
    if not _have_ranks([a], in_dims, [2]):
        return NotImplemented
    return info.op(batch_first(a, in_dims[0], info.batch_size), pivot=pivot), (
        0 if pivot else None,
        0,
        0,
    )


def _is_vector(a: torch.Size, b: torch.Size) -> bool:
    """How PyTorch reads one example's right-hand side. The batch dim must not change that."""
    return len(b) == 1 or b == a[:-1]


def _in_example_layout(a: Tensor) -> Tensor:
    """Derivatives assume that the transpose was factorised if the example was contiguous."""
    return a.contiguous() if a.numel() and a[0].is_contiguous() else a


@rule("_linalg_det", "_linalg_slogdet", when=lambda a: a.ndim >= 2)
def determinant(info: Info, in_dims: Dims, a: Tensor) -> Results:
    return info.op(_in_example_layout(batch_first(a, in_dims[0], info.batch_size))), 0


@checked_rule("_linalg_solve_ex")
def solve(info: Info, in_dims: Dims, a: Tensor, b: Tensor, left: bool, check: bool) -> Results:
    size, shape = info.batch_size, example_shape(a, in_dims[0])
    is_vector = _is_vector(shape, example_shape(b, in_dims[1]))
    if not _have_ranks((a, b), in_dims, (2, 1)) or (is_vector and not left):
        return NotImplemented
    b = batch_first(b, in_dims[1], size)
    b = b.unsqueeze(-1) if is_vector else b
    # With equal ranks, the right-hand side is never taken for a vector.
    missing = len(shape) + 1 - b.ndim
    b = b[(slice(None),) + (None,) * missing]
    factors: list[Tensor] = []

    def solved(matrix: Tensor, columns: Tensor) -> Tensor:
        result, *rest = info.op(matrix, columns, left=left, check_errors=check)
        factors.extend(rest)
        return result

    if in_dims[0] is None:
        result = _as_columns(lambda columns: solved(a, columns), b, left)
    else:
        a = _in_example_layout(batch_first(a, in_dims[0], info.batch_size))
        result = solved(a[(slice(None),) + (None,) * -missing], b)
        factors = [x.flatten(0, max(-missing, 0)) for x in factors]
    dim = None if in_dims[0] is None else 0
    return (result.squeeze(-1) if is_vector else result, *factors), (0, dim, dim, dim)


@checked_rule("linalg_lstsq")
def lstsq(
    info: Info, in_dims: Dims, a: Tensor, b: Tensor, rcond: float | None, driver: str | None
) -> Results:
    shape, given = example_shape(a, in_dims[0]), example_shape(b, in_dims[1])
    is_vector = _is_vector(shape, given)
    if len(shape) < 2 or len(given) + is_vector != len(shape) or info.batch_size == 0:
        return NotImplemented
    a, b = (batch_first(x, dim, info.batch_size) for x, dim in zip((a, b), in_dims))
    solution, *rest = info.op(a, b.unsqueeze(-1) if is_vector else b, rcond, driver=driver)
    if driver in ("gelsd", "gelss") and shape[-2] > shape[-1]:
        # These give residuals only if all matrices have full rank.
        is_full = flattened(rest[1] == shape[-1]).all(1)
        agreed_size(is_full, "whether lstsq gives residuals", 'Pass driver="gelsy".')
    dims = [None if x.shape == (0,) else 0 for x in rest]
    return (solution.squeeze(-1) if is_vector else solution, *rest), (0, *dims)


@checked_rule("linalg_pinv.atol_rtol_tensor", when=lambda a, **options: a.numel() == 0)
def pinv_of_empty(info: Info, in_dims: Dims, a: Tensor, *options: object) -> Result:
    if not _have_ranks([a], in_dims, [2]):
        return NotImplemented
    return info.op(batch_first(a, in_dims[0], info.batch_size), hermitian=options[2]), 0


@checked_rule("linalg_matrix_rank.atol_rtol_tensor")
def matrix_rank(
    info: Info, in_dims: Dims, a: Tensor, atol: Tensor | None, rtol: Tensor | None, hermitian: bool
) -> Result:
    if not _have_ranks([a], in_dims, [2]):
        return NotImplemented
    given = [(x, dim) for x, dim in zip((a, atol, rtol), in_dims) if x is not None]
    tensors, dims = zip(*given)
    a, *found = _broadcast(info, tensors, dims, (2, 0, 0))
    atol, rtol = (None if x is None else found.pop(0) for x in (atol, rtol))
    return info.op(a, atol=atol, rtol=rtol, hermitian=hermitian), 0


@checked_rule("_linalg_check_errors")
def check_errors(
    info: Info, in_dims: Dims, codes: Tensor, name: str, is_matrix: bool
) -> tuple[None, None]:
    """Code that catches a LinAlgError, to add jitter say, catches it only for those that fail."""
    codes = batch_first(codes, in_dims[0], info.batch_size)
    if fails(codes != 0):
        return NotImplemented
    # A traced graph has yet to make the check.
    return info.op(codes, name, is_matrix=False), None
