"""Models under DistributedDataParallel or `fully_shard`, made plain for the length of a call.

Both wrappers talk to the other ranks in each forward pass. Ranks that chunk or split their examples
differently make different numbers of those, and would wait for each other for ever.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from batching.core.internals import patches, wrappers
from batching.core.values import trees


def is_sharded(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _wrappers_in(model: nn.Module) -> tuple[list[DistributedDataParallel], list[Any]]:
    if not (dist.is_available() and dist.is_initialized()):
        return [], []
    modules = list(model.modules())
    replicas = [module for module in modules if isinstance(module, DistributedDataParallel)]
    return replicas, list(filter(wrappers.is_fully_sharded, modules))


def replicas_group(model: nn.Module) -> "dist.ProcessGroup | None":
    """The ranks over which DistributedDataParallel keeps the model in step, if it does."""
    return next((wrapper.process_group for wrapper in _wrappers_in(model)[0]), None)


def has_shards(model: nn.Module) -> bool:
    return bool(_wrappers_in(model)[1])


@contextlib.contextmanager
def unwrapped(owner: str, model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Gather sharded parameters, and silence the wrappers. Gives the shards by name."""
    replicas, sharded = _wrappers_in(model)
    with contextlib.ExitStack() as stack:
        for wrapper in replicas:
            _silence(stack, wrapper)
        for module in sharded:
            # After a forward pass with no backward, some are still gathered.
            module.reshard()
        shards: dict[str, Tensor] = {}
        if sharded:
            shards = {name: x for name, x in model.named_parameters() if is_sharded(x)}
            _move_inputs(stack, sharded[0], wrappers.shard_device(sharded[0]))
        for module in sharded:
            stack.callback(module.reshard)
            module.unshard()
            stack.enter_context(patches.quiet_shards(module))
            if (dtype := wrappers.input_dtype(module)) is not None:
                _convert_inputs(stack, module, partial(_cast, dtype))
        if dist.is_available() and dist.is_initialized():
            _refuse_pieces(owner, model)
        yield shards


@contextlib.contextmanager
def replicas_silenced() -> Iterator[None]:
    """For a loss that calls the wrapper, where the model that we were given is the one inside."""
    thread = threading.get_ident()

    def before_forward(module: nn.Module, args: object) -> None:
        is_new = isinstance(module, DistributedDataParallel) and module not in met
        if is_new and threading.get_ident() == thread:
            met.add(module)
            _silence(stack, module)

    met: set[nn.Module] = set()
    with contextlib.ExitStack() as stack:
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(before_forward))
        yield


def _silence(stack: contextlib.ExitStack, wrapper: Any) -> None:
    stack.enter_context(patches.quiet_replica(wrapper))
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        _move_inputs(stack, wrapper.module, device)


def _move_inputs(stack: contextlib.ExitStack, module: nn.Module, device: torch.device) -> None:
    """A silenced wrapper no longer takes the inputs to its device."""
    if device.type != "cpu":
        _convert_inputs(stack, module, lambda tensor: tensor.to(device))


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _convert_inputs(
    stack: contextlib.ExitStack, module: nn.Module, convert: Callable[[Tensor], Tensor]
) -> None:
    def hook(module: nn.Module, args: object, kwargs: object) -> Any:
        return trees.map_tensors(convert, (args, kwargs))

    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))


def _refuse_pieces(owner: str, model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if is_sharded(parameter):
            raise ValueError(
                f"{owner}: the parameter {name} is a DTensor that no fully_shard in the model "
                f"gathers. Pass the outermost module that fully_shard was applied to, and choose "
                f"its parts with `parameters`. Tensor parallelism is not supported."
            )
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(isinstance(x, fsdp.FullyShardedDataParallel) for x in model.modules()):
        raise ValueError(
            f"{owner}: FullyShardedDataParallel flattens the model's parameters. Shard it with "
            f"torch.distributed.fsdp.fully_shard instead."
        )
