"""The formulas for linear algebra. See formulas.py for their form."""

from collections.abc import Sequence

import torch
from torch import Tensor, linalg

from batching.core.internals import autograd
from batching.jacobians.formulas import moving_part, product


def _most_derivatives() -> int:
    """One for each open transform that differentiates, and two for ordinary autograd around."""
    return autograd.count_derivatives() + 2


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1)


def _solved(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    factors, pivots, _ = linalg.lu_factor_ex(a)
    return linalg.lu_solve(factors, pivots, b, left=left)


def solve(
    value: object, input: Tensor, other: Tensor, left: bool = True, check_errors: bool = False
) -> Tensor:
    is_vector = other.ndim == 1 or other.shape == input.shape[:-1]
    return _solved(input, other[..., None] if is_vector else other, left)


def tensorsolve(
    value: Tensor, input: Tensor, other: Tensor, dims: Sequence[int] | None = None
) -> Tensor:
    if dims:
        input = input.movedim(list(dims), list(range(-len(dims), 0)))
    return _solved(input.reshape(other.numel(), -1), other.reshape(-1, 1))


def cholesky_solve(value: Tensor, input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    lower = input2.mH if upper else input2
    half = linalg.solve_triangular(lower, input, upper=False)
    return linalg.solve_triangular(lower.mH, half, upper=True)


def cholesky_inverse(value: Tensor, input: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(value, _identity(input), input, upper)


def _hermitian(x: Tensor) -> Tensor:
    """Reverse mode takes derivatives among Hermitian matrices. Forward mode needs telling."""
    change = moving_part(x)
    return x.detach() + (change + change.mH) / 2


def cholesky(
    value: object, input: Tensor, upper: bool = False, check_errors: bool = False
) -> Tensor:
    return linalg.cholesky_ex(_hermitian(input), upper=upper)[0]


def eigvalsh(value: Tensor, input: Tensor, UPLO: str = "L") -> Tensor:
    return linalg.eigvalsh(_hermitian(input), UPLO)


def eigh(value: tuple[Tensor, Tensor], input: Tensor, UPLO: str = "L") -> tuple[Tensor, Tensor]:
    return linalg.eigh(_hermitian(input), UPLO)


def nested_eigh(
    value: tuple[Tensor, Tensor], input: Tensor, UPLO: str = "L"
) -> tuple[Tensor, Tensor]:
    values, vectors = _perturbed(*value, value[1].mH @ moving_part(_hermitian(input)) @ value[1])
    return values.real, vectors


def nested_eigvalsh(value: Tensor, input: Tensor, UPLO: str = "L") -> Tensor:
    return nested_eigh(linalg.eigh(input.detach(), UPLO), input)[0]


def nested_eig(value: tuple[Tensor, Tensor], input: Tensor) -> tuple[Tensor, Tensor]:
    vectors = value[1]
    return _perturbed(*value, _solved(vectors, moving_part(input).to(vectors.dtype) @ vectors))


def _perturbed(values: Tensor, vectors: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenpairs after a change, given in their basis. Each round adds one order."""
    mixture = identity = _identity(change)
    gaps = values[..., None, :] - values[..., None]
    # As in PyTorch's own derivative, the vectors of a repeated value have none.
    inverse_gaps = (1 - identity) / (gaps + identity)
    for _ in range(_most_derivatives()):
        pushed = change @ mixture
        shifts = _diagonal(pushed)
        mixture = identity + (pushed - mixture * shifts[..., None, :]) * inverse_gaps
    vectors = vectors @ mixture
    return values + shifts, vectors * (vectors * vectors.conj()).real.sum(-2, keepdim=True).rsqrt()


def slogdet(value: tuple[Tensor, Tensor], input: Tensor) -> tuple[Tensor, Tensor]:
    diagonal = _diagonal(linalg.lu_factor_ex(input)[0])
    sizes = diagonal.abs()
    sign = value[0] * product(diagonal / sizes / diagonal.detach().sgn())
    return sign if input.is_complex() else value[0], sizes.log().sum(-1)


def logdet(value: Tensor, input: Tensor) -> Tensor:
    diagonal = _diagonal(linalg.lu_factor_ex(input)[0])
    return (diagonal / diagonal.detach()).log().sum(-1)


def det(value: Tensor, input: Tensor) -> Tensor:
    """Right at singular matrices and at repeated singular values too.

    In the basis of the singular vectors the matrix is diagonal. The large values are eliminated,
    and the block of the smallest ones is expanded as a polynomial, which divides by nothing.
    """
    large = input.shape[-1] - _most_derivatives()
    if large <= 0:
        return _expanded(input)
    # Scaling first keeps the small singular values of a badly scaled matrix accurate.
    scale = torch.ones_like(value)
    for dim in (-1, -2):
        sizes = input.detach().abs().amax(dim, keepdim=True)
        sizes = torch.where(sizes > 0, sizes, 1)
        input, scale = input / sizes, scale * sizes.squeeze(dim).prod(-1)
    left, values, right = linalg.svd(input.detach().nan_to_num(0, 0, 0))
    # With so many values at zero, every derivative that can be asked for is zero too.
    vanishes = values[..., large - 1] <= torch.finfo(values.dtype).eps * values[..., 0]
    values = torch.where(vanishes[..., None], 1, values)
    matrix = values.diag_embed() + left.mH @ moving_part(input) @ right.mH
    top, bottom = matrix[..., :large, :], matrix[..., large:, :]
    factors, pivots, _ = linalg.lu_factor_ex(top[..., :large])
    eliminated = bottom[..., :large] @ linalg.lu_solve(factors, pivots, top[..., large:])
    scale = scale * linalg.det(left @ right) * ~vanishes
    return scale * product(_diagonal(factors)) * _expanded(bottom[..., large:] - eliminated)


def _expanded(x: Tensor) -> Tensor:
    """The determinant by Bird's algorithm, which only adds and multiplies."""
    size, power = x.shape[-1], x
    for _ in range(size - 1):
        later = _diagonal(power)[..., None] * torch.ones_like(x.detach()).tril(-1)
        power = (power.triu(1) - later.sum(-2).diag_embed()) @ x
    return power[..., 0, 0] * (-1) ** (size - 1)


def _reflected(vectors: Tensor, tau: Tensor, columns: int) -> Tensor:
    """The first columns of a product of Householder reflections."""
    identity = _identity(vectors.mT)
    result = identity[:, :columns].expand(*vectors.shape[:-1], columns)
    for n in reversed(range(tau.shape[-1])):
        v = vectors[..., n : n + 1].tril(-n - 1) + identity[:, n : n + 1]
        result = result - (tau[..., n, None, None] * v) @ (v.mH @ result)
    return result


def householder_product(value: Tensor, input: Tensor, tau: Tensor) -> Tensor:
    return _reflected(input, tau, input.shape[-1])


def orgqr(value: Tensor, input: Tensor, input2: Tensor) -> Tensor:
    return householder_product(value, input, input2)


def ormqr(
    value: Tensor,
    input: Tensor,
    input2: Tensor,
    input3: Tensor,
    left: bool = True,
    transpose: bool = False,
) -> Tensor:
    q = _reflected(input, input2, input.shape[-2])
    q = q.mH if transpose else q
    return q @ input3 if left else input3 @ q
