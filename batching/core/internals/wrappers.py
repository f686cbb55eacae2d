"""Keeping DistributedDataParallel and `fully_shard` from communicating in a forward pass."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def is_fully_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


@contextlib.contextmanager
def quiet_replica(wrapper: DistributedDataParallel) -> Iterator[None]:
    """With this flag, the wrapper only calls its module."""
    with _replaced(wrapper, "_use_python_reducer", True):
        yield


@contextlib.contextmanager
def quiet_shards(module: Any) -> Iterator[None]:
    """In this state, meant for recomputation, the hooks of `fully_shard` do not communicate."""
    state = module._get_fsdp_state()
    with _replaced(state, "_training_state", type(state._training_state).PRE_BACKWARD):
        yield


def input_dtype(module: Any) -> torch.dtype | None:
    """What `fully_shard` casts a module's inputs to. Older releases skip that when quiet."""
    policy = module._get_fsdp_state()._mp_policy
    return policy.param_dtype if policy.cast_forward_inputs else None


def shard_device(module: Any) -> torch.device:
    device: torch.device = module._get_fsdp_state()._device
    return device


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)
