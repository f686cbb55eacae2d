"""The stack of transforms of torch.func, and the wrappers that they put around tensors."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch import predispatch
from torch._functorch.autograd_function import custom_function_call
from torch._subclasses.functional_tensor import FunctionalTensor

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C._functorch
_VMAP = _C.TransformType.Vmap
_GRAD = _C.TransformType.Grad
# The level of a wrapper whose transform has ended.
_DEAD = -2

open_vmap: Callable[[int, str], int] = _C._vmap_increment_nesting
open_grad: Callable[[], int] = _C._grad_increment_nesting
# Transforms are numbered from 1, so the depth is also the number of the innermost one.
depth: Callable[[], int] = _C.get_dynamic_layer_stack_depth

attach: Callable[[Tensor, int, int], Tensor] = _C._add_batch_dim
detach: Callable[[Tensor, int], tuple[Tensor, int | None]] = _C._unwrap_batched
attach_grad: Callable[[Tensor, int], Tensor] = _C._wrap_for_grad
detach_grad: Callable[[Tensor, int], Tensor] = _C._unwrap_for_grad
drop_dead_wrapper: Callable[[Tensor], Tensor] = _C.unwrap_if_dead

level_of: Callable[[Tensor], int] = _C.maybe_get_level
is_wrapped: Callable[[Tensor], bool] = _C.is_functorch_wrapped_tensor
is_batched: Callable[[Tensor], bool] = _C.is_batchedtensor
# As under autograd's own `is_grads_batched`.
is_legacy_batched: Callable[[Tensor], bool] = _C.is_legacy_batchedtensor
batch_dim_of: Callable[[Tensor], int] = _C.maybe_get_bdim
unwrapped: Callable[[Tensor], Tensor] = _C.get_unwrapped
relabel: Callable[[Tensor, int], None] = _C._maybe_unsafe_set_level

requires_grad_allowed: Callable[[], bool] = _C.get_inplace_requires_grad_allowed
allow_requires_grad: Callable[[bool], None] = _C.set_inplace_requires_grad_allowed

# The same calls in the slower form that torch.compile and torch.export can record.
traced_open = predispatch._vmap_increment_nesting
traced_close = predispatch._vmap_decrement_nesting
traced_attach = predispatch._add_batch_dim
traced_detach = predispatch._remove_batch_dim
load_decompositions = predispatch.lazy_load_decompositions

# What a TorchFunctionMode sees when an autograd.Function is applied under a transform.
apply_function = custom_function_call

without_transforms: Callable[[], Any] = torch._C._DisableFuncTorch  # type: ignore[attr-defined]


def _without_transforms_but_with_snapshot() -> Any:
    """Inside a kernel, older releases skip the snapshot that a TorchDispatchMode depends on."""
    C: Any = torch._C
    keys = C.DispatchKey
    excluded = C._dispatch_tls_local_exclude_set().remove(keys.PythonTLSSnapshot)
    excluded = excluded.add(keys.FuncTorchDynamicLayerFrontMode)
    excluded = excluded.add(keys.FuncTorchDynamicLayerBackMode)
    # One guard, in C++, so that Ctrl-C cannot leave half of it behind.
    return C._ForceDispatchKeyGuard(C._dispatch_tls_local_include_set(), excluded)


if torch.__version__ < "2.13":
    without_transforms = _without_transforms_but_with_snapshot

without_modes: Callable[[], Any] = torch._C.DisableTorchFunction
_has_storage = torch._C._has_storage
plain_storage_id: Callable[[Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]
_count_modes = torch._C._len_torch_function_stack

_hooks: Any = torch._C._autograd
# The innermost pair of saved-tensor hooks, or None. Pass it False.
saved_tensor_hooks: Callable[[bool], Any] = _hooks._top_saved_tensors_default_hooks
hooks_refusal: Callable[[], str | None] = _hooks._saved_tensors_hooks_get_disabled_error_message
refuse_hooks: Callable[[str, bool], None] = _hooks._saved_tensors_hooks_disable
allow_hooks: Callable[[], None] = _hooks._saved_tensors_hooks_enable


def _close_one_by_one(target: int) -> None:
    while depth() > target:
        kind = _C.peek_interpreter_stack().key().name.lower()
        getattr(_C, f"_{'func' if kind == 'functionalize' else kind}_decrement_nesting")()


def _closer() -> Callable[[int], None]:
    """PyTorch's single call, unless it pops each layer twice, as in release 2.11."""
    start, close = depth(), _C.pop_dynamic_layer_stack_and_undo_to_depth
    open_vmap(1, "error")
    open_vmap(1, "error")
    close(start + 1)
    is_sound = depth() == start + 1
    _close_one_by_one(start)
    return close if is_sound else _close_one_by_one


close_to = _closer()


def is_decomposed_in_python(name: str) -> bool:
    """Whether `load_decompositions` made PyTorch's decomposition the operator's batching kernel."""
    library = predispatch.VMAP_DECOMPOSITIONS_LIB
    return (
        library is not None and f"{name.replace('::', '/')}/FuncTorchBatched" in library._op_impls
    )


def innermost_is_vmap() -> bool:
    layer = _C.peek_interpreter_stack()
    return layer is not None and layer.key() == _VMAP


def innermost_is_grad() -> bool:
    layer = _C.peek_interpreter_stack()
    return layer is not None and layer.key() == _GRAD


def innermost_is_jvp() -> bool:
    layer = _C.peek_interpreter_stack()
    return layer is not None and layer.key() == _C.TransformType.Jvp


def open_vmaps() -> list[int]:
    """The numbers of all open vmap levels, ours or not, outermost first."""
    return [layer.level() for layer in _C.get_interpreter_stack() or () if layer.key() == _VMAP]


def only_vmaps_above(number: int) -> bool:
    """Whether no grad, jvp or functionalize level has been opened inside this level."""
    return depth() <= number or all(x.key() == _VMAP for x in _C.get_interpreter_stack()[number:])


def innermost_randomness() -> str:
    return str(_C.CVmapInterpreterPtr(_C.peek_interpreter_stack()).randomness().name.lower())


def innermost_size() -> int:
    size: int = _C.CVmapInterpreterPtr(_C.peek_interpreter_stack()).batchSize()
    return size


class innermost_lifted:
    """Take the innermost transform off the stack for a while. Not for use inside a kernel."""

    def __enter__(self) -> None:
        self.layer = _C.pop_dynamic_layer_stack()

    def __exit__(self, *error: object) -> None:
        _C.push_dynamic_layer_stack(self.layer)


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor and everything it wraps, down to the plain tensor that holds the data."""
    yield tensor
    while is_wrapped(tensor):
        tensor = unwrapped(tensor)
        yield tensor


def plain(tensor: Tensor) -> Tensor:
    while is_wrapped(tensor):
        tensor = unwrapped(tensor)
    return tensor


def mapped_size(tensor: Tensor, level: int) -> int | None:
    """How many examples the tensor holds at a level, under any wrappers. None if it is shared."""
    while is_wrapped(tensor):
        inner = unwrapped(tensor)
        if level_of(tensor) == level and is_batched(tensor):
            with without_modes() if _count_modes() else nullcontext():
                return inner.shape[batch_dim_of(tensor)]
        tensor = inner
    return None


def is_mapped(tensor: Tensor) -> bool:
    """Whether the tensor is mapped at any level."""
    return any(map(is_batched, layers(tensor)))


def needs_grad(tensor: Tensor) -> bool:
    """`requires_grad`, also where a batched wrapper hides it."""
    with without_modes() if _count_modes() else nullcontext():
        return any(layer.requires_grad for layer in layers(tensor))


def is_mapped_at(tensor: Tensor, level: int) -> bool:
    while (found := level_of(tensor)) > level or found == _DEAD:
        tensor = unwrapped(tensor)
    return found == level and is_batched(tensor)


def storage_id(tensor: Tensor) -> int:
    """A number that the tensor shares with its views."""
    while is_wrapped(tensor):
        tensor = unwrapped(tensor)
    if type(tensor) is FunctionalTensor:
        tensor = tensor.elem
    return plain_storage_id(tensor) if _has_storage(tensor) else id(tensor)


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """An object that lives as long as the tensor or any of its views."""
    tensor = plain(tensor)
    # The compiler gives each view of its functional tensors a storage of its own on the outside.
    return (tensor.elem if type(tensor) is FunctionalTensor else tensor).untyped_storage()


def never_compiled(function: F) -> F:
    """Keep torch.compile out of a function and all it calls, at no cost per call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def skipped_by_compiler(function: F) -> F:
    """Keep it out of this function alone, in which `compiler.callback` then shows that it is on."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*actions))
    return function
