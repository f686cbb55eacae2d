"""What the watcher does about autograd. Each special call may return NotImplemented."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import autograd, native
from batching.core.levels import Level
from batching.rules.arguments import tensors_of
from batching.watch.differentiation import accumulation, own_grads
from batching.watch.refusals import PER_EXAMPLE

_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_IS_LEAF = Tensor.is_leaf.__get__  # type: ignore[attr-defined]

# The pack hooks that do to a tensor of all the examples just what they would do to each one's.
_accepted: "weakref.WeakSet[Callable[..., object]]" = weakref.WeakSet()
_OFFLOADS = torch.autograd.graph.save_on_cpu().pack_hook.__code__


def accept_hooks() -> None:
    """Let the saved-tensor hooks that are now on top work on the tensors of all the examples."""
    _accepted.add(native.saved_tensor_hooks(False)[0])


def hooks_changed(level: Level) -> None:
    """Called before each PyTorch call while the function has saved-tensor hooks of its own."""
    hooks = native.saved_tensor_hooks(False)
    if hooks is None or hooks[0] in _accepted or hooks[0] is Tensor.detach:
        return
    if getattr(hooks[0], "__code__", None) is not _OFFLOADS or autograd.count_derivatives():
        cause = "the function has saved-tensor hooks, which expect the tensors of one example"
        levels.refuse(cause, "Put the hooks around the mapped function.", level=level)


def _ask_autograd(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> bool | None:
    """`requires_grad`, `is_leaf` and `grad_fn`, which a batched wrapper hides."""
    tensor = args[0]
    while native.is_batched(tensor):
        tensor = native.unwrapped(tensor)
    if tensor is args[0] or not tensor.requires_grad:
        return NotImplemented
    if func == _REQUIRES_GRAD:
        return True
    # An example of the caller's leaf is a view of it. One that the function made is a leaf itself.
    if (tensor.is_leaf and not _is_argument(tensor, level)) or own_grads.leaves_of(level, tensor):
        return True if func == _IS_LEAF else None
    if func == _GRAD_FN:
        cause = "the grad_fn of a mapped tensor is read, as by a module with backward hooks"
        levels.refuse(cause, "Remove the hooks, or use requires_grad.", level=level)
    return False


def _is_argument(tensor: Tensor, level: Level | None) -> bool:
    storage = native.storage_id(tensor)
    while level is not None:
        if any(native.storage_id(x) == storage for x in tensors_of(level.run.inputs)):
            return True
        level = level.parent
    return False


def _require_grad(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor | None:
    """Checkpointed models ask for this only to start the graph, which needs no grad level."""
    tensor, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    if own_grads.leaves_of(level, tensor):
        if bool(wanted) != native.needs_grad(tensor):
            cause = "the function freezes or unfreezes a tensor of an item of each"
            levels.refuse(cause, "Do that before the call.", level=level)
        return None if func == _SET_REQUIRES_GRAD else tensor
    if not (wanted and native.is_batched(tensor)) or autograd.count_derivatives():
        return NotImplemented
    plain = native.plain(tensor)
    with native.without_modes(), autograd.outside_transforms():
        if not plain.requires_grad and _is_argument(plain, level):
            return NotImplemented
        plain.requires_grad_()
    return None if func == _SET_REQUIRES_GRAD else tensor


def _detach_in_place(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    members = level.run.members
    if members and id(native.plain(args[0])) in members.stacks and native.needs_grad(args[0]):
        cause = "the function detaches a tensor of an item of each in place"
        levels.refuse(cause, "Use detach().", level=level)
    return NotImplemented


def _register_hook(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """In a loop, each example has its own such tensor, and its own gradient for the hook."""
    if not native.is_wrapped(args[0]) and native.storage_id(args[0]) in level.run.made:
        cause = "a gradient hook is put on a tensor that the function has made"
        levels.refuse(cause, "Put the hook on a tensor outside the map.", level=level)
    return NotImplemented


def _differentiate(
    level: Level, func: TorchFunction, args: Args, kwargs: Kwargs
) -> tuple[Tensor | None, ...]:
    """A pullback that is mapped over its cotangents, as in a Jacobian."""
    if kwargs.get("is_grads_batched"):
        return _for_each_cotangent(level, args, {**kwargs, "is_grads_batched": False})
    cotangents = tensors_of([kwargs.get("grad_outputs")])
    if not (kwargs.get("create_graph") and any(map(native.is_mapped, cotangents))):
        return NotImplemented
    from batching.rules.operators import recurrent_kernels  # keeps `import batching` quick

    with recurrent_kernels.for_mapped_cotangents(tensors_of([args[0]])):
        return func(*args, **kwargs)


def _for_each_cotangent(level: Level, args: Args, kwargs: Kwargs) -> tuple[Tensor | None, ...]:
    """Autograd's own batching is older than the transforms, and cannot run inside one."""
    seeds = kwargs["grad_outputs"]
    seeds = [seeds] if isinstance(seeds, Tensor) else list(seeds or ())
    if not seeds or not all(isinstance(seed, Tensor) and seed.ndim for seed in seeds):
        levels.refuse("is_grads_batched lacks a batch of gradients", PER_EXAMPLE, level=level)
    is_used: list[bool] = []

    def pull(*rows: Tensor) -> list[Tensor]:
        grads = torch.autograd.grad(*args, **{**kwargs, "grad_outputs": rows})
        is_used.extend(grad is not None for grad in grads)
        return [grad for grad in grads if grad is not None] or [rows[0]]

    stacked = iter(torch.vmap(pull)(*seeds))
    return tuple(next(stacked) if used else None for used in is_used)


SPECIAL: dict[object, Callable[[Level, TorchFunction, Args, Kwargs], object]] = {
    **dict.fromkeys((_REQUIRES_GRAD, _GRAD_FN, _IS_LEAF), _ask_autograd),
    **dict.fromkeys((Tensor.requires_grad_, _SET_REQUIRES_GRAD), _require_grad),
    Tensor.detach_: _detach_in_place,
    Tensor.register_hook: _register_hook,
    torch.autograd.grad: _differentiate,
    **accumulation.SPECIAL,
}
