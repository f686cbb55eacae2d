"""Puts our gates on the operators: on first use, and again when new operators may have appeared."""

import importlib
import pkgutil
import sys
import threading
from typing import Any

import torch

from batching.core import dispatcher, native
from batching.core.dispatcher import BATCHED, BATCHED_DEFAULT, FRONT, MODE

_lock = threading.RLock()
_gates: dict[tuple[str, str], Any] = {}
_seen: set[str] = set()
_defined = torch.library._defs
_described = torch._library.simple_registry.singleton._data
_libraries = torch.ops.loaded_libraries
_modules = sys.modules
_stamp = -1


def load() -> None:
    """Make sure that every operator has its gate. Cheap when nothing has changed."""
    # PyTorch announces no new operator, but each way to define one grows one of these.
    if _stamp != len(_defined) + 3 * len(_described) + len(_libraries) + len(_modules):
        _refresh()


def _refresh() -> None:
    global _stamp
    if not dispatcher.is_prepared():
        _import_rules()
    with _lock, dispatcher.quietly():
        if not dispatcher.is_prepared():
            _first_load()
        stamp = len(_defined) + 3 * len(_described) + len(_libraries) + len(_modules)
        for name in set(dispatcher.operator_names()) - _seen:
            if _needs_gate(name):
                _install(name)
            _seen.add(name)
        _stamp = stamp


def _import_rules() -> None:
    from batching.rules import operators

    # In one order, since handlers are tried in the order of their registration.
    with _lock:
        for module in sorted(info.name for info in pkgutil.iter_modules(operators.__path__)):
            importlib.import_module(f"{operators.__name__}.{module}")


def _first_load() -> None:
    from batching.rules import markers, registry

    # torch.vmap adds these kernels on its first call, and they must not land on top of ours.
    native.load_decompositions()
    markers.define()
    for name in list(registry.handlers):
        _install(name)
    # A loop switches MODE on without a level, which the native kernels there do not expect.
    for name in dispatcher.names_with_kernel(MODE):
        _install_at(name, MODE)
    registry.listeners[:] = [_install_late]
    dispatcher.prepare()


def _install_late(name: str) -> None:
    with _lock, dispatcher.quietly():
        _install(name)


def _is_native(name: str, key: str) -> bool:
    keys = (BATCHED, BATCHED_DEFAULT) if key in (BATCHED, BATCHED_DEFAULT) else (key,)
    return any(dispatcher.has_kernel(name, each) for each in keys)


def _needs_gate(name: str) -> bool:
    """Operators with no native kernel need the generic rules, and writes need their check."""
    if name.startswith(("batching::", "profiler::")):
        return False
    try:
        schema = dispatcher.schema_of(name)
    except RuntimeError:  # it has kernels, but no definition yet
        return False
    if "Tensor" not in str(schema).partition("->")[0]:
        return False
    return not _is_native(name, BATCHED) or (schema.is_mutable and name.startswith("aten::"))


def _install(name: str) -> None:
    from batching.rules import registry

    chain = registry.handlers.get(name, ())
    if any(handler.kind == "kernel" for handler in chain):
        return _install_at(name, MODE)
    if chain:
        for key in (FRONT, MODE):
            if _is_native(name, key):
                _install_at(name, key)
    if (name, BATCHED_DEFAULT) in _gates and not any(handler.from_user for handler in chain):
        return _install_at(name, BATCHED_DEFAULT)
    # A custom operator's gate yields to a rule that its author registers with PyTorch later.
    taken = _is_native(name, BATCHED) or any(handler.from_user for handler in chain)
    _install_at(name, BATCHED if taken else BATCHED_DEFAULT)


def _install_at(name: str, key: str) -> None:
    from batching.rules.driver import Gate

    # The gate is kept before it is installed, so that a retry never takes it for the native kernel.
    if (name, key) not in _gates:
        _gates[name, key] = Gate(name, key, _is_native(name, key)), False
    gate, installed = _gates[name, key]
    if not installed:
        dispatcher.install(name, key, gate)
        _gates[name, key] = gate, True
