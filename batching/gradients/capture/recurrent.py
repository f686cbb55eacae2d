"""Recurrent layers, with one tap on the gates of all steps, so that time is contracted once."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core.internals import dispatcher
from batching.gradients.capture.forward import ForwardPass
from batching.gradients.capture.layers import Found, linear
from batching.gradients.factors.terms import Dense, Outer
from batching.kernels import lstm, products
from batching.rules.operators import cells
from batching.rules.operators.cells import Cell, State


def _stack(cell: Cell, run: ForwardPass, *args: Any) -> Any:
    """The overload for a padded sequence, without a projection."""
    if len(args) != 9 or not isinstance(args[3], bool) or dispatcher.any_autocast():
        return NotImplemented
    input, state, weights, has_bias, depth, dropout, training, both_ways, batch_first = args
    state = [state] if isinstance(state, Tensor) else state
    ways, count = 1 + both_ways, 4 if has_bias else 2
    if len(weights) != depth * ways * count or not (input.numel() and run.are_shared(*weights)):
        return NotImplemented
    input = run.mapped(input)
    x, finals = input.transpose(0, 1) if batch_first else input, []
    for layer in range(depth):
        if layer and dropout and training:
            x = F.dropout(x, dropout)
        with run.physical(x, *state) as (steps, *starts):
            steps, outputs = steps.transpose(0, 1).contiguous(), []
            for way in range(ways):
                n = layer * ways + way
                start = [part[:, n].flatten(0, 1) for part in starts]
                own = [*weights[n * count : (n + 1) * count], None, None][:4]
                output, final = _sweep(run, cell, steps.flip(0) if way else steps, start, own)
                outputs.append(output.flip(0) if way else output)
                finals.append([part.unflatten(0, (run.size, -1)) for part in final])
            output = (torch.cat(outputs, 3) if both_ways else outputs[0]).transpose(0, 1)
        x = run.attach(output)
    with run.physical():
        last = [torch.stack(column, 1) for column in zip(*finals)]
    return x.transpose(0, 1) if batch_first else x, *map(run.attach, last)


def _single_step(
    cell: Cell,
    run: ForwardPass,
    input: Tensor,
    hx: Any,
    w_ih: Any,
    w_hh: Any,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Any:
    state = [run.mapped(part) for part in (hx if cell is cells.LSTM else [hx])]
    fits = input.ndim == 2 and all(part.shape == (len(input), w_hh.shape[1]) for part in state)
    if not fits or dispatcher.any_autocast():
        return NotImplemented
    parts = linear(run, input, w_ih, b_ih), linear(run, state[0], w_hh, b_hh)
    if any(part is NotImplemented for part in parts):
        return NotImplemented
    after = cell.step(*parts, state)
    return tuple(after) if cell is cells.LSTM else after[0]


def _sweep(
    run: ForwardPass, cell: Cell, x: Tensor, state: State, weights: list[Any]
) -> tuple[Tensor, State]:
    """One direction of one layer. `x` is [steps, examples, sequences, features]."""
    (w_in, w_hidden, b_in, b_hidden), slots = zip(*map(run.weight, weights))
    size = run.size
    # Will hold the hidden state before each step.
    history: list[Tensor] = []

    def by_example(values: Tensor) -> Tensor:
        return values.reshape(len(values), size, -1, values.shape[-1]).transpose(0, 1).flatten(1, 2)

    def tapped(gates: Tensor, *sides: int) -> Tensor:
        """Side 0 is the input's weight and bias, side 1 those of the hidden state."""

        def explain(grad: Tensor, x: Tensor) -> Found:
            grad = by_example(grad)
            total = Dense(grad.sum(1))
            for side in sides:
                if slots[side]:
                    yield slots[side], Outer(grad, by_example(history[0] if side else x))
                if slots[side + 2]:
                    yield slots[side + 2], total

        own = [slots[n] for side in sides for n in (side, side + 2)]
        return run.taps.place(gates, own, explain, x) if any(own) else gates

    flat, first = x.flatten(1, 2), state[0]
    if cell is cells.GRU:
        # The reset gate scales the hidden state's part, so the two sides differ in gradient.
        given = tapped(products.linear(flat, w_in, b_in), 0)
        bias = w_hidden.new_zeros(len(w_hidden)) if b_hidden is None else b_hidden
        offsets = tapped(bias.expand(*flat.shape[:2], -1), 1).unbind()
    else:
        given = tapped(products.linear(flat, w_in, None if b_in is None else b_in + b_hidden), 0, 1)
        offsets = ()
    if cell is cells.LSTM:
        outputs, memory = lstm.Sweep.apply(given, w_hidden, *state)
        state = outputs[-1], memory
    else:
        turned, hidden = w_hidden.T, []
        for n, part in enumerate(given.unbind()):
            own = torch.addmm(offsets[n], state[0], turned) if offsets else state[0] @ turned
            state = cell.step(part, own, state)
            hidden.append(state[0])
        outputs = torch.stack(hidden)
    with torch.no_grad():
        history.append(torch.cat([first[None], outputs[:-1]]))
    return outputs.unflatten(1, (size, -1)), state


TAPPED: dict[Any, Callable[..., Any]] = {
    getattr(torch, name + suffix): functools.partial(layer, cell)
    for name, cell in cells.BY_NAME.items()
    for suffix, layer in (("", _stack), ("_cell", _single_step))
}
