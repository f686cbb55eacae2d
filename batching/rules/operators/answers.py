"""Operators that give Python an answer about a tensor: its truth, its value, its equality."""

import torch
from torch import Tensor

from batching.core import questions
from batching.core.internals import native
from batching.rules.registry import decomposition

_BRANCH_CURE = "Use torch.where, batching.cond or batching.while_loop to stay in one run."


def _truth(condition: Tensor) -> bool:
    answer = questions.agree(condition, "Python asks a mapped tensor for a bool", _BRANCH_CURE)
    with native.without_transforms():
        return bool(answer)


@decomposition("is_nonzero", when=lambda x: x.numel() == 1)
def is_nonzero(x: Tensor) -> bool:
    return _truth(x if x.dtype == torch.bool else x != 0)


@decomposition("is_nonzero", "item", "_local_scalar_dense", when=lambda x: x.numel() != 1)
def ambiguous(x: Tensor) -> bool:
    raise RuntimeError(
        f"A tensor of shape {list(x.shape)} has {x.numel()} elements, so it is ambiguous as one "
        f"Python value. Reduce it first, with .any(), .all() or .sum()."
    )


@decomposition("item", "_local_scalar_dense")
def item(x: Tensor) -> object:
    exact = not (x.is_floating_point() or x.is_complex())
    answer = questions.agree(
        x,
        f"Python asks a mapped tensor for {'an int' if exact else 'a float'}",
        "Keep the value in a tensor, or move that part into batching.per_example.",
        split=exact,
    )
    with native.without_transforms():
        return answer.item()


@decomposition("equal")
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and _truth((a == b).all())


@decomposition("allclose")
def allclose(a: Tensor, b: Tensor, rtol: float, atol: float, equal_nan: bool) -> bool:
    return _truth(torch.isclose(a, b, rtol, atol, equal_nan).all())
