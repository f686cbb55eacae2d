"""What the runs of one function have shown. That decides its speed, and never its result."""

import weakref
from collections.abc import Hashable
from types import CodeType

from batching.core.internals.native import saved_tensor_hooks

# What stopped the interpreter may lie in the data, so it gets another try after so many runs.
_RUNS_BEFORE_RETRY = 1024

_branching: weakref.WeakSet[CodeType] = weakref.WeakSet()


class Hints:
    def __init__(self) -> None:
        # The functions in which examples have disagreed. Others run natively for as long as they
        # may. A checkpoint around the map needs the same runs twice, so there none is known before.
        self.branching = _branching if saved_tensor_hooks(False) is None else weakref.WeakSet()
        # The places at which different values must not be joined, or not if they require grad.
        self.apart: set[Hashable] = set()
        self.apart_under_grad: set[Hashable] = set()
        # Whether the function asks which tensors require grad, so that those have to stay apart.
        self.minds_grad = False
        # Whether to interpret every function, so as to see every object and iterator being made.
        self.is_thorough = False
        # How many runs in a row have only found another function that branches.
        self.discoveries = 0
        # For how many more runs the function is to run natively, on up to how many examples.
        self.pause = self.pause_size = 0
        self.pause_reason = ""

    def start_pause(self, size: int, reason: str) -> None:
        self.pause, self.pause_size, self.pause_reason = _RUNS_BEFORE_RETRY, size, reason
        self.is_thorough = False

    def is_paused(self, size: int) -> bool:
        """Ask once for each run."""
        if not self.pause or size > self.pause_size:
            return False
        self.pause -= 1
        return True
