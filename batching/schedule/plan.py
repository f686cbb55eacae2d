"""What a mapped function remembers between calls, so that it pays for discovery once."""

from collections.abc import Callable
from typing import Any

import torch

from batching.core.errors import Place
from batching.core.levels import Refusal, Signal, Split
from batching.core.options import Options
from batching.core.values.inputs import Batch

# What led to the loop may lie in state that we cannot see, such as `model.training`.
_CALLS_BEFORE_RETRY = 64

Reason = tuple[str, str, Place]
# From a function to one that does the same, but lets its examples part and meet again in one run.
Rejoin = Callable[[Callable[..., Any]], Callable[..., Any] | None]


class Plan:
    watch = False
    # Whether the function differentiates inside the map, and so needs a grad level.
    grad = False
    # Whether it has split after drawing random numbers, and so should tape them from the start.
    tape = False
    # Whether its code may seed a generator, or put one back to an earlier state.
    seeds = restores = False
    # The places that make a tensor which an example is later written into.
    sites: frozenset[Any] = frozenset()
    # How many hooks the process had made when we last looked for those of the function.
    hooks_made = -1

    def __init__(self, options: Options, rejoin: Rejoin | None = None) -> None:
        self.options = options
        self.rejoined: Callable[..., Any] | None = None
        self.rejoin = rejoin
        self.warned: set[Any] = set()
        self.loops: dict[Any, tuple[Reason, int]] = {}
        self.estimates: dict[Any, Any] = {}
        # Whether a run of all the examples is the result as it stands.
        self.in_one_piece = (
            options.chunk_size is None
            and options.reduce is None
            and options.ragged != "list"
            and options.randomness != "same"
            and not options.progress
        )
        # Whether a call on bare tensors may take the shortcut. It ends with the first lesson.
        self.is_plain = (
            self.in_one_piece
            and options.in_dims == options.out_dims == 0
            and options.randomness == "error"
            and options.batch_size is None
            and options.kwarg_dims is None
        )

    @property
    def func(self) -> Callable[..., Any]:
        """What a vectorised run calls: the function itself, until its examples first disagree."""
        return self.rejoined or self.options.func

    def learn(self, signal: Signal) -> bool:
        """Take on what may cure a signal. False if there is nothing left to try."""
        if self.rejoin is not None and signal.level.run.questions:
            rejoined, self.rejoin = self.rejoin(self.options.func), None
            if rejoined is not None:
                self.rejoined, self.is_plain = rejoined, False
                return True
        remedy = signal.remedy if isinstance(signal, Refusal) else None
        if isinstance(signal, Split) and signal.avoidable:
            remedy = "watch"
        if remedy == "grad" and not self.grad:
            self.watch = self.grad = True
            self.is_plain = False
            return True
        if remedy == "watch" and not signal.level.run.watched:
            self.watch, self.is_plain = True, False
            return True
        site = signal.level.run.made.get(signal.target) if isinstance(signal, Refusal) else None
        if site is None or site in signal.level.run.sites:
            return False
        self.sites |= {site}
        return True

    def remember_loop(self, batch: Batch, reason: Reason) -> None:
        if len(self.loops) > 64:
            self.loops.clear()
        self.is_plain = False
        self.loops[_signature(batch)] = reason, _CALLS_BEFORE_RETRY

    def recall_loop(self, batch: Batch) -> Reason | None:
        key = _signature(batch)
        reason, calls = self.loops.pop(key, (None, 0))
        if reason is not None and calls > 1:
            self.loops[key] = reason, calls - 1
        return reason


def _signature(batch: Batch) -> Any:
    """What a function may decide on without looking at the data, as far as the call shows it."""
    values = (*batch.leaves, *batch.kwargs.values())
    return torch.is_grad_enabled(), tuple(batch.kwargs), tuple(map(mark, values))


def mark(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.layout, value.requires_grad
    return value if value is None or isinstance(value, (int, str)) else type(value)
