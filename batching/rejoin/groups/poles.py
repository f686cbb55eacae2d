"""Finds the computations whose backward pass would make a NaN out of a gradient of zero.

Take `r = x.sqrt()` followed by `if x > 0: return r`. For the other examples the loop has no path
back through the root. Here they have one, with a gradient of zero, and zero times infinity is NaN.
"""

import re
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native, nodes

# The nodes whose derivative can be infinite although the values that follow them are finite.
_STEEP = re.compile(
    "Sqrt|Rsqrt|Pow|Div|Reciprocal|Exp(?!and)|Log(?!Softmax|Sigmoid)|Xlog|Acos|Asin|Atan[2h]|Tan|"
    "Cosh|Sinh|Hypot|Std|Norm|Linalg|Cholesky|Erfinv|Special|Lgamma|Digamma|Cdist|Pdist|Prod"
)


class Poles:
    def __init__(self) -> None:
        self.first_node = nodes.next_number()
        # The nodes that were searched, for steep ones only and for all.
        self.searched: dict[bool, set[int]] = {False: set(), True: set()}

    def precede(self, tensor: Tensor) -> bool:
        """Whether there is one in the tensor's history since the start. Call it without modes."""
        if native.level_of(tensor) <= 1 and not native.detach(tensor, 1)[0].requires_grad:
            return False
        for layer in native.layers(tensor):
            if layer.grad_fn is not None and self._is_new(layer.grad_fn, True):
                with torch.no_grad():
                    if self._search(layer.grad_fn, not _is_finite(layer)):
                        return True
        return False

    def _is_new(self, node: Any, is_thorough: bool) -> bool:
        if not node.next_functions:  # a leaf
            return False
        number = nodes.number_of(node)
        return number >= self.first_node and number not in self.searched[is_thorough]

    def _search(self, start: Any, is_thorough: bool) -> bool:
        pending = [start]
        while pending:
            if (node := pending.pop()) is None or not self._is_new(node, is_thorough):
                continue
            self.searched[is_thorough].add(nodes.number_of(node))
            pending += [after for after, _ in node.next_functions]
            # A node that is written in Python may do anything, and cannot be called.
            if callable(node) and (is_thorough or _STEEP.match(node.name())) and _gives_nan(node):
                return True
        return False


def _gives_nan(node: Any) -> bool:
    try:
        results = node(*nodes.zero_gradients(node))
    except RuntimeError:  # its inputs have been freed or changed, so no backward pass gets here
        return False
    results = results if isinstance(results, tuple) else (results,)
    return not all(_is_finite(result) for result in results if result is not None)


def _is_finite(tensor: Tensor) -> bool:
    with native.without_transforms():
        return bool((native.plain(tensor) * 0).sum() == 0)
