"""What a mapped function remembers between calls, so that it pays for discovery once."""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch

from batching.core.draws import Source
from batching.core.errors import Place
from batching.core.internals import native
from batching.core.levels import Retry, Signal
from batching.core.options import Options
from batching.core.values.inputs import Batch
from batching.watch import sites

if TYPE_CHECKING:
    from batching.schedule.chunking.auto import Estimate

# What led to the loop may lie in state that we cannot see, such as `model.training`.
_CALLS_BEFORE_RETRY = 64
# A run of a few examples can cost as much as a hundred rounds of plain calls.
_PLAIN_CALLS_BEFORE_RETRY = 1024

# A cause, its cure, and the line of the user's code.
Reason = tuple[str, str, Place]
# From a function to one that does the same, but lets its examples part and meet again in one run.
Rejoin = Callable[[Callable[..., Any]], Callable[..., Any] | None]


class Plan:
    # What each `Retry` has asked for.
    needs: frozenset[Hashable] = frozenset()
    # Whether the function has split after a random draw, and so should tape its draws.
    tape = False
    rejoined: Callable[..., Any] | None = None
    has_tried_rejoining = False
    # A small batch for which plain calls are the fastest way, and for how many more calls.
    few: tuple[Hashable, int] = None, 0

    def __init__(self, options: Options, rejoin: Rejoin | None = None) -> None:
        self.options = options
        self.rejoin = rejoin
        self.warned: set[tuple[Place, str]] = set()
        self.loops: dict[Hashable, tuple[Reason, int]] = {}
        self.estimates: dict[Hashable, dict[tuple[int, ...], Estimate]] = {}
        self.outside_generators: dict[Hashable, Source] = {}
        # Whether a run of all the examples is the result as it stands.
        self.in_one_piece = (
            options.chunk_size is None
            and options.reduce is None
            and options.ragged != "list"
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

    def blank(self, options: Options | None = None) -> "Plan":
        """A plan for the same function that has learned nothing, but repeats no warning."""
        plan = Plan(options or self.options, self.rejoin)
        plan.warned = self.warned
        return plan

    def learn(self, signal: Signal) -> bool:
        """Take on what may let the same examples run together. False if there is nothing to try."""
        if not isinstance(signal, Retry):
            return signal.level.run.questions > 0 and self.start_rejoining()
        if signal.need in signal.level.run.needs:
            return False
        if signal.need is not None:
            self.needs |= {sites.widened(signal.need, self.needs)}
            self.is_plain = False
        return True

    def start_rejoining(self) -> bool:
        if self.rejoin is None or self.has_tried_rejoining:
            return False
        self.rejoined, self.has_tried_rejoining = self.rejoin(self.options.func), True
        self.is_plain = self.is_plain and self.rejoined is None
        return self.rejoined is not None

    def remember_loop(self, batch: Batch, reason: Reason) -> None:
        if len(self.loops) > 64:
            self.loops.clear()
        self.is_plain = False
        self.loops[_signature(batch)] = reason, _CALLS_BEFORE_RETRY

    def remember_few(self, batch: Batch) -> bool:
        """Have the next calls on just so many examples run as plain calls, if nothing forbids."""
        options = self.options
        if options.fallback == "error" or options.axis_name is not None or options.owner != "vmap":
            return False
        self.few = (batch.size, _signature(batch)), _PLAIN_CALLS_BEFORE_RETRY
        return True

    def recall_few(self, batch: Batch) -> bool:
        key, calls = self.few
        if not calls or native.depth() or key != (batch.size, _signature(batch)):
            return False
        self.few = key, calls - 1
        return True

    def recall_loop(self, batch: Batch) -> Reason | None:
        key = _signature(batch)
        reason, calls = self.loops.pop(key, (None, 0))
        if reason is not None and calls > 1:
            self.loops[key] = reason, calls - 1
        return reason


def _signature(batch: Batch) -> Hashable:
    """What a function may decide on without looking at the data, as far as the call shows it."""
    values = (*batch.leaves, *batch.kwargs.values())
    return torch.is_grad_enabled(), tuple(batch.kwargs), tuple(map(mark, values))


def mark(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.layout, value.requires_grad
    if isinstance(value, FunctionType):
        return value.__code__
    kind: type = type(value)
    return value if value is None or isinstance(value, (int, str)) else kind
