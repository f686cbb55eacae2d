"""The fast paths of `nn.MultiheadAttention`, `nn.TransformerEncoderLayer` and their encoder.

They differ from the ordinary path in float masks and at masked positions. The modules take them
when no tensor requires grad, which a mapped tensor does not show in a compiled graph. So where one
does, we give the results of the ordinary path, as the loop would.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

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
def multi_head_attention(*args: Any) -> tuple[Tensor, Tensor | None]:
    inputs, heads, params = args[:3], args[4], args[5:9]
    mask, need_weights, average, kind = args[9:]
    _refuse_nested(inputs[0])
    fast = not needs_grad(inputs, params)
    output, weights = _attend(inputs, heads, params, _for_scores(mask, kind), fast, need_weights)
    return output, weights.mean(1) if weights is not None and average else weights


class _Padded(NamedTuple):
    """The mark on a padded tensor that stands in for the encoder's nested one."""

    present: Tensor
    # False if the loop would not have nested it, and so computes the padded positions too.
    nested: bool

    def padding(self) -> Tensor:
        if not self.nested:
            return ~self.present
        positions = torch.arange(self.present.shape[1], device=self.present.device)
        return positions >= self.present.sum(1, keepdim=True)


_MARK = "_batching_padded"


def _is_marked_or_mapped(x: Tensor, *args: object) -> bool:
    return hasattr(x, _MARK) or mapped_anywhere(x, args)


@decomposition("_transformer_encoder_layer_fwd", when=_is_marked_or_mapped, front=True)
def encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    attention, (gelu, norm_first, eps), norms, feed = args[:4], args[4:7], args[7:11], args[11:15]
    _refuse_nested(x)
    mark = getattr(x, _MARK, None)
    if mark is None:
        mask = _for_scores(*args[15:])
    else:
        mark = mark._replace(nested=mark.nested and not needs_grad(x, args[:15]))
        mask = (padding := mark.padding())[:, None, None]
        x = x.masked_fill(padding.unsqueeze(-1) & mark.nested, 0)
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


def _in_map(*args: object) -> bool:
    """The weights that the encoder goes on to use may be mapped, even if its input is not."""
    return any(map(levels.find, native.open_vmaps()))


@decomposition("_nested_tensor_from_mask_left_aligned", when=_in_map, front=True)
def is_left_aligned(x: Tensor, present: Tensor) -> bool:
    cause = "nn.TransformerEncoder asks whether all padding is at the end"
    answer = questions.agree((present[:, 1:] <= present[:, :-1]).all(), cause, _CURE)
    with native.without_transforms():
        return bool(answer)


@decomposition("_nested_tensor_from_mask", when=_in_map, front=True)
def nest(x: Tensor, present: Tensor, check: bool) -> Tensor:
    padded = x.clone()
    setattr(padded, _MARK, _Padded(present, True))
    return padded


def _is_not_nested(x: Tensor, *args: object) -> bool:
    return not x.is_nested and _in_map()


@decomposition("to_padded_tensor", when=_is_not_nested, front=True)
def unnest(x: Tensor, filler: float, size: list[int] | None) -> Tensor:
    if (mark := getattr(x, _MARK, None)) is None:
        owner = next(filter(None, map(levels.find, reversed(native.open_vmaps()))))
        levels.refuse("a layer of nn.TransformerEncoder leaves its fast path", _CURE, level=owner)
    return x.masked_fill(mark.padding().unsqueeze(-1) & mark.nested, filler)
