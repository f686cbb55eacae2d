"""Numbers as arguments of PyTorch calls, where each has to act as a Python number would.

A Python number takes the dtype of the tensor that it meets, and so a Number becomes a mapped tensor
of that dtype. A call that is not listed here gets a real value.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from batching.core.annotations import Args, TorchFunction
from batching.core.internals import autograd, native
from batching.kernels import clamps
from batching.python.values import Number, kind_of
from batching.rejoin.context import Context
from batching.rejoin.numbers.storage import stacked, substitute, value_of, values_of
from batching.rules.arguments import tensors_of
from batching.rules.operators import factors, optimisers
from batching.watch import effects

Call = tuple[Any, Any, dict[str, Any]]

_HALVES = (torch.float16, torch.bfloat16)


def _spellings(names: str) -> set[str]:
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__", "i{}")
    return {form.format(name) for name in names.split() for form in forms}


_ARITHMETIC = _spellings(
    "add sub subtract rsub mul multiply div divide true_divide truediv floor_divide floordiv "
    "remainder mod fmod pow and or xor bitwise_and bitwise_or bitwise_xor lshift rshift"
)
_POWERS = _spellings("pow")
_DIVISIONS = _spellings("div divide true_divide truediv")
# In half precision, these keep the number in float32.
_SCALING = _DIVISIONS | _spellings("mul multiply floor_divide floordiv")
_COMPARISONS = _spellings("eq ne lt le gt ge greater less greater_equal less_equal not_equal")
_PROMOTING = _ARITHMETIC | _COMPARISONS | _spellings("where lerp")
# The position of an operand that may also come by keyword.
_LAST_OPERANDS = {"lerp": (2, "weight"), "pow": (1, "exponent")}
_LAST_OPERANDS |= dict.fromkeys(("add", "sub", "mul", "div"), (1, "other"))
_CLAMPS = _spellings("clamp clip clamp_min clamp_max")
# The value takes the dtype of the first argument.
_FILLS = {"fill_": 1, "masked_fill": 2, "masked_fill_": 2, "__setitem__": 2}
# The value's position. The calls work out the dtype from a tensor's as they would from a number's.
_MAKERS = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}
_FULL = {"full": 1, "full_like": 1, "new_full": 2}


def as_tensor(context: Context, number: Number, dtype: torch.dtype, device: Any = None) -> Any:
    """The number as a mapped 0-d tensor, or its value where that dtype may not hold it."""
    with native.without_modes():
        with native.without_transforms():
            data = values_of(context, number)
            if dtype is torch.float16 and not data.to(dtype).isfinite().all():
                data = None  # type: ignore[assignment]
            elif not (
                dtype.is_floating_point or dtype.is_complex or dtype in (data.dtype, torch.bool)
            ):
                limit = torch.iinfo(dtype).max
                low, high = data.aminmax()
                if not (low >= torch.iinfo(dtype).min and high <= limit):
                    data = None  # type: ignore[assignment]
            data = data if data is None else data.to(device, dtype)
        if data is not None:
            return native.attach(data, 0, context.number)
    return value_of(context, number)


def natural(context: Context, number: Number) -> Tensor:
    """What `torch.tensor` makes of such a number."""
    dtype = torch.get_default_dtype() if number.kind is float else number.data.tensor.dtype
    with native.without_modes(), native.without_transforms():
        return native.attach(values_of(context, number).to(dtype, copy=True), 0, context.number)


def _concrete(context: Context, value: object) -> Any:
    return substitute(functools.partial(value_of, context), value)


def lowered(context: Context, func: TorchFunction, args: Args, kwargs: dict[str, Any]) -> Call:
    """A call that does the same, and has no Number among its arguments."""
    name = getattr(func, "__name__", "")
    if getattr(operator, name, None) is func:
        name = f"__{name}__" if name.endswith("item") else name
    elif not effects.is_from_torch(func):
        name = ""
    if name in ("__getitem__", "__setitem__"):
        args = (args[0], _key(context, args[1]), *args[2:])
    if kwargs and (last := _LAST_OPERANDS.get(name.removeprefix("_foreach_").rstrip("_"))):
        place, keyword = last
        if len(args) == place and keyword in kwargs:
            kwargs = dict(kwargs)
            args = (*args, kwargs.pop(keyword))
    if func in optimisers.SPECIAL and (call := _settings(context, func, args, kwargs)) is not None:
        return call
    if func in factors.SPECIAL and args and _is_float(args[0]):
        scale = functools.partial(_as_setting, context, args[0])
        kwargs = {key: scale(x) if key in factors.KEYWORDS else x for key, x in kwargs.items()}
    if name in _PROMOTING and all(type(x) is not Number for x in kwargs.values()):
        return _promoted(context, func, name, args, kwargs)
    first = args[0] if args else None
    if name in _CLAMPS and isinstance(first, Tensor) and first.is_floating_point():
        if autograd.CLAMP_SHARES_TIES and (native.needs_grad(first) or autograd.in_forward_mode()):
            if (bounds := clamps.bounds_of(name, args, kwargs)) is None:
                return func, _concrete(context, tuple(args)), _concrete(context, kwargs)
            held = substitute(lambda x: as_tensor(context, x, first.dtype, first.device), bounds)
            return clamps.at_numbers, (first, *held), {}

        # They take two numbers or two tensors.
        def limit(x: object) -> Any:
            if type(x) is Number:
                return as_tensor(context, x, first.dtype, first.device)
            return first.new_full((), x) if isinstance(x, (int, float)) else x

        return func, tuple(map(limit, args)), {key: limit(x) for key, x in kwargs.items()}
    if name in _FILLS and len(args) > _FILLS[name] and isinstance(first, Tensor):
        *before, value = args[: _FILLS[name] + 1]
        if type(value) is Number:
            args = (
                *before,
                as_tensor(context, value, first.dtype, first.device),
                *args[len(before) + 1 :],
            )
    slot = _MAKERS.get(name, _FULL.get(name))
    if slot is not None and len(args) > slot and not kwargs.get("requires_grad"):
        return _made(context, func, name, slot, args, kwargs)
    return func, _concrete(context, tuple(args)), _concrete(context, kwargs)


def _is_float(value: object) -> bool:
    with native.without_modes():
        return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _as_setting(context: Context, like: Tensor, value: Any) -> Any:
    """A factor such as `alpha=`, in the dtype that PyTorch computes in."""
    if type(value) is not Number or value.kind is bool:
        return value
    with native.without_modes():
        dtype, device = torch.promote_types(like.dtype, torch.float32).to_real(), like.device
    return as_tensor(context, value, dtype, device)


def _settings(
    context: Context, func: TorchFunction, args: Args, kwargs: dict[str, Any]
) -> Call | None:
    """For an operator on lists of tensors, which have to be of one wide dtype."""
    targets = args[0] if args and isinstance(args[0], (list, tuple)) else []
    if not (targets and all(map(_is_float, targets))):
        return None
    with native.without_modes():
        if len({(x.dtype, x.device) for x in targets}) > 1 or targets[0].dtype in _HALVES:
            return None
    convert: Callable[[Number], Any] = functools.partial(_as_setting, context, targets[0])
    if func in optimisers.FUSED and targets[0].is_cpu:  # `1 - beta ** step` needs all the digits
        convert = functools.partial(as_tensor, context, dtype=torch.float64)
    args, kwargs = substitute(convert, (tuple(args), kwargs))
    # PyTorch would reject a tensor in the place of a number before it asks the modes.
    call = functools.partial(handle_torch_function, func, ())
    return call, _concrete(context, args), _concrete(context, kwargs)


def _key(context: Context, key: object) -> Any:
    def entry(x: object) -> Any:
        return natural(context, x) if type(x) is Number and x.kind is int else _concrete(context, x)

    return tuple(map(entry, key)) if type(key) is tuple else entry(key)


def _promoted(
    context: Context, func: TorchFunction, name: str, args: Args, kwargs: dict[str, Any]
) -> Call:
    skipped = name == "where" and func is not Tensor.where
    places = [0, 2] if func is Tensor.where else range(skipped, len(args))
    samples = [x.kind(1) if type(x) is Number else x for x in (args[n] for n in places)]
    like = next(tensors_of(args), None)
    if like is None or len(samples) < 2:
        return func, _concrete(context, tuple(args)), kwargs
    with native.without_modes():
        dtype, device = torch.result_type(samples[0], samples[-1]), like.device
    is_exact = not (dtype.is_floating_point or dtype.is_complex)
    # A negative exponent is an error for a number only, and its higher derivatives differ at zero.
    if name in _POWERS and (is_exact or (kind_of(args[-1]) is int and native.needs_grad(like))):
        return func, _concrete(context, tuple(args)), kwargs
    if is_exact and name in _DIVISIONS and not kwargs.get("rounding_mode"):
        dtype = torch.get_default_dtype()
    is_scaled = name in _SCALING and not (
        "floor" in name and (type(args[0]) is Number or "rfloor" in name)
    )
    wide = torch.float32 if dtype in _HALVES and is_scaled else dtype
    args = tuple([as_tensor(context, x, wide, device) if type(x) is Number else x for x in args])
    if (
        wide is dtype
        or name.lstrip("_").startswith("i")
        or (not name.endswith("__") and name.endswith("_"))
    ):
        return func, args, kwargs

    def widened(*values: Any, **options: Any) -> Tensor:
        result: Tensor = func(
            *(x.float() if isinstance(x, Tensor) else x for x in values), **options
        )
        return result.to(dtype)

    return widened, args, kwargs


def _row(context: Context, entries: object) -> Tensor | None:
    """`torch.tensor(entries)` in one step, for a list of numbers of one kind and one level."""
    if type(entries) is not list or len(kinds := set(map(kind_of, entries))) != 1 or None in kinds:
        return None
    with native.without_modes(), native.without_transforms():
        data = stacked(context, entries)
        data = data.to(torch.get_default_dtype()) if data.is_floating_point() else data
        return native.attach(data, 0, context.number)


def _has_doubles(data: Any) -> bool:
    """Whether a tensor or NumPy scalar among the entries widens the Python numbers beside it."""
    if type(data) in (list, tuple):
        return any(map(_has_doubles, data))
    with native.without_modes():
        dtype = None if type(data) is Number else getattr(data, "dtype", None)
    return str(dtype).endswith(("float64", "complex128"))


def _made(
    context: Context, func: TorchFunction, name: str, slot: int, args: Args, kwargs: dict[str, Any]
) -> Call:
    data, others = args[slot], _concrete(context, tuple(args[:slot]))
    like = others[0] if others and isinstance(others[0], Tensor) else None
    dtype = kwargs.get("dtype") or (None if like is None else like.dtype)
    if type(data) is not Number and name in _FULL:
        return func, _concrete(context, tuple(args)), _concrete(context, kwargs)
    if (
        name not in _FULL
        and like is None
        and not kwargs
        and (row := _row(context, data)) is not None
    ):
        return Tensor.clone, (row,), {}
    if dtype is None and _has_doubles(data):
        dtype = torch.float64
    entries = substitute(
        lambda x: natural(context, x) if dtype is None else as_tensor(context, x, dtype), data
    )
    if type(data) is not Number or not isinstance(entries, Tensor):
        return func, (*others, entries, *args[slot + 1 :]), kwargs
    blank = data.kind(0)

    def fill(value: Tensor, *before: Any) -> Tensor:
        empty: Tensor = func(*before, blank, *args[slot + 1 :], **kwargs)
        return torch.where(empty == 0, value.to(empty.device), empty)

    return fill, (entries, *others), {}
