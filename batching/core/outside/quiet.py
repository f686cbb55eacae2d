"""A quick test of whether a call can change nothing but tensors, and so needs no snapshot.

It knows only small functions and modules, for which a snapshot would cost more than the work.
"""

import builtins
import gc
import math
from itertools import islice
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn

from batching.core.internals import modules
from batching.core.objects import ATOMS, TENSORS
from batching.core.outside.code import mentions

_BUILT_IN = "abs all any bool float int len max min pow range round sum tuple list zip enumerate"
_QUIET = set(map(id, (torch, nn.functional, torch.linalg, math)))
_QUIET.update(id(getattr(builtins, name)) for name in _BUILT_IN.split())
_LAYERS = {
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm, nn.Flatten, nn.Identity, nn.Sequential),
    *(nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softmax, nn.ModuleList),
}
_BOOKKEEPING = list(vars(nn.Module()))
# Code that names one of these may change a module.
_METHODS = frozenset(dir(nn.Sequential())) - frozenset(dir(torch.Tensor)) - {"forward", "training"}
_METHODS |= {"to", "cpu", "cuda", "half", "float", "double", "bfloat16", "type", "__dict__"}
_NOT_CALLED = {"__init__", "__dict__", "__weakref__", "__annotations__", "__static_attributes__"}
_MOST = 48


def is_quiet(function: Any) -> bool:
    pending, has_module, names_method = [function], False, False
    for value in pending:
        if (kind := type(value)) in ATOMS or id(value) in _QUIET:
            continue
        if kind is FunctionType:
            named = mentions(value.__code__)
            if named.stores or named.imports or value.__kwdefaults__ or value.__dict__:
                return False
            names_method = names_method or not _METHODS.isdisjoint(named.attributes)
            for name in named.globals:
                pending.append(value.__globals__.get(name, getattr(builtins, name, None)))
            if value.__closure__ or value.__defaults__:
                pending += *gc.get_referents(*value.__closure__ or ()), value.__defaults__
        elif kind in TENSORS:
            if value.__dict__:
                return False
        elif kind is tuple:
            pending += value
        elif kind in _LAYERS or kind.__bases__ == (nn.Module,):
            if not _add_module(value, pending):
                return False
            has_module = True
        elif not _is_operator(value):
            return False
        if len(pending) > _MOST:
            return False
    return not (has_module and names_method)


def _add_module(module: nn.Module, pending: list[Any]) -> bool:
    own, kind = vars(module), type(module)
    children = modules.children_if_plain(module)
    if children is None or next(iter(own)) != _BOOKKEEPING[0]:
        return False
    pending += children
    pending += [x for x in islice(own.values(), len(_BOOKKEEPING), None) if type(x) not in ATOMS]
    if kind not in _LAYERS:
        pending += [x for name, x in vars(kind).items() if name not in _NOT_CALLED]
    return True


def _is_operator(value: Any) -> bool:
    return type(value) is BuiltinFunctionType and getattr(torch, value.__name__, None) is value
