"""Finds code that asks whether a mapped tensor requires grad, which no run would reveal.

A mapped tensor always says no. Only a watched run can answer as the loop would.
"""

import functools
import types
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from batching.schedule.plan import Plan

_MOST_OBJECTS = 256


def look(plan: Plan, arguments: Iterable[Any]) -> None:
    """Needed once, and again when a hook has been made anywhere: `plan.hooks_made` is then old."""
    plan.hooks_made = RemovableHandle.next_id
    func = plan.options.func
    target = func.forward if isinstance(func, nn.Module) else getattr(func, "func", func)
    code = getattr(target, "__code__", None)
    asks = isinstance(code, types.CodeType) and "requires_grad" in _names(code)
    if asks or (plan.hooks_made and _reaches_backward_hooks([func, *arguments])):
        plan.watch, plan.is_plain = True, False


def has_backward_hooks(modules: Iterable[nn.Module]) -> bool:
    everywhere = nn.modules.module
    return bool(
        everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
        or any(module._backward_hooks or module._backward_pre_hooks for module in modules)
    )


def _reaches_backward_hooks(values: list[Any]) -> bool:
    seen = set(map(id, values))
    for value in values:
        if isinstance(value, nn.Module) and has_backward_hooks(value.modules()):
            return True
        for other in _refers_to(value) if len(values) < _MOST_OBJECTS else ():
            if callable(other) and id(other) not in seen:
                seen.add(id(other))
                values.append(other)
    return False


def _refers_to(value: Any) -> list[Any]:
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__, *getattr(value.__self__, "__dict__", {}).values()]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if not isinstance(value, types.FunctionType):
        return []
    found = [value.__globals__.get(name) for name in _names(value.__code__)]
    for cell in value.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # the variable has no value yet
            continue
    return [*found, *(value.__defaults__ or ())]


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(code.co_names).union(*inner)
