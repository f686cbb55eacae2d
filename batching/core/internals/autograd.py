"""PyTorch's private autograd API."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch import eager_transforms
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.nn.modules._functions import BackwardHookFunction

from batching.core.internals import native

_C: Any = torch._C
_ONCE_DIFFERENTIABLE = once_differentiable(lambda ctx: None).__code__

# From then on, `clamp` shares the gradient at a bound that is a tensor, and gives none at a number.
CLAMP_SHARES_TIES = torch.__version__ >= "2.14"
transforms_are_active: Callable[[], bool] = _C._are_functorch_transforms_active
forward_mode_enabled = forward_ad._set_fwd_grad_enabled
# What a TorchFunctionMode sees when `no_grad` and its kin begin or end.
set_grad_mode: Callable[[bool], None] = _C._set_grad_enabled
jvp_level = eager_transforms.jvp_increment_nesting


# A Function that records a node at the innermost grad level alone, without PyTorch's wrapping.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction


def apply_at_level(function: Any, *args: object) -> Any:
    allowed = _C._functorch.get_single_level_autograd_function_allowed()
    try:
        _C._functorch.set_single_level_autograd_function_allowed(True)
        return function.apply(*args)
    finally:
        _C._functorch.set_single_level_autograd_function_allowed(allowed)


def transforms() -> list[str]:
    """The kind of each open transform, outermost first: "Vmap", "Grad", "Jvp" or another."""
    return [layer.key().name for layer in _C._functorch.get_interpreter_stack() or ()]


def count_derivatives() -> int:
    """How many of the open transforms differentiate."""
    return sum(kind in ("Grad", "Jvp") for kind in transforms())


def count_jvps() -> int:
    return eager_transforms.JVP_NESTING


def has_ended(tensor: Tensor) -> bool:
    """Whether it is the wrapper of a closed grad level. A pullback still needs its graph."""
    return native.level_of(tensor) == -2


def outside_transforms() -> contextlib.ExitStack:
    """A context in which no transform is open."""
    stack = contextlib.ExitStack()
    while native.depth():
        stack.enter_context(native.innermost_lifted())
    return stack


def leaves(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from these would fill."""
    with native.without_modes():
        roots = [x for x in tensors if x.requires_grad]
        found = {id(x): x for x in roots if x.grad_fn is None}
    for node in nodes(roots):
        if type(node) is _C._functions.AccumulateGrad:
            found[id(node.variable)] = node.variable
    return list(found.values())


def is_for_module_hooks(function: type) -> bool:
    """A module hangs its backward hooks on the node of this Function, which it knows by name."""
    return function is BackwardHookFunction


def function_of(node: object) -> type[torch.autograd.Function] | None:
    """The Function that put a node in the graph, unless an operator did."""
    function = getattr(node, "_forward_cls", None)
    return (
        None if function is None or function.__module__.startswith("torch._library") else function
    )


def nodes(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node that a backward pass from these tensors would reach."""
    with native.without_modes():
        waiting = list({x.grad_fn: None for x in tensors if x.grad_fn is not None})
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for after, _ in node.next_functions:
            if after is not None and after not in seen:
                seen.add(after)
                waiting.append(after)


def in_forward_mode() -> bool:
    """Whether forward mode is at work, in `torch.func.jvp` or in a dual level."""
    return forward_ad._current_level >= 0 and forward_ad._is_fwd_grad_enabled()


def has_tangent(tensor: Tensor) -> bool:
    """In the innermost forward mode. A mapped tensor may have any number of rows."""
    while native.is_batched(tensor):
        tensor = native.unwrapped(tensor)
    return in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def has_setup_context(function: type[torch.autograd.Function]) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def is_once_differentiable(backward: Callable[..., Any]) -> bool:
    is_marker = lambda f: getattr(f, "__code__", None) is _ONCE_DIFFERENTIABLE  # noqa: E731
    return is_marker(inspect.unwrap(backward, stop=is_marker))


def is_node_attribute(name: str) -> bool:
    """Whether the `ctx` of a plain call has this attribute."""
    return hasattr(torch.autograd.function.BackwardCFunction, name)


def is_selective(context: object) -> bool:
    """Whether this is the forward context of a selective checkpoint."""
    return isinstance(context, torch.utils.checkpoint._CachingTorchDispatchMode)


@contextlib.contextmanager
def recording_without_hooks() -> Iterator[None]:
    """A context with grad mode on, in which autograd itself keeps the tensors that it saves."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def is_library_operator(func: object) -> bool:
    """Whether this is an operator from outside PyTorch's core, such as a `custom_op`."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return not func._qualified_op_name.startswith("aten::")
    return isinstance(func, torch._ops.OpOverload) and func.namespace != "aten"


def gradient_hooks(tensor: Tensor) -> Any:
    """The dict that `register_hook` fills, or None."""
    return tensor._backward_hooks


class grad_mode:
    """`torch.set_grad_enabled` as a context, in a third of the time."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled

    def __enter__(self) -> None:
        self.before = _C.is_grad_enabled()
        _C._set_grad_enabled(self.enabled)

    def __exit__(self, *error: object) -> None:
        _C._set_grad_enabled(self.before)
