"""`.data` of a mapped tensor, which PyTorch refuses to get or to set."""

from collections.abc import Callable

from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import autograd, native
from batching.core.levels import Level
from batching.core.needs import Need


def _get(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    return data_of(args[0]) if native.is_wrapped(args[0]) else NotImplemented


def data_of(tensor: Tensor) -> Tensor:
    """Unlike `detach()`, it has a version counter of its own, so autograd overlooks a write.

    PyTorch's own would cut the history of the outermost wrapper only.
    """
    *wrappers, plain = native.layers(tensor)
    if "Functionalize" in autograd.transforms():
        return tensor.detach()
    with native.without_modes(), native.without_transforms():
        alias = plain.data
    for wrapper in reversed(wrappers):
        number = native.level_of(wrapper)
        if native.is_batched(wrapper):
            alias = native.attach(alias, native.batch_dim_of(wrapper), number)
        elif number > 0:
            alias = native.attach_grad(alias, number)
    return alias


def _set(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
    """Put other memory under the wrappers, which keep their own record of an example's layout."""
    target, value = args
    if not isinstance(value, Tensor) or not (native.is_mapped(target) or native.is_mapped(value)):
        return NotImplemented
    for tensor in target, value:
        if not native.is_mapped_at(tensor, level.number):
            levels.refuse_write(tensor, level)
    old, new = native.plain(target), native.plain(value)
    if Need.OWN_VIEWS not in level.run.needs:
        cause = "`.data` is set, perhaps of an argument"
        levels.retry(cause, "Use .copy_() under no_grad.", Need.OWN_VIEWS, level=level)
    if level.rows is not None or _form(target) != _form(value):
        cause = "`.data` of a mapped tensor is set in a branch, or to a tensor of another form"
        levels.refuse(cause, "Use .copy_() under no_grad.", level=level)
    with native.without_modes(), native.without_transforms():
        old.data = new
    return None


def _form(tensor: Tensor) -> object:
    layers = [x for x in native.layers(tensor) if native.is_batched(x)]
    maps = [(native.level_of(x), native.batch_dim_of(x)) for x in layers]
    with native.without_modes():
        steps = [step for size, step in zip(tensor.shape, tensor.stride()) if size > 1]
        return maps, native.plain(tensor).shape, steps, tensor.dtype, tensor.device


SPECIAL: dict[object, Callable[[Level, TorchFunction, Args, Kwargs], object]] = {
    Tensor.data.__get__: _get,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set,  # type: ignore[attr-defined]
}
