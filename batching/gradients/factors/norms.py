"""Each example's norm, and a bound on what the example adds to a weighted sum at weight 1.

The bound is the norm plus a *slack* for rounding, in the norm and in the weighted sum. Rounding
grows with the size of the steps, so the slack matters only where they cancel, overflow or
underflow. On a CPU such examples are measured again in double precision, and their parameter is
then *delicate*: its weighted sum needs that precision too. An accelerator would have to wait to
learn of them, and so keeps the slack.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from batching.core.internals import symbols
from batching.gradients.factors import gram
from batching.gradients.factors.sums import ParameterGradient
from batching.gradients.factors.terms import Dense, Lookup, Outer, Patches, Routed, Term
from batching.kernels import precision

# vector_norm on a CPU loses digits in longer sums.
_LONGEST_SUM = 1 << 10
# Up to this many elements, converting to float64 costs less than checking for overflow.
_FEW_ON_CPU = 1 << 14
_FEW_ELSEWHERE = 1 << 22
# A float32 norm in this range has lost nothing to overflow or underflow.
_SAFE = 1e-14, 1e14
# The rounding error of an entry of a Gram matrix, in epsilons of its size.
_GRAM_ERROR = 16
# What two bfloat16 pieces miss of a float32.
_ERROR_OF_HALVES = 2.0**-16
# A slack above this share of the norm is worth a second measurement.
TOLERATED = 2.0**-13


class Measure(NamedTuple):
    """Both tensors are `[examples]`, of the device's widest dtype."""

    norms: Tensor
    bounds: Tensor
    is_delicate: bool = False


class Rounding(NamedTuple):
    """How errors follow from `gram.Squares`. Parameters that share it can be finished together."""

    of_squares: float
    of_sum: float
    tiny: float

    def measure(self, squares: gram.Squares) -> Measure:
        total, unsigned, factors = torch.stack(squares).to(precision.widest(squares.total.device))
        # An overflow to minus infinity must not pass for zero.
        total = total.abs()
        # What is in proportion to the norm itself is the rounding of the result.
        upper = total + (unsigned - total).clamp_min_(0).mul_(self.of_squares)
        if self.tiny:
            upper += (factors + 1).mul_(self.tiny)
        norms = total.sqrt()
        slack = (unsigned.sqrt() - norms).clamp_min_(0).mul_(self.of_sum)
        return Measure(norms, upper.sqrt_().add_(slack))


class Unfinished(NamedTuple):
    """Finishing takes a dozen small kernels, which an accelerator should run once for all."""

    squares: gram.Squares
    rounding: Rounding


def measure(gradient: ParameterGradient, bounded: bool) -> Measure | Unfinished:
    """Unless `bounded`, the bounds may be no more than the norms."""
    term = gradient.whole_term()
    if isinstance(term, Dense):
        norms = row_norms(term.values)
        return Measure(norms, norms)
    is_readable = precision.is_readable(gradient.tensors()[0])
    if isinstance(term, Outer) and term.steps() == 1 and is_readable:
        left, right = _unchecked_norms(term.left), _unchecked_norms(term.right)
        if _are_safe(left.tolist() + right.tolist()):
            norms = (left * right).double()
            return Measure(norms, norms)
    if isinstance(term, Outer) and precision.is_checked_later(term.left) and term.steps() == 1:
        return _of_one_step(term)
    with precision.full_float32():
        if not gram.suits(gradient):
            found = _by_forming(gradient, bounded)
        elif is_readable:
            found = _by_gram(gradient)
        else:
            return Unfinished(gram.squares(gradient), _rounding(gradient))
        return _repaired(gradient, found, bounded) if is_readable else found


def _of_one_step(term: Outer) -> Measure:
    """A factor outside the safe range may underflow when it is weighted, and so has no bound."""
    sides = torch.stack([row_norms(term.left), row_norms(term.right)])
    norms = sides[0] * sides[1]
    is_safe = ((sides > _SAFE[0]) & (sides < _SAFE[1])).all(0) | (sides == 0).any(0)
    return Measure(norms, norms.where(is_safe, math.inf))


def scratch_each(gradient: ParameterGradient) -> int:
    """About how many elements of scratch memory `measure` needs for each example."""
    held = sum(x.numel() for x in gradient.tensors()) // len(gradient)
    return held + (_steps(gradient) ** 2 if gram.suits(gradient) else gradient.shape.numel())


def _repaired(gradient: ParameterGradient, found: Measure, bounded: bool) -> Measure:
    norms, bounds, _ = found
    if bounds is norms:
        return found
    # A difference of infinities is NaN, which fails the test as it should.
    if not (rows := _rows_where_not((bounds - norms <= TOLERATED * norms).tolist())):
        return found
    doubted = gradient.take(rows).widened()
    if doubted.dtype != gradient.dtype and gram.suits(doubted):
        again = _repaired(doubted, _by_gram(doubted), bounded)
    else:
        again = _by_forming(doubted, bounded)
    norms[rows], bounds[rows] = again.norms, again.bounds
    return Measure(norms, bounds, any(0 < bound < math.inf for bound in again.bounds.tolist()))


def _by_gram(gradient: ParameterGradient) -> Measure:
    return _rounding(gradient).measure(gram.squares(gradient))


def _rounding(gradient: ParameterGradient) -> Rounding:
    info, steps = torch.finfo(gram.working_dtype(gradient)), _steps(gradient)
    of_sum = math.sqrt(steps) * (torch.finfo(gradient.dtype).eps + _scaling_error(gradient))
    # Double precision holds the products of any four float32 values that could matter.
    has_range = info.bits == 64 and all(
        x.dtype != torch.float64 for x in gradient.tensors() if x.is_floating_point()
    )
    tiny = 0.0 if has_range else info.tiny * steps * (1 << gradient.shape.numel().bit_length())
    return Rounding(_GRAM_ERROR * info.eps, of_sum, tiny)


def _by_forming(gradient: ParameterGradient, bounded: bool) -> Measure:
    norms = torch.cat([row_norms(block) for _, block in gradient.blocks()])
    if not bounded:
        return Measure(norms, norms)
    size = torch.stack([_size(term) for _, term in gradient.parts]).sum(0)
    growth = max(2, math.sqrt(_steps(gradient)) / 4)
    error = growth * torch.finfo(gradient.dtype).eps + _scaling_error(gradient)
    return Measure(norms, norms + (size - norms).clamp_min_(0).mul_(error))


def _steps(gradient: ParameterGradient) -> int:
    return symbols.at_most(sum(term.steps() for _, term in gradient.parts))


def _scaling_error(gradient: ParameterGradient) -> float:
    outers = (term.outer if isinstance(term, Routed) else term for _, term in gradient.parts)
    return _ERROR_OF_HALVES * any(
        isinstance(x, Outer) and x.is_weighted_in_halves() for x in outers
    )


def _size(term: Term) -> Tensor:
    """At least the sum of the norms of the steps, by the Cauchy-Schwarz inequality."""
    first, *others = term.tensors()
    if isinstance(term, Dense):
        return row_norms(first)
    if isinstance(term, Lookup):
        return row_norms(first) * math.sqrt(symbols.at_most(term.steps()))
    # The floor stands for a factor that underflows when it is weighted.
    floor = torch.finfo(precision.accumulator(first.dtype)).tiny ** 0.5
    if isinstance(term, Patches):
        # A pixel that no window covers may hold anything. Any other shows in the norm.
        left, right = (row_norms(x.nan_to_num(0, 0, 0)) + floor for x in (first, others[0]))
        return left * right * math.sqrt(term.weight.shape[2:].numel())
    return (row_norms(first) + floor) * (row_norms(others[0]) + floor)


def row_norms(values: Tensor) -> Tensor:
    """The L2 norm of each example, in the device's widest dtype.

    The squares of a large tensor on an accelerator can overflow to infinity, or underflow by
    `unseen`.
    """
    if values.ndim != 2:
        values = values.reshape(values.shape[0], math.prod(values.shape[1:]))
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj()).flatten(1)
    widest, is_readable = precision.widest(values.device), precision.is_readable(values)
    if precision.accumulator(values.dtype) == widest:
        return _scaled_norms(values.to(widest))
    few = _FEW_ON_CPU if is_readable else _FEW_ELSEWHERE
    if precision.is_checked_later(values) or symbols.guess(values.numel()) <= few:
        norms: Tensor = vector_norm(values, dim=1, dtype=widest)
        return norms
    norms = _unchecked_norms(values).to(widest)
    if is_readable and not _are_safe(found := norms.tolist()):
        rows = _rows_where_not(_are_safe([norm]) for norm in found)
        norms[rows] = vector_norm(values[rows], dim=1, dtype=widest)
    return norms


def unseen(elements: int) -> float:
    """The most that float32 norms of so many elements can lose to underflow."""
    return math.sqrt(elements * torch.finfo(torch.float32).tiny)


def _unchecked_norms(values: Tensor) -> Tensor:
    """Of rows, or of the factor of a term with one step."""
    dtype = precision.accumulator(values.dtype)
    if values.is_cpu and values.shape[-1] > _LONGEST_SUM:
        values = values.flatten(1)
        end = values.shape[1] // _LONGEST_SUM * _LONGEST_SUM
        runs = vector_norm(values[:, :end].unflatten(1, (-1, _LONGEST_SUM)), dim=2, dtype=dtype)
        values = runs if end == values.shape[1] else torch.cat([runs, values[:, end:]], 1)
        dtype = torch.float64
    norms: Tensor = vector_norm(values, dim=1 if values.ndim == 2 else (1, 2), dtype=dtype)
    return norms


def _scaled_norms(values: Tensor) -> Tensor:
    """For values that have no wider dtype to be squared in."""
    if not values.shape[1]:
        return values.sum(1)
    info = torch.finfo(values.dtype)
    largest = values.abs().amax(1).clamp_(info.tiny, info.max)
    norms: Tensor = vector_norm(values / largest[:, None], dim=1)
    return norms.mul_(largest)


def _are_safe(norms: list[float]) -> bool:
    return _SAFE[0] < min(norms) and max(norms) < _SAFE[1]


def _rows_where_not(flags: Iterable[bool]) -> list[int]:
    return [row for row, flag in enumerate(flags) if not flag]
