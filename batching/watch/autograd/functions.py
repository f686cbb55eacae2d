"""A vmap rule for an autograd.Function that has `setup_context` and no rule of its own."""

from typing import Any

import torch

from batching.core import levels
from batching.core.internals import native
from batching.core.levels import state
from batching.core.options import Options
from batching.rules.dispatch import markers


def with_vmap_rule(function: Any, options: Options) -> Any:
    if function.generate_vmap_rule or function.vmap is not torch.autograd.Function.vmap:
        return function

    def backward(ctx: Any, *grads: Any) -> Any:
        # From outside the map, this runs at a level that PyTorch opened. Our rules must hold there.
        if state.top is None and native.innermost_is_vmap():
            return levels.within(markers.adopted(options), function.backward, ctx, *grads)
        return function.backward(ctx, *grads)

    members = {"generate_vmap_rule": True, "backward": staticmethod(backward)}
    return type(function.__name__, (function,), members)
