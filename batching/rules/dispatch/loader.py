"""Puts our gates on the operators: on first use, and again when new operators may have appeared.

A gate slows `torch.vmap` too. So one that sees only such calls steps aside, until our next level.
"""

import importlib
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from batching.core import levels
from batching.core.internals import dispatcher, native, patches
from batching.core.internals.dispatcher import BATCHED, BATCHED_DEFAULT, FRONT, MODE
from batching.rules import operators, registry
from batching.rules.dispatch import markers
from batching.rules.dispatch.driver import Gate

_lock = threading.RLock()
_gates: dict[tuple[str, str], Gate] = {}
# How to remove each gate that is in place.
_installed: dict[tuple[str, str], Callable[[], None]] = {}
_aside: set[tuple[str, str]] = set()
# A kernel that has been removed may still be running.
_removed: dict[tuple[str, str], list[dispatcher.Kernel]] = {}
_users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
# Operators that need no second look.
_settled: set[str] = set()
# For each custom operator with a user's rule: how to remove its gate, and its registrations.
_on_top: dict[str, tuple[Callable[[], None] | None, str]] = {}
_defined, _implemented, _described, _libraries = dispatcher.DEFINITIONS
_modules = sys.modules
_stamp: tuple[int, ...] = ()


class _Seen(threading.local):
    stamp: tuple[int, ...] = ()


_seen = _Seen()


def load() -> None:
    """Make sure that every operator has its gate. Cheap when nothing has changed."""
    stamp = len(_defined), len(_implemented), len(_described), len(_libraries), len(_modules)
    if stamp != _seen.stamp:
        with _lock, dispatcher.quietly():
            _users.add(threading.current_thread())
            while _aside:
                _install_at(*(slot := next(iter(_aside))))
                _aside.remove(slot)
            if stamp != _stamp:
                _refresh(stamp)
            _seen.stamp = stamp


def step_aside(name: str, key: str) -> None:
    """From a gate, outside our levels. It stays if another thread could open one meanwhile."""
    slot, here = (name, key), threading.current_thread()
    with _lock:
        if slot in _installed and not any(x is not here and x.is_alive() for x in _users):
            _seen.stamp = ()
            _aside.add(slot)
            _removed.setdefault(slot, []).append(dispatcher.kernel_of(name, key))
            _installed.pop(slot)()


def is_generic(name: str) -> bool:
    """Whether the operator is left to the generic rules when no handler takes it."""
    return (name, BATCHED_DEFAULT) in _gates


def _refresh(stamp: tuple[int, ...]) -> None:
    global _stamp
    if not dispatcher.is_prepared():
        _first_load()
    for name in set(dispatcher.operator_names()) - _settled:
        if _needs_gate(name):
            _install(name)
        # A custom operator may be defined anew, without the rule that it has now.
        if name.startswith(("aten::", "batching::", "profiler::")) or is_generic(name):
            _settled.add(name)
    for name in list(_on_top):
        _keep_on_top(name)
    _stamp = stamp


def _first_load() -> None:
    for module in operators.FAMILIES:
        importlib.import_module(f"{operators.__name__}.{module}")
    # torch.vmap adds these kernels on its first call, and they must not land on top of ours.
    native.load_decompositions()
    markers.define()
    patches.hide_modes_from_layers()
    patches.let_vmap_mode_through()
    for name in [*registry.handlers, *registry.autocast_gates]:
        _install(name)
    # A loop switches MODE on without a level, which the native kernels there do not expect.
    for name in dispatcher.names_with_kernel(MODE):
        _install_at(name, MODE)
    levels.before_first[:] = [load]
    registry.listeners[:] = [_install_late]
    dispatcher.prepare()


def _install_late(name: str) -> None:
    with _lock, dispatcher.quietly():
        _install(name)


def _is_native(name: str, key: str) -> bool:
    if key not in (BATCHED, BATCHED_DEFAULT):
        return dispatcher.has_kernel(name, key)
    if dispatcher.has_kernel(name, BATCHED):
        return True
    return dispatcher.has_kernel(name, BATCHED_DEFAULT) and not is_generic(name)


def _schema(name: str) -> Any:
    try:
        return dispatcher.schema_of(name)
    except RuntimeError:  # it has kernels, but no definition
        return None


def _needs_gate(name: str) -> bool:
    """Operators with no native kernel need the generic rules, and writes need their check."""
    if name.startswith(("batching::", "profiler::")):
        return False
    schema = _schema(name)
    if schema is None or "Tensor" not in str(schema).partition("->")[0]:
        return False
    return not _is_native(name, BATCHED) or (schema.is_mutable and name.startswith("aten::"))


def _install(name: str) -> None:
    chain = registry.handlers.get(name, ())
    if any(handler.front for handler in chain):
        _install_at(name, FRONT)
    if any(handler.kind == "kernel" for handler in chain):
        return _install_at(name, MODE)
    if chain or name in registry.autocast_gates:
        for key in (FRONT, MODE):
            if _is_native(name, key):
                _install_at(name, key)
    if not name.startswith("aten::") and any(handler.from_user for handler in chain):
        return _keep_on_top(name)
    # A gate at BATCHED_DEFAULT yields to a rule that is registered with PyTorch later.
    _install_at(name, BATCHED if _is_native(name, BATCHED) else BATCHED_DEFAULT)


def _install_at(name: str, key: str) -> None:
    # The gate is kept before it is installed, so that a retry never takes it for the native kernel.
    if (name, key) not in _gates:
        _gates[name, key] = Gate(name, key, _is_native(name, key), step_aside)
    elif (name, key) in _aside and (name, key) not in _installed:
        _gates[name, key].come_back()
    if (name, key) not in _installed:
        _installed[name, key] = patches.install_kernel(name, key, _gates[name, key])


def _keep_on_top(name: str) -> None:
    """A custom operator may have been defined anew, or given a rule by PyTorch, since last time."""
    remove, registrations = _on_top.get(name, (None, None))
    if registrations == dispatcher.registrations(name):
        return
    if remove is not None:
        remove()
    remove = None
    if _schema(name) is not None and _is_native(name, BATCHED):
        remove = patches.install_kernel(name, BATCHED, Gate(name, BATCHED, True, step_aside))
    elif _schema(name) is not None:
        _install_at(name, BATCHED_DEFAULT)
    _on_top[name] = remove, dispatcher.registrations(name)
