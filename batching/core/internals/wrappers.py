"""Private facts about modules that `fully_shard` has wrapped."""

import sys
from typing import Any

import torch
from torch import nn


def is_fully_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_quiet(wrapper: Any) -> bool:
    """Whether this DistributedDataParallel only calls its module."""
    return bool(wrapper._use_python_reducer)


def input_dtype(module: Any) -> torch.dtype | None:
    """What `fully_shard` casts a module's inputs to. Older releases skip that when quiet."""
    policy = module._get_fsdp_state()._mp_policy
    return policy.param_dtype if policy.cast_forward_inputs else None


def output_dtype(module: Any) -> torch.dtype | None:
    """The same for its outputs."""
    dtype: torch.dtype | None = module._get_fsdp_state()._mp_policy.output_dtype
    return dtype


def shard_device(module: Any) -> torch.device:
    device: torch.device = module._get_fsdp_state()._device
    return device
