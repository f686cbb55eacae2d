"""A 0-d CPU tensor may meet tensors of any device. Mapped, it is a vector, which may not."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from batching.core.annotations import Args, Kwargs
from batching.core.internals import modes, native
from batching.rules.arguments import tensors_of


def retry_on_device(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """After a call has raised, make it with its mapped CPU scalars on the other tensors' device.

    NotImplemented if it has none, or if they were not the cause. A rule on every elementwise
    operator would do the same, but slow all calls down.
    """
    tensors = list(tensors_of((*args, *kwargs.values())))
    devices = {x.device for x in tensors if not x.is_cpu}
    if len(devices) != 1 or not any(map(_is_mapped_scalar, tensors)):
        return NotImplemented
    device = devices.pop()
    moved = {id(x): x.to(device) for x in tensors if _is_mapped_scalar(x)}
    args, kwargs = modes.substitute(lambda x: moved.get(id(x), x), (args, kwargs))
    try:
        result = func(*args, **kwargs)
    except RuntimeError:
        return NotImplemented
    # A write into the scalar reached only its copy. A plain call refuses that too.
    return NotImplemented if any(result is copy for copy in moved.values()) else result


def _is_mapped_scalar(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.ndim == 0 and native.is_mapped(tensor)
