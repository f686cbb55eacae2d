"""The types in which rules are written."""

from collections.abc import Sequence

from torch import Tensor

# `Scalar` in an operator's schema.
Number = bool | int | float | complex
# For each argument, the dim of its examples, or None if it is shared.
Dims = Sequence[int | None]
# What a rule returns: the operator's result or results, and where they have their examples.
Result = tuple[Tensor, int | None]
Results = tuple[Sequence[Tensor | None], int | Dims]
