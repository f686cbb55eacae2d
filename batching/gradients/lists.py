"""Arguments that are not mapped, but seem to hold a value for each example."""

import numbers
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from batching.core.values.marks import Shared

_MOST_DEPTH = 4
_WHOLE = (str, bytes, numbers.Number, torch.Size, Shared, nn.Module, type, types.ModuleType)


def paths(value: Any, size: int, depth: int = 0) -> Iterator[str]:
    """The code that reaches each collection of `size` entries in a value, such as `['ids']`."""
    if value is None or isinstance(value, _WHOLE) or callable(value) or depth > _MOST_DEPTH:
        return
    children: Mapping[str, object] = {}
    if isinstance(value, Tensor) or hasattr(type(value), "__array__"):
        if not getattr(value, "is_nested", False) and getattr(value, "shape", ())[:1] == (size,):
            yield ""
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        children = {f".{name}": child for name, child in zip(value._fields, value)}
    elif not isinstance(value, Collection):
        names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
        children = {f".{name}": getattr(value, name, None) for name in names}
    elif len(value) == size:
        yield ""
    elif isinstance(value, dict):
        children = {f"[{key!r}]": child for key, child in value.items()}
    elif isinstance(value, (list, tuple)):
        children = {f"[{n}]": x for n, x in enumerate(value) if not isinstance(x, _WHOLE)}
    else:
        children = {".data": getattr(value, "__dict__", {}).get("data")}
    for step, child in children.items():
        yield from (step + path for path in paths(child, size, depth + 1))


class Withheld:
    """Stands for such an argument where a bound is at stake. The loss may only ignore it."""

    __slots__ = ("_complaint",)

    def __init__(self, complaint: str) -> None:
        self._complaint = complaint

    def _refuse(self, *arguments: object) -> NoReturn:
        raise ValueError(self._complaint)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __len__ = __iter__ = __getitem__ = __contains__ = __bool__ = __str__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = _refuse
