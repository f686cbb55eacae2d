"""LSTM, GRU and RNN layers: in the device's own kernel if weights are shared, else step by step."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core import levels
from batching.core.internals import dispatcher, native, operators, patches
from batching.core.internals.dispatcher import Op
from batching.rules import registry
from batching.rules.arguments import batch_first, is_mapped
from batching.rules.operators import random, recurrence
from batching.rules.operators.annotations import Results
from batching.rules.operators.cells import BY_NAME, GRU, LSTM, Cell, State
from batching.rules.operators.folding import fold, mapped_anywhere, unfold, unfold_all
from batching.rules.operators.packing import sizes_of
from batching.rules.registry import Info, decomposition, kernel, rule


class Stack(NamedTuple):
    """The settings of a stack of layers, in the order in which the operators take them."""

    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool

    @property
    def draws(self) -> bool:
        return self.train and self.dropout > 0 and self.layers > 1


class Weights(NamedTuple):
    """One direction of one layer."""

    of_input: Tensor
    of_hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


class Arguments(NamedTuple):
    """The arguments of either overload: for a padded sequence, or for a packed one."""

    x: Tensor
    # How many sequences have each step, if they are packed.
    sizes: Tensor | None
    state: State
    params: Sequence[Tensor]
    stack: Stack
    rows_first: bool

    @classmethod
    def of(cls, x: Tensor, *args: Any) -> "Arguments":
        is_packed = not isinstance(args[2], bool)
        sizes, (hx, params, *settings) = (args[0], args[1:]) if is_packed else (None, args)
        state = [hx] if isinstance(hx, Tensor) else hx
        return cls(x, sizes, state, params, Stack(*settings[:5]), not is_packed and settings[5])

    def to(self, op: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        hx = self.state[0] if len(self.state) == 1 else list(self.state)
        if self.sizes is None:
            return op(self.x, hx, self.params, *self.stack, self.rows_first)
        return op(self.x, self.sizes, hx, self.params, *self.stack)


def run_layer(
    cell: Cell, x: Tensor, sizes: list[int] | None, state: State, weights: Weights, reverse: bool
) -> tuple[Tensor, State]:
    """The outputs and the last state. `x` has time first, or is packed with rows of `sizes`."""
    w_ih, w_hh, b_ih, b_hh, projection = weights
    if cell is not GRU and b_ih is not None and b_hh is not None:
        b_ih, b_hh = b_ih + b_hh, None
    uniform = sizes is None and projection is None
    if uniform and not (operators.in_forward_ad() or torch.is_autocast_enabled(x.device.type)):
        from_input = F.linear(x.flip(0) if reverse else x, w_ih, b_ih)
        states = recurrence.run(cell, from_input, w_hh, None if b_hh is None else b_hh[None], state)
        # A copy, since the backward pass needs the states even if the caller changes the output.
        output = states[0].flip(0) if reverse else states[0].clone()
        return output, [steps[-1] for steps in states]
    from_input = F.linear(x, w_ih, b_ih)
    steps = from_input.unbind() if sizes is None else from_input.split(sizes)
    outputs = []
    for step in reversed(steps) if reverse else steps:
        rows = step.shape[0]
        whole = sizes is None or rows == sizes[0]
        active = state if whole else [part[:rows] for part in state]
        hidden, *memory = cell.step(step, F.linear(active[0], w_hh, b_hh), active)
        outputs.append(hidden if projection is None else F.linear(hidden, projection))
        new = outputs[-1], *memory
        state = new if whole else [torch.cat([a, b[rows:]]) for a, b in zip(new, state)]
    join = torch.stack if sizes is None else torch.cat
    return join(outputs[::-1] if reverse else outputs), state


def run_stack(
    cell: Cell,
    x: Tensor,
    sizes: list[int] | None,
    first: State,
    params: Sequence[Tensor],
    stack: Stack,
) -> tuple[Tensor, ...]:
    """The last layer's outputs, and each part of the last state. It draws no dropout."""
    if sizes is not None and sizes[0] == sizes[-1]:
        output, *last = run_stack(cell, x.unflatten(0, (-1, sizes[0])), None, first, params, stack)
        return output.flatten(0, 1), *last
    directions = 1 + stack.bidirectional
    each = len(params) // (stack.layers * directions)
    lasts = []
    for layer in range(stack.layers):
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            own = params[n * each : (n + 1) * each]
            b_ih, b_hh = own[2:4] if stack.has_biases else (None, None)
            weights = Weights(own[0], own[1], b_ih, b_hh, own[-1] if each % 2 else None)
            state = [part[n] for part in first]
            output, state_after = run_layer(cell, x, sizes, state, weights, n % directions == 1)
            outputs.append(output)
            lasts.append(state_after)
        x = outputs[0] if directions == 1 else torch.cat(outputs, -1)
    return x, *(torch.stack(parts) for parts in zip(*lasts))


_OPERATORS = {
    op: name for name in BY_NAME for op in registry.overloads([f"{name}.input", f"{name}.data"])
}


def _layer_by_layer(op: Op, *args: Any) -> Sequence[Tensor]:
    """cuDNN draws dropout from a state of its own, which `randomness` cannot reach."""
    call = Arguments.of(*args)
    layers, directions = call.stack.layers, 1 + call.stack.bidirectional
    if not call.stack.draws or any(len(part) != layers * directions for part in call.state):
        return NotImplemented
    each, single = len(call.params) // layers, call.stack._replace(layers=1, dropout=0.0)
    x, lasts = call.x.transpose(0, 1) if call.rows_first else call.x, []
    for n in range(layers):
        params = call.params[n * each : (n + 1) * each]
        x, *last = call._replace(
            x=F.dropout(x, call.stack.dropout) if n else x,
            state=[part[n * directions : (n + 1) * directions] for part in call.state],
            params=_in_one_buffer(params) if x.is_cuda else params,
            stack=single,
            rows_first=False,
        ).to(op)
        lasts.append(last)
    return x.transpose(0, 1) if call.rows_first else x, *map(torch.cat, zip(*lasts))


def _in_one_buffer(params: Sequence[Tensor]) -> list[Tensor]:
    """The matrices and then the biases in one buffer. cuDNN would make this copy, and warn."""
    order = sorted(range(len(params)), key=lambda n: -params[n].ndim)
    buffer = torch.cat([params[n].flatten() for n in order])
    parts = dict(zip(order, buffer.split([params[n].numel() for n in order])))
    return [parts[n].view(x.shape) for n, x in enumerate(params)]


def _has_shared_weights(*args: Any) -> bool:
    call = Arguments.of(*args)
    rank = 3 if call.sizes is None else 2
    return call.x.ndim == rank and not any(map(is_mapped, [*call.params, call.sizes]))


def _with_shared_weights(info: Info, in_dims: Sequence[Any], *args: Any) -> Results:
    """Each sequence is followed by the same one of the other examples, so packing stays valid."""
    size, call = info.batch_size, Arguments.of(*args)
    dims = in_dims[1 if call.sizes is None else 2]
    dims = dims if isinstance(dims, list) else [dims]
    if call.sizes is None:
        rows = 0 if call.rows_first else 1
        x, state = fold(call.x, in_dims[0], size, rows), call.state
        state = [fold(part, dim, size, 1) for part, dim in zip(state, dims)]
        output, *last = call._replace(x=x, state=state).to(info.op)
        return (unfold(output, size, rows), *unfold_all(last, size, 1)), (rows, *[1] * len(last))
    x = batch_first(call.x, in_dims[0], size).movedim(0, 1)
    state = [batch_first(part, dim, size).movedim(0, 2) for part, dim in zip(call.state, dims)]
    output, *last = call._replace(
        x=x.flatten(0, 1),
        sizes=call.sizes * size,
        state=[part.flatten(1, 2).contiguous() for part in state],
    ).to(info.op)
    last = [part.unflatten(1, state[0].shape[1:3]) for part in last]
    return (output.unflatten(0, x.shape[:2]), *last), (1, *[2] * len(last))


def _step_by_step(op: Op, *args: Any) -> Sequence[Tensor]:
    call, cell = Arguments.of(*args), BY_NAME[_OPERATORS[op]]
    if call.x.ndim != (3 if call.sizes is None else 2):
        return NotImplemented
    if not (operators.in_forward_ad() or mapped_anywhere(*args)):
        return NotImplemented
    sizes = None if call.sizes is None else sizes_of(call.sizes)
    x = call.x.transpose(0, 1) if call.rows_first else call.x
    rows = x.shape[1] if sizes is None else sizes[0]
    expected = call.stack.layers * (1 + call.stack.bidirectional), rows
    if x.shape[0] == 0 or any(part.shape[:2] != expected for part in call.state):
        return NotImplemented
    if (dtype := _autocast_dtype(op, call)) is None:
        output, *last = run_stack(cell, x, sizes, call.state, call.params, call.stack)
    else:
        state, params = ([t.to(dtype) for t in group] for group in (call.state, call.params))
        with torch.autocast(x.device.type, enabled=False):
            output, *last = run_stack(cell, x.to(dtype), sizes, state, params, call.stack)
    return output.transpose(0, 1) if call.rows_first else output, *last


def _autocast_dtype(op: Op, call: Arguments) -> torch.dtype | None:
    """The dtype to which autocast brings all arguments of a plain call, if there is one."""
    device = call.x.device
    if not torch.is_autocast_enabled(device.type) or call.x.dtype == torch.float64:
        return None
    projects = call.state[0].shape != call.state[-1].shape
    backends = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    found = _result_dtype(op, device, projects, torch.get_autocast_dtype(device.type), backends)
    return None if found == torch.float32 else found


@cache
def _result_dtype(op: Op, device: torch.device, projects: bool, *settings: object) -> torch.dtype:
    """Only a trial tells: it depends on the kernel, and cuDNN's may ignore the dtype asked for."""
    cell, width = BY_NAME[_OPERATORS[op]], 1 if projects else 2
    with native.without_transforms(), dispatcher.mode_excluded(), torch.no_grad():
        zeros = partial(torch.zeros, dtype=torch.float32, device=device)
        shapes = [(2 * cell.gates, 1), (2 * cell.gates, width), *[(1, 2)] * projects]
        params = _in_one_buffer([zeros(shape) for shape in shapes])
        state = [zeros(1, 1, width), zeros(1, 1, 2)][: 2 if cell is LSTM else 1]
        call = Arguments(
            zeros(1, 1, 1), None, state, params, Stack(False, 1, 0.0, False, False), False
        )
        if op is op.overloadpacket.data:
            call = call._replace(
                x=zeros(2, 1), sizes=torch.ones(2, dtype=torch.int64, device="cpu")
            )
        return call.to(op)[-1].dtype


for _op in _OPERATORS:
    decomposition(_op, front=True)(partial(_layer_by_layer, _op))
    rule(_op, when=_has_shared_weights, front=True)(_with_shared_weights)
    decomposition(_op, front=True)(partial(_step_by_step, _op))


@kernel(list(_OPERATORS))
def in_loop(op: Op, keys: torch.DispatchKeySet, *args: object) -> Sequence[Tensor]:
    return NotImplemented if random.open_loop() is None else _layer_by_layer(op, *args)


patches.keep_wrapped_weights_apart(lambda: levels.state.top is not None)
