"""What the driver needs to know of an operator's schema, worked out once."""

import math
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import Args
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Op
from batching.rules import registry
from batching.rules.generic import twins, ways

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Signature:
    def __init__(self, op: Op) -> None:
        self.op = op
        schema = dispatcher.schema(op).arguments
        positional = [argument for argument in schema if not argument.kwarg_only]
        self.defaults = tuple(argument.default_value for argument in positional)
        self.tensor_slots = [
            n
            for n, argument in enumerate(positional)
            if isinstance(argument.type, torch.TensorType) and not argument.has_default_value()
        ]
        self.writes: list[int | str] = [
            argument.name if argument.kwarg_only else n
            for n, argument in enumerate(schema)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        twin = twins.functional(op) if self.writes == [0] else None
        self.twin_handlers = [] if twin is None else registry.handlers.setdefault(twin.name(), [])

    @cached_property
    def ways(self) -> list[ways.Way]:
        return ways.ways_for(self.op)

    def complete(self, args: Args) -> Args:
        """The dispatcher drops trailing arguments that equal their defaults."""
        return (*args, *self.defaults[len(args) :])

    def with_tensors(self, args: Args) -> Args:
        """In `x * 2`, the 2 reaches a Python kernel as a number. Other kernels want a tensor."""
        for n in self.tensor_slots:
            if type(args[n]) in _NUMBERS:
                args = list(args)
                other = next((x for x in args if isinstance(x, Tensor)), None)
                args[n] = _as_tensor(args[n], other, bool(self.writes))
        return args


def _as_tensor(number: Any, other: Tensor | None, writes: bool) -> Tensor:
    """A 0-d tensor that has as little say in the dtype of a result as the number has."""
    dtype = _NUMBERS[type(number)]
    if dtype == torch.int64 and number >= 2**63:
        dtype = torch.uint64
    narrow = dtype
    if other is not None and dtype != torch.bool:
        promoted = dispatcher.promoted(other.dtype, number)
        # Half-precision kernels read the number at its full precision.
        narrow = dtype if (writes or other.ndim) and promoted == other.dtype else promoted
    # A dispatch mode makes tensors of its own kind, and the cache takes -0.0 for 0.0.
    fresh = dispatcher.count_dispatch_modes() or type(number) is complex
    fresh = fresh or (number == 0 and math.copysign(1, number) < 0)
    return (_constant.__wrapped__ if fresh else _constant)(number, dtype, narrow)


@lru_cache(maxsize=256)
def _constant(number: Any, dtype: torch.dtype, narrow: torch.dtype) -> Tensor:
    with torch.inference_mode(False), native.without_transforms():
        return torch.scalar_tensor(number, dtype=dtype, device="cpu").to(narrow)
