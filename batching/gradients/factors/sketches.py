"""A random projection of the gradients, by hashing.

A parameter is read as a matrix. Each row and each column gets a random sign and a random place.
An element is added, with the product of its two signs, at the sum of its two places. For an outer
product that is the circular convolution of two hashed vectors (a TensorSketch), so that a gradient
of few steps need not be formed. Either way the projection is the same.
"""

import functools
import hashlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from batching.gradients.factors import tiles
from batching.gradients.factors.sums import ParameterGradient, example_blocks
from batching.gradients.factors.terms import Lookup, Outer

# In multiplications of a matrix product: hashing one element, and one element of a transform.
_HASHING = 40
_TRANSFORM = 150


class _Hash(NamedTuple):
    places: Tensor
    signs: Tensor


@functools.lru_cache(maxsize=4096)
def _hash(key: str, size: int, dim: int, device: torch.device) -> _Hash:
    """Drawn on the CPU, so that every device has the same. No two places meet before all do."""
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7], "little")
    generator = torch.Generator().manual_seed(seed)
    places = torch.randperm(-(-size // dim) * dim, generator=generator, device="cpu")[:size] % dim
    signs = (
        torch.randint(2, (size,), generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
    )
    return _Hash(places.to(device), signs.to(device))


class Sketch:
    """The projections of some examples, to which parameters on one device are added."""

    def __init__(self, size: int, dim: int, seed: int, like: Tensor, room: int | None) -> None:
        self.size, self.dim, self.seed, self.room = size, dim, seed, room
        self.like = like
        self.spectrum: Tensor | None = None
        # Twice as wide, so that a sum of two places needs no remainder.
        self.values: Tensor | None = None

    def add(self, name: str, gradient: ParameterGradient) -> None:
        if not gradient.shape.numel():
            return
        pair = 1 + gradient.dtype.is_complex
        sides = _as_matrix((*gradient.shape, 2) if pair == 2 else gradient.shape)
        rows, columns = (
            _hash(f"{self.seed} {name} {side}", size, self.dim, self.like.device)
            for side, size in enumerate(sides)
        )
        formed = []
        for region, term in gradient.parts:
            if region is None and isinstance(term, Lookup):
                self._add_lookup(term, rows, columns)
            elif region is None and isinstance(term, Outer) and self._suits_transform(term):
                self._add_by_transform(term, rows, columns)
            else:
                formed.append((region, term))
        if not formed:
            return
        for span, part in tiles.bands(ParameterGradient(gradient, formed), self.room):
            own = slice(span.start * pair // sides[1], span.stop * pair // sides[1])
            places = (rows.places[own, None] + columns.places).flatten()
            signs = (rows.signs[own, None] * columns.signs).flatten()
            for examples, block in part.blocks(self.room):
                self._add_at(examples, places, tiles.real_rows(block).mul_(signs))

    def result(self) -> Tensor:
        if self.spectrum is None:
            total = self.like.new_zeros(self.size, self.dim)
        else:
            total = torch.fft.irfft(self.spectrum, self.dim)
        if self.values is not None:
            total.add_(self.values[:, : self.dim]).add_(self.values[:, self.dim :])
        return total

    def _add_at(self, examples: slice, places: Tensor, values: Tensor) -> None:
        if self.values is None:
            self.values = self.like.new_zeros(self.size, 2 * self.dim)
        self.values[examples].scatter_add_(1, places.expand_as(values), values.to(self.like.dtype))

    def _add_lookup(self, term: Lookup, rows: _Hash, columns: _Hash) -> None:
        for examples in example_blocks(term.values, tiles.elements_each(term), self.room):
            indices = term.indices[examples, :, None]
            values = (term.values[examples] * rows.signs[indices]).mul_(columns.signs)
            places = rows.places[indices] + columns.places
            self._add_at(examples, places.flatten(1), values.flatten(1))

    def _suits_transform(self, term: Outer) -> bool:
        steps, rows, columns = term.steps(), term.left.shape[2], term.right.shape[2]
        each = _HASHING * (rows + columns) + _TRANSFORM * 2 * self.dim
        return 0 < steps * each < rows * columns * (steps + _HASHING)

    def _add_by_transform(self, term: Outer, rows: _Hash, columns: _Hash) -> None:
        width = max(self.dim, term.left.shape[2], term.right.shape[2])
        most = tiles.tile_size(self.like.device, self.room) // (2 * width)
        if self.spectrum is None:
            dtype = self.like.dtype.to_complex()
            self.spectrum = self.like.new_zeros(self.size, self.dim // 2 + 1, dtype=dtype)
        for examples in tiles.spans(self.size, most // term.steps()):
            for steps in tiles.spans(term.steps(), most):
                product = self._transformed(term.left[examples, steps], rows)
                product.mul_(self._transformed(term.right[examples, steps], columns))
                self.spectrum[examples].add_(
                    product.sum(1) if product.shape[1] > 1 else product[:, 0]
                )

    def _transformed(self, factor: Tensor, hashed: _Hash) -> Tensor:
        values = self.like.new_zeros(*factor.shape[:2], self.dim)
        signed = (factor * hashed.signs).to(values.dtype)
        spectrum: Tensor = torch.fft.rfft(
            values.scatter_add_(2, hashed.places.expand_as(signed), signed)
        )
        return spectrum


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """The squarest way to read a shape as rows and columns, with its first dim in the rows."""
    ways = [(math.prod(shape[:n]), math.prod(shape[n:])) for n in range(1, max(2, len(shape)))]
    return min(ways, key=sum)
