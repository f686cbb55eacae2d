"""Python control flow on groups of examples, which part at a branch and meet again after it."""

from batching.rejoin.entry import Interpreted as interpreted
from batching.rejoin.entry import (
    as_tensors,
    call_back,
    call_in_function,
    mapped_numbers,
    means,
    transparent,
)

__all__ = [
    "as_tensors",
    "call_back",
    "call_in_function",
    "interpreted",
    "mapped_numbers",
    "means",
    "transparent",
]
