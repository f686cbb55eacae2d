"""The fast paths of `nn.MultiheadAttention`, `nn.TransformerEncoderLayer` and their encoder.

The modules take these paths when no tensor requires grad, which a mapped tensor does not show. So
where one does, the loop takes the ordinary path, and we give that path's results: they differ in
float masks and at masked positions.
"""

import math
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from batching.core import levels, questions
from batching.core.internals import native
from batching.rules.operators.folding import mapped_anywhere, needs_grad
from batching.rules.registry import decomposition

_PADDING_MASK = 1
_CURE = "Make the encoder with enable_nested_tensor=False."


def _attend(
    inputs: Any, heads: int, params: Any, mask: Any, fast: bool, need_weights: bool
) -> tuple[Tensor, Tensor | None]:
    """`mask` is added to the scores, unless it is a bool mask of the positions to leave out."""
    if inputs[0] is inputs[1] is inputs[2]:
        parts = F.linear(inputs[0], *params[:2]).chunk(3, -1)
    else:
        parts = tuple(map(F.linear, inputs, params[0].chunk(3), params[1].chunk(3)))
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    if mask is not None and (fast or mask.dtype == torch.bool):
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(mask.bool(), -math.inf)
    weights = None
    if need_weights:
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        weights = (scores if mask is None else scores + mask).softmax(-1)
        attended = weights @ v
    else:
        attended = F.scaled_dot_product_attention(q, k, v, mask)
        if fast and mask is not None:
            attended = attended.masked_fill(mask.isinf().all(-1, keepdim=True), math.nan)
    return F.linear(attended.transpose(1, 2).flatten(2), *params[2:]), weights


def _for_scores(mask: Tensor | None, kind: int | None) -> Tensor | None:
    is_padding = mask is not None and mask.ndim == 2 and kind == _PADDING_MASK
    return mask[:, None, None] if mask is not None and is_padding else mask


@decomposition("_native_multi_head_attention")
def multi_head_attention(*args: Any) -> Any:
    inputs, heads, params = args[:3], args[4], args[5:9]
    mask, need_weights, average, kind = args[9:]
    _refuse_nested(inputs[0])
    fast = not needs_grad(inputs, params)
    output, weights = _attend(inputs, heads, params, _for_scores(mask, kind), fast, need_weights)
    return output, weights.mean(1) if weights is not None and average else weights


class _Padded(NamedTuple):
    """The mark on a padded tensor that stands in for the encoder's nested one."""

    padding: Tensor
    # False if the loop would not have nested it, and so computes the padded positions too.
    nested: bool


_MARK = "_batching_padded"


@decomposition("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    attention, (gelu, norm_first, eps), norms, feed = args[:4], args[4:7], args[7:11], args[11:15]
    _refuse_nested(x)
    mark = getattr(x, _MARK, None)
    mask = _for_scores(*args[15:]) if mark is None else mark.padding[:, None, None]
    fast = mark is None and not needs_grad(x, args[:15])

    def attend(x: Tensor) -> Tensor:
        return _attend((x, x, x), heads, attention, mask, fast, False)[0]

    def transform(x: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(x, *feed[:2])), *feed[2:])

    for block, (gain, shift) in (attend, norms[:2]), (transform, norms[2:]):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), gain, shift, eps)
    if mark is not None:
        setattr(x, _MARK, mark)
    return x


def _refuse_nested(x: Tensor) -> None:
    if x.is_nested:
        levels.refuse("a nested tensor meets mapped weights", "Pass it padded, with a mask.")


def _encoder_call() -> dict[str, Any] | None:
    """The local variables of the `nn.TransformerEncoder.forward` that is now running."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not nn.TransformerEncoder.forward.__code__:
        frame = frame.f_back
    return None if frame is None else dict(frame.f_locals)


def _in_mapped_encoder(*args: Any) -> bool:
    call = _encoder_call()
    return call is not None and mapped_anywhere(args, list(call["self"].layers.parameters()))


def _loop_nests(x: Tensor) -> bool:
    call: Any = _encoder_call()
    return call["mask"] is None and not needs_grad(x, list(call["self"].layers[0].parameters()))


@decomposition("_nested_tensor_from_mask_left_aligned", when=_in_mapped_encoder, front=True)
def is_left_aligned(x: Tensor, present: Tensor) -> bool:
    if not _loop_nests(x):
        return False
    level = levels.state.top
    while level is not None and not level.run.watched:
        level = level.parent
    if level is not None:
        # The encoder leaves its nested path under a TorchFunctionMode.
        levels.refuse("nn.TransformerEncoder drops padding in a watched run", _CURE, level=level)
    cause = "nn.TransformerEncoder asks whether all padding is at the end"
    answer = questions.agree((present[:, 1:] <= present[:, :-1]).all(), cause, _CURE)
    with native.without_transforms():
        return bool(answer)


@decomposition("_nested_tensor_from_mask", when=_in_mapped_encoder, front=True)
def nest(x: Tensor, present: Tensor, check: bool) -> Tensor:
    nested = _loop_nests(x)
    if nested:
        padding = torch.arange(x.shape[1], device=x.device) >= present.sum(1, keepdim=True)
    else:
        padding = ~present
    padded = x.masked_fill(padding.unsqueeze(-1) & nested, 0)
    setattr(padded, _MARK, _Padded(padding, nested))
    return padded


@decomposition("to_padded_tensor")
def unnest(x: Tensor, filler: float, size: Any) -> Tensor:
    if (mark := getattr(x, _MARK, None)) is None:
        levels.refuse("a layer of nn.TransformerEncoder leaves its fast path", _CURE)
    return x.masked_fill(mark.padding.unsqueeze(-1) & mark.nested, filler)
