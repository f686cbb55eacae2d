"""Dropout, attention and cross-entropy, batched as soon as the watcher sees the Python call.

Every transformer layer makes these calls, and a trip through the dispatcher to reach the same rules
would cost more than their kernels on small inputs.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from batching.core.annotations import Args, Kwargs
from batching.core.internals import modes
from batching.core.levels import Level
from batching.rules import registry
from batching.rules.operators import attention, cross_entropy, dropout


def _is_unobserved(name: str) -> bool:
    """Whether neither another mode nor a user's rule waits for the call."""
    return not (modes.count() or registry.handlers[name][0].from_user)


def _dropout(level: Level, func: object, args: Args, kwargs: Kwargs) -> Tensor:
    """`F.dropout` hands a mode its input by position, and the rest by name."""
    (x,), p = args, kwargs["p"]
    if type(x) is not Tensor or type(p) is not float or not _is_unobserved("aten::dropout"):
        return NotImplemented
    if not kwargs["training"] or p == 0:
        return x if 0 <= p <= 1 else NotImplemented
    if kwargs["inplace"] or not dropout.drops(x, p, True):
        return NotImplemented
    return dropout.of_mapped_input(x, p)


def _attention(level: Level, func: object, args: Args, kwargs: Kwargs) -> Tensor:
    options = dict(kwargs)
    mask, p = options.pop("attn_mask", None), options.pop("dropout_p", 0.0)
    causal = options.pop("is_causal", False)
    is_plain = all(type(x) is Tensor for x in (args if mask is None else (*args, mask)))
    if len(args) != 3 or not is_plain or not _is_unobserved(attention.ATTENTION.name()):
        return NotImplemented
    query, key, value = args
    return attention.of_single_rows(query, key, value, mask, p, causal, **options)


def _cross_entropy(level: Level, func: object, args: Args, kwargs: Kwargs) -> Tensor:
    """`F.cross_entropy` hands a mode its two tensors by position, and the rest by name."""
    (x, target), reduction = args, cross_entropy.REDUCTIONS.get(kwargs["reduction"])
    is_usual = kwargs["weight"] is kwargs["size_average"] is kwargs["reduce"] is None
    if not is_usual or kwargs["label_smoothing"] or reduction is None:
        return NotImplemented
    if not (type(x) is type(target) is Tensor and _is_unobserved("aten::cross_entropy_loss")):
        return NotImplemented
    return cross_entropy.of_mapped_rows(x, target, reduction, kwargs["ignore_index"])


SPECIAL: dict[object, Callable[[Level, object, Args, Kwargs], Tensor]] = {
    F.cross_entropy: _cross_entropy,
    F.dropout: _dropout,
    F.scaled_dot_product_attention: _attention,
}
