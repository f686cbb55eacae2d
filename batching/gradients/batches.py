"""The arguments of a gradient function, read as a batch."""

import copy
import re
import sys
from typing import Any

from torch import Tensor

from batching.core.options import Options
from batching.core.values import containers, inputs, trees
from batching.core.values.inputs import Batch
from batching.schedule import calls

_CURE = (
    "Every tensor in the batch needs the examples in dim 0. Let the loss close over one that they "
    "all share."
)


def read(options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    """Map every tensor over dim 0, and share each argument that holds none."""
    options = copy.copy(options)
    options.in_dims = tuple(map(_dim_of, args))
    options.kwarg_dims = {key: _dim_of(value) for key, value in kwargs.items()} or None
    try:
        batch = inputs.read(options, args, kwargs)
    except ValueError as error:
        # These functions have no in_dims, so a cure that names it would not help.
        text = re.sub(r" with (in|kwarg)_dims(?=:)", "", str(error))
        text = re.sub(r"(?<=[.\n])( ?)[^.\n]*(in_dims|its entry).*", rf"\1{_CURE}", text)
        raise ValueError(text) from None
    if batch.irregular:
        calls.unbind_irregular(batch)
    if "tensordict" in sys.modules:
        _keep_batch_dims(batch.tree)
    return batch


def _keep_batch_dims(tree: trees.Tree | None) -> None:
    """A TensorDict is to be rebuilt as a batch of one, and not as a bare example."""
    if tree is not None:
        if isinstance(tree.node, containers.TensorDict):
            tree.node.names.insert(0, None)
        for child in tree.children or ():
            _keep_batch_dims(child)


def _dim_of(value: Any) -> int | None:
    if isinstance(value, Tensor):
        return 0
    try:
        leaves = trees.flatten(value)[0]
    except trees.TreeMismatch:
        return 0
    # A NumPy array is far more likely a batch than a setting, and is refused as such.
    kinds = (Tensor, getattr(sys.modules.get("numpy"), "ndarray", Tensor))
    return 0 if any(isinstance(leaf, kinds) for leaf in leaves) else None
