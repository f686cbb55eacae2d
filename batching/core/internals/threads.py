"""A value that follows a thread's work onto the threads where autograd runs its backward passes."""

import atexit
import ctypes
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_C: Any = torch._C

is_shared: Callable[[str], bool] = _C._is_key_in_tls
shared: Callable[[str], Any] = _C._get_obj_in_tls


def _share_with_a_reference(key: str, value: object) -> None:
    """Older releases drop a reference to the value that they never took."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _C._stash_obj_in_tls(key, value)


def _blank(key: str) -> None:
    """Older releases cannot remove a value. They free it as the thread ends, after its `join`."""
    _share_with_a_reference(key, None)
    if threading.current_thread() is not threading.main_thread():
        _pause_at_exit()


@cache
def _pause_at_exit() -> None:
    """Freeing it takes the GIL, and aborts the process if the interpreter has shut down."""
    atexit.register(time.sleep, 0.1)


share: Callable[[str, object], None]
# A thread that ends with a value in place can hang the interpreter's exit.
withdraw: Callable[[str], None]
if hasattr(_C, "_remove_obj_from_tls"):
    share, withdraw = _C._stash_obj_in_tls, _C._remove_obj_from_tls
else:
    share, withdraw = _share_with_a_reference, _blank
