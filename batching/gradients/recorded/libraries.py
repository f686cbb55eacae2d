"""Keeps in a graph what the eager call does: its library for large products, and its rounding."""

import torch
from torch import Tensor, fx

from batching.core.internals import dispatcher, native, operators, symbols
from batching.kernels import products

aten = torch.ops.aten
_HALVES = torch.float16, torch.bfloat16

# `custom_op` would take three times as long for each call.
_library = torch.library.Library("batching", "FRAGMENT")
_library.define("product(Tensor left, Tensor right, Tensor? bias) -> Tensor")
_library.define("rounded(Tensor tensor) -> Tensor")
_library.impl("rounded", torch.clone, "CompositeExplicitAutograd")
_ROUNDED = torch.ops.batching.rounded.default


@torch.library.impl(_library, "product", "CPU")
def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and not left.is_contiguous():
        return products.transposed(left.T, right).contiguous()
    return products.linear(left, right.T, bias)


@torch.library.register_fake("batching::product", lib=_library)
def _result(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


def _keep_rounding(module: fx.GraphModule) -> None:
    """Before PyTorch 2.13, Inductor gives code that widens a half the digits that it has lost.

    A norm and a sum would then see different values of one factor.
    """
    graph = module.graph
    writes = (x for x in graph.nodes if isinstance(x.target, dispatcher.Op))
    written = {_storage(x) for x in writes if dispatcher.is_mutable(x.target)}
    for cast in graph.find_nodes(op="call_function", target=operators.cast):
        if not isinstance(half := cast.args[0], fx.Node):  # a Python number
            continue
        is_widened = half.meta["val"].dtype in _HALVES and cast.meta["val"].dtype not in _HALVES
        if is_widened and half.target is not _ROUNDED:
            users = [cast] if _storage(half) in written else list(half.users)
            with graph.inserting_before(min(users)):
                stored = graph.call_function(_ROUNDED, (half,))
            stored.meta["val"] = half.meta["val"]
            for user in users:
                user.replace_input_with(half, stored)


def _storage(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return native.storage_id(value) if isinstance(value, Tensor) else None


def choose(module: fx.GraphModule) -> None:
    if torch.__version__ < "2.13":
        _keep_rounding(module)
    for node in module.graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            *bias, left, right = node.args
            x, matrix = left.meta["val"], right.meta["val"]
            sizes = (symbols.guess(size) for size in (*x.shape, matrix.shape[1]))
            if x.is_cpu and x.dtype == torch.float32 and products.onednn_pays(*sizes):
                node.target = torch.ops.batching.product.default
                node.args = left, right, next(iter(bias), None)
    module.recompile()
