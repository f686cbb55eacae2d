"""The mode that meets each use of a parameter, and gives it a tap or a mapped copy.

Letting a call through is never wrong: if a gradient flows that way, `Taps.count` finds it.
"""

import inspect
import types
from collections.abc import Callable, Container, Iterable
from functools import cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from batching.core import levels
from batching.core.internals import dispatcher, graphs, modes, native
from batching.gradients.capture import contractions, layers, recurrent
from batching.gradients.capture.forward import ForwardPass
from batching.rules.arguments import tensors_of

T = TypeVar("T")

_TAPPED = {**layers.TAPPED, **contractions.TAPPED, **recurrent.TAPPED}


def _named(names: str) -> set[object]:
    found = (getattr(owner, name, None) for owner in (Tensor, torch) for name in names.split())
    return {x.__get__ if isinstance(x, types.GetSetDescriptorType) else x for x in found if x}


# These give the tensor itself or a view with no element twice, at least for most arguments.
_VIEWS = _named(
    "T mT t transpose permute view reshape flatten squeeze unsqueeze __getitem__ narrow select "
    "chunk split split_with_sizes unbind contiguous to float double type"
)
_DIFFERENTIABLE_ATTRIBUTES = _named("T mT H mH real imag")
# No gradient flows to the first argument of these.
_READERS = _named(
    "size dim numel stride __len__ __hash__ __repr__ __format__ is_contiguous is_floating_point "
    "is_complex data_ptr element_size storage_offset untyped_storage get_device detach item tolist "
    "new_zeros new_ones new_empty new_full new_tensor zeros_like ones_like empty_like full_like"
)
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_FREEZERS = {Tensor.requires_grad_, Tensor.requires_grad.__set__, Tensor.detach_}  # type: ignore[attr-defined]

# PyTorch hands this function to a mode whole. The copy lets the mode see its linear layers.
_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


def call(run: ForwardPass, function: Callable[..., T], *args: object) -> T:
    """Call the loss, or a checkpointed part of it again."""
    level, before = run.level, run.level.run.stand_in
    try:
        # For code that moves a tensor between examples without any mode seeing it.
        level.run.stand_in = run.mapped if before is None else lambda x: before(run.mapped(x))
        return modes.call_over(_Interception(run), function, *args)
    finally:
        level.run.stand_in = before


class _Interception(modes.Mode):
    def __init__(self, run: ForwardPass) -> None:
        super().__init__()
        self.run = run

    @native.never_compiled
    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_compiling():
            return func(*args, **kwargs)
        run = self.run
        if not (_mentions(run.slots, args) or (kwargs and _mentions(run.slots, kwargs.values()))):
            # A mapped tensor always denies it, and code that asks would skip its gradient hooks.
            if func == _REQUIRES_GRAD and native.is_batched(args[0]):
                return native.needs_grad(args[0])
            return self.proceed(func, args, kwargs)
        level, depth = run.level, native.depth()
        if func in _FREEZERS:
            cause = "the loss changes whether a parameter requires grad"
            levels.refuse(cause, "Do that before the call, or use .detach().", level=level)
        if (
            _only_reads(func)
            or not torch.is_grad_enabled()
            or depth < level.number
            or level.run.suspended
            or dispatcher.inside_kernel()
        ):
            return self.proceed(func, args, kwargs)
        # Within another transform, mapped copies do everything.
        if depth == level.number and not graphs.in_dual_level():
            result = self._without_copies(func, args, kwargs)
            if result is not NotImplemented:
                return result
        return self.proceed(func, *modes.substitute(run.mapped, (args, kwargs)))

    def _without_copies(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        run = self.run
        if (layer := _TAPPED.get(func)) is not None:
            usable = (not kwargs or kwargs.keys() <= _keywords(layer)) and _are_dense(args)
            return self.proceed(layer, (run, *args), kwargs) if usable else NotImplemented
        if func is F.multi_head_attention_forward:
            return modes.call_under(self, lambda: _attention(*args, **kwargs))
        slot = run.slots.get(id(args[0])) if func in _VIEWS and args else None
        if slot is not None and next(tensors_of((*args[1:], *kwargs.values())), None) is None:
            result = func(*args, **kwargs)
            views = result if isinstance(result, (tuple, list)) else [result]
            if all(run.note_view(view, slot) for view in views):
                return result
        return NotImplemented


def _mentions(slots: Container[int], values: Iterable[object]) -> bool:
    for value in values:
        if id(value) in slots or (isinstance(value, (list, tuple)) and _mentions(slots, value)):
            return True
    return False


def _only_reads(func: object) -> bool:
    if getattr(func, "__name__", "") in ("__get__", "__set__"):
        return func not in _DIFFERENTIABLE_ATTRIBUTES
    return func in _READERS


def _are_dense(values: Iterable[object]) -> bool:
    for value in values:
        if isinstance(value, Tensor) and (value.layout is not torch.strided or value.is_nested):
            return False
    return True


@cache
def _keywords(layer: Callable[..., object]) -> set[str]:
    return set(inspect.signature(layer).parameters)
