"""What a PyTorch call does with the memory of its arguments."""

import enum
import types
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import Args, TorchFunction
from batching.core.internals import dispatcher
from batching.rules.arguments import tensors_of


class Effect(enum.Enum):
    # Gives a new tensor, and does nothing else.
    PURE = enum.auto()
    # Any call that is not known. It may yet give a view.
    COMPUTES = enum.auto()
    # Tells of a tensor, or gives a view of it, without reading its elements.
    VIEWS = enum.auto()
    SUBSCRIPTS = enum.auto()
    WRITES = enum.auto()
    # Changes the shape of a tensor, or its part in autograd.
    ALTERS = enum.auto()
    DIFFERENTIATES = enum.auto()
    # Writes the statistics that are among its arguments.
    NORMALISES = enum.auto()
    # Hands the memory to code that may write it unseen.
    LENDS = enum.auto()


_PURE = (
    "add sub rsub mul div true_divide pow neg abs square sqrt rsqrt reciprocal exp expm1 log log1p "
    "log2 sin cos tan sinh cosh tanh atan atan2 sigmoid relu sign floor ceil round remainder clamp "
    "clip clamp_min clamp_max minimum maximum eq ne lt le gt ge isnan isinf isfinite logical_and "
    "logical_or logical_not sum mean prod amax amin argmax argmin any all norm logsumexp softmax "
    "log_softmax cumsum matmul dot mv mm outer linear stack cat clone flip roll __rsub__ __rdiv__ "
    "max min nextafter addcmul addcdiv lerp "
    "__rpow__ __and__ __or__ __invert__ __eq__ linalg_norm linalg_vector_norm linalg_solve"
)
_NAMES = {
    Effect.PURE: _PURE,
    Effect.VIEWS: (
        "__deepcopy__ "  # it copies all the rows, so that two views of one tensor stay so
        "__get__ __len__ __hash__ __iter__ size dim ndimension numel nelement stride element_size "
        "contiguous is_contiguous is_floating_point is_complex get_device detach requires_grad_ "
        "t transpose "
        "swapaxes swapdims permute movedim moveaxis adjoint view reshape flatten unflatten ravel "
        "squeeze unsqueeze expand broadcast_to narrow select diagonal unfold unbind chunk split "
        "split_with_sizes tensor_split view_as reshape_as expand_as view_as_real view_as_complex"
    ),
    Effect.SUBSCRIPTS: "__getitem__",
    Effect.WRITES: (
        "__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ "
        "__ipow__ __iand__ __ior__ __ixor__ __ilshift__ __irshift__"
    ),
    Effect.ALTERS: (
        "__set__ t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ resize_ resize_as_ set_ "
        "as_strided_ detach_ register_hook retain_grad"
    ),
    Effect.NORMALISES: "batch_norm instance_norm fused_moving_avg_obs_fake_quant",
    Effect.LENDS: "numpy __array__ __dlpack__",
}
_BY_NAME = {name: effect for effect, names in _NAMES.items() for name in names.split()}
_known: dict[object, Effect] = {
    torch.autograd.grad: Effect.DIFFERENTIATES,
    Tensor.requires_grad.__set__: Effect.VIEWS,  # type: ignore[attr-defined]
}
# Whether these copy, fail or say yes depends on the gaps between the elements of their operand.
MINDS_LAYOUT = {torch.reshape, torch.flatten, torch.ravel, torch.as_strided} | {
    getattr(Tensor, name)
    for name in [
        "reshape",
        "reshape_as",
        "flatten",
        "ravel",
        "view",
        "view_as",
        "contiguous",
        "is_contiguous",
        "stride",
        "as_strided",
    ]
}
_RENORMALISING = torch.nn.functional.embedding, torch.nn.functional.embedding_bag
_MAY_WRITE = Effect.WRITES, Effect.ALTERS, Effect.NORMALISES, Effect.LENDS
# The functions that are known to write into no argument, but by way of a keyword.
READERS: set[object] = set()
SETS_FLAG = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]


def effect_of(func: TorchFunction) -> Effect:
    if (effect := _known.get(func)) is not None:
        return effect
    if not is_from_torch(func):
        return Effect.COMPUTES
    name = getattr(func, "__name__", "").partition(".")[0]
    in_place = name.endswith("_") and not name.endswith("__")
    if isinstance(func, dispatcher.Op):
        in_place = dispatcher.is_mutable(func)
    _known[func] = effect = _BY_NAME.get(name, Effect.WRITES if in_place else Effect.COMPUTES)
    if effect not in _MAY_WRITE and func not in SETS_FLAG:
        READERS.add(func)
    return effect


def pure_functions() -> set[object]:
    """Those that give a new tensor, and do nothing else."""
    spaces = Tensor, torch, torch.nn.functional
    found = {getattr(x, name, None) for x in spaces for name in _PURE.split()}
    found |= {torch.linalg.norm, torch.linalg.vector_norm, torch.linalg.solve}
    return {x for x in found if type(x) is not types.FunctionType and callable(x)} | {Tensor.norm}


def is_from_torch(func: TorchFunction) -> bool:
    """Methods that are written in C have no module."""
    module = getattr(func, "__module__", None)
    return module is None or module.partition(".")[0] == "torch"


def written(
    func: TorchFunction, effect: Effect, args: Args, kwargs: dict[str, Any]
) -> list[Tensor]:
    if kwargs.get("out") is not None:
        return list(tensors_of([kwargs["out"]]))
    if effect is Effect.WRITES and isinstance(func, dispatcher.Op):
        declared = dispatcher.schema(func).arguments
        given = {**{slot.name: x for slot, x in zip(declared, args)}, **kwargs}
        slots = (slot for slot in declared if slot.alias_info and slot.alias_info.is_write)
        return list(tensors_of(given.get(slot.name) for slot in slots))
    if effect in (Effect.WRITES, Effect.ALTERS) or kwargs.get("inplace"):
        return list(tensors_of(args[:1] or list(kwargs.values())[:1]))
    if func in _RENORMALISING and kwargs.get("max_norm") is not None:
        return [args[1]]
    if effect is Effect.NORMALISES:
        return list(tensors_of((*args[1:], *kwargs.values())))
    return []


def picks_of(key: object) -> list[Tensor] | None:
    """The 0-d tensors in a subscript that gives a view. None if it gives a copy."""
    picks = []
    for entry in key if isinstance(key, tuple) else (key,):
        if isinstance(entry, Tensor):
            if entry.ndim or entry.dtype in (torch.bool, torch.uint8):
                return None
            picks.append(entry)
        elif not (entry is None or entry is ... or type(entry) in (int, slice)):
            return None
    return picks


def is_constant_key(key: object) -> bool:
    """Whether a subscript has only Python's own ints and slices."""
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is slice:
            if not {type(entry.start), type(entry.stop), type(entry.step)} <= {int, type(None)}:
                return False
        elif not (type(entry) is int or entry is None or entry is ...):
            return False
    return True
