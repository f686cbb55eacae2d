"""A value that follows a thread's work onto the threads where autograd runs its backward passes."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

share: Callable[[str, object], None] = _C._stash_obj_in_tls
is_shared: Callable[[str], bool] = _C._is_key_in_tls
shared: Callable[[str], Any] = _C._get_obj_in_tls
# A thread that ends with a value in place can hang the interpreter's exit.
withdraw: Callable[[str], None] = getattr(_C, "_remove_obj_from_tls", lambda key: share(key, None))
