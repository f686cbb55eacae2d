"""What a TorchScript function or method keeps private."""

import functools
from collections.abc import Sequence
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs

_C: Any = torch._C


def trainable(script: Any) -> list[Tensor]:
    """The tensors that require grad in the module of a method."""
    if not hasattr(script, "owner"):
        return []
    values = _C._jit_debug_module_iterators(script.owner)["named_attributes_r"]
    return [x for _, x in values if isinstance(x, Tensor) and x.requires_grad]


def in_order(script: Any, args: Args, kwargs: Kwargs) -> Args:
    """The inputs of its graph: a method's module, then the arguments, with their defaults."""
    owner, wanted = (script.owner,) if hasattr(script, "owner") else (), script.schema.arguments
    if not kwargs and len(owner) + len(args) == len(wanted):
        return *owner, *args
    parameters = [
        Parameter(
            x.name,
            Parameter.KEYWORD_ONLY if x.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=x.default_value if x.has_default_value() else Parameter.empty,
        )
        for x in wanted
    ]
    bound = Signature(parameters).bind(*owner, *args, **kwargs)
    bound.apply_defaults()
    return tuple(bound.arguments.values())


def call_unoptimised(script: Any, inputs: Sequence[object]) -> Any:
    twin = _twin(script.graph)
    with torch.jit.optimized_execution(False):
        return vars(type(twin))["__call__"].__wrapped__(twin, *inputs)


@functools.lru_cache(maxsize=256)
def _twin(graph: Any) -> Any:
    """A function with an executor of its own, which the functions that it calls share."""
    copy = graph.copy()
    _C._jit_pass_inline(copy)
    return _C._create_function_from_graph("forward", copy)
