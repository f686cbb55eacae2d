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
from torch.compiler import is_dynamo_compiling

from batching.core import levels
from batching.core.annotations import Args
from batching.core.internals import dispatcher, modes, native, operators
from batching.gradients.capture import contractions, layers, linear, recurrent
from batching.gradients.capture.forward import ForwardPass
from batching.rules.arguments import tensors_of
from batching.watch.effects import READERS
from batching.watch.watcher import PASSIVE

T = TypeVar("T")

_NO_KEYWORDS: dict[str, Any] = {}
_SEQUENCES = (list, tuple)
_TAPPED = {**linear.TAPPED, **layers.TAPPED, **contractions.TAPPED, **recurrent.TAPPED}
# The watcher need not look for what these write.
READERS.update(_TAPPED.values())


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
    "stride __len__ __hash__ __repr__ __format__ is_contiguous "
    "is_complex data_ptr element_size storage_offset untyped_storage get_device detach item tolist "
    "new_zeros new_ones new_empty new_full new_tensor zeros_like ones_like empty_like full_like"
)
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
        self.run, self.slots = run, run.slots

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.__torch_function__(func, None, args, kwargs)

    @native.never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = _NO_KEYWORDS
    ) -> Any:
        """This runs for every call of the model, so it spares every frame that it can."""
        if (types is not None and is_dynamo_compiling()) or func in PASSIVE:
            return func(*args, **kwargs)
        slots = self.slots
        for value in (*args, *kwargs.values()) if kwargs else args:
            if id(value) in slots or (isinstance(value, _SEQUENCES) and _mentions(slots, value)):
                return self._with_parameter(func, args, kwargs)
        if self.below is None:
            return func(*args, **kwargs)
        return self.below.__torch_function__(func, None, args, kwargs)

    def _with_parameter(self, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        run, layer = self.run, _TAPPED.get(func)
        level, depth = run.level, native.depth()
        if layer is None and func in _FREEZERS:
            cause = "the loss changes whether a parameter requires grad"
            levels.refuse(cause, "Do that before the call, or use .detach().", level=level)
        if layer is None and _only_reads(func):
            return self.proceed(func, args, kwargs)
        is_ours = depth >= level.number and not (level.run.suspended or dispatcher.inside_kernel())
        if not (is_ours and torch.is_grad_enabled()):
            return self.proceed(func, args, kwargs)
        # Within another transform, mapped copies do everything.
        if depth == level.number and not operators.in_forward_ad():
            if layer is None:
                result = self._view_or_attention(func, args, kwargs)
            elif (not kwargs or kwargs.keys() <= _keywords(layer)) and _are_dense(args):
                result = self.proceed(layer, (run, *args), kwargs)
            else:
                result = NotImplemented
            if result is not NotImplemented:
                return result
        kwargs = kwargs and modes.substitute(run.mapped, kwargs)
        return self.proceed(func, modes.substitute(run.mapped, args), kwargs)

    def _view_or_attention(self, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        if func is F.multi_head_attention_forward:
            return modes.call_under(self, lambda: _attention(*args, **kwargs))
        slot = self.slots.get(id(args[0])) if func in _VIEWS and args else None
        if slot is not None and next(tensors_of((*args[1:], *kwargs.values())), None) is None:
            result = func(*args, **kwargs)
            views = result if isinstance(result, _SEQUENCES) else [result]
            if all(self.run.note_view(view, slot) for view in views):
                return result
        return NotImplemented


def _mentions(slots: Container[int], values: Iterable[object]) -> bool:
    for value in values:
        if id(value) in slots or (isinstance(value, _SEQUENCES) and _mentions(slots, value)):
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
