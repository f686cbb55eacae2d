"""The `backward` and `jvp` of one call of an autograd.Function, as one example sees them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching import rejoin
from batching.autograd import nodes
from batching.autograd.context import Stored
from batching.autograd.nodes import Gradients, Slots
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import autograd, modes, native


class Outline(NamedTuple):
    """What it takes to make zeros in place of a tensor's gradient."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


def outline(value: object) -> Outline | None:
    return Outline(value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None


class Side(NamedTuple):
    """All the arguments or all the results of a call, and which of them the node has."""

    outlines: list[Outline | None]
    positions: list[int]

    def spread(self, given: Gradients, materialises: bool) -> list[Tensor | None]:
        by_position = dict(zip(self.positions, given))
        found = [by_position.get(n) for n in range(len(self.outlines))]
        return [
            like.zeros() if x is None and like is not None and materialises else x
            for x, like in zip(found, self.outlines)
        ]


class FunctionDerivatives:
    """`originals` has the parameters for which a stand-in is kept, by its index in `kept`.

    A `backward` may run its module again, and must then find the same tensors there as in `ctx`.
    """

    def __init__(
        self,
        function: type[torch.autograd.Function],
        stored: Stored,
        inputs: Side,
        outputs: Side,
        originals: dict[int, Tensor],
    ) -> None:
        self.originals = originals
        self.name = function.__name__
        self.function = function
        self.stored = stored
        self.inputs = inputs
        self.outputs = outputs

    def backward(self, kept: Sequence[Tensor], grads: Gradients) -> Gradients:
        shown = [self.originals.get(n, x) for n, x in enumerate(kept)]
        # A second derivative has to reach the stand-ins. So does any at a grad level.
        if self.originals and (torch.is_grad_enabled() or autograd.transforms()[-1:] == ["Grad"]):
            swaps = {id(x): kept[n] for n, x in self.originals.items()}
            return modes.call_over(_Swapping(swaps), self._backward, shown, grads)
        return self._backward(shown, grads)

    def _backward(self, kept: Sequence[Tensor], grads: Gradients) -> Gradients:
        function, ctx = self.function, self.stored.restored(kept)
        method = backward_of(function)
        spread = self.outputs.spread(grads, self.stored.materialises)
        is_final = autograd.is_once_differentiable(method) and torch.is_grad_enabled()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_final):
            is_boxed = getattr(function, "boxed_grads_call", False)
            given = (spread,) if is_boxed else spread
            returned = rejoin.call_in_function(_derivative, ctx, method, *given)
        found = self._pick("backward", returned, self.inputs)
        for n, (grad, position) in enumerate(zip(found, self.inputs.positions)):
            like = self.inputs.outlines[position]
            if not ctx.needs_input_grad[position]:
                found[n] = None
            elif grad is not None and like is not None and grad.shape != like.shape:
                found[n] = self._summed(grad, position, like.shape)
        return self._final(found, [*kept, *grads]) if is_final else found

    def jvp(self, kept: Sequence[Tensor], tangents: Gradients) -> Gradients:
        ctx = self.stored.restored(kept, forward_mode=True)
        given = self.inputs.spread(tangents, self.stored.materialises)
        returned = _derivative(ctx, self.function.jvp, *given)
        found = self.outputs.spread(self._pick("jvp", returned, self.outputs), materialises=True)
        return [found[n] for n in self.outputs.positions]

    def _pick(self, method: str, returned: object, side: Side) -> list[Tensor | None]:
        values = returned if isinstance(returned, tuple) else (returned,)
        count = len(side.outlines)
        if len(values) < count or any(x is not None for x in values[count:]):
            raise RuntimeError(
                f"{self.name}.{method} returned {len(values)} values, but must return {count}: one "
                f"for each {'argument' if side is self.inputs else 'result'} of forward. Use None "
                f"where there is no derivative."
            )
        return [values[n] for n in side.positions]

    def _summed(self, grad: Tensor, position: int, shape: torch.Size) -> Tensor:
        pairs = zip(reversed(shape), reversed(grad.shape))
        if len(shape) > grad.ndim or any(ours not in (1, theirs) for ours, theirs in pairs):
            raise RuntimeError(
                f"{self.name}.backward returned a gradient of shape {list(grad.shape)} for "
                f"argument {position}, which has shape {list(shape)}. Return that shape."
            )
        return grad.sum_to_size(shape)

    def _final(self, found: list[Tensor | None], sources: Gradients) -> Gradients:
        """Gradients that raise when reverse mode reaches them, where zeros would be wrong."""
        with native.without_modes():
            results = [x for x in found if x is not None]
            inputs = [x for x in sources if x is not None and native.needs_grad(x)]
            if not (inputs and results):
                return found
            slots = Slots(len(results) + len(inputs), len(results), [], [])
            operands = [*results, *inputs, *(x.detach() for x in results)]
            marked = iter(nodes.attach(_Final(self.name, results), slots, operands))
        return [None if x is None else next(marked) for x in found]


class _Swapping(modes.Mode):
    def __init__(self, swaps: dict[int, Tensor]) -> None:
        self.swaps = swaps

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        swapped = modes.substitute(lambda x: self.swaps.get(id(x), x), (args, kwargs))
        allowed = native.requires_grad_allowed()
        try:
            native.allow_requires_grad(allowed or autograd.transforms()[-1:] == ["Grad"])
            return self.proceed(func, *swapped)
        finally:
            native.allow_requires_grad(allowed)


@rejoin.transparent
def _derivative(ctx: Any, method: Callable[..., Any], *given: object) -> Any:
    for name in ctx.batching_numbers:
        setattr(ctx, name, getattr(ctx, name).item())
    return method(ctx, *given)


def backward_of(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    return function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp


class _Final:
    def __init__(self, name: str, results: list[Tensor]) -> None:
        self.name = name
        self.results = Side([outline(x) for x in results], list(range(len(results))))

    def backward(self, kept: Sequence[Tensor], grads: Gradients) -> Gradients:
        raise RuntimeError(
            f"{self.name}.backward is marked once_differentiable, but its result is differentiated "
            f"again. Write it in differentiable operators, and remove the mark."
        )

    def jvp(self, kept: Sequence[Tensor], tangents: Gradients) -> Gradients:
        return self.results.spread(tangents, materialises=True)
