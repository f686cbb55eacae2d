"""Operators that PyTorch batches by calling others, for which autocast would pick another dtype."""

import torch

from batching.core.internals import dispatcher
from batching.rules import registry
from batching.rules.dispatch import casts

# Autocast leaves these alone, but their native kernels are made of matrix products.
_MADE_OF_PRODUCTS = ["dot", "vdot", "mv", "addmv", "addr", "_cdist_forward"]
# Their native kernels call the same operator on the batch, so autocast treats them rightly.
_TRANSPARENT = {"mm", "bmm", "cat", "stack", "sum", "prod", "cumsum", "cumprod", "logsumexp"}


def _has_policy(key: str) -> list[str]:
    names = []
    for name in dispatcher.names_with_kernel(key):
        if name.startswith("aten::") and dispatcher.has_autocast(name, key):
            op = dispatcher.find(name)
            pointwise = torch.Tag.pointwise in op.tags and not dispatcher.base_name(op).startswith(
                "addc"
            )
            if not (pointwise or dispatcher.base_name(op) in _TRANSPARENT):
                names.append(name)
    return names


registry.autocast_gates.update(op.name() for op in registry.overloads(_MADE_OF_PRODUCTS))
for _device in ("cpu", getattr(torch.accelerator.current_accelerator(), "type", None)):
    if _device in casts.KEYS:
        registry.autocast_gates.update(_has_policy(casts.KEYS[_device]))
