"""Private facts about the nodes of an autograd graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The number that the next node of this thread will get.
next_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]


def is_in_backward_pass() -> bool:
    """There a node that is called by hand may compute nothing, as that pass does not need it."""
    return bool(torch._C._current_graph_task_id() != -1)


def number_of(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def zero_gradients(node: Any, like: Tensor | None) -> list[Tensor]:
    """What the node takes in a backward pass, all zero, and mapped wherever `like` is."""
    zeros = torch.zeros if like is None else like.new_zeros
    return [zeros(x.shape, dtype=x.dtype, device=x.device) for x in node._input_metadata]


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> list[Tensor]:
    """It raises a RuntimeError if one of them has been freed, or changed in place."""
    is_python = isinstance(node, torch.autograd.function.BackwardCFunction)
    found = (
        [node.saved_tensors]
        if is_python
        else [getattr(node, x) for x in _saved_names(node.__class__)]
    )
    return [
        x for each in found for x in (each if type(each) is tuple else (each,)) if x is not None
    ]
