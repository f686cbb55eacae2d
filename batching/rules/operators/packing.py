"""Packed sequences. Their shape depends on the lengths, so examples run in groups that agree."""

import torch
from torch import Tensor

from batching.core import questions
from batching.core.internals import native, operators
from batching.rules.operators.annotations import Number
from batching.rules.operators.folding import mapped_anywhere
from batching.rules.registry import decomposition

_CAUSE = "the shape of a packed sequence depends on its lengths"
_CURE = "Run the layer on the padded sequence and mask its outputs, to stay in one run."


def sizes_of(batch_sizes: Tensor) -> list[int]:
    """How many sequences have each step."""
    agreed = questions.agree(batch_sizes, _CAUSE, _CURE)
    with native.without_transforms():
        return agreed.tolist()


@decomposition(operators.pack_padded, when=mapped_anywhere, front=True)
def pack(x: Tensor, lengths: Tensor, rows_first: bool) -> tuple[Tensor, Tensor]:
    """PyTorch's own backward pass copies into shared zeros."""
    x = x.transpose(0, 1) if rows_first else x
    agreed = questions.agree(lengths, _CAUSE, _CURE)
    with native.without_transforms():
        numbers = torch.arange(x.shape[0] * x.shape[1], device="cpu").view(x.shape[:2])
        places, sizes = operators.pack_padded(numbers, agreed, False)
        places = places.to(x.device)
    return x.flatten(0, 1).index_select(0, places), sizes


@decomposition(operators.pad_packed, when=mapped_anywhere, front=True)
def pad(
    data: Tensor, batch_sizes: Tensor, rows_first: bool, filler: Number, total: int
) -> tuple[Tensor, Tensor]:
    agreed = questions.agree(batch_sizes, _CAUSE, _CURE)
    with native.without_transforms():
        rows = data.shape[0]
        numbers = torch.arange(rows, device="cpu")
        places, lengths = operators.pad_packed(numbers, agreed, rows_first, rows, total)
        flat = places.flatten().to(data.device)
    padded = torch.cat([data, data.new_full((1, *data.shape[1:]), filler)])
    return padded.index_select(0, flat).unflatten(0, places.shape), lengths
