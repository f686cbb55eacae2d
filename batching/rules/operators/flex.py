"""`flex_attention`, as the tensor code that a plain call runs unless it is compiled."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from batching.core import levels
from batching.core.internals import dispatcher, operators, patches


def _flex_attention(
    defer: Callable[[], Sequence[Tensor]], query: Tensor, key: Tensor, value: Tensor, *rest: object
) -> Sequence[Tensor]:
    if levels.state.top is None:
        return defer()
    tensors, device = [query, key, value], query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        tensors = [x.to(torch.get_autocast_dtype(device)) for x in tensors]
    with dispatcher.without_autocast():
        return operators.flex_attention_by_steps(*tensors, *rest)


patches.replace_vmap_rule(torch.ops.higher_order.flex_attention, _flex_attention)
