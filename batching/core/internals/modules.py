"""What a torch.nn.Module keeps private about its hooks and its kind."""

from torch import nn

BatchNorm = nn.modules.batchnorm._BatchNorm


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def is_compiled(module: nn.Module) -> bool:
    """By `module.compile()` or by `torch.compile(module)`."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def contents(model: nn.Module) -> tuple[list[nn.Module], dict[str, nn.Parameter]]:
    """`model.modules()` and `model.named_parameters()`, which would take five times as long."""
    if type(model).named_parameters is not nn.Module.named_parameters:
        return list(model.modules()), dict(model.named_parameters())
    found: dict[int, nn.Module] = {}
    parameters: dict[int, tuple[str, nn.Parameter]] = {}
    pending = [(model, "")]
    while pending:
        module, prefix = pending.pop()
        if id(module) in found:
            continue
        found[id(module)] = module
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in parameters:
                parameters[id(parameter)] = prefix + name, parameter
        for name, child in reversed(module._modules.items()):
            if child is not None:
                pending.append((child, f"{prefix}{name}."))
    return list(found.values()), dict(parameters.values())


# A recurrent module finds out by itself when these are out of date.
CACHES = {"_flat_weights", "_flat_weight_refs"}
