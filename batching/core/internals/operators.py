"""The private operators and autograd state that the built-in rules use, under our names."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import math_attention
from torch.autograd.graph import Node

_aten = torch.ops.aten

attention_by_steps = _aten._scaled_dot_product_attention_math.default
assert_async = _aten._assert_async.msg
batch_norm_into = _aten._native_batch_norm_legit.out
cdist_backward = _aten._cdist_backward.default
embedding_bag = _aten._embedding_bag.default
embedding_bag_backward = _aten._embedding_bag_backward.default
flex_attention_by_steps: Callable[..., tuple[Tensor, ...]] = math_attention
fused_gru_cell = _aten._thnn_fused_gru_cell.default
fused_lstm_cell = _aten._thnn_fused_lstm_cell.default
grouped_mm = _aten._grouped_mm.default
cast = torch.ops.aten._to_copy.default
histogram_edges = _aten._histogramdd_bin_edges.default
pack_padded = _aten._pack_padded_sequence.default
pad_packed = _aten._pad_packed_sequence.default
sparse_mm = _aten._sparse_mm.default


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return result


def in_forward_ad() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_fused_lstm(node: Node | None) -> bool:
    """Whether the node is the backward pass of oneDNN's LSTM."""
    return type(node) is torch._C._functions.MkldnnRnnLayerBackward0  # type: ignore[attr-defined]


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def gradients_wanted(node: Node) -> list[bool]:
    """While a node runs, which of the gradients that it returns will be used."""
    return [target is not None and _will_run(target) for target, _ in node.next_functions]


def _will_run(node: Node) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))  # type: ignore[attr-defined]
    except RuntimeError:  # it declines to answer for a leaf that autograd.grad was asked about
        return True
