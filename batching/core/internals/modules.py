"""What a torch.nn.Module keeps private about its hooks and its kind."""

from torch import nn

BatchNorm = nn.modules.batchnorm._BatchNorm


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def is_compiled(module: nn.Module) -> bool:
    """By `module.compile()` or by `torch.compile(module)`."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules
