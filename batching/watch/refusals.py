"""The one place that tells PyTorch's refusals of a mapped tensor from a user's own errors."""

import dis
import re
import traceback

from batching.core.errors import FallbackError, user_place
from batching.core.levels import Level, Refusal
from batching.core.values import outputs

HOOKS_MESSAGE = "saved-tensor hooks cannot run on mapped tensors"

_BAD_VIEW = "^view size is not compatible"
_PER_EXAMPLE = "Move that part into batching.per_example, so that the rest stays vectorised."

_BLIND = {
    "concurrent.futures.thread": "a mapped tensor is used on another thread",
    "torch._vmap_internals": "autograd batches on its own, with vectorize or is_grads_batched",
}

# What PyTorch says, then our cause, our cure, and what to try before the loop.
_KNOWN = [
    (
        r"Cannot access data pointer of Tensor that doesn't have storage|"
        r"Cannot access storage of BatchedTensorImpl",
        "the memory of a mapped tensor is read, as .numpy() and .tolist() do",
        _PER_EXAMPLE,
        "watch",
    ),
    (
        r"under vmap transform is not allowed|mutating directly with `\.data`",
        "`.data` of a mapped tensor is used",
        "Use .detach().",
        "watch",
    ),
    (
        r"^NYI: querying is_contiguous inside of vmap",
        "a mapped tensor is asked for its memory format",
        "Use .clone(memory_format=...).",
        "watch",
    ),
    (
        _BAD_VIEW,
        "a view merges dims that have the mapped dim between them in memory",
        "Use reshape.",
        "watch",
    ),
    (
        r"^self\.stride\(-?\d+\) must be (1|divisible by \d+) to view",
        "a tensor is viewed in another dtype, and has the mapped dim between its own in memory",
        "Call .contiguous() first.",
        None,
    ),
    (
        r"^Dimension is out of range \(.*, but got \[-1\]",
        "dim -1 of a mapped scalar is squeezed",
        "Use .squeeze() with no dim.",
        "watch",
    ),
    (
        r"You are attempting to call Tensor\.requires_grad_\(\)",
        "a tensor is made to require grad inside the map",
        "Use torch.func.grad.",
        "grad",
    ),
    (
        r"of tensors does not require grad|One of the differentiated Tensors does not require grad",
        "autograd is used inside the map",
        "Use torch.func.grad.",
        "grad",
    ),
    (
        r"backward\(\) called inside a functorch transform",
        ".backward() is called inside the map",
        "Use torch.autograd.grad, or batching.per_sample_grad.",
        None,
    ),
    (
        r"cannot register a hook on a tensor that doesn't require gradient|"
        r"can't retain_grad on Tensor that has requires_grad=False|"
        r"Tensor\.retain_grad\(\)",
        "a gradient hook is put on a mapped tensor",
        "Put the hook on a tensor outside the map.",
        None,
    ),
    (
        r"You tried to vmap over \w+, but it does not have vmap support",
        "an autograd.Function has no vmap rule",
        "Set generate_vmap_rule = True on it.",
        "watch",
    ),
    (
        r"it must override the setup_context staticmethod",
        "an autograd.Function has no setup_context",
        "Give it a setup_context method. " + _PER_EXAMPLE,
        None,
    ),
    (
        r"call a compiled backward function within vmap|"
        r"doesn't work unless it is captured completely with torch\.compile",
        "code that torch.compile has captured meets a mapped tensor",
        "Compile the mapped function as a whole, or use batching.cond and batching.while_loop.",
        None,
    ),
    (
        re.escape(HOOKS_MESSAGE),
        "saved-tensor hooks are used, as in activation checkpointing",
        "Turn checkpointing off and use chunk_size to save memory.",
        None,
    ),
    (
        r"^vmap: (?!called random operation)|^vmap over |Batching rule not implemented for|"
        r"INTERNAL ASSERT FAILED at \S*/functorch/|"
        r"TransformType\.Vmap|can access memory outside of `tensor`",
        "PyTorch cannot batch an operator as it is used",
        _PER_EXAMPLE,
        None,
    ),
]


def recognise(error: Exception, level: Level, has_grad_level: bool) -> Refusal | None:
    """The refusal that an error amounts to, or None if it is the user's to see."""
    if not _may_be_ours(error):
        return None
    text = str(error)
    if re.search("may have escaped from inside|batched == nullptr INTERNAL ASSERT", text):
        if (cause := _out_of_sight(error)) is not None:
            return Refusal(level, cause, _PER_EXAMPLE, user_place(error.__traceback__))
        raise outputs.leaked(
            level.options, f"a value at {user_place(error.__traceback__)}"
        ) from error
    for pattern, cause, cure, remedy in _KNOWN:
        if re.search(pattern, text):
            if remedy == "grad" and has_grad_level:
                return None
            if pattern is _BAD_VIEW and "batching.watch.layouts" in _modules_of(error):
                return None  # one example could not take that view either
            refusal = Refusal(level, cause, cure, user_place(error.__traceback__))
            refusal.remedy = remedy
            return refusal
    return None


def _out_of_sight(error: Exception) -> str | None:
    """Why a mapped tensor that has not leaked looks so to PyTorch."""
    return next((cause for module, cause in _BLIND.items() if module in _modules_of(error)), None)


def _modules_of(error: Exception) -> set[str | None]:
    return {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}


def is_refusal(error: Exception) -> bool:
    return any(re.search(pattern, str(error)) for pattern, *_ in _KNOWN) and _may_be_ours(error)


def _may_be_ours(error: Exception) -> bool:
    is_runtime_error = isinstance(error, RuntimeError) and not isinstance(error, FallbackError)
    return (is_runtime_error or isinstance(error, KeyError)) and not _raised_by_user(error)


def _raised_by_user(error: Exception) -> bool:
    """Whether the error comes from a `raise` of the user's, however much it sounds like ours."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or error.__context__ is not None:
        return False
    place = user_place(last)
    if place != (last.tb_frame.f_code.co_filename, last.tb_lineno):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
