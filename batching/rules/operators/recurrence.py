"""A cell run along time, with a backward pass that forms the weight gradient once.

Autograd would form it at every step, and with one gradient for each example those outer products
are bound by memory traffic.

Sequences are `[time, *models, rows, width]`, and weights are `[*models, gates, hidden]`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import dispatcher
from batching.rules.arguments import batch_first
from batching.rules.operators.annotations import Dims, Results
from batching.rules.operators.cells import GRU, LSTM, TANH, Cell, State, gru_gates
from batching.rules.operators.folding import fold, unfold_all
from batching.rules.registry import Info

aten = torch.ops.aten

Gradients = Sequence[Tensor | None]
# The gradients of the gates' two parts, and what reaches the state before without the weight.
StepGradients = tuple[Tensor, Tensor, Gradients]
# Takes the number of a step and the gradient of the state after it.
Pullback = Callable[[int, State], StepGradients]


def run(cell: Cell, from_input: Tensor, weight: Tensor, bias: Tensor | None, state: State) -> State:
    """Each part of the state after every step. `bias` is `[*models, 1, gates]`."""
    # A named tuple would be taken apart on its way through the transforms.
    states: State = _Recurrence.apply(_Boxed(cell), from_input, weight, bias, *state)
    return states


class _Boxed:
    def __init__(self, cell: Cell) -> None:
        self.cell = cell


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        boxed: _Boxed, from_input: Tensor, weight: Tensor, bias: Tensor | None, *first: Tensor
    ) -> State:
        states, weight = [first], weight.mT
        for part in from_input.unbind():
            from_hidden = states[-1][0] @ weight
            if bias is not None:
                from_hidden = from_hidden + bias
            states.append(tuple(boxed.cell.step(part, from_hidden, states[-1])))
        return tuple(torch.stack(parts) for parts in zip(*states[1:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: State) -> None:
        ctx.cell = inputs[0].cell
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:], *outputs)

    @staticmethod
    def vmap(info: Info, in_dims: Dims, boxed: _Boxed, *args: Any) -> Results:
        size, dims = info.batch_size, in_dims[1:]
        if dims[1] is None and dims[2] is None:
            rows = args[1].ndim - 1
            state = [fold(x, dim, size, rows - 1) for x, dim in zip(args[3:], dims[3:])]
            states = run(boxed.cell, fold(args[0], dims[0], size, rows), args[1], args[2], state)
            return unfold_all(states, size, rows), rows
        fronts: list[Any] = [
            x if x is None else batch_first(x, d, size) for x, d in zip(args, dims)
        ]
        return run(boxed.cell, fronts[0].transpose(0, 1), fronts[1], fronts[2], fronts[3:]), 1

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        with dispatcher.without_autocast():
            return None, *_gradients(ctx.cell, ctx.saved_tensors, grads, ctx.needs_input_grad[1:])


def _gradients(
    cell: Cell, saved: Sequence[Tensor], grads: Gradients, wanted: Sequence[bool]
) -> Gradients:
    """Computed from the inputs and outputs alone, and so differentiable in turn."""
    from_input, weight, bias, *rest = saved
    first, after = rest[: len(grads)], rest[len(grads) :]
    before = [torch.cat([start[None], x[:-1]]) for start, x in zip(first, after)]
    if cell.gates == 1:
        pull = _plain_pullback(cell, after[0])
    else:
        from_hidden = _at_all_steps(before[0], weight.mT)
        from_hidden = from_hidden if bias is None else from_hidden + bias
        make = _lstm_pullback if cell is LSTM else _gru_pullback
        pull = make(from_input, from_hidden, before, after)
    given = [None if grad is None else grad.unbind() for grad in grads]
    carried: list[Any] = [torch.zeros_like(x) for x in first]
    to_input, to_hidden = [], []
    for t in reversed(range(len(from_input))):
        totals = [x if steps is None else x + steps[t] for x, steps in zip(carried, given)]
        of_input, of_hidden, direct = pull(t, totals)
        through = of_hidden @ weight
        carried = [through if direct[0] is None else through + direct[0], *direct[1:]]
        to_input.append(of_input)
        to_hidden.append(of_hidden)
    of_input = torch.stack(to_input[::-1])
    of_hidden = torch.stack(to_hidden[::-1]) if cell is GRU else of_input
    of_weight = _as_rows(of_hidden).mT @ _as_rows(before[0]) if wanted[1] else None
    of_bias = of_hidden.sum((0, -2)).unsqueeze(-2) if wanted[2] else None
    return of_input, of_weight, of_bias, *carried


def _as_rows(sequence: Tensor) -> Tensor:
    return sequence.movedim(0, -3).flatten(-3, -2)


def _at_all_steps(sequence: Tensor, matrix: Tensor) -> Tensor:
    product = _as_rows(sequence) @ matrix
    return product.unflatten(-2, (len(sequence), sequence.shape[-2])).movedim(-3, 0)


def _plain_pullback(cell: Cell, after: Tensor) -> Pullback:
    outputs = after.unbind()

    def pull(t: int, grads: State) -> StepGradients:
        if cell is TANH:
            gates = aten.tanh_backward(grads[0], outputs[t])
        else:
            gates = aten.threshold_backward(grads[0], outputs[t], 0)
        return gates, gates, [None]

    return pull


def _lstm_pullback(
    from_input: Tensor, from_hidden: Tensor, before: State, after: State
) -> Pullback:
    admit, keep, new, show = (from_input + from_hidden).chunk(4, -1)
    admit, keep, new, show = admit.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    shown = after[1].tanh()
    slopes = [
        aten.sigmoid_backward(new, admit),
        aten.sigmoid_backward(before[1], keep),
        aten.tanh_backward(admit, new),
        aten.sigmoid_backward(shown, show),
    ]
    of_gates = torch.cat(slopes, -1).unbind()
    of_memory, keeps = aten.tanh_backward(show, shown).unbind(), keep.unbind()

    def pull(t: int, grads: State) -> StepGradients:
        memory = grads[1] + grads[0] * of_memory[t]
        gates = torch.cat([memory, memory, memory, grads[0]], -1) * of_gates[t]
        return gates, gates, [None, memory * keeps[t]]

    return pull


def _gru_pullback(from_input: Tensor, from_hidden: Tensor, before: State, after: State) -> Pullback:
    reset, keep, new = gru_gates(from_input, from_hidden)
    of_new = aten.tanh_backward(1 - keep, new)
    of_reset = aten.sigmoid_backward(of_new * from_hidden.chunk(3, -1)[2], reset)
    of_keep = aten.sigmoid_backward(before[0] - new, keep)
    of_input = torch.cat([of_reset, of_keep, of_new], -1).unbind()
    of_hidden, keeps = torch.cat([of_reset, of_keep, of_new * reset], -1).unbind(), keep.unbind()

    def pull(t: int, grads: State) -> StepGradients:
        tiled = torch.cat([grads[0]] * 3, -1)
        return tiled * of_input[t], tiled * of_hidden[t], [grads[0] * keeps[t]]

    return pull
