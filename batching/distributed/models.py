"""Models under DistributedDataParallel or `fully_shard`, made plain for the length of a call.

Both wrappers talk to the other ranks in each forward pass. Ranks that chunk or split their examples
differently make different numbers of those, and would wait for each other for ever.
"""

import contextlib
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from batching.core.internals import modules, patches, wrappers
from batching.core.values import trees


def is_sharded(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _wrappers_in(model: nn.Module) -> tuple[list[DistributedDataParallel], list[Any]]:
    if not (dist.is_available() and dist.is_initialized()):
        return [], []
    found = list(model.modules())
    replicas = [module for module in found if isinstance(module, DistributedDataParallel)]
    return replicas, list(filter(wrappers.is_fully_sharded, found))


class Replicas:
    """Finds the ranks over which DistributedDataParallel keeps a model in step."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.around: list[weakref.ref[DistributedDataParallel]] = []
        self.kinds: dict[type, int] = {}

    def group(self) -> "dist.ProcessGroup | None":
        if not (dist.is_available() and dist.is_initialized()):
            return None
        found = _wrappers_in(self.model)[0] or self._wrappers_around()
        return found[0].process_group if found else None

    def _wrappers_around(self) -> list[DistributedDataParallel]:
        """A module does not know of its wrapper, so the collector is asked. That takes a while."""
        kinds = [DistributedDataParallel]
        for kind in kinds:
            kinds += kind.__subclasses__()
        # Each instance refers to its class, so these counts show that one has come or gone.
        counts: dict[type, int] = {kind: sys.getrefcount(kind) for kind in kinds}
        if counts.keys() != self.kinds.keys() or any(counts[x] != self.kinds[x] for x in kinds):
            self.around = self._search(kinds)
            if self.around:
                # A wrapper that only some ranks have yet to collect would put them out of step.
                gc.collect()
            self.kinds = counts
        return [wrapper for each in self.around if (wrapper := each()) is not None]

    def _search(self, kinds: Sequence[type]) -> list[weakref.ref[DistributedDataParallel]]:
        own = {id(x) for x in self.model.parameters() if x.requires_grad}
        return [
            weakref.ref(found)
            for found in gc.get_referrers(*kinds)
            if type(found) in kinds
            and "reducer" in vars(found)
            and not own.isdisjoint(map(id, found.parameters()))
        ]


def has_shards(model: nn.Module) -> bool:
    return bool(_wrappers_in(model)[1])


def unwrap(stack: contextlib.ExitStack, owner: str, model: nn.Module) -> dict[str, Tensor]:
    """Gather sharded parameters and silence the wrappers, until the stack closes.

    Returns the shards by name.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return {}
    replicas, sharded = _wrappers_in(model)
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
            stack.enter_context(modules.hooked(module, before=_input_mover(dtype)))
        if (dtype := wrappers.output_dtype(module)) is not None:
            stack.enter_context(modules.hooked(module, after=_output_caster(dtype)))
    _refuse_pieces(owner, model)
    stack.enter_context(_replicas_silenced())
    return shards


@contextlib.contextmanager
def _replicas_silenced() -> Iterator[None]:
    """For a loss that calls the wrapper, where the model that we were given is the one inside."""
    thread = threading.get_ident()

    def before_forward(module: nn.Module, args: object) -> None:
        # Each time, since the end of a run undoes it.
        is_wrapper = isinstance(module, DistributedDataParallel)
        if is_wrapper and threading.get_ident() == thread and not wrappers.is_quiet(module):
            _silence(stack, module)

    with contextlib.ExitStack() as stack:
        stack.enter_context(modules.hooked_everywhere(before_forward))
        yield


def _silence(stack: contextlib.ExitStack, wrapper: Any) -> None:
    stack.enter_context(patches.quiet_replica(wrapper))
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        _move_inputs(stack, wrapper.module, device)


def _move_inputs(stack: contextlib.ExitStack, module: nn.Module, device: torch.device) -> None:
    """A silenced wrapper no longer takes the inputs to its device."""
    if device.type != "cpu":
        stack.enter_context(modules.hooked(module, before=_input_mover(device)))


def _moved(to: torch.dtype | torch.device, values: object) -> Any:
    is_device = isinstance(to, torch.device)
    return trees.map_tensors(
        lambda x: x.to(to) if is_device or x.is_floating_point() else x, values
    )


# A recorded graph needs to find the same hooks at each call.
@functools.cache
def _input_mover(to: torch.dtype | torch.device) -> Callable[..., Any]:
    return lambda module, args, kwargs: _moved(to, (args, kwargs))


@functools.cache
def _output_caster(dtype: torch.dtype) -> Callable[..., Any]:
    return lambda module, args, output: _moved(dtype, output)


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
