"""Objects with a state that Python does not show, such as an array or a random generator.

No group can have its own version of one. All we can do is to notice that it has changed.
"""

import functools
import io
import pickle
import types
from typing import Any

import torch

from batching.rejoin.interpreter.objects import CONTAINERS
from batching.rejoin.numbers.number import Number

_SEEN_THROUGH = (
    *(*CONTAINERS, BaseException, torch.Tensor, functools.partial),
    *(types.FunctionType, types.MethodType, types.CellType, types.SimpleNamespace),
    # The run keeps track of its draws.
    torch.Generator,
)


def is_opaque(value: object) -> bool:
    kind: type = type(value)
    return _is_opaque_kind(kind)


@functools.lru_cache(512)
def _is_opaque_kind(kind: Any) -> bool:
    is_native = (
        type(kind.__new__) is types.BuiltinFunctionType and kind.__new__ is not object.__new__
    )
    # What is hashed by its value does not change, and `Streams` minds the iterators.
    is_constant = kind.__hash__ not in (None, object.__hash__)
    is_known = is_constant or (hasattr(kind, "__next__") and not issubclass(kind, io.IOBase))
    return is_native and not is_known and not issubclass(kind, _SEEN_THROUGH)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> int | None:
        return id(value) if type(value) is Number or isinstance(value, torch.Tensor) else None


def fingerprint(value: object) -> bytes:
    """Empty for a handle on something outside the function, such as a file."""
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception:
        return b""
    return file.getvalue()
