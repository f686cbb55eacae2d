"""The fused kernels of recurrent layers.

A map meets them only where PyTorch took the layer apart outside it: in a traced graph, or in the
backward pass of a layer that ran before the map began, as for a Jacobian.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from batching.core import levels
from batching.core.internals import operators
from batching.rules.operators.cells import BY_NAME, LSTM
from batching.rules.operators.folding import mapped_anywhere
from batching.rules.operators.recurrence import Gradients
from batching.rules.operators.recurrent import Stack, Weights, run_layer, run_stack
from batching.rules.registry import decomposition

# In a node's metadata while grad mode is off only to steer its choice of formula.
_NEEDS_GRAPH = "batching.needs_graph"


def _mkldnn_layer(reverse: bool, has_biases: bool, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    weights = Weights(*tensors[1 : 5 if has_biases else 3])
    output, last = run_layer(LSTM, tensors[0], None, tensors[5:], weights, reverse)
    return output, *last


@decomposition("mkldnn_rnn_layer", when=mapped_anywhere, front=True)
def mkldnn_layer(*args: Any) -> Sequence[Tensor]:
    tensors, reverse, has_biases = args[:7], args[7], args[12]
    workspace = torch.empty(0, dtype=torch.uint8, device="cpu")
    return *_mkldnn_layer(reverse, has_biases, tensors), workspace


@decomposition("mkldnn_rnn_layer_backward", when=mapped_anywhere, front=True)
def mkldnn_layer_backward(*args: Any) -> Gradients:
    tensors, grads, reverse, has_biases = args[:7], args[10:13], args[13], args[17]
    wanted = [True] * len(tensors)
    if (node := operators.running_node()) is not None and operators.is_fused_lstm(node):
        wanted = operators.gradients_wanted(node)
        if node.metadata.pop(_NEEDS_GRAPH, False):  # type: ignore[attr-defined]
            torch.set_grad_enabled(True)
    return _pull_back(partial(_mkldnn_layer, reverse, has_biases), tensors, grads, wanted)


@contextlib.contextmanager
def for_mapped_cotangents(outputs: Iterable[Tensor]) -> Iterator[None]:
    """A context for a backward pass with `create_graph`, from shared outputs and mapped cotangents.

    With grad mode on, oneDNN's LSTM forms each example's weight gradients at every step, wanted or
    not. With it off, it calls the operator above, which builds the graph itself.
    """
    with contextlib.ExitStack() as hooks:
        for node in filter(operators.is_fused_lstm, _nodes(outputs)):
            hooks.enter_context(node.register_prehook(partial(_pause_graph, node)))
        yield


def _pause_graph(node: Node, grads: Gradients) -> None:
    if torch.is_grad_enabled() and mapped_anywhere(*grads):
        node.metadata[_NEEDS_GRAPH] = True  # type: ignore[index]
        torch.set_grad_enabled(False)


def _nodes(outputs: Iterable[Tensor]) -> set[Node]:
    found = {x.grad_fn for x in outputs if x.grad_fn is not None}
    waiting = list(found)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                waiting.append(node)
    return found


def _pull_back(
    forward: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    grads: Gradients,
    wanted: Sequence[bool],
) -> Gradients:
    """Run a layer again, since only its own kernel can read the workspace that it saved."""
    slots = [n for n, needed in enumerate(wanted) if needed]

    def of_wanted(*chosen: Tensor) -> Sequence[Tensor]:
        given = dict(zip(slots, chosen))
        return forward([given.get(n, x) for n, x in enumerate(inputs)])

    outputs, pull = torch.func.vjp(of_wanted, *(inputs[n] for n in slots))[:2]
    seeds = [
        torch.zeros_like(y) if g is None else g.reshape(y.shape) for y, g in zip(outputs, grads)
    ]
    found = dict(zip(slots, pull(tuple(seeds))))
    return tuple(found.get(n) for n in range(len(inputs)))


def _cudnn_layers(
    states: int, each: int, settings: Sequence[Any], tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    """`tensors` are the input, so many parts of the state, and `each` weights for each layer."""
    mode, _, projected, layers, rows_first, dropout, train, bidirectional, sizes = settings
    x, state, params = tensors[0], tensors[1 : 1 + states], tensors[1 + states :]
    stack = Stack(each - bool(projected) == 4, layers, dropout, train, bidirectional)
    if stack.draws:
        levels.refuse("cuDNN draws a dropout mask of its own", "Call the layer inside the map.")
    cell = list(BY_NAME.values())[mode]
    if rows_first and not sizes:
        output, *last = run_stack(cell, x.transpose(0, 1), None, state, params, stack)
        return output.transpose(0, 1), *last
    return run_stack(cell, x, sizes or None, state, params, stack)


@decomposition("_cudnn_rnn", when=mapped_anywhere, front=True)
def cudnn_layers(
    x: Tensor,
    params: list[Tensor],
    each: int,
    buffer: Tensor | None,
    hx: Tensor,
    cx: Tensor | None,
    *settings: object,
) -> Sequence[Tensor]:
    state = [hx] if cx is None else [hx, cx]
    results = _cudnn_layers(len(state), each, settings[:-1], [x, *state, *params])
    return *results, *[torch.empty(0, device=x.device)] * (5 - len(results))


@decomposition("_cudnn_rnn_backward", when=mapped_anywhere, front=True)
def cudnn_layers_backward(
    x: Tensor,
    params: list[Tensor],
    each: int,
    buffer: Tensor,
    hx: Tensor,
    cx: Tensor | None,
    *rest: Any,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Gradients]:
    state = [hx] if cx is None else [hx, cx]
    grads, settings, of_params = rest[1:4], rest[4:13], rest[-1][3]
    wanted = [True] * (1 + len(state)) + [of_params] * len(params)
    layers = partial(_cudnn_layers, len(state), each, settings)
    found = _pull_back(layers, [x, *state, *params], grads, wanted)
    of_state = found[1], None if cx is None else found[2]
    return found[0], *of_state, list(found[1 + len(state) :]) if of_params else []
