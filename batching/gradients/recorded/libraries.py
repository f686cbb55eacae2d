"""Gives a graph's large products to the library that the eager call would use for them."""

import torch
from torch import Tensor, fx

from batching.core.internals import symbols
from batching.kernels import products

aten = torch.ops.aten

# `custom_op` would take three times as long for each call.
_library = torch.library.Library("batching", "FRAGMENT")
_library.define("product(Tensor left, Tensor right, Tensor? bias) -> Tensor")


@torch.library.impl(_library, "product", "CPU")
def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and not left.is_contiguous():
        return products.transposed(left.T, right).contiguous()
    return products.linear(left, right.T, bias)


@torch.library.register_fake("batching::product", lib=_library)
def _result(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


def choose(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            *bias, left, right = node.args
            x, matrix = left.meta["val"], right.meta["val"]
            sizes = (symbols.guess(size) for size in (*x.shape, matrix.shape[1]))
            if x.is_cpu and x.dtype == torch.float32 and products.onednn_pays(*sizes):
                node.target = torch.ops.batching.product.default
                node.args = left, right, next(iter(bias), None)
    module.recompile()
