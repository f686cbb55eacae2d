"""The one table of PyTorch's error messages, for failures that it reports in no other way."""

import enum
import re

from batching.core.internals import compiler


class Message(enum.Enum):
    """Each value is a pattern. tests/core/test_messages.py provokes every one of them."""

    NO_MEMORY = (
        r"Cannot access data pointer of Tensor that doesn't have storage|Cannot access storage of"
    )
    DATA_ATTRIBUTE = r"under vmap transform is not allowed|mutating directly with `\.data`"
    MEMORY_FORMAT = r"^NYI: "
    VIEW_STRIDES = r"^view size is not compatible"
    VIEW_DTYPE = r"^self\.stride\(-?\d+\) must be (1|divisible by \d+) to view"
    SQUEEZED_SCALAR = r"^Dimension is out of range \(.*, but got \[-1\]"
    REQUIRES_GRAD = r"You are attempting to call Tensor\.requires_grad_\(\)"
    NO_GRAPH = r"of tensors does not require grad|differentiated Tensors does not require grad"
    BACKWARD = r"backward\(\) called inside a functorch transform"
    GRADIENT_HOOK = (
        r"cannot register a hook on a tensor that doesn't require gradient|"
        r"can't retain_grad on Tensor that has requires_grad=False|Tensor\.retain_grad\(\)"
    )
    NO_VMAP_RULE = r"You tried to vmap over \w+, but it does not have vmap support"
    NO_SETUP_CONTEXT = r"it must override the setup_context staticmethod"
    COMPILED = (
        r"call a compiled backward function within vmap|"
        r"doesn't work unless it is captured completely with torch\.compile"
    )
    ESCAPED = r"may have escaped from inside|batched == nullptr INTERNAL ASSERT"
    CANNOT_BATCH = (
        r"^vmap: (?!called random operation)|^vmap over |Batching rule not implemented for|"
        r"INTERNAL ASSERT FAILED at \S*/functorch/|TransformType\.Vmap|"
        r"can access memory outside of `tensor`"
    )
    CAPTURED_WRITE = r"that would mutate a captured Tensor"
    SAVED_WAS_CHANGED = r"has been modified by an inplace operation"
    OUT_OF_MEMORY = r"can't allocate memory|not enough memory|out of memory"
    FAKE_HAS_NO_DATA = r"not supported for tensor subclasses"
    META_HAS_NO_DATA = r"(?i)\bmeta tensor|\bmeta device|device meta\b"


def identify(error: BaseException) -> Message | None:
    """The first entry of the table that an error matches."""
    if compiler.has_failed(error):
        return Message.COMPILED
    if not isinstance(error, (RuntimeError, KeyError)):
        return None
    text = str(error)
    return next((message for message in Message if re.search(message.value, text)), None)
