"""Keeps a padding mask from parting the examples of a Hugging Face model.

transformers drops a mask that hides nothing, so the longest example of a batch would take another
path than the padded ones, through the whole model. It forgoes such shortcuts for a tensor that has
no value to branch on, as under torch.compile, and a mapped tensor is one. Both paths give the same
result, so a release that asks in another way is only slower.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from batching.core.internals import native

_lock = threading.Lock()


class _HasNoValue:
    """Takes the place of transformers' `is_fake_tensor` while any thread is in a gradient call."""

    def __init__(self, is_fake: Callable[[object], bool]) -> None:
        self.is_fake = is_fake
        self.users = 0

    def __call__(self, value: object) -> bool:
        return self.is_fake(value) or (isinstance(value, Tensor) and native.is_mapped(value))


@contextmanager
def kept() -> Iterator[None]:
    """A context in which transformers applies a mapped mask without looking at it."""
    module = sys.modules.get("transformers.utils.import_utils")
    names = {} if module is None else vars(module)
    if "is_fake_tensor" not in names:
        yield
        return
    with _lock:
        test = names["is_fake_tensor"]
        if not isinstance(test, _HasNoValue):
            test = names["is_fake_tensor"] = _HasNoValue(test)
        test.users += 1
    try:
        yield
    finally:
        with _lock:
            test.users -= 1
            if not test.users:
                names["is_fake_tensor"] = test.is_fake
