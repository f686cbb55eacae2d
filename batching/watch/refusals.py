"""What we make of each error with which PyTorch refuses a mapped tensor."""

from batching.core.errors import CannotRunAgain, FallbackError, user_place
from batching.core.internals import messages
from batching.core.internals.messages import Message
from batching.core.levels import Level, Refusal, Retry
from batching.core.needs import Need

PER_EXAMPLE = "Move that part into batching.per_example, so that the rest stays vectorised."

# Our cause, and our cure.
_REASONS = {
    Message.NO_MEMORY: ("the memory of a mapped tensor is read", PER_EXAMPLE),
    Message.DATA_ATTRIBUTE: ("`.data` of a mapped tensor is set", "Use .copy_() under no_grad."),
    Message.MEMORY_FORMAT: (
        "a mapped tensor is asked for its memory format",
        "Use .clone(memory_format=...).",
    ),
    Message.VIEW_STRIDES: (
        "a view merges dims that have the mapped dim between them in memory",
        "Call .contiguous() first.",
    ),
    Message.VIEW_DTYPE: (
        "a tensor is viewed in another dtype, and has the mapped dim between its own in memory",
        "Call .contiguous() first.",
    ),
    Message.SQUEEZED_SCALAR: (
        "dim -1 of a mapped scalar is squeezed",
        "Use .squeeze() with no dim.",
    ),
    Message.REQUIRES_GRAD: (
        "a tensor is made to require grad inside the map",
        "Use torch.func.grad.",
    ),
    Message.NO_GRAPH: ("autograd is used inside the map", "Use torch.func.grad."),
    Message.BACKWARD: (
        ".backward() is called inside the map",
        "Use torch.autograd.grad, or batching.per_sample_grad.",
    ),
    Message.GRADIENT_HOOK: (
        "a gradient hook is put on a mapped tensor",
        "Put the hook on a tensor outside the map.",
    ),
    Message.NO_VMAP_RULE: (
        "an autograd.Function has no vmap rule",
        "Set generate_vmap_rule = True on it.",
    ),
    Message.NO_SETUP_CONTEXT: (
        "an autograd.Function has no setup_context",
        "Give it a setup_context method. " + PER_EXAMPLE,
    ),
    Message.COMPILED: (
        "code that torch.compile has captured meets a mapped tensor",
        "Compile the mapped function as a whole, or use batching.cond and batching.while_loop.",
    ),
    Message.ESCAPED: (
        "a mapped tensor is used on another thread, or where autograd batches on its own, with "
        "vectorize or is_grads_batched",
        PER_EXAMPLE,
    ),
    Message.CANNOT_BATCH: ("PyTorch cannot batch an operator as it is used", PER_EXAMPLE),
}


def refused_with(error: BaseException) -> Message | None:
    """What PyTorch says, if the error is its refusal of a mapped tensor."""
    if isinstance(error, (FallbackError, CannotRunAgain)):
        return None
    message = messages.identify(error)
    return message if message in _REASONS else None


def is_refusal(error: BaseException) -> bool:
    return refused_with(error) is not None


def signal_for(
    message: Message, error: BaseException, level: Level, has_grad_level: bool
) -> Refusal | Retry | None:
    """None if the loop would meet the error too."""
    reason = *_REASONS[message], user_place(error.__traceback__)
    if message is Message.COMPILED and Need.UNCOMPILED not in level.run.needs:
        retry = Retry(level, *reason)
        retry.need = Need.UNCOMPILED
        return retry
    if message not in (Message.REQUIRES_GRAD, Message.NO_GRAPH):
        return Refusal(level, *reason)
    if has_grad_level:
        return None
    retry = Retry(level, *reason)
    retry.need = Need.GRAD_LEVEL
    return retry
