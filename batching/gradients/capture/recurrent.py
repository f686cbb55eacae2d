"""Recurrent layers, with one tap on the gates of all steps, so that time is contracted once."""

import functools
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core.internals import dispatcher, native
from batching.gradients.capture.forward import ForwardPass, are_shared, autocast
from batching.gradients.capture.linear import linear
from batching.gradients.capture.taps import Found
from batching.gradients.factors.terms import Dense, Outer
from batching.kernels import lstm, products
from batching.rules.operators import cells
from batching.rules.operators.cells import State

Outputs = Tensor | tuple[Tensor, ...] | NotImplementedType


def _stack(name: str, run: ForwardPass, *args: Any) -> Outputs:
    """The overload for a padded sequence, without a projection."""
    if len(args) != 9 or not isinstance(args[3], bool):
        return NotImplemented
    input, state, weights, has_bias, depth, dropout, training, both_ways, batch_first = args
    state = [state] if isinstance(state, Tensor) else state
    ways, count = 1 + both_ways, 4 if has_bias else 2
    if len(weights) != depth * ways * count or not (input.numel() and are_shared(*weights)):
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
                own = _Direction(run, name, weights[n * count : (n + 1) * count])
                output, final = own.sweep(steps.flip(0) if way else steps, start)
                outputs.append(output.flip(0) if way else output)
                finals.append([part.unflatten(0, (run.level.size, -1)) for part in final])
            output = (torch.cat(outputs, 3) if both_ways else outputs[0]).transpose(0, 1)
        x = run.attach(output)
    with run.physical():
        last = [torch.stack(column, 1) for column in zip(*finals)]
    return x.transpose(0, 1) if batch_first else x, *map(run.attach, last)


def _single_step(
    name: str,
    run: ForwardPass,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Outputs:
    state = [run.mapped(part) for part in (hx if name == "lstm" else [hx])]
    if input.ndim != 2 or any(part.shape != (len(input), w_hh.shape[1]) for part in state):
        return NotImplemented
    if not input.is_cpu and dispatcher.any_autocast():
        # There, autocast casts all the arguments of a cell, and not only those of its products.
        state = [autocast(part) for part in state]
    from_input, from_hidden = linear(run, input, w_ih, b_ih), linear(run, state[0], w_hh, b_hh)
    if not (isinstance(from_input, Tensor) and isinstance(from_hidden, Tensor)):
        return NotImplemented
    after = cells.BY_NAME[name].step(from_input, from_hidden, state)
    return tuple(after) if name == "lstm" else after[0]


class _Direction:
    """One direction of one layer. Side 0 is the input's weight and bias, side 1 the state's."""

    def __init__(self, run: ForwardPass, name: str, parameters: Sequence[Tensor]) -> None:
        self.run, self.name, self.size = run, name, run.level.size
        values, slots = zip(*map(run.weight, parameters))
        self.weights: Sequence[Tensor] = values[:2]
        self.biases: Sequence[Tensor] = values[2:] or [values[1].new_zeros(len(values[1]))] * 2
        self.slots = *slots, None, None

    def sweep(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """`x` and the outputs are [steps, examples, sequences, features]."""
        steps = autocast(x.flatten(1, 2))
        # By hand is faster on a CPU, but takes neither casts nor a second backward pass.
        by_hand = x.is_cpu and not (dispatcher.any_autocast() or native.saved_tensor_hooks(False))
        if by_hand:
            outputs, last = self._by_hand(steps, state)
        else:
            given = products.linear(steps, self.weights[0], self.biases[0])
            given = self._tapped(given, steps, 0, 1).to(x.dtype)
            outputs, last = lstm.fused(self.name, given, self.weights[1], self.biases[1], state)
        with torch.no_grad():
            # The hidden state before each step.
            self.history = torch.cat([state[0][None].to(outputs.dtype), outputs[:-1]])
        return outputs.unflatten(1, (self.size, -1)), last

    def _by_hand(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        offsets: Sequence[Tensor] = ()
        if self.name == "gru":
            # The reset gate scales the hidden state's part, so the two sides differ in gradient.
            given = self._tapped(products.linear(x, self.weights[0], self.biases[0]), x, 0)
            offsets = self._tapped(self.biases[1].expand_as(given), x, 1).unbind()
        else:
            given = products.linear(x, self.weights[0], self.biases[0] + self.biases[1])
            given = self._tapped(given, x, 0, 1)
        if self.name == "lstm":
            outputs, memory = lstm.Sweep.apply(given, self.weights[1], *state)
            return outputs, (outputs[-1], memory)
        step, turned, hidden = cells.BY_NAME[self.name].step, self.weights[1].T, []
        for n, part in enumerate(given.unbind()):
            own = torch.addmm(offsets[n], state[0], turned) if offsets else state[0] @ turned
            state = step(part, own, state)
            hidden.append(state[0])
        return torch.stack(hidden), state

    def _tapped(self, gates: Tensor, x: Tensor, *sides: int) -> Tensor:
        slots = [self.slots[n] for side in sides for n in (side, side + 2)]
        return self.run.tap(gates, slots, functools.partial(self._explain, sides), x)

    def _explain(self, sides: Sequence[int], grad: Tensor, x: Tensor) -> Found:
        for side in sides:
            inputs = self.history.to(grad.dtype) if side else x
            if side == sides[0] or self.name == "gru":
                gates = self._by_example(self._reset(grad, x, inputs) if side > sides[0] else grad)
                total = Dense(gates.sum(1))
            if slot := self.slots[side]:
                yield slot, Outer(gates, self._by_example(inputs))
            if slot := self.slots[side + 2]:
                yield slot, total

    def _reset(self, grad: Tensor, x: Tensor, hidden: Tensor) -> Tensor:
        """A GRU's gradient on the state's side, where the reset gate scales the new value."""
        width = hidden.shape[-1]
        first, second = (
            F.linear(values, weight[:width].to(values.dtype), bias[:width].to(values.dtype))
            for values, weight, bias in zip((x, hidden), self.weights, self.biases)
        )
        scaled = grad.clone()
        scaled[..., 2 * width :].mul_(first.add_(second).sigmoid_())
        return scaled

    def _by_example(self, values: Tensor) -> Tensor:
        apart = values.reshape(len(values), self.size, -1, values.shape[-1])
        return apart.transpose(0, 1).flatten(1, 2)


TAPPED: dict[object, Callable[..., Outputs]] = {
    getattr(torch, name + suffix): functools.partial(layer, name)
    for name in cells.BY_NAME
    for suffix, layer in (("", _stack), ("_cell", _single_step))
}
