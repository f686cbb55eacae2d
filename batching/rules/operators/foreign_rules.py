"""Rules that were given to PyTorch: by `register_vmap`, or as the `vmap` method of a Function.

PyTorch tells them the size with which the level was opened. In a branch there are fewer examples.
"""

from typing import Any

from batching.core.internals import native, patches
from batching.core.levels import state
from batching.rules.arguments import tensors_of


def _call_with_true_size(interpreter: Any, *args: object, **kwargs: object) -> Any:
    sizes = (native.mapped_size(x, interpreter.level()) for x in tensors_of(args))
    if (size := next((size for size in sizes if size is not None), None)) is not None:
        interpreter.batch_size = lambda: size
    return _plain(interpreter, *args, **kwargs)


_plain = patches.divert_vmap_rules(_call_with_true_size, lambda: bool(state.top))
