"""Puts derivatives that are written for one example on outputs that have been computed already.

The node goes down through the open transforms. Each map on the way maps its derivatives, by the
scheduler, so they may branch, write or loop like any mapped function.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from batching.autograd import linearity
from batching.core import levels
from batching.core.internals import autograd, modes, native
from batching.core.levels import Level
from batching.entry.transform import vmap
from batching.rules.arguments import batch_first

Gradients = Sequence[Tensor | None]


class Slots(NamedTuple):
    """A node's operands are its inputs, then the values of its outputs, then constants."""

    inputs: int
    outputs: int
    # The operands that the derivatives get: those that autograd saves and checks, and the rest.
    kept: list[int]
    checked: list[bool]

    @property
    def output_slice(self) -> slice:
        return slice(self.inputs, self.inputs + self.outputs)


class Derivatives(Protocol):
    name: str

    def backward(self, kept: Sequence[Tensor], grads: Gradients) -> Gradients:
        """From a gradient for each output to one for each input."""

    def jvp(self, kept: Sequence[Tensor], tangents: Gradients) -> Gradients:
        """From a tangent for each input to one for each output."""


def attach(derivatives: Derivatives, slots: Slots, operands: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, now part of the graph. Call this with no mode enabled."""
    if _is_for_one_grad_level(operands):
        return list(autograd.apply_at_level(_NodeAtLevel, derivatives, slots, *operands))
    if not native.innermost_is_vmap():
        return list(native.apply_function(Node, derivatives, slots, *operands))
    if _serves_all(derivatives, slots, operands):
        with autograd.outside_transforms():
            return list(Node.apply(derivatives, slots, *operands))
    number = native.depth()
    level = levels.find(number)
    size = native.innermost_size() if level is None else level.size
    inner, dims = zip(*(native.detach(x, number) for x in operands))
    with native.innermost_lifted():
        if level is not None and level.run.suspended:
            return attach(derivatives, slots, operands)
        outputs = _attach_below(derivatives, slots, inner, dims, level, size)
    return [native.attach(x, 0, number) for x in outputs]


def _is_for_one_grad_level(operands: Sequence[Tensor]) -> bool:
    """Whether nothing below that level records these, so that the node need not go down."""
    if native.depth() != 2 or not native.innermost_is_grad() or levels.find(1) is None:
        return False
    return not autograd.in_forward_mode() and all(
        native.level_of(x) == 2 and not native.plain(x).requires_grad for x in operands
    )


def _serves_all(derivatives: Derivatives, slots: Slots, operands: Sequence[Tensor]) -> bool:
    """Whether the operands are shared, and one node can take the sum of the examples' gradients."""
    if any(map(native.is_wrapped, operands)) or autograd.in_forward_mode():
        return False
    stack = [levels.find(number) for number in range(1, native.depth() + 1)]
    # A gradient function wants each example's gradient, and not their sum.
    if isinstance(derivatives, _Mapped) or any(not x or x.run.reenter is not None for x in stack):
        return False
    kept = [operands[n] for n in slots.kept]
    with autograd.outside_transforms(), modes.only_new_modes():
        return linearity.holds(partial(derivatives.backward, kept), operands[slots.output_slice])


def _attach_below(
    derivatives: Derivatives,
    slots: Slots,
    operands: Sequence[Tensor],
    dims: Sequence[int | None],
    level: Level | None,
    size: int,
) -> list[Tensor]:
    operands, dims, span = list(operands), list(dims), slots.output_slice
    # Even a shared output gets a copy for each example, since `backward` may not be linear.
    operands[span] = [
        batch_first(x, dim, size).clone() if dim is None else x.movedim(dim, 0)
        for x, dim in zip(operands[span], dims[span])
    ]
    dims[span] = [0] * slots.outputs
    return attach(_Mapped(derivatives, slots, dims, level, size), slots, operands)


class _Mapped:
    """The derivatives for all the examples of a level."""

    def __init__(
        self,
        inner: Derivatives,
        slots: Slots,
        dims: list[int | None],
        level: Level | None,
        size: int,
    ) -> None:
        self.name = inner.name
        self.inner = inner
        self.input_dims = dims[: slots.inputs]
        self.kept_dims = [dims[n] for n in slots.kept]
        self.options: dict[str, Any] = {"batch_size": size, "randomness": "different"}
        if level is not None:
            self.options.update(fallback=level.options.fallback, axis_name=level.options.axis_name)
            if level.options.randomness == "same":
                self.options["randomness"] = "same"

    def backward(self, kept: Sequence[Tensor], grads: Gradients) -> Gradients:
        found = self._map(self.inner.backward, kept, grads, [0] * len(grads))
        return [
            None if grad is None else grad.sum(0) if dim is None else grad.movedim(0, dim)
            for grad, dim in zip(found, self.input_dims)
        ]

    def jvp(self, kept: Sequence[Tensor], tangents: Gradients) -> Gradients:
        return self._map(self.inner.jvp, kept, tangents, self.input_dims)

    def _map(
        self,
        method: Callable[[Sequence[Tensor], Gradients], Gradients],
        kept: Sequence[Tensor],
        given: Gradients,
        dims: Sequence[int | None],
    ) -> Gradients:
        def one(kept: list[Tensor], given: list[Tensor | None]) -> Gradients:
            return method(kept, given)

        one.__name__ = one.__qualname__ = f"{self.name}.{method.__name__}"
        dims = [None if x is None else dim for x, dim in zip(given, dims)]
        return vmap(one, (self.kept_dims, dims), **self.options)(list(kept), list(given))


class _SparingIdle:
    """An example whose branch has not used the outputs gets no NaN, since a loop has no pass."""

    def __init__(self, inner: Derivatives) -> None:
        self.name, self.jvp, self.inner = inner.name, inner.jvp, inner

    def backward(self, kept: Sequence[Tensor], grads: Gradients) -> Gradients:
        used = [x.any() for x in grads if x is not None]
        found = self.inner.backward(kept, grads)
        if not used:
            return found
        is_used = reduce(torch.logical_or, used)
        return [
            x if x is None or x.is_sparse else x.where(is_used.to(x.device) | x.isfinite(), 0)
            for x in found
        ]


def _sparing_idle(derivatives: Derivatives) -> Derivatives:
    if not isinstance(derivatives, _Mapped):
        return _SparingIdle(derivatives)
    derivatives = copy.copy(derivatives)
    derivatives.inner = _sparing_idle(derivatives.inner)
    return derivatives


class Node(torch.autograd.Function):
    @staticmethod
    def forward(derivatives: Derivatives, slots: Slots, *operands: Tensor) -> tuple[Tensor, ...]:
        # Not views in autograd's eyes, so they may be changed in place.
        return tuple(x.detach() for x in operands[slots.output_slice])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.derivatives, slots, *operands = inputs
        ctx.slots, ctx.count = slots, len(operands)
        operands[slots.output_slice] = output
        kept = [operands[n] for n in slots.kept]
        saved = [x if is_checked else None for x, is_checked in zip(kept, slots.checked)]
        ctx.unchecked = [None if is_checked else x for x, is_checked in zip(kept, slots.checked)]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        is_guarded = getattr(ctx, "has_idle_rows", False)
        derivatives = _sparing_idle(ctx.derivatives) if is_guarded else ctx.derivatives
        found = derivatives.backward(_kept(ctx), grads)
        return None, None, *found, *[None] * (ctx.count - len(found))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # PyTorch turns forward mode off here, which hides the work from outer forward modes too.
        with autograd.forward_mode_enabled(True):
            kept = [forward_ad.unpack_dual(x).primal for x in _kept(ctx)]
            return tuple(ctx.derivatives.jvp(kept, tangents[2 : 2 + ctx.slots.inputs]))

    @staticmethod
    def vmap(
        info: object, in_dims: Any, derivatives: Derivatives, slots: Slots, *operands: Tensor
    ) -> tuple[tuple[Tensor, ...], int]:
        """For a map outside a transform that differentiates."""
        dims, level = in_dims[2:], levels.find(native.depth() + 1)
        size = next(x.shape[dim] for x, dim in zip(operands, dims) if dim is not None)
        return tuple(_attach_below(derivatives, slots, operands, dims, level, size)), 0


class _NodeAtLevel(autograd.SingleLevelFunction):
    forward = staticmethod(Node.forward)
    setup_context = staticmethod(Node.setup_context)
    backward = staticmethod(Node.backward)


def _kept(ctx: Any) -> list[Tensor]:
    return [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.unchecked)]
