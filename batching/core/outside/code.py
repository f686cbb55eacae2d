"""What is known of a function or a class before it runs: where it is from, and what it names."""

import dis
import enum
import functools
import importlib.util
import os
import sys
import sysconfig
import types
import weakref
from typing import Any, NamedTuple

import torch

from batching.core.objects import CONTAINERS


class Origin(enum.Enum):
    USER = enum.auto()
    # Another package. Its own state is followed, but not into the further code that it calls.
    INSTALLED = enum.auto()
    # PyTorch, NumPy and the standard library, whose state is in the objects that they are given.
    TORCH = enum.auto()
    STANDARD = enum.auto()
    OURS = enum.auto()


def _folder(file: Any, up: int = 1) -> str:
    return os.sep.join(os.path.abspath(file).split(os.sep)[:-up]) + os.sep


_NUMPY = importlib.util.find_spec("numpy")
_FOLDERS = {
    _folder(__file__, 3): Origin.OURS,
    _folder(torch.__file__): Origin.TORCH,
    **({_folder(_NUMPY.origin): Origin.TORCH} if _NUMPY and _NUMPY.origin else {}),
}
_STANDARD = "<frozen ", sysconfig.get_path("stdlib") + os.sep


@functools.lru_cache(4096)
def origin_of(file: str) -> Origin:
    for folder, origin in _FOLDERS.items():
        if file.startswith(folder):
            return origin
    if f"-packages{os.sep}" in file:
        return Origin.INSTALLED
    return Origin.STANDARD if file.startswith(_STANDARD) else Origin.USER


def origin_of_module(module: object) -> Origin:
    namespace = getattr(module, "__dict__", {})
    if type(file := namespace.get("__file__")) is str and os.path.isabs(file):
        return origin_of(file)
    package = str(namespace.get("__name__")).partition(".")[0]
    if package in ("torch", "numpy"):
        return Origin.TORCH
    return Origin.STANDARD if package in sys.stdlib_module_names else Origin.USER


def origin_of_class(kind: type) -> Origin:
    name = str(kind.__module__)
    return origin_of_module(sys.modules.get(name) or sys.modules.get(name.partition(".")[0]))


class Mentions(NamedTuple):
    """What a function and those inside it name."""

    origin: Origin
    globals: tuple[str, ...]
    attributes: frozenset[str]
    imports: tuple[str, ...]
    assigned: frozenset[str]
    # Whether it may set a global, a variable of a function around it, or an attribute.
    stores: bool
    # Whether it is one expression of attributes, calls and operators, none of them in place.
    is_formula: bool


_mentions: dict[int, Mentions] = {}
_FORMULA: tuple[str, ...] = (
    "LOAD_",
    "CALL",
    "PRECALL",
    "PUSH_NULL",
    "RESUME",
    "RETURN_",
    "COPY_FREE",
    "UNARY_NEG",
)
_FORMULA += "BINARY_ADD", "BINARY_SUBTRACT", "BINARY_MULTIPLY"
_STORES = {f"{x}_{y}" for x in ("STORE", "DELETE") for y in ("GLOBAL", "DEREF", "ATTR")}


def _is_in_formula(step: dis.Instruction) -> bool:
    if step.opname == "BINARY_OP":
        return step.argrepr in ("+", "-", "*", "/", "**", "@")
    return step.opname.startswith(_FORMULA) and type(step.argval) is not tuple


def mentions(code: types.CodeType) -> Mentions:
    if (found := _mentions.get(id(code))) is None:
        inner = [mentions(x) for x in code.co_consts if type(x) is types.CodeType]
        steps = [(x.opname, x.argval) for x in dis.get_instructions(code)]
        named = [name for step, name in steps if step.endswith("_GLOBAL") or step == "LOAD_NAME"]
        assigned = [name for step, name in steps if step in ("STORE_GLOBAL", "DELETE_GLOBAL")]
        attributes = [
            name
            for step, name in steps
            if step.endswith(("_ATTR", "_METHOD", "_FROM")) and type(name) is str
        ]
        imports = [name for step, name in steps if step == "IMPORT_NAME"]
        found = _mentions[id(code)] = Mentions(
            origin_of(code.co_filename),
            tuple(sorted({*named, *(name for x in inner for name in x.globals)})),
            frozenset(attributes).union(*(x.attributes for x in inner)),
            tuple(sorted({*imports, *(name for x in inner for name in x.imports)})),
            frozenset(assigned).union(*(x.assigned for x in inner)),
            any(step in _STORES for step, _ in steps) or any(x.stores for x in inner),
            not inner and all(map(_is_in_formula, dis.get_instructions(code))),
        )
        weakref.finalize(code, _mentions.pop, id(code), None)
    return found


class Variables(NamedTuple):
    """Where a class of an installed package keeps state."""

    attributes: tuple[str, ...]
    module: str
    globals: tuple[str, ...]


_variables: "weakref.WeakKeyDictionary[type, Variables]" = weakref.WeakKeyDictionary()
_HOLDERS = *CONTAINERS, torch.Tensor


def variables_of(kind: type) -> Variables:
    if (found := _variables.get(kind)) is None:
        own = {name: x for name, x in vars(kind).items() if not name.startswith("__")}
        data = tuple(name for name, x in own.items() if isinstance(x, (*_HOLDERS, int, float)))
        namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        methods = (x for x in vars(kind).values() if type(x) is types.FunctionType)
        named = [mentions(x.__code__) for x in methods if x.__globals__ is namespace]
        held = {x for each in named for x in each.globals if type(namespace.get(x)) in _HOLDERS}
        names = held.union(*(each.assigned for each in named))
        found = _variables[kind] = Variables(data, kind.__module__, tuple(sorted(names)))
    return found
