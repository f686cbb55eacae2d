"""The random numbers of a kernel: a function of a seed, the example and a count of its draws."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from batching.compiler import schemas
from batching.compiler.arrays import Array
from batching.compiler.ir.graph import Buffer, Space, Unsupported
from batching.compiler.ir.values import DOUBLE, INT, Value, make
from batching.compiler.lowerings.draws import Source, uniform_bits
from batching.compiler.staging.state import State


class Streams:
    """`example` tells the examples apart, or is None where a draw is an error."""

    def __init__(self, machine: State, example: Value | None) -> None:
        self.machine, self.example = machine, example
        # For each generator, by its number among the values from outside or None, its seed's place.
        self.generators: dict[int | None, int] = {}
        self.seeds, self.count = Buffer(Space.SHARED, INT, 0), Buffer(Space.SCRATCH, INT, 1)

    def source(self, generator: torch.Generator | None) -> Source:
        if (example := self.example) is None:
            self.machine.leave("it draws random numbers")
        reader = self.machine.reader
        known = [
            n for n in reader.reads.distinct if schemas.is_generator(reader.values[n], generator)
        ]
        if generator is not None and not known:
            raise Unsupported("a generator comes from where a change of it would go unseen")
        place = self.generators.setdefault(known[0] if known else None, len(self.generators))
        self.seeds.size = len(self.generators)
        return lambda shape: self._uniform(place, example, shape)

    def _uniform(self, place: int, example: Value, shape: Sequence[int]) -> list[Tensor]:
        e = self.machine.emitter
        seed, count = e.load(self.seeds, place), e.load(self.count, 0)
        e.store(self.count, 0, count + math.prod(shape))

        def draw(half: int, out: Array) -> Tensor:
            def element(index: tuple[Value | int, ...]) -> Value:
                word = make("random", seed, example, count + out.position(index), detail=half)
                return uniform_bits(word).to(DOUBLE) * 2.0**-53  # type: ignore[no-any-return]

            e.fill(out, element)
            return self.machine.tensor(out)

        return [draw(half, e.new(shape, torch.float64)) for half in range(2)]
