"""What a mapped function remembers between calls, so that it pays for discovery once."""

import math
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch

from batching.core.draws import Source
from batching.core.errors import Place
from batching.core.internals import native
from batching.core.levels import Retry, Signal
from batching.core.options import Options
from batching.core.outside.snapshot import Snapshot
from batching.core.values.inputs import Batch
from batching.watch import sites

# What led to the loop may lie in state that we cannot see, such as `model.training`.
_CALLS_BEFORE_RETRY = 64
# A run of a few examples can cost as much as a hundred rounds of plain calls.
_PLAIN_CALLS_BEFORE_RETRY = 1024

# A cause, its cure, and the line of the user's code.
Reason = tuple[str, str, Place]
# From a function to one that does the same, but lets its examples part and meet again in one run.
Rejoin = Callable[[Callable[..., Any]], Callable[..., Any] | None]

# The result of a call by way of a kernel, or NotImplemented.
Compiled = Callable[["Plan", Batch], Any]
# By the option `compile`, from how many examples on a kernel is asked for.
COMPILED_FROM: dict[bool | str, float] = {True: 1, "auto": 1000, False: math.inf}


class PlainCalls(NamedTuple):
    """Why the examples of a call run one at a time."""

    reason: Reason
    # If that is only the faster way, up to which size. For a small batch it is then no fallback.
    most: int | None = None
    is_silent: bool = False


class Plan:
    # What each `Retry` has asked for.
    needs: frozenset[Hashable] = frozenset()
    # Whether the function has split after a random draw, and so should tape its draws.
    tape = False
    rejoined: Callable[..., Any] | None = None
    has_tried_rejoining = False
    # The outside state that the function has changed, and may never read.
    suspects: frozenset[Hashable] = frozenset()
    # Under isolation, that which it does read.
    read: frozenset[Hashable] = frozenset()
    # That of the last call, for a gradient function.
    snapshot: Snapshot | None = None

    def __init__(
        self, options: Options, rejoin: Rejoin | None = None, compiled: Compiled | None = None
    ) -> None:
        self.options = options
        self.rejoin, self.compiled = rejoin, compiled
        # A built-in function has no branch.
        is_plain = options.compile == "auto" and type(options.func) is BuiltinFunctionType
        self.compiled_from = COMPILED_FROM[bool(compiled) and not is_plain and options.compile]
        self.warned: set[tuple[Place, str]] = set()
        # By the signature of a call, also for how many more of them.
        self.plain_calls: dict[Hashable, tuple[PlainCalls, int]] = {}
        self.estimates: dict[Hashable, dict[tuple[int, ...], Any]] = {}
        self.outside_generators: dict[Hashable, Source] = {}
        # Whether a run of all the examples is the result as it stands.
        is_stacked = options.reduce is None and options.ragged != "list" and not options.progress
        self.in_one_piece = options.chunk_size is None and is_stacked
        # Under "auto", the arguments that are known to be tiny, as `tiny_key` gives them.
        self.tiny: set[Hashable] = set()
        # Whether a call on bare tensors may take the shortcut. It ends with the first lesson.
        is_auto = options.chunk_size == "auto" and options.max_memory is None
        self.is_plain = (
            (options.chunk_size is None or is_auto)
            and is_stacked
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
        plan = Plan(options or self.options, self.rejoin, self.compiled)
        plan.warned, plan.compiled_from = self.warned, self.compiled_from
        return plan

    def learn(self, signal: Signal) -> bool:
        """Take on what may let the same examples run together. False if there is nothing to try."""
        if not isinstance(signal, Retry):
            return signal.level.run.questions > 0 and self.start_rejoining()
        if signal.need in signal.level.run.needs:
            return False
        if signal.need is not None:
            self.needs |= {sites.widened(signal.need, self.needs, signal.level.run.calls)}
            self.is_plain = False
        return True

    def start_rejoining(self) -> bool:
        if self.rejoin is None or self.has_tried_rejoining:
            return False
        self.rejoined, self.has_tried_rejoining = self.rejoin(self.options.func), True
        self.is_plain = self.is_plain and self.rejoined is None
        return self.rejoined is not None

    def remember(self, batch: Batch, plain: PlainCalls) -> None:
        if len(self.plain_calls) > 64:
            self.plain_calls.clear()
        self.is_plain = False
        calls = _CALLS_BEFORE_RETRY if plain.most is None else _PLAIN_CALLS_BEFORE_RETRY
        self.plain_calls[_signature(batch)] = plain, calls

    def recall(self, batch: Batch) -> PlainCalls | None:
        plain, calls = self.plain_calls.get(key := _signature(batch), (None, 0))
        if plain is None or (
            plain.most is not None and (batch.size > plain.most or native.depth())
        ):
            return None
        self.plain_calls[key] = plain, calls - 1
        if calls <= 1:
            del self.plain_calls[key]
        return plain


def _signature(batch: Batch) -> Hashable:
    """What a function may decide on without looking at the data, as far as the call shows it."""
    values = (*batch.leaves, *batch.kwargs.values())
    return torch.is_grad_enabled(), tuple(batch.kwargs), tuple(map(mark, values))


def tiny_key(args: Sequence[Any]) -> Hashable:
    try:
        return tuple([(x.shape, x.dtype) if type(x) is torch.Tensor else None for x in args])
    except RuntimeError:  # a nested tensor has no shape
        return None


def mark(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.layout, value.requires_grad
    if isinstance(value, FunctionType):
        return value.__code__
    kind: type = type(value)
    return value if value is None or isinstance(value, (int, str)) else kind
