"""Recurrent layers along time, from the input's part of the gates, whose gradient is wanted."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def fused(
    name: str, given: Tensor, weight: Tensor, bias: Tensor, state: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The outputs and the last state, by the device's own kernel for `torch.lstm` or its kin.

    Such a kernel hides the gradient of its gates. With the identity for its input's weight, that
    is the gradient of its input, `given` [steps, rows, gates].
    """
    gates = len(weight)
    identity = torch.eye(gates, dtype=weight.dtype, device=weight.device)
    parts = identity, weight, torch.zeros_like(bias), bias
    # cuDNN wants all four in one buffer, in this order.
    flat = torch.cat([part.flatten() for part in parts]).split([part.numel() for part in parts])
    weights = [piece.view(part.shape) for piece, part in zip(flat, parts)]
    first = [part[None].contiguous() for part in state]
    # In training mode, since only then does cuDNN keep what its backward pass needs.
    settings = True, 1, 0.0, True, False, False
    layer = getattr(torch, name)
    outputs, *last = layer(given, first if name == "lstm" else first[0], weights, *settings)
    return outputs, [part[0] for part in last]


class Sweep(torch.autograd.Function):
    """An LSTM, differentiated by hand: autograd would take thirty operators a step.

    From `given` [steps, rows, gates] to the outputs and the last memory. It works in the memory of
    `given`, and can be differentiated only once.
    """

    @staticmethod
    def forward(ctx: Any, given: Tensor, weight: Tensor, hidden: Tensor, memory: Tensor) -> Any:
        gates, (steps, rows, _), width = given.detach(), given.shape, hidden.shape[1]
        news, shown, outputs = (gates.new_empty(steps, rows, width) for _ in range(3))
        memories = gates.new_empty(steps + 1, rows, width)
        memory, turned = memories[0].copy_(memory), weight.T
        columns = gates, *gates.chunk(4, 2), news, memories[1:], shown, outputs
        for step, admit, keep, raw, show, new, after, squashed, output in _by_step(*columns):
            step.addmm_(hidden, turned)
            # Both kernels are several times faster on contiguous memory.
            new.copy_(raw).tanh_()
            step.sigmoid_()
            memory = torch.mul(keep, memory, out=after).addcmul_(admit, new)
            hidden = torch.mul(show, torch.tanh(memory, out=squashed), out=output)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight)
        ctx.kept = gates, news, memories, shown
        return outputs, memory.clone()

    @staticmethod
    def backward(ctx: Any, of_outputs: Tensor | None, of_memory: Tensor | None) -> Any:
        (gates, news, memories, shown), (weight,) = ctx.kept, ctx.saved_tensors
        del ctx.kept
        admit, keep, raw, show = gates.chunk(4, 2)
        # Each gate gives way to its slope: the gradient that it gets for one unit from above.
        aten.tanh_backward(admit, news, grad_input=raw)
        aten.sigmoid_backward(news, admit, grad_input=admit)
        keeps = news.copy_(keep)
        aten.sigmoid_backward(memories[:-1], keep, grad_input=keep)
        to_memory = aten.tanh_backward(show, shown, grad_input=memories[1:])
        aten.sigmoid_backward(shown, show, grad_input=show)
        # One for each step, after that of the first state.
        of_hiddens = shown.new_zeros(memories.shape)
        if of_outputs is not None:
            of_hiddens[1:] = of_outputs
        of_memory = torch.zeros_like(shown[0]) if of_memory is None else of_memory.clone()
        spread = of_memory[:, None]
        *earlier, of_hidden = of_hiddens.unbind()
        columns = gates, gates.unflatten(2, (4, -1))[:, :, :3], show, keeps, to_memory
        for step, inner, outer, kept, through in reversed(_by_step(*columns)):
            outer.mul_(of_hidden)
            of_memory.addcmul_(of_hidden, through)
            inner.mul_(spread)
            of_memory.mul_(kept)
            of_hidden = earlier.pop().addmm_(step, weight)
        return gates, None, of_hidden, of_memory


def _by_step(*sequences: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(sequence.unbind() for sequence in sequences)))
