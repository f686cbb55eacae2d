"""The calls that the watcher makes in another way. Each may return NotImplemented."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core import levels, questions
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import native, tensors
from batching.core.levels import Level
from batching.core.values import buffers
from batching.kernels import precision
from batching.rules import counters, registry
from batching.rules.aliasing import picks
from batching.rules.arguments import tensors_of
from batching.rules.operators import factors, optimisers, ungated
from batching.watch import data_attribute, layouts
from batching.watch.differentiation import flags_and_hooks
from batching.watch.refusals import PER_EXAMPLE


def _operators(*names: str) -> set[Any]:
    """The ways to call these through torch.ops."""
    return {*(getattr(torch.ops.aten, name) for name in names), *registry.overloads(names)}


_MAKERS = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, Tensor.new_tensor: 1}
_FILLERS = {torch.full: 1, torch.full_like: 1, Tensor.new_full: 2}
_RESHAPERS = {torch.reshape, torch.flatten, torch.ravel}
_RESHAPERS |= {Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel}
_RESHAPERS |= _operators("reshape", "reshape_as", "flatten", "ravel")
_MEMORY_READERS = {Tensor.numpy, Tensor.__array__, Tensor.tolist}
_STRIDERS = {torch.as_strided, torch.as_strided_, torch.as_strided_copy, torch.as_strided_scatter}
_STRIDERS |= {Tensor.as_strided, Tensor.as_strided_, Tensor.as_strided_scatter}
_STRIDERS |= _operators("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")


def _make_tensor(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    """`torch.tensor([[c, -s], [s, c]])` is a stack of mapped values."""
    slot = _MAKERS[func]
    data = args[slot] if len(args) > slot else kwargs.get("data")
    if not (isinstance(data, (list, tuple)) and any(map(native.is_mapped, tensors_of(data)))):
        return NotImplemented
    like = args[0] if slot else None
    dtype = kwargs.get("dtype") or (like.dtype if like is not None else _common_dtype(data))
    device = kwargs.get("device") or (
        like.device if like is not None else torch.get_default_device()
    )

    def build(entry: object) -> Tensor:
        if isinstance(entry, Tensor):
            if entry.numel() != 1:
                raise ValueError(
                    f"torch.tensor takes tensors of one element in a list, but got one of shape "
                    f"{list(entry.shape)}. Use torch.stack."
                )
            return entry.detach().reshape(()).to(device, dtype)
        if isinstance(entry, (list, tuple)) and next(tensors_of(entry), None) is not None:
            return torch.stack([build(inner) for inner in entry])
        return torch.tensor(entry, dtype=dtype, device=device)

    result = build(data)
    return result.requires_grad_() if kwargs.get("requires_grad") else result


def _common_dtype(entry: object) -> torch.dtype:
    if not isinstance(entry, (list, tuple)):
        return (entry if isinstance(entry, Tensor) else torch.tensor(entry)).dtype
    dtype = torch.bool
    for inner in entry:
        dtype = torch.promote_types(dtype, _common_dtype(inner))
    return dtype


def _to_int(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> int:
    """Examples that differ as floats may well agree as ints."""
    x = args[0]
    if not (native.is_mapped(x) and x.is_floating_point() and x.numel() == 1):
        return NotImplemented
    size = x.detach().to(precision.widest(x.device)).abs()
    return int(x.detach().long()) if size < 2.0**62 else NotImplemented


def _fill(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    """`torch.full` and its kin would ask a mapped value for a Python number."""
    slot = _FILLERS[func]
    value = args[slot] if len(args) > slot else kwargs.get("fill_value")
    if not (isinstance(value, Tensor) and native.is_mapped(value)) or value.ndim or "out" in kwargs:
        return NotImplemented
    options = {key: each for key, each in kwargs.items() if key != "fill_value"}
    blank = func(*args[:slot], torch.zeros((), dtype=value.dtype).item(), **options)
    # A plain call raises where the value does not fit.
    if blank.dtype != value.dtype and blank.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    if blank.requires_grad or value.is_complex() or native.needs_grad(value):
        return NotImplemented
    return torch.where(blank == 0, value.to(blank), blank)


def _read_memory(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    tensor = args[0]
    if not native.is_wrapped(tensor):
        return NotImplemented
    cause = f"Python reads a mapped tensor with {'.tolist()' if func is Tensor.tolist else 'NumPy'}"
    cure = PER_EXAMPLE
    exact = not (tensor.is_floating_point() or tensor.is_complex())
    if func is Tensor.tolist and (exact or not native.is_mapped(tensor)):
        answer = questions.agree(tensor, cause, cure)
        with native.without_transforms():
            return answer.tolist()
    level.run.questions += func is Tensor.tolist
    levels.refuse(cause, cure, level=level)


def _deep_copy(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    """PyTorch would copy the storage. Two views of one would share the copy, so those loop."""
    tensor, memo = args
    if not native.is_wrapped(tensor):
        return NotImplemented
    earlier = memo.get(key := (_deep_copy, native.storage_id(tensor)), ())
    for other, copy in earlier:
        with native.without_transforms():
            is_same = native.plain(tensor).is_set_to(native.plain(other))
        if is_same and other.stride() == tensor.stride() and not native.needs_grad(tensor):
            return copy.detach()  # as tied weights are in a state_dict
    shares = buffers.overlap([tensor, *(other for other, _ in earlier)])
    if native.needs_grad(tensor) or vars(tensor) or shares:
        cause = "deepcopy meets a mapped tensor that requires grad, or that shares its memory"
        levels.refuse(cause, "Use .detach().clone().", level=level)
    memo[key] = *earlier, (tensor, copy := tensor.clone())
    return copy


def _show(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> str:
    """The text of a tensor is a question about its values, since Python may go on to use it."""
    tensor = args[0]
    if not native.is_mapped(tensor) or (func is Tensor.__format__ and tensor.ndim == 0):
        return NotImplemented
    cause = "a mapped tensor is printed or turned into text"
    if tensor.is_floating_point() or tensor.is_complex():
        levels.refuse(cause, PER_EXAMPLE, level=level)
    answer = questions.agree(tensor, cause, PER_EXAMPLE)
    with native.without_transforms():
        return func(answer, *args[1:], **kwargs)


def _add_in_place(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    return (factors.scaled if kwargs else counters.note_step)(level, func, args, kwargs)


SPECIAL: dict[object, Callable[[Level, TorchFunction, Args, Kwargs], object]] = {
    **dict.fromkeys(_MAKERS, _make_tensor),
    **dict.fromkeys(_MEMORY_READERS, _read_memory),
    **data_attribute.SPECIAL,
    Tensor.__deepcopy__: _deep_copy,
    Tensor.__repr__: _show,
    Tensor.__format__: _show,
    **dict.fromkeys(_FILLERS, _fill),
    Tensor.__int__: _to_int,
    Tensor.__getitem__: picks.subscript,
    Tensor.__setitem__: picks.subscript,
    **dict.fromkeys((Tensor.is_contiguous, Tensor.stride), layouts.describe),
    **dict.fromkeys(tensors.BOOKKEEPING, layouts.refuse_bookkeeping),
    Tensor.contiguous: layouts.contiguous,
    **dict.fromkeys((Tensor.squeeze, torch.squeeze, torch.squeeze_copy), layouts.squeeze),
    **dict.fromkeys(_RESHAPERS, layouts.reshape),
    Tensor.view: layouts.view,
    Tensor.view_as: layouts.view,
    **dict.fromkeys(_STRIDERS, layouts.as_strided),
    **factors.SPECIAL,
    **optimisers.SPECIAL,
    Tensor.add_: _add_in_place,
    Tensor.__float__: counters.note_read,
    **ungated.SPECIAL,
    **flags_and_hooks.SPECIAL,
}
