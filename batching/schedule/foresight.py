"""Reads a function for what a direct run would get wrong without any sign of it.

A mapped tensor denies that it requires grad, make_fx takes it for a constant, and an `except` may
catch an error that only some examples cause. A watched run deals with these.
Code that sets a seed gives its examples the same draws, which no operator shows.
"""

import dis
import functools
import itertools
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from batching.core.errors import Place, is_users
from batching.core.fallbacks import Event
from batching.core.levels import state
from batching.schedule.plan import Plan

_MOST_OBJECTS = 256
_MOST_ENTRIES = 16
_DATA = {type(None), bool, int, float, str, Tensor, nn.Parameter, types.BuiltinFunctionType}
_INSTALLED = (*(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")), "<frozen")
_ABOUT_AUTOGRAD = ("requires_grad", "grad_fn", "is_leaf")
_TRACERS = ("make_fx", "linearize")
_MATCHES = {"CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH", "CHECK_EG_MATCH"}
_SEEDERS = {"manual_seed", "manual_seed_all", "Generator"}
_RESTORERS = {"set_rng_state", "set_rng_state_all", "fork_rng"}

# Why the function needs watching, and where.
_Finding = tuple[str, Place | None]
_Space = Mapping[str, Any]


class _Reading(NamedTuple):
    names: frozenset[str]
    finding: _Finding | None


_NOTHING = _Reading(frozenset(), None)


def look(plan: Plan, arguments: Iterable[Any]) -> None:
    """Needed once, and again when a hook has been made anywhere: `plan.hooks_made` is then old."""
    plan.hooks_made = RemovableHandle.next_id
    if plan.watch and plan.options.randomness != "different":
        return
    readings = list(_search([plan.options.func, *filter(callable, arguments)]))
    plan.seeds = any(reading.names & _SEEDERS for reading in readings)
    plan.restores = any(reading.names & _RESTORERS for reading in readings)
    finding = next(filter(None, (reading.finding for reading in readings)), None)
    if finding is not None and not plan.watch:
        plan.watch, plan.is_plain = True, False
        if state.events is not None:
            (cause, place), cure = finding, "Move that out of the mapped function."
            state.events.append(Event("watched", plan.options.name, cause, cure, place, 0))


def has_backward_hooks(modules: Iterable[nn.Module]) -> bool:
    everywhere = nn.modules.module
    return bool(
        everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
        or any(module._backward_hooks or module._backward_pre_hooks for module in modules)
    )


def _search(values: list[Any]) -> Iterator[_Reading]:
    """Through these, and the functions and modules that their code can reach by name."""
    seen = set(map(id, values))
    names: set[str] = set()
    spaces: list[_Space] = []
    for value in values:
        try:
            reading, others, own = _examine(value, value is values[0])
        except Exception:  # a proxy may object to being looked at, and still be fine to call
            continue
        yield reading
        # Which object an attribute is read from is unknown, so each name is tried on all.
        fresh = reading.names - names
        names |= fresh
        others += [space.get(name) for space in spaces for name in fresh]
        others += [space.get(name) for space in own for name in names]
        spaces += own
        for other in others:
            if type(other) not in _DATA and id(other) not in seen and len(values) < _MOST_OBJECTS:
                seen.add(id(other))
                values.append(other)


def _examine(value: Any, is_mapped: bool) -> tuple[_Reading, list[Any], list[_Space]]:
    """What a value's own code shows, what else it may run, and where its attributes are."""
    if isinstance(value, types.FunctionType):
        reading = _read(value.__code__, is_mapped)
        return reading, [*map(value.__globals__.get, reading.names), *_captured(value)], []
    if isinstance(value, types.ModuleType):
        return _NOTHING, [], [vars(value)] if _is_own(value) else []
    if isinstance(value, type):
        spaces: list[_Space] = [vars(base) for base in value.__mro__ if _is_own_class(base)]
        return _NOTHING, [space.get("__call__") for space in spaces], spaces
    if isinstance(value, nn.Module):
        modules = list(value.modules())
        finding = ("a module has backward hooks", None) if has_backward_hooks(modules) else None
        kinds = set(filter(_is_own_class, set(map(type, modules))))
        others = [*kinds, *(vars(base).get("forward") for kind in kinds for base in kind.__mro__)]
        spaces = [vars(module) for module in modules if type(module) in kinds]
        return _Reading(frozenset(), finding), others, spaces
    if isinstance(value, types.MethodType):
        return _NOTHING, [value.__func__, value.__self__], []
    if isinstance(value, (staticmethod, classmethod, property)):
        return _NOTHING, [value.fget if isinstance(value, property) else value.__func__], []
    if isinstance(value, functools.partial):
        return _NOTHING, [value.func, *value.args, *value.keywords.values()], []
    if isinstance(value, (dict, list, tuple)):
        entries = value.values() if isinstance(value, dict) else value
        return _NOTHING, list(itertools.islice(entries, _MOST_ENTRIES)), []
    attributes = getattr(value, "__dict__", {})
    return _NOTHING, [type(value), *filter(callable, attributes.values())], [attributes]


def _is_own(module: types.ModuleType | None) -> bool:
    if module is None:
        return True
    file = vars(module).get("__file__")
    if file is None:
        return module.__name__ not in sys.builtin_module_names
    return is_users(file) and not file.startswith(_INSTALLED)


def _is_own_class(kind: type) -> bool:
    return _is_own(sys.modules.get(kind.__module__))


def _captured(function: types.FunctionType) -> list[Any]:
    found = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # the variable has no value yet
            continue
    return found


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType, is_mapped: bool) -> _Reading:
    """Libraries are full of all this for reasons of their own, so their helpers are not read."""
    file = code.co_filename
    if not is_users(file) or (file.startswith(_INSTALLED) and not is_mapped):
        return _NOTHING
    inner = [_read(x, is_mapped) for x in code.co_consts if isinstance(x, types.CodeType)]
    findings = (_finding(code), *(reading.finding for reading in inner))
    names = frozenset(code.co_names).union(*(reading.names for reading in inner))
    return _Reading(names, next(filter(None, findings), None))


def _finding(code: types.CodeType) -> _Finding | None:
    starts, line, previous = dict(dis.findlinestarts(code)), code.co_firstlineno, ""
    handlers: set[int] = set()
    for instruction in dis.get_instructions(code):
        name, line = instruction.opname, starts.get(instruction.offset) or line
        # As a constant, it may be for `getattr`.
        if name in ("LOAD_ATTR", "LOAD_CONST") and instruction.argval in _ABOUT_AUTOGRAD:
            return f"the code reads .{instruction.argval}", Place(code.co_filename, line)
        if name.startswith("LOAD_") and instruction.argval in _TRACERS:
            return f"the code calls {instruction.argval}", Place(code.co_filename, line)
        # A bare `except` drops the exception at once. In Python 3.10, a jump leads there.
        is_bare = previous == "PUSH_EXC_INFO" or instruction.offset in handlers
        if name == "SETUP_FINALLY":
            handlers.add(instruction.argval)
        if name in _MATCHES or (is_bare and name == "POP_TOP"):
            return "the code catches exceptions", Place(code.co_filename, line)
        previous = name
    return None
