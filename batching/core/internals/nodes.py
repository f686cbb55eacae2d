"""Private facts about the nodes of an autograd graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The number that the next node of this thread will get.
next_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]


def number_of(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def zero_gradients(node: Any) -> list[Tensor]:
    """What the node takes in a backward pass, all zero."""
    return [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in node._input_metadata]
