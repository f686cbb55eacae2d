"""Reads a function for what a direct run would get wrong without any sign of it.

A mapped tensor denies that it requires grad, and an `except` may catch an error that only some
examples cause, or that only a mapped tensor causes. A watched run deals with both.
"""

import dis
import functools
import sysconfig
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from batching.core.errors import Place, is_users
from batching.core.fallbacks import Event
from batching.core.levels import state
from batching.schedule.plan import Plan

_MOST_OBJECTS = 256
_INSTALLED = (*(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")), "<frozen")
_ABOUT_AUTOGRAD = {"requires_grad", "grad_fn", "is_leaf"}
_MATCHES = {"CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH", "CHECK_EG_MATCH"}

# Why the function needs watching, and where.
_Finding = tuple[str, Place | None]


class _Reading(NamedTuple):
    names: frozenset[str]
    finding: _Finding | None


def look(plan: Plan, arguments: Iterable[Any]) -> None:
    """Needed once, and again when a hook has been made anywhere: `plan.hooks_made` is then old."""
    plan.hooks_made = RemovableHandle.next_id
    finding = None if plan.watch else _search([plan.options.func, *filter(callable, arguments)])
    if finding is not None:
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


def _search(callables: list[Any]) -> _Finding | None:
    """Through these, and the functions and modules that they name."""
    seen = set(map(id, callables))
    for value in callables:
        try:
            finding, others = _examine(value, value is callables[0])
        except Exception:  # a proxy may object to being looked at, and still be fine to call
            continue
        if finding is not None:
            return finding
        for other in others:
            if callable(other) and id(other) not in seen and len(callables) < _MOST_OBJECTS:
                seen.add(id(other))
                callables.append(other)
    return None


def _examine(value: Any, is_mapped: bool) -> tuple[_Finding | None, Iterable[Any]]:
    if isinstance(value, (type, types.BuiltinFunctionType)):
        return None, ()
    if isinstance(value, types.FunctionType):
        names, finding = _read(value.__code__, is_mapped)
        return finding, (*map(value.__globals__.get, names), *_captured(value))
    if isinstance(value, nn.Module):
        modules = list(value.modules())
        if has_backward_hooks(modules):
            return ("a module has backward hooks", None), ()
        kinds = {base for kind in set(map(type, modules)) for base in kind.__mro__}
        return None, [vars(kind).get("forward") for kind in kinds]
    if isinstance(value, types.MethodType):
        return None, (value.__func__, value.__self__, *_attributes(value.__self__))
    if isinstance(value, functools.partial):
        return None, (value.func, *value.args, *value.keywords.values())
    return None, (type(value).__call__, *_attributes(value))


def _attributes(owner: Any) -> Iterable[Any]:
    return vars(owner).values() if hasattr(owner, "__dict__") else ()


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
    """Libraries are full of both for reasons of their own, so their helpers are not read."""
    file = code.co_filename
    if not is_users(file) or (file.startswith(_INSTALLED) and not is_mapped):
        return _Reading(frozenset(), None)
    inner = [_read(x, is_mapped) for x in code.co_consts if isinstance(x, types.CodeType)]
    findings = (_finding(code), *(reading.finding for reading in inner))
    names = frozenset(code.co_names).union(*(reading.names for reading in inner))
    return _Reading(names, next(filter(None, findings), None))


def _finding(code: types.CodeType) -> _Finding | None:
    starts, line, previous = dict(dis.findlinestarts(code)), code.co_firstlineno, ""
    handlers: set[int] = set()
    for instruction in dis.get_instructions(code):
        name, line = instruction.opname, starts.get(instruction.offset) or line
        if name == "LOAD_ATTR" and instruction.argval in _ABOUT_AUTOGRAD:
            return f"the code reads .{instruction.argval}", Place(code.co_filename, line)
        # A bare `except` drops the exception at once. In Python 3.10, a jump leads there.
        is_bare = previous == "PUSH_EXC_INFO" or instruction.offset in handlers
        if name == "SETUP_FINALLY":
            handlers.add(instruction.argval)
        if name in _MATCHES or (is_bare and name == "POP_TOP"):
            return "the code catches exceptions", Place(code.co_filename, line)
        previous = name
    return None
