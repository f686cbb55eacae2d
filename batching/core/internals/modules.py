"""What a torch.nn.Module keeps private about its hooks and its kind."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from batching.core.internals import callers

BatchNorm = nn.modules.batchnorm._BatchNorm


def advance_power_iterations(modules: list[nn.Module]) -> None:
    """Move the vectors of each spectral norm in training mode, as one forward pass does."""
    for module in modules:
        if not module.training:
            continue
        if type(module) is ParametrizationList and _SpectralNorm in map(type, module):
            with torch.no_grad():
                module()
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                with torch.no_grad():
                    hook(module, ())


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


# Where a custom operator keeps its batching rule, which no plain call runs.
RULE_SLOT = "_vmap_fn"
# A recurrent module, or a transform of a distribution, finds out by itself when these are stale.
CACHES = {"_flat_weights", "_flat_weight_refs", "_cached_x_y"}
GLOBAL_HOOKS = [
    x for name, x in vars(nn.modules.module).items() if "_global_" in name and isinstance(x, dict)
]
_own_global_hooks: set[int] = set()


def global_hooks() -> list[object]:
    """Those that are registered for all modules, but for ours."""
    return [x for each in GLOBAL_HOOKS for key, x in each.items() if key not in _own_global_hooks]


@contextlib.contextmanager
def hooked_everywhere(before: Callable[..., Any]) -> Iterator[None]:
    with nn.modules.module.register_module_forward_pre_hook(before) as handle:
        try:
            _own_global_hooks.add(handle.id)
            yield
        finally:
            _own_global_hooks.discard(handle.id)


@contextlib.contextmanager
def hooked(module: Any, *, before: Any = None, after: Any = None) -> Iterator[None]:
    """A forward hook under a key that is the same each time. `before` gets the keywords too."""
    entries = [(module._forward_hooks, after)]
    if before is not None:
        entries = [
            (module._forward_pre_hooks, before),
            (module._forward_pre_hooks_with_kwargs, True),
        ]
    key = before or after
    try:
        for table, value in entries:
            table[key] = value
        yield
    finally:
        for table, _ in entries:
            table.pop(key, None)


def children_if_plain(module: nn.Module) -> Iterable[nn.Module | None] | None:
    """None if calling it may do more than its class's `forward`."""
    return module._modules.values() if callers.only_forwards(module) else None


def scripted_state(module: Any) -> dict[str, Any]:
    """The attributes that TorchScript keeps for one module, but for its parameters and children."""
    found = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
    others = {name for key in ("named_parameters", "named_children") for name, _ in found[key]}
    return {name: x for name, x in found["named_attributes"] if name not in others}


def set_scripted(module: Any, name: str, value: object) -> None:
    module._c.setattr(name, value)
