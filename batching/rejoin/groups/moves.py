"""Linear maps across the examples of one level, applied from anywhere inside that level."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import autograd, dispatcher, native
from batching.rules.arguments import batch_first


class Move:
    """Sees each tensor with the examples in dim 0, and `sizes` of them. With None, as it is."""

    # Whether the result has examples in dim 0, or is shared.
    maps = True

    def __init__(self, number: int, sizes: list[int | None]) -> None:
        self.number = number
        self.sizes = sizes

    def forward(self, *tensors: Tensor) -> Tensor:
        raise NotImplementedError

    def backward(self, grad: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def __call__(self, *tensors: Tensor) -> Tensor:
        number = self.number
        # The modes of `cond` and of the watcher must not take these for the function's own calls.
        with native.without_modes():
            if native.only_vmaps_above(number) and max(map(native.level_of, tensors)) <= number:
                inner, dims = zip(*(native.detach(tensor, number) for tensor in tensors))
                result = self.outside(inner, dims)
                return native.attach(result, 0, number) if self.maps else result
            if _are_under_grad(number, tensors):
                if torch.is_grad_enabled() and any(_is_tracked(x, number) for x in tensors):
                    recorded: Tensor = autograd.apply_at_level(_AtGradLevel, self, *tensors)
                    return recorded
                return below_grad(number, self, tensors)
            # PyTorch skips the levels at which nothing is mapped.
            with native.without_transforms():
                anchor = native.attach(torch.empty(1), 0, number)
            moved: Tensor = _Through.apply(self, anchor, *tensors)
            return moved

    def outside(self, tensors: Any, dims: Any) -> Tensor:
        return self.forward(
            *(
                tensor if size is None else batch_first(tensor, dim, size)
                for tensor, dim, size in zip(tensors, dims, self.sizes)
            )
        )


def _are_under_grad(number: int, tensors: Sequence[Tensor]) -> bool:
    """Whether the level has one transform inside it, which is a grad level."""
    if native.depth() != number + 1 or not native.innermost_is_grad() or dispatcher.inside_kernel():
        return False
    return min(found := list(map(native.level_of, tensors))) >= -1 and max(found) <= number + 1


def _is_tracked(tensor: Tensor, number: int) -> bool:
    return native.level_of(tensor) > number and tensor.requires_grad


def _are_constant(number: int, tensors: Sequence[Tensor]) -> bool:
    """Whether there is a grad level inside, and it would record nothing for these."""
    if not _are_under_grad(number, tensors):
        return False
    return not (torch.is_grad_enabled() and any(_is_tracked(x, number) for x in tensors))


def below_grad(number: int, move: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """Make a move out of the grad level's sight, for a tenth of the cost."""
    inner = [native.detach_grad(x, number + 1) for x in tensors]
    with native.innermost_lifted():
        moved = move(*inner)
    return native.attach_grad(moved, number + 1)


class _AtGradLevel(autograd.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, move: Move, *tensors: Tensor) -> Tensor:
        ctx.move = move
        with torch.enable_grad(), autograd.forward_mode_enabled(True):  # for the levels below
            return below_grad(move.number, move, tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *ctx.move.backward(grad)


class _Through(torch.autograd.Function):
    """Carries a move down through the transforms that were opened inside its level."""

    @staticmethod
    def forward(move: Move, anchor: Tensor, *tensors: Tensor) -> Tensor:
        raise RuntimeError("A mapped value was used after its map had ended.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.move = inputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, *ctx.move.backward(grad)

    @staticmethod
    def jvp(ctx: Any, move: None, anchor: Any, *tangents: Tensor) -> Any:
        moved = ctx.move(*tangents)
        return moved if moved.is_floating_point() or moved.is_complex() else None

    @staticmethod
    def vmap(info: Any, in_dims: Any, move: Move, anchor: Tensor, *tensors: Tensor) -> Any:
        if in_dims[1] is not None:
            return move.outside(tensors, in_dims[2:]), 0 if move.maps else None
        # An inner map's examples ride along in the last dim.
        size = next(x.shape[dim] for x, dim in zip(tensors, in_dims[2:]) if dim is not None)
        last = [batch_first(x, dim, size).movedim(0, -1) for x, dim in zip(tensors, in_dims[2:])]
        moved = move(*last)
        return moved, moved.ndim - 1


class Take(Move):
    """Keep some rows of the level. One row, given as an int, becomes a shared tensor."""

    def __init__(self, number: int, size: int, rows: Tensor | int) -> None:
        super().__init__(number, [size])
        self.size = size
        self.rows = rows
        self.maps = not isinstance(rows, int)

    def forward(self, *tensors: Tensor) -> Tensor:
        if isinstance(self.rows, int):
            return tensors[0].select(0, self.rows)
        if not tensors[0].is_contiguous():  # `index_select` would be ten times slower
            return tensors[0][self.rows].contiguous()
        return tensors[0].index_select(0, self.rows.to(tensors[0].device))

    def backward(self, grad: Tensor) -> list[Tensor]:
        return [Join(self.number, self.size, [self.rows])(grad)]


class Join(Move):
    """Put parts back into their rows. Rows that no part has are zero."""

    def __init__(self, number: int, size: int, rows: list[Any]) -> None:
        super().__init__(number, [None if isinstance(each, int) else len(each) for each in rows])
        self.size = size
        self.rows = rows

    def forward(self, *tensors: Tensor) -> Tensor:
        singles = isinstance(self.rows[0], int)
        joined = torch.stack(tensors) if singles else torch.cat(tensors)
        if singles and len(tensors) == self.size:
            return joined
        with native.without_transforms():
            rows = (torch.tensor(self.rows) if singles else torch.cat(self.rows)).to(joined.device)
        return joined.new_zeros(self.size, *joined.shape[1:]).index_put((rows,), joined)

    def backward(self, grad: Tensor) -> list[Tensor]:
        return [Take(self.number, self.size, rows)(grad) for rows in self.rows]


# The rest are called without modes. Each takes a shorter way than a `Move` where there is one.


def _are_direct(number: int, tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors have no wrapper around that of the level, and will get none."""
    return max(map(native.level_of, tensors)) <= number == native.depth()


def order_of(tensor: Tensor) -> tuple[int, ...] | None:
    """The dims of an example from the outermost in memory, unless they are in the usual order."""
    if tensor.ndim < 2 or tensor.layout is not torch.strided or tensor.is_contiguous():
        return None
    strides = tensor.stride()
    dims = [n for n, size in enumerate(tensor.shape) if size > 1 and strides[n]]
    ordered = iter(sorted(dims, key=lambda n: -strides[n]))
    order = tuple(next(ordered) if n in dims else n for n in range(len(strides)))
    return None if order == tuple(range(len(order))) else order


def is_dense(tensor: Tensor) -> bool:
    order = order_of(tensor)
    return (tensor if order is None else tensor.permute(order)).is_contiguous()


def in_order(move: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Make a move whose result has the dims in memory as these tensors have."""
    if (order := order_of(tensors[0])) is None:
        return move(*tensors)
    moved = move(*(x.permute(order) for x in tensors))
    return moved.contiguous().permute([order.index(n) for n in range(len(order))])


def take(tensor: Tensor, number: int, size: int, rows: Tensor) -> Tensor:
    if _are_constant(number, (tensor,)):
        inner, dim = native.detach(native.detach_grad(tensor, number + 1), number)
        if number > 1 or dim != 0 or not inner.is_contiguous():
            return below_grad(number, lambda x: take(x, number, size, rows), (tensor,))
        with native.without_transforms():
            taken = inner.index_select(0, _near(rows, inner))
        return native.attach_grad(native.attach(taken, 0, 1), 2)
    inner, dim = native.detach(tensor, number)
    if dim is None or number != native.depth():
        return Take(number, size, rows)(tensor)
    # `index_select` is ten times slower on rows that are not contiguous.
    if dim != 0 or (inner.ndim > 1 and not inner.is_contiguous()):
        return native.attach(inner.movedim(dim, 0)[rows].contiguous(), 0, number)
    return native.attach(inner.index_select(0, _near(rows, inner)), 0, number)


def choose(mask: Tensor, number: int, chosen: Tensor, other: Tensor) -> Tensor:
    """The rows of one tensor where the mask holds, and those of the other elsewhere."""
    if _are_constant(number, (chosen, other)):
        return below_grad(number, partial(choose, mask, number), (chosen, other))
    mask = _near(mask, chosen)
    (first, dim), (second, other_dim) = native.detach(chosen, number), native.detach(other, number)
    if dim or other_dim or not _are_direct(number, (chosen, other)):
        return torch.where(native.attach(mask, 0, number), chosen, other)
    mask = mask.view(-1, *[1] * rank) if (rank := chosen.ndim) else mask
    return native.attach(torch.where(mask, first, second), 0, number)


def join(number: int, size: int, rows: list[Tensor], parts: Sequence[Tensor]) -> Tensor:
    """One tensor from parts that have all of its rows between them."""
    if _are_constant(number, parts):
        return below_grad(number, lambda *xs: join(number, size, rows, xs), parts)
    if not _are_direct(number, parts):
        return Join(number, size, rows)(*parts)
    return _place(None, number, rows, parts)


def put(
    tensor: Tensor, number: int, size: int, rows: list[Tensor], parts: Sequence[Tensor]
) -> Tensor:
    """A copy of a tensor with parts in some of its rows."""
    if _are_constant(number, given := (tensor, *parts)):
        return below_grad(number, lambda x, *xs: put(x, number, size, rows, xs), given)
    if _are_direct(number, (tensor, *parts)):
        return _place(batch_first(*native.detach(tensor, number), size), number, rows, parts)
    with native.without_transforms():
        kept = torch.ones(size, dtype=torch.bool, device="cpu")
        others = kept.index_fill_(0, torch.cat(rows), False).nonzero()[:, 0]
    return Join(number, size, [others, *rows])(take(tensor, number, size, others), *parts)


def overwrite(tensor: Tensor, number: int, rows: Tensor, part: Tensor) -> bool:
    """Write a part into some rows, if grad mode is off. False if that takes a `put` and a copy."""
    if number != 1 or torch.is_grad_enabled() or autograd.in_forward_mode():
        return False
    if not (_are_direct(1, (tensor, part)) or _are_under_grad(1, (tensor, part))):
        return False
    (whole, dim), (values, part_dim) = (
        native.detach(native.detach_grad(x, 2), 1) for x in (tensor, part)
    )
    if dim != 0 or part_dim != 0 or not whole.is_contiguous():
        return False
    with native.without_transforms():
        whole.index_copy_(0, _near(rows, whole), values)
    if native.level_of(tensor) > 1:
        torch.autograd.graph.increment_version(tensor)
    return True


def _place(
    whole: Tensor | None, number: int, rows: list[Tensor], parts: Sequence[Tensor]
) -> Tensor:
    pieces = [batch_first(*native.detach(x, number), at.shape[0]) for x, at in zip(parts, rows)]
    index, values = rows[0], pieces[0]
    if len(pieces) > 1:
        values = torch.cat(pieces)
        with native.without_transforms():
            index = torch.cat(rows)
    whole = values.detach() if whole is None else whole
    # `index_copy` is faster, but would keep the values alive for its backward pass.
    if values.requires_grad or number > 1:
        return native.attach(whole.index_put((index,), values), 0, number)
    return native.attach(whole.index_copy(0, _near(index, whole), values), 0, number)


def _near(rows: Tensor, tensor: Tensor) -> Tensor:
    return rows if tensor.is_cpu else rows.to(tensor.device)
