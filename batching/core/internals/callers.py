"""Private facts about PyTorch's functions: which only compute, and which call the user's code."""

import functools
import os
import re
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import eager_transforms, vmap
from torch.nn.modules import module as _registry
from torch.utils import checkpoint

_C: Any = torch._C
_FOLDER = os.path.dirname(torch.__file__) + os.sep

# Ends the second call of a checkpointed function, once that has saved all that was wanted.
StopRecomputing = checkpoint._StopRecomputationError
MODULE_CALL = nn.Module.__call__
set_grad_enabled = _C._set_grad_enabled
# Sorts lists of tensors by their device and dtype.
group_tensors = _C._group_tensors_by_device_and_dtype
_COMPILER = tuple(_FOLDER + os.path.join(*x) for x in [("_dynamo", "eval"), ("_higher_order_ops",)])

# Each opens a transform, calls its first argument, and closes the transform again.
TRANSFORMS = (
    *(eager_transforms.grad_and_value_impl, eager_transforms.grad_impl),
    *(eager_transforms._vjp_with_argnums, eager_transforms._jvp_with_argnums, vmap.vmap_impl),
)
# These leave nothing behind but what the user's code does, which they run natively.
SELF_CONTAINED = checkpoint.checkpoint, checkpoint.checkpoint_sequential
CAPTURE_CHECKS = [
    check
    for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check")
    if (check := getattr(torch.optim.Optimizer, name, None))
]
OVERRIDE_TESTS = (
    _C._has_torch_function,
    _C._has_torch_function_unary,
    _C._has_torch_function_variadic,
)
# The functions that tell of PyTorch's settings, or of a tensor's wrappers.
QUESTIONS = [
    function
    for module in (_C, _C._functorch)
    for name, function in vars(module).items()
    if type(function) is types.BuiltinFunctionType
    and re.match("_?(is|are|get|len|cuda_is)_|_log_api_usage|_cuda_(is|get)", name)
]


@functools.cache
def operators() -> frozenset[object]:
    """The functions and methods that take tensors, and change nothing else."""
    spaces = _C._nn, _C._linalg, _C._fft, _C._special, _C._VariableFunctionsClass, _C.TensorBase
    found = {
        getattr(space, name)
        for space in spaces
        for name, x in vars(space).items()
        if callable(x) and not isinstance(x, type) and "functionaliz" not in name
    }
    found |= {
        getattr(_C._VariableFunctions, name)
        for name in dir(_C._VariableFunctions)
        if name[:2] != "__"
    }
    for space in nn.functional, nn.init, torch.functional, Tensor:
        written = (x for x in vars(space).values() if type(x) is types.FunctionType)
        own = (x for x in written if x.__code__.co_filename.startswith(_FOLDER))
        found.update(
            x for x in own if x.__module__ in (space.__name__, "torch._tensor") or space is Tensor
        )
    found |= {torch.autograd.grad, torch.autograd.backward, Tensor.backward, torch.cdist}
    return frozenset(found - {Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.__setstate__})


def _inner_code(function: Any) -> list[types.CodeType]:
    return [x for x in function.__code__.co_consts if type(x) is types.CodeType]


_LAZILY_UNCOMPILED = _inner_code(torch._disable_dynamo)


def without_compiler_guard(function: types.FunctionType) -> Any:
    """What a wrapper from `torch.compiler.disable` calls, or None for any other function."""
    code, frames = function.__code__, sys.modules.get("torch._dynamo.eval_frame")
    if "fn" not in code.co_freevars or not code.co_filename.startswith(_FOLDER):
        return None
    guards = _inner_code(frames.DisableContext.__call__) if frames else ()
    if not any(code is x for x in (*_LAZILY_UNCOMPILED, *guards)):
        return None
    return function.__closure__[code.co_freevars.index("fn")].cell_contents  # type: ignore[index]


def enters_compiler(code: types.CodeType) -> bool:
    """Such code has the compiler trace the next frame, which must not be an interpreter's."""
    return code.co_filename.startswith(_COMPILER)


def only_forwards(module: Any) -> bool:
    """Whether calling the module does nothing but call the `forward` of its class."""
    own = vars(module)
    return not (
        own.get("_compiled_call_impl") is not None
        or own.get("_forward_hooks", True)
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or _registry._global_forward_hooks
        or _registry._global_forward_pre_hooks
        or _registry._global_backward_hooks
        or _registry._global_backward_pre_hooks
        or "forward" in own
        or type(module)._call_impl is not nn.Module._call_impl
    )


def registries(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    """The parameters, the buffers and the children, from the attributes of a module."""
    return [attributes.get(table, {}) for table in ("_parameters", "_buffers", "_modules")]


def registered(attributes: dict[str, Any], name: str, default: object) -> Any:
    """A parameter, a buffer or a child, from the attributes of a module."""
    for table in "_parameters", "_buffers", "_modules":
        if name in attributes.get(table, ()):
            return attributes[table][name]
    return default
