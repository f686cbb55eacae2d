"""LSTM, GRU and RNN layers, and the fused kernels that PyTorch runs them with."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core import levels
from batching.core.internals import native
from batching.core.internals.operators import in_forward_ad
from batching.rules.arguments import is_mapped
from batching.rules.operators import recurrence
from batching.rules.operators.cells import BY_NAME, GRU, LSTM, Cell, State
from batching.rules.operators.folding import fold, mapped_anywhere, unfold
from batching.rules.operators.packing import sizes_of
from batching.rules.registry import Info, decomposition, rule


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


def _layer(
    cell: Cell, x: Tensor, sizes: list[int] | None, state: State, weights: Any, reverse: bool
) -> tuple[Tensor, State]:
    """The outputs and the last state. `x` has time first, or is packed with rows of `sizes`."""
    w_ih, w_hh, b_ih, b_hh, projection = weights
    if cell is not GRU and b_hh is not None:
        b_ih, b_hh = b_ih + b_hh, None
    uniform = sizes is None and projection is None
    if uniform and not (in_forward_ad() or torch.is_autocast_enabled(x.device.type)):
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


def _run(cell: Cell, x: Tensor, sizes: Any, first: State, params: Any, stack: Stack) -> Any:
    if sizes is not None and sizes[0] == sizes[-1]:
        output, *last = _run(cell, x.unflatten(0, (-1, sizes[0])), None, first, params, stack)
        return output.flatten(0, 1), *last
    directions = 1 + stack.bidirectional
    each = len(params) // (stack.layers * directions)
    lasts = []
    for layer in range(stack.layers):
        if layer and stack.draws:
            x = F.dropout(x, stack.dropout)
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            own = params[n * each : (n + 1) * each]
            biases = own[2:4] if stack.has_biases else (None, None)
            weights = *own[:2], *biases, own[-1] if each % 2 else None
            state = [part[n] for part in first]
            output, last = _layer(cell, x, sizes, state, weights, n % directions == 1)
            outputs.append(output)
            lasts.append(last)
        x = outputs[0] if directions == 1 else torch.cat(outputs, -1)
    return x, *(torch.stack(parts) for parts in zip(*lasts))


def _autocast_dtype(cell: Cell, x: Tensor, state: State, packed: bool) -> torch.dtype | None:
    """Autocast casts all arguments of a fused kernel, where a plain call would use one."""
    if not torch.is_autocast_enabled(x.device.type) or x.dtype == torch.float64:
        return None
    if x.is_cpu:
        mkldnn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        fused = mkldnn and cell is LSTM and not packed and state[0].shape == state[1].shape
        return torch.get_autocast_dtype("cpu") if fused else None
    return torch.float16 if x.is_cuda and torch.backends.cudnn.enabled else None


def _decompose(cell: Cell, x: Tensor, sizes: Any, hx: Any, params: Any, stack: Stack) -> Any:
    state = hx if cell is LSTM else [hx]
    rows = x.shape[1] if sizes is None else sizes[0]
    expected = stack.layers * (1 + stack.bidirectional), rows
    if x.shape[0] == 0 or any(part.shape[:2] != expected for part in state):
        return NotImplemented
    if (dtype := _autocast_dtype(cell, x, state, sizes is not None)) is None:
        return _run(cell, x, sizes, state, params, stack)
    state, params = ([tensor.to(dtype) for tensor in group] for group in (state, params))
    with torch.autocast(x.device.type, enabled=False):
        return _run(cell, x.to(dtype), sizes, state, params, stack)


def _only_data_is_mapped(x: Tensor, hx: Any, params: Any, *options: Any) -> bool:
    return x.ndim == 3 and not (any(map(is_mapped, params)) or Stack(*options[:5]).draws)


@rule([f"{name}.input" for name in BY_NAME], when=_only_data_is_mapped, front=True)
def with_shared_weights(info: Info, in_dims: Any, x: Tensor, hx: Any, *rest: Any) -> Any:
    size, rows = info.batch_size, 0 if rest[-1] else 1
    if isinstance(hx, Tensor):
        hx = fold(hx, in_dims[1], size, 1)
    else:
        hx = [fold(part, dim, size, 1) for part, dim in zip(hx, in_dims[1])]
    output, *last = info.op(fold(x, in_dims[0], size, rows), hx, *rest)
    outputs = unfold(output, size, rows), *(unfold(part, size, 1) for part in last)
    return outputs, (rows, *[1] * len(last))


def _register(name: str, cell: Cell) -> None:
    @decomposition(f"{name}.input", front=True)
    def padded(x: Tensor, hx: Any, params: Any, *options: Any) -> Any:
        stack, rows_first = Stack(*options[:5]), options[5]
        if x.ndim != 3 or not (stack.draws or in_forward_ad() or mapped_anywhere(x, hx, params)):
            return NotImplemented
        result = _decompose(cell, x.transpose(0, 1) if rows_first else x, None, hx, params, stack)
        if rows_first and result is not NotImplemented:
            return result[0].transpose(0, 1), *result[1:]
        return result

    @decomposition(f"{name}.data", front=True)
    def packed(x: Tensor, sizes: Tensor, hx: Any, params: Any, *options: Any) -> Any:
        stack = Stack(*options)
        if not (stack.draws or mapped_anywhere(x, sizes, hx, params)):
            return NotImplemented
        return _decompose(cell, x, sizes_of(sizes), hx, params, stack)


for _name, _cell in BY_NAME.items():
    _register(_name, _cell)


# The fused kernels are met only where PyTorch took the layer apart outside the map: in a traced
# graph, or in the backward pass of a layer that ran before the map began.


def _mkldnn_layer(tensors: Sequence[Tensor], reverse: bool, has_biases: bool) -> Any:
    x, w_ih, w_hh, b_ih, b_hh, *state = tensors
    biases = (b_ih, b_hh) if has_biases else (None, None)
    output, last = _layer(LSTM, x, None, state, (w_ih, w_hh, *biases, None), reverse)
    return output, *last


@decomposition("mkldnn_rnn_layer", when=mapped_anywhere, front=True)
def mkldnn_layer(*args: Any) -> Any:
    workspace = torch.empty(0, dtype=torch.uint8)
    return *_mkldnn_layer(args[:7], args[7], args[12]), workspace


@decomposition("mkldnn_rnn_layer_backward", when=mapped_anywhere, front=True)
def mkldnn_layer_backward(*args: Any) -> Any:
    wanted = _wanted_by_autograd() or [True] * 7
    return _pull_back(
        lambda xs: _mkldnn_layer(xs, args[13], args[17]), args[:7], args[10:13], wanted
    )


def _wanted_by_autograd() -> list[bool] | None:
    """In the backward pass of the fused LSTM, which of its inputs' gradients will be used."""
    node: Any = torch._C._current_autograd_node()
    if node is None or node.name() != "MkldnnRnnLayerBackward0":
        return None
    return [target is not None and _will_run(target) for target, _ in node.next_functions]


def _will_run(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))  # type: ignore[attr-defined]
    except RuntimeError:  # it declines to answer for a leaf that autograd.grad was asked about
        return True


def _pull_back(
    forward: Callable[[list[Tensor]], Any], inputs: Any, grads: Any, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Run a layer again, since only its own kernel can read the workspace that it saved."""
    slots = [n for n, needed in enumerate(wanted) if needed]

    def of_wanted(*chosen: Tensor) -> Any:
        given = dict(zip(slots, chosen))
        return forward([given.get(n, x) for n, x in enumerate(inputs)])

    outputs, pull = torch.func.vjp(of_wanted, *(inputs[n] for n in slots))[:2]
    seeds = [
        torch.zeros_like(y) if g is None else g.reshape(y.shape) for y, g in zip(outputs, grads)
    ]
    found = dict(zip(slots, pull(tuple(seeds))))
    return tuple(found.get(n) for n in range(len(inputs)))


def _is_unwanted_weight_gradient(a: Tensor, b: Tensor) -> bool:
    if (wanted := _wanted_by_autograd()) is None or wanted[1] or wanted[2] or native.is_mapped(b):
        return False
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("batching.rules."):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "_engine_run_backward":  # the product is a hook's
        return False
    node: Any = torch._C._current_autograd_node()
    weights = node._saved_weight0, node._saved_weight1
    return all(native.storage_id(b) != native.storage_id(weight) for weight in weights)


@decomposition("mm", when=_is_unwanted_weight_gradient)
def unwanted_weight_gradient(a: Tensor, b: Tensor) -> Tensor:
    """With `create_graph`, the fused LSTM's backward forms these at every step, wanted or not.

    Its only other products with a mapped operand have a weight on the right.
    """
    return torch.zeros(a.shape[0], b.shape[1], dtype=b.dtype, device=b.device)


def _cudnn_layers(tensors: Sequence[Tensor], states: int, each: int, settings: Any) -> Any:
    mode, _, projected, layers, rows_first, dropout, train, bidirectional, sizes = settings
    x, state, params = tensors[0], tensors[1 : 1 + states], tensors[1 + states :]
    stack = Stack(each - bool(projected) == 4, layers, dropout, train, bidirectional)
    if stack.draws:
        levels.refuse("cuDNN draws a dropout mask of its own", "Call the layer inside the map.")
    cell = list(BY_NAME.values())[mode]
    if rows_first and not sizes:
        output, *last = _run(cell, x.transpose(0, 1), None, state, params, stack)
        return output.transpose(0, 1), *last
    return _run(cell, x, sizes or None, state, params, stack)


@decomposition("_cudnn_rnn", when=mapped_anywhere, front=True)
def cudnn_layers(x: Tensor, params: Any, each: int, _: Any, hx: Tensor, cx: Any, *rest: Any) -> Any:
    """Untested on a GPU."""
    state = [hx] if cx is None else [hx, cx]
    results = _cudnn_layers([x, *state, *params], len(state), each, rest[:-1])
    return *results, *[torch.empty(0, device=x.device)] * (5 - len(results))


@decomposition("_cudnn_rnn_backward", when=mapped_anywhere, front=True)
def cudnn_layers_backward(
    x: Tensor, params: Any, each: int, _: Any, hx: Tensor, cx: Any, *rest: Any
) -> Any:
    """Untested on a GPU."""
    state = [hx] if cx is None else [hx, cx]
    grads, settings, of_params = rest[1:4], rest[4:13], rest[-1][3]
    wanted = [True] * (1 + len(state)) + [of_params] * len(params)
    found = _pull_back(
        lambda xs: _cudnn_layers(xs, len(state), each, settings),
        [x, *state, *params],
        grads,
        wanted,
    )
    of_state = found[1], None if cx is None else found[2]
    return found[0], *of_state, list(found[1 + len(state) :]) if of_params else []
