"""The tap of a linear layer, which is most of a model's taps.

It computes the layer too, so that the graph has one node for it, where autograd would record five.
Each function takes the run and then PyTorch's arguments, as one example sees them. It returns
NotImplemented for a call that it does not cover.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core.internals import dispatcher, native
from batching.gradients.capture import taps
from batching.gradients.capture.forward import ForwardPass, Output, are_shared, autocast
from batching.gradients.capture.taps import Explain, Found, Slot, Use
from batching.gradients.factors.terms import Dense, Outer
from batching.kernels import products
from batching.rules.arguments import batch_first

# After the explanation come weight and bias, whether the weight is [inputs, outputs], and whether
# its gradient is wanted. In a tuple, autograd does not take the two tensors for inputs.
_Layer = tuple[Use, Explain, Tensor, Tensor | None, bool, bool]


def linear(run: ForwardPass, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Output:
    return _product(run, input, weight, bias, False)


def matmul(run: ForwardPass, input: Tensor, other: Tensor) -> Output:
    if id(other) in run.slots:
        return _product(run, input, other, None, True)
    if other.ndim < 2:
        return linear(run, other, input)
    result = linear(run, other.mT, input)
    return result.mT.contiguous() if isinstance(result, Tensor) else result


def mm(run: ForwardPass, input: Tensor, mat2: Tensor) -> Output:
    return matmul(run, input, mat2) if input.ndim == mat2.ndim == 2 else NotImplemented


def addmm(run: ForwardPass, input: Tensor, mat1: Tensor, mat2: Tensor) -> Output:
    return _product(run, mat1, mat2, input, True) if mat1.ndim == 2 else NotImplemented


def _product(
    run: ForwardPass, input: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool
) -> Output:
    """`input @ weight.T + bias`, or without the transpose if `flipped`."""
    slots, level = run.slots, run.level
    slot, bias_slot = slots.get(id(weight)), slots.get(id(bias))
    if not ((slot or bias_slot) and are_shared(weight, bias) and weight.ndim == 2 and input.ndim):
        return NotImplemented
    if bias is not None and bias.shape != (weight.shape[flipped],):
        return NotImplemented
    # Any other tensor that needs a gradient gets it from autograd.
    for tensor in weight, bias:
        if tensor is not None and id(tensor) not in slots and tensor.requires_grad:
            return NotImplemented
    turned = flipped
    if slot is not None and slot.region is not None:
        slot, is_transpose = run.upright(slot)
        turned = flipped != is_transpose
    x, dim = native.detach(run.mapped(input) if id(input) in slots else input, level.number)
    with native.innermost_lifted():
        if dim != 0:
            x = batch_first(x, dim, level.size)
        if dispatcher.any_autocast():
            x, weight, bias = autocast(x), run.cast(weight), run.cast(bias)
        explain = functools.partial(_explain, slot, bias_slot, turned)
        use = run.use(slot, bias_slot, kind=taps.kind_of(slot, bias_slot, turned))
        layer = use, explain, weight, bias, flipped, slot is not None
        output = _apply(x, run.taps.anchor, layer)
    return native.attach(output, 0, level.number)


def _explain(
    slot: Slot | None, bias_slot: Slot | None, turned: bool, grad: Tensor, x: Tensor | None = None
) -> Found:
    """`turned` says that the slot's matrix has a row for each input, not for each output."""
    size, *steps, rows = grad.shape
    count = math.prod(steps)
    if len(steps) != 1:
        grad = grad.reshape(size, count, rows)
    if slot and x is not None:
        x = x if len(steps) == 1 else x.view(size, count, x.shape[-1])
        yield slot, Outer(x, grad) if turned else Outer(grad, x)
    if bias_slot:
        yield bias_slot, Dense(grad if count == 1 else grad.sum(1))


class _LinearTap(taps.Tap):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, layer: _Layer) -> Tensor:  # type: ignore[override]
        ctx.use, ctx.explain, weight, bias, ctx.flipped, keeps_input = layer
        x = x.contiguous()
        ctx.save_for_backward(*((weight, x) if keeps_input else (weight,)))
        ctx.set_materialize_grads(False)
        # Not a view in autograd's eyes, so it may be changed in place.
        return products.linear(x, weight.T if ctx.flipped else weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        of_input, saved = None, ()
        if grad is not None:
            weight, *saved = ctx.saved_tensors
            grad = grad if grad.layout is torch.strided else grad.to_dense()
            if ctx.needs_input_grad[0]:
                of_input = (products.linear if ctx.flipped else products.matmul)(grad, weight)
        ctx.use.taps.receive(ctx.use, ctx.explain, grad, saved)
        return of_input, None, None


_apply = taps.applier(_LinearTap)

TAPPED: dict[object, Callable[..., Output]] = {
    F.linear: linear,
    torch.mm: mm,
    Tensor.mm: mm,
    torch.addmm: addmm,
    Tensor.addmm: addmm,
}
