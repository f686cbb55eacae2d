"""What a call shows of the graph that it needs: its arguments, and the settings of PyTorch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core import settings
from batching.core.internals import modes, modules
from batching.core.values import trees
from batching.core.values.containers import Container
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection
from batching.gradients.lists import Withheld
from batching.gradients.models import ModelSnapshot
from batching.kernels import precision

_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_SWITCHES = (
    torch.are_deterministic_algorithms_enabled,
    lambda: modes.count() and torch.get_default_device(),
    torch.get_num_threads,
    torch.backends.cuda.flash_sdp_enabled,
    torch.backends.cuda.math_sdp_enabled,
    torch.backends.cuda.mem_efficient_sdp_enabled,
    torch.backends.cuda.cudnn_sdp_enabled,
)


class Signature:
    """`tensors` become the graph's inputs, with the mapped ones first. `key` has all the rest."""

    def __init__(self, batch: Batch, chunk: Selection, model: ModelSnapshot) -> None:
        # The last leaf has the numbers of the examples.
        self.leaves, self.dims = chunk.leaves[:-1], chunk.dims[:-1]
        self.tensors: list[Tensor] = [x for x, dim in zip(self.leaves, self.dims) if dim == 0]
        self.mapped = len(self.tensors)
        # What is told by its identity. The loss can reach into these.
        self.objects: list[object] = []
        self.key = [
            settings.current(),
            [read() for read in _SWITCHES],
            precision.float32_settings(),
            list(map(self._value, modules.global_hooks())),
            model.names,
            model.has_backward_hooks(),
            list(map(id, model.parameters)),
            list(map(id, model.left_out)),
            self._outline(batch.tree),
            [self._mark(x) for x, dim in zip(self.leaves, self.dims) if dim is None],
        ]
        self.key.append([(x.dtype, x.device, x.ndim, x.requires_grad) for x in self.tensors])
        self.shapes = [
            (0, *x.shape[1:]) if n < self.mapped else tuple(x.shape)
            for n, x in enumerate(self.tensors)
        ]

    def rebuilt(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The leaves, around other `tensors`."""
        mapped, shared = iter(tensors), iter(tensors[self.mapped :])
        pairs = zip(self.leaves, self.dims)
        return [_refilled(x, shared) if dim is None else next(mapped) for x, dim in pairs]

    def _mark(self, value: object) -> object:
        leaves, tree = trees.flatten(value)
        self.tensors += filter(_is_input, leaves)
        return self._outline(tree), [Tensor if _is_input(x) else self._value(x) for x in leaves]

    def _value(self, value: object) -> object:
        if type(value) in _VALUES:
            return type(value), repr(value)
        if type(value) is Withheld:
            return Withheld
        self.objects.append(value)
        return id(value)

    def _outline(self, tree: trees.Tree | None) -> object:
        if tree is None:
            return None
        node = tree.node
        if isinstance(node, Container):
            beside = {**getattr(node, "extras", {}), **getattr(node, "shared", {})}
            node = node.outline(), {name: self._value(x) for name, x in beside.items()}
        return node, [self._outline(child) for child in tree.children or ()]


def _is_input(leaf: object) -> bool:
    return type(leaf) is Tensor and not leaf.requires_grad and leaf.layout is torch.strided


def _refilled(value: object, tensors: Iterator[Tensor]) -> object:
    leaves, tree = trees.flatten(value)
    if not any(map(_is_input, leaves)):
        return value
    return trees.unflatten(tree, [next(tensors) if _is_input(x) else x for x in leaves])
