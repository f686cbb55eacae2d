"""Gives an example that runs the ordinary way the draws that it has had in the kernel.

To draw anew would bias the result, since whether an example leaves may depend on its draws.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.compiler import schemas
from batching.compiler.arrays import TYPES
from batching.compiler.ir.graph import Unsupported
from batching.compiler.ir.philox import philox
from batching.compiler.lowerings.draws import DRAWS, uniform_bits
from batching.core.errors import name_of
from batching.core.internals import dispatcher
from batching.core.internals.dispatcher import DispatchMode, Op

# Up to so many numbers, Python's ints are faster than tensors.
_FEW = 32


class _Replay(DispatchMode):
    def __init__(self, seeds: Sequence[tuple[torch.Generator | None, int]], example: int) -> None:
        super().__init__()
        self.seeds, self.example, self.count = seeds, example, 0

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, dispatcher.base_name(op)
        if schemas.is_composite(op):  # as in inference mode
            with self:
                return dispatcher.call_kernel(op, dispatcher.COMPOSITE, *args, **kwargs)
        if name in DRAWS and "out" not in (given := schemas.bind(op, args, kwargs)):
            wanted = given.get("generator")
            seeds = [
                x
                for source, x in self.seeds
                if source is wanted or schemas.is_generator(source, wanted)
            ]
            like = schemas.try_draw(op, given) if seeds else None
            if like is not None and like.is_cpu and like.dtype in TYPES:
                try:
                    return like.copy_(
                        schemas.draw(
                            name, lambda shape: self._uniform(seeds[0], shape), like, given
                        )
                    )
                except Unsupported:
                    pass
        return op(*args, **kwargs)

    def _uniform(self, seed: int, shape: Sequence[int]) -> list[Tensor]:
        counts = range(self.count, self.count + math.prod(shape))
        self.count = counts.stop
        if len(counts) > _FEW:
            words = map(
                uniform_bits,
                philox(
                    torch.tensor(seed),
                    torch.tensor(self.example),
                    torch.arange(counts.start, counts.stop),
                ),
            )
        else:
            pairs = [philox(seed, self.example, count) for count in counts]
            words = (
                torch.tensor([uniform_bits(pair[n]) for pair in pairs], dtype=torch.int64)
                for n in range(2)
            )  # type: ignore[assignment]
        return [x.double().view(shape) * 2.0**-53 for x in words]


def replaying(
    func: Callable[..., Any],
    seeds: Sequence[tuple[torch.Generator | None, int]],
    examples: Sequence[int],
) -> Callable[..., Any]:
    """A function that is to be called once for each of these examples, in their order."""
    numbers = iter(examples)

    def replayed(*args: Any, **kwargs: Any) -> Any:
        with _Replay(seeds, next(numbers)):
            return func(*args, **kwargs)

    replayed.__name__ = name_of(func)
    return replayed
