"""One step of a recurrent layer: the mathematics, the cell operators and their CUDA kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from batching.core.internals import operators
from batching.rules.arguments import batch_first
from batching.rules.operators.annotations import Dims, Results
from batching.rules.operators.folding import fold_all, mapped_anywhere, unfold_all
from batching.rules.registry import Info, decomposition, rule

# The hidden state, then the cell state if there is one.
State = Sequence[Tensor]


class Cell(NamedTuple):
    gates: int
    # From the gates' parts due to the input and to the hidden state, and the state, the next state.
    step: Callable[[Tensor, Tensor, State], State]


def _has_kernel(from_input: Tensor, from_hidden: Tensor, state: Tensor) -> bool:
    """CUDA does a step in one kernel, which neither broadcasts nor has a forward derivative."""
    return (
        from_input.is_cuda
        and from_input.dtype == from_hidden.dtype == state.dtype
        and from_input.shape[:-1] == from_hidden.shape[:-1] == state.shape[:-1]
        and from_input.is_floating_point()
        and not operators.in_forward_ad()
    )


def _in_kernel(op: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> State:
    *state, _workspace = op(*(x.flatten(0, -2) for x in tensors))
    return [part.view(tensors[-1].shape) for part in state]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    if _has_kernel(from_input, from_hidden, state[1]):
        return _in_kernel(operators.fused_lstm_cell, from_input, from_hidden, state[1])
    admit, keep, new, show = (from_input + from_hidden).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return show.sigmoid() * memory.tanh(), memory


def gru_gates(from_input: Tensor, from_hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The reset gate, the update gate and the new value."""
    x, h = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset = (x[0] + h[0]).sigmoid()
    return reset, (x[1] + h[1]).sigmoid(), (x[2] + reset * h[2]).tanh()


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    if _has_kernel(from_input, from_hidden, state[0]):
        return _in_kernel(operators.fused_gru_cell, from_input, from_hidden, state[0])
    _, keep, new = gru_gates(from_input, from_hidden)
    return (new + keep * (state[0] - new),)


LSTM = Cell(4, _lstm)
GRU = Cell(3, _gru)
TANH = Cell(1, lambda from_input, from_hidden, state: ((from_input + from_hidden).tanh(),))
RELU = Cell(1, lambda from_input, from_hidden, state: ((from_input + from_hidden).relu(),))
BY_NAME = {"rnn_relu": RELU, "rnn_tanh": TANH, "lstm": LSTM, "gru": GRU}


def _out_of_place(
    cell: Cell,
    x: Tensor,
    hx: Tensor | State,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
) -> Tensor | State:
    """PyTorch's own adds the input's part into the hidden state's, which may be shared."""
    state = [hx] if isinstance(hx, Tensor) else hx
    if x.ndim != 2 or any(part.shape != (x.shape[0], w_hh.shape[1]) for part in state):
        return NotImplemented
    state = cell.step(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return tuple(state) if cell is LSTM else state[0]


for _name, _cell in BY_NAME.items():
    decomposition(f"{_name}_cell", when=mapped_anywhere, front=True)(partial(_out_of_place, _cell))


@rule(operators.fused_lstm_cell, operators.fused_gru_cell)
def fused_cell(info: Info, in_dims: Dims, *args: Any) -> Results:
    """It takes the gates' two parts, the state and two biases, and treats each row alone."""
    size = info.batch_size
    values, dims = list(args), list(in_dims)
    if dims[3] is not None or dims[4] is not None:
        for gates, bias in (0, 3), (1, 4):
            added = batch_first(args[bias], dims[bias], size).unsqueeze(1)
            values[gates] = batch_first(args[gates], dims[gates], size) + added
            values[bias], dims[gates] = args[gates].new_zeros(added.shape[-1]), 0
    return unfold_all(info.op(*fold_all(values[:3], dims, size), *values[3:]), size), 0


@rule("_thnn_fused_lstm_cell_backward_impl", "_thnn_fused_gru_cell_backward")
def fused_cell_backward(info: Info, in_dims: Dims, *args: Tensor | bool | None) -> Results:
    """The gradients of the gates come first, and those of their biases last."""
    size, has_bias = info.batch_size, args[-1]
    results = info.op(*fold_all(args[:-1], in_dims, size), False)
    biases = len(results) // 2
    rows = unfold_all(results[:-biases], size)
    return (*rows, *(gates.sum(1) if has_bias else None for gates in rows[:biases])), 0
