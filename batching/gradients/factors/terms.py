"""Terms: what one use of a parameter adds to each example's gradient, kept in factors.

Every tensor here is plain, with the examples in dim 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.linalg import vector_norm

from batching.core.values.buffers import blocks
from batching.kernels import patches, products

# vector_norm loses digits in longer ones, so those are taken in two stages.
_LONGEST_SUM = 1 << 12


def exact(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to add up many values of another."""
    return torch.promote_types(dtype, torch.float32)


def row_norms(values: Tensor) -> Tensor:
    """The L2 norm of each example."""
    if values.dtype.itemsize < 4:
        values = values.float()
    if values.ndim > 2 and values.numel() > _LONGEST_SUM * values.shape[0]:
        values = vector_norm(values.flatten(2), dim=2)
    norms: Tensor = (
        vector_norm(values, dim=[*range(1, values.ndim)]) if values.ndim > 1 else values.abs()
    )
    return norms


def _scaled(values: Tensor, weights: Tensor) -> Tensor:
    return values * weights.view(-1, *[1] * (values.ndim - 1))


@dataclass
class Dense:
    """The gradients themselves."""

    values: Tensor

    def held(self) -> list[Tensor]:
        return [self.values]

    def part(self, rows: slice) -> "Dense":
        return Dense(self.values[rows])

    def write(self, out: Tensor, add: bool) -> None:
        (out.add_ if add else out.copy_)(self.values.reshape(out.shape))

    def weighted(self, weights: Tensor) -> Tensor:
        values = self.values.reshape(weights.shape[0], -1)
        if values.dtype != weights.dtype:
            dtype = torch.promote_types(values.dtype, weights.dtype)
            values, weights = values.to(dtype), weights.to(dtype)
        return weights @ values


@dataclass
class Outer:
    """A sum of outer products: `left` is [examples, steps, rows], `right` [..., columns]."""

    left: Tensor
    right: Tensor

    def held(self) -> list[Tensor]:
        return [self.left, self.right]

    def part(self, rows: slice) -> "Outer":
        return Outer(self.left[rows], self.right[rows])

    def write(self, out: Tensor, add: bool) -> None:
        left, right = self.left.to(out.dtype).mT, self.right.to(out.dtype)
        if add:
            out.baddbmm_(left, right)
        else:
            (torch.mul if right.shape[1] == 1 else torch.bmm)(left, right, out=out)

    def weighted(self, weights: Tensor) -> Tensor:
        left, right = self.left, self.right
        if not left.dtype == right.dtype == weights.dtype:
            left, right = left.to(weights.dtype), right.to(weights.dtype)
        if left.stride(0) < left.stride(1):
            # A recurrent layer keeps the steps outermost, and flattening them first would copy.
            left, right, weights = left.transpose(0, 1), right.transpose(0, 1), weights.view(-1, 1)
        else:
            weights = weights.view(-1, 1, 1)
        if left.shape[2] < right.shape[2]:
            left = left * weights
        else:
            right = right * weights
        return products.transposed(left.flatten(0, 1), right.flatten(0, 1))

    def prefers_gram(self) -> bool:
        return _gram_is_cheaper(self.left.shape[1], self.left.shape[2], self.right.shape[2])

    def gram_squares(self, groups: Tensor | None = None) -> Tensor:
        """|LᵀR|² is the sum of the entries of (LLᵀ) ∘ (RRᵀ). Steps meet only within a group."""
        dtype, steps, found = exact(self.left.dtype), self.left.shape[1], []
        for rows in blocks(self.left, 2 * steps * steps):
            left, right = self.left[rows].to(dtype), self.right[rows].to(dtype)
            products = torch.bmm(left, left.mT).mul_(torch.bmm(right, right.mT))
            if groups is not None:
                products.masked_fill_(groups[rows, :, None] != groups[rows, None], 0)
            found.append(products.sum((1, 2)))
        return torch.cat(found)


def _gram_is_cheaper(steps: int, rows: int, columns: int) -> bool:
    return steps * (rows + columns) <= rows * columns


@dataclass
class Routed:
    """Outer products for a stack of matrices. `groups` [examples, steps] says whose each one is."""

    outer: Outer
    groups: Tensor
    count: int

    def held(self) -> list[Tensor]:
        return self.outer.held()

    def part(self, rows: slice) -> "Routed":
        return Routed(self.outer.part(rows), self.groups[rows], self.count)

    def write(self, out: Tensor, add: bool) -> None:
        for n in range(self.count):
            others = (self.groups != n)[..., None]
            Outer(*(x.masked_fill(others, 0) for x in self.held())).write(out[:, n], add)

    def weighted(self, weights: Tensor) -> Tensor:
        totals = []
        for n in range(self.count):
            examples, steps = (self.groups == n).nonzero().T
            own = Outer(*(x[examples, steps, None] for x in self.held()))
            totals.append(own.weighted(weights[examples]))
        return torch.stack(totals)

    def prefers_gram(self) -> bool:
        _, steps, rows = self.outer.left.shape
        return _gram_is_cheaper(steps // self.count, rows, self.outer.right.shape[2])

    def gram_squares(self) -> Tensor:
        return self.outer.gram_squares(self.groups)


@dataclass
class Lookup:
    """`values` [examples, steps, columns], added to the rows `indices` [examples, steps]."""

    indices: Tensor
    values: Tensor
    rows: int

    def held(self) -> list[Tensor]:
        return [self.values]

    def part(self, rows: slice) -> "Lookup":
        return Lookup(self.indices[rows], self.values[rows], self.rows)

    def write(self, out: Tensor, add: bool) -> None:
        values = self.values.to(out.dtype)
        if not add:
            out.zero_()
        out.scatter_add_(1, self.indices[..., None].expand_as(values), values)

    def weighted(self, weights: Tensor) -> Tensor:
        values = _scaled(self.values, weights).flatten(0, 1)
        total = values.new_zeros(self.rows, values.shape[1])
        return total.index_add_(0, self.indices.flatten(), values)

    def gram_squares(self) -> Tensor:
        size, values = len(self.values), self.values.flatten(0, 1).to(exact(self.values.dtype))
        offsets = torch.arange(size, device=values.device)[:, None] * self.rows
        keys, places = (self.indices + offsets).flatten().unique(return_inverse=True)
        touched = values.new_zeros(len(keys), values.shape[1]).index_add_(0, places, values)
        squares = vector_norm(touched, dim=1).square_()
        return values.new_zeros(size).index_add_(0, keys // self.rows, squares)

    def inner(self, other: Outer) -> Tensor:
        """Each example's inner product with a term of the same parameter, as tied weights need."""
        dtype, steps, found = exact(self.values.dtype), other.left.shape[1], []
        for rows in blocks(self.values, 2 * steps * self.values.shape[1]):
            picked = other.left[rows].gather(2, self.indices[rows, None].expand(-1, steps, -1))
            products = torch.bmm(other.right[rows].to(dtype), self.values[rows].to(dtype).mT)
            found.append(products.mul_(picked).sum((1, 2)))
        return torch.cat(found)


@dataclass
class Patches:
    """The weight gradient of a convolution. Both tensors are [examples, images, channels, ...]."""

    inputs: Tensor
    grads: Tensor
    weight: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def held(self) -> list[Tensor]:
        return [self.inputs, self.grads]

    def part(self, rows: slice) -> "Patches":
        return replace(self, inputs=self.inputs[rows], grads=self.grads[rows])

    def write(self, out: Tensor, add: bool) -> None:
        if add or not out.is_contiguous():
            self.write(whole := torch.empty_like(out, memory_format=torch.contiguous_format), False)
            return Dense(whole).write(out, add)
        patches.write_gradients(out, *self._layout())

    def weighted(self, weights: Tensor) -> Tensor:
        inputs, grads = self.inputs, self.grads
        if inputs.numel() < grads.numel():
            inputs = _scaled(inputs, weights)
        else:
            grads = _scaled(grads, weights)
        dtype = torch.promote_types(inputs.dtype, grads.dtype)
        tensors = (x.to(dtype) for x in (grads.flatten(0, 1), inputs.flatten(0, 1), self.weight))
        layout = self.stride, self.padding, self.dilation, self.transposed, self.output_padding
        backward = torch.ops.aten.convolution_backward
        total: Tensor = backward(*tensors, None, *layout, self.groups, (False, True, False))[1]
        return total

    def prefers_gram(self) -> bool:
        rows, columns = len(self.weight) // self.groups, self.weight[0].numel()
        return _gram_is_cheaper(self._steps(), rows, columns)

    def gram_squares(self) -> Tensor:
        factors = patches.unfolded(*self._layout())
        found = [Outer(left.mT, right.mT).gram_squares() for _, left, right in factors]
        return torch.cat(found).view(-1, self.groups).sum(1)

    def _steps(self) -> int:
        return self._layout()[1][0, :, 0].numel()

    def _layout(self) -> tuple[Tensor, Tensor, patches.Window]:
        wide, narrow = (self.grads, self.inputs) if self.transposed else (self.inputs, self.grads)
        kernel = self.weight.shape[2:]
        window = patches.Window(kernel, self.stride, self.padding, self.dilation, self.groups)
        return wide, narrow, window


Term = Dense | Outer | Routed | Lookup | Patches
