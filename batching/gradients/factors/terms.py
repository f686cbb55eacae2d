"""Terms: what one use of a parameter adds to each example's gradient, kept in factors.

Every tensor here is plain, with the examples in dim 0. Except in `Dense`, dim 1 holds the *steps*
that the gradient is a sum over: tokens, time steps or images.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batching.core.internals import symbols
from batching.core.values import buffers
from batching.kernels import patches, precision, products


class Term(ABC):
    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """Those that have a row for each example."""

    @abstractmethod
    def rebuilt(self, *tensors: Tensor) -> "Term":
        """The same kind of term, of other `tensors`."""

    @abstractmethod
    def write(self, out: Tensor, add: bool) -> None:
        """Put each example's gradient into `out`, or add it."""

    @abstractmethod
    def weighted(self, weights: Tensor) -> Tensor:
        """The weighted sum over the examples, in new memory and the precision of `weights`."""

    def steps(self) -> int:
        return self.tensors()[0].shape[1]

    def kind(self) -> Hashable:
        """Equal for terms of one parameter whose steps can be concatenated."""
        return type(self)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Term":
        return self.rebuilt(*map(change, self.tensors()))

    def summed(self, index: Tensor) -> "Term":
        """A term whose example `i` is the sum of the examples `index[i]`."""
        return self.map(lambda x: x[index].flatten(1, 2))


def concatenated(terms: Sequence[Term], dim: int) -> Term:
    """One term with the examples (dim 0) or the steps (dim 1) of several."""
    columns = zip(*(term.tensors() for term in terms))
    return terms[0].rebuilt(*(torch.cat(column, dim) for column in columns))


def spread(term: Term, rows: Tensor, size: int) -> Term:
    """The term of the examples `rows` as one of `size` examples, zero for the others."""
    return term.map(lambda x: x.new_zeros(size, *x.shape[1:]).index_copy_(0, rows.to(x.device), x))


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """A vector, shaped to broadcast along dim 0 of `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


@dataclass
class Dense(Term):
    """The gradients themselves, in any shape."""

    values: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.values]

    def rebuilt(self, *tensors: Tensor) -> "Dense":
        return Dense(*tensors)

    def steps(self) -> int:
        return 1

    def summed(self, index: Tensor) -> "Dense":
        return Dense(self.values[index].sum(1, dtype=precision.accumulator(self.values.dtype)))

    def write(self, out: Tensor, add: bool) -> None:
        (out.add_ if add else out.copy_)(self.values.reshape(out.shape))

    def weighted(self, weights: Tensor) -> Tensor:
        values = self.values.reshape(weights.shape[0], -1)
        if values.dtype != weights.dtype:
            dtype = torch.promote_types(values.dtype, weights.dtype)
            values, weights = values.to(dtype), weights.to(dtype)
        return weights @ values


@dataclass
class Outer(Term):
    """A sum of outer products: `left` is [examples, steps, rows], `right` [..., columns]."""

    left: Tensor
    right: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.left, self.right]

    def rebuilt(self, *tensors: Tensor) -> "Outer":
        return Outer(*tensors)

    def write(self, out: Tensor, add: bool) -> None:
        left, right = self.left.mT, self.right
        if add:
            out.add_(precision.batched_product(left, right, out.dtype))
        elif right.shape[1] == 1:
            torch.mul(left.to(out.dtype), right.to(out.dtype), out=out)
        else:
            precision.batched_product(left, right, out.dtype, out)

    def weighted(self, weights: Tensor) -> Tensor:
        first, *others = (_contracted(*pair, weights.dtype) for pair in self.scaled(weights))
        return first.add_(others[0]) if others else first

    def scaled(self, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """One or two pairs of factors with the weights in them, whose products add up."""
        left, right = self.left, self.right
        in_halves = weights.dtype == torch.float32 and self.is_weighted_in_halves()
        if not (in_halves or left.dtype == right.dtype == weights.dtype):
            left, right = left.to(weights.dtype), right.to(weights.dtype)
        scales_left = left.shape[2] < right.shape[2]
        scaled = (left if scales_left else right) * weights.view(-1, 1, 1)
        pieces = [scaled]
        if in_halves:
            # One bfloat16 would round the weights in, by enough to break a clipping bound.
            rounded = scaled.bfloat16()
            pieces = [rounded, torch.sub(scaled, rounded, out=torch.empty_like(rounded))]
        return ((piece, right) if scales_left else (left, piece) for piece in pieces)

    def is_weighted_in_halves(self) -> bool:
        # Small weights would underflow in float16.
        is_wide = self.left.dtype == torch.bfloat16
        return is_wide and precision.multiplies_halves(self.left, self.right)


def _contracted(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of the outer products of all examples and steps."""
    if symbols.guess(left.stride(0)) < symbols.guess(left.stride(1)):
        # A recurrent layer keeps the steps outermost, and flattening them first would copy.
        left, right = left.transpose(0, 1), right.transpose(0, 1)
    left, right = left.flatten(0, 1), right.flatten(0, 1)
    if left.dtype == dtype:
        return products.transposed(left, right)
    return precision.batched_product(left.T[None], right[None], dtype)[0]


@dataclass
class Routed(Term):
    """Outer products for a stack of matrices. `groups` [examples, steps] says whose each one is."""

    outer: Outer
    groups: Tensor
    count: int

    def tensors(self) -> list[Tensor]:
        return [*self.outer.tensors(), self.groups]

    def rebuilt(self, *tensors: Tensor) -> "Routed":
        return Routed(Outer(*tensors[:2]), tensors[2], self.count)

    def write(self, out: Tensor, add: bool) -> None:
        for n in range(self.count):
            others = (self.groups != n)[..., None]
            Outer(*(x.masked_fill(others, 0) for x in self.outer.tensors())).write(out[:, n], add)

    def weighted(self, weights: Tensor) -> Tensor:
        groups, order = self.groups.flatten().sort()
        numbers = torch.arange(self.count + 1, device=groups.device, dtype=groups.dtype)
        edges = torch.searchsorted(groups, numbers)
        pairs = [[x.flatten(0, 1) for x in pair] for pair in self.outer.scaled(weights)]
        if precision.is_readable(edges):
            [(left, right)], stops = pairs, edges.tolist()
            rows = [order[start:stop] for start, stop in itertools.pairwise(stops)]
            return torch.stack([products.transposed(left[own], right[own]) for own in rows])
        # `grouped_mm` would round the whole batch's sum to the factors' dtype.
        owners, places, is_spare = _tiles(edges, order.shape[0])
        total = weights.new_zeros(self.count, *(x.shape[1] for x in pairs[0]))
        for pair in pairs if order.shape[0] else ():
            left, right = (x[order[places]].masked_fill_(is_spare[..., None], 0) for x in pair)
            total.index_add_(0, owners, precision.batched_product(left.mT, right, total.dtype))
        return total


def _tiles(edges: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cut the spans between `edges` into tiles of one size, whose number needs no value.

    Returns each tile's span, its places `[tiles, size]`, and which of those only fill it up.
    """
    count = edges.shape[0] - 1
    size = length // count + 1
    needed = (edges[1:] - edges[:-1] + size - 1) // size
    ends, tiles = needed.cumsum(0), torch.arange(2 * count, device=edges.device)
    owners = torch.searchsorted(ends, tiles, right=True).clamp_max_(count - 1)
    starts = edges[owners] + (tiles - (ends - needed)[owners]) * size
    places = starts[:, None] + torch.arange(size, device=edges.device)
    return owners, places.clamp_max(length - 1), places >= edges[owners + 1, None]


@dataclass
class Lookup(Term):
    """`values` [examples, steps, columns], added to the rows `indices` [examples, steps]."""

    indices: Tensor
    values: Tensor
    rows: int

    def tensors(self) -> list[Tensor]:
        return [self.values, self.indices]

    def rebuilt(self, *tensors: Tensor) -> "Lookup":
        return Lookup(tensors[1], tensors[0], self.rows)

    def write(self, out: Tensor, add: bool) -> None:
        values = self.values.to(out.dtype)
        if not add:
            out.zero_()
        out.scatter_add_(1, self.indices[..., None].expand_as(values), values)

    def weighted(self, weights: Tensor) -> Tensor:
        values = (self.values * weights.view(-1, 1, 1)).flatten(0, 1)
        total = values.new_zeros(self.rows, values.shape[1])
        return total.index_add_(0, self.indices.flatten(), values)

    def places(self) -> Tensor:
        """For each step a number below `steps`, shared by an example's steps with equal indices."""
        indices = self.indices.contiguous()
        return torch.searchsorted(indices.sort().values, indices)


@dataclass
class Patches(Term):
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

    def __post_init__(self) -> None:
        # Only its shape is needed, and its memory may be freed, as fully_shard does.
        if not self.weight.is_meta:
            self.weight = torch.empty(self.weight.shape, device="meta")

    def tensors(self) -> list[Tensor]:
        return [self.inputs, self.grads]

    def rebuilt(self, *tensors: Tensor) -> "Patches":
        return replace(self, inputs=tensors[0], grads=tensors[1])

    def steps(self) -> int:
        narrow = self.layout()[1]
        return narrow.shape[1] * math.prod(narrow.shape[3:])

    def kind(self) -> Hashable:
        layout = map(tuple, (self.stride, self.padding, self.dilation))
        space = (symbols.key(x.shape[2:]) for x in self.tensors())
        return Patches, self.transposed, self.groups, *layout, *space

    def write(self, out: Tensor, add: bool) -> None:
        if add or not out.is_contiguous():
            self.write(whole := torch.empty_like(out, memory_format=torch.contiguous_format), False)
            return Dense(whole).write(out, add)
        patches.write_gradients(out, *self.layout())

    def weighted(self, weights: Tensor) -> Tensor:
        if not precision.can_repair(weights):
            return self._weighted_by_blocks(weights)
        inputs, grads = self.inputs, self.grads
        if symbols.guess(inputs.numel()) < symbols.guess(grads.numel()):
            inputs = inputs * per_example(weights, inputs)
        else:
            grads = grads * per_example(weights, grads)
        tensors = grads.flatten(0, 1), inputs.flatten(0, 1), weights.new_empty(self.weight.shape)
        layout = self.stride, self.padding, self.dilation, self.transposed, self.output_padding
        total: Tensor = torch.ops.aten.convolution_backward(
            *(x.to(weights.dtype) for x in tensors),
            None,
            *layout,
            self.groups,
            (False, True, False),
        )[1]
        return total

    def _weighted_by_blocks(self, weights: Tensor) -> Tensor:
        """An accelerator's own kernel may use Winograd's method, whose rounding has no bound."""
        total = weights.new_zeros(self.weight.numel())
        for rows in buffers.blocks(weights, len(total)):
            block = weights.new_empty(rows.stop - rows.start, *self.weight.shape)
            self.rebuilt(self.inputs[rows], self.grads[rows]).write(block, False)
            total.addmv_(block.flatten(1).T, weights[rows])
        return total

    def unfolded(self) -> Iterator[Outer]:
        """Blocks of examples as outer products, with a row for each group of each example."""
        return (Outer(left.mT, right.mT) for _, left, right in patches.unfolded(*self.layout()))

    def layout(self) -> tuple[Tensor, Tensor, patches.Window]:
        wide, narrow = (self.grads, self.inputs) if self.transposed else (self.inputs, self.grads)
        kernel = self.weight.shape[2:]
        window = patches.Window(kernel, self.stride, self.padding, self.dilation, self.groups)
        return wide, narrow, window
