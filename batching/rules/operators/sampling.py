"""The gradient of `grid_sample` for the grid alone, on which PyTorch 2.11's own kernel fails."""

from typing import Any

import torch
from torch import Tensor

from batching.rules.registry import decomposition


def _leaves_out_input(*args: Any) -> bool:
    return torch.__version__ < "2.13" and not args[-1][0]


@decomposition("grid_sampler_2d_backward.default", when=_leaves_out_input, front=True)
def in_plane(*args: Any) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.grid_sampler_2d_backward(*args[:-1], [True, True])  # type: ignore[no-any-return]


@decomposition("grid_sampler_3d_backward.default", when=_leaves_out_input, front=True)
def in_space(*args: Any) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.grid_sampler_3d_backward(*args[:-1], [True, True])  # type: ignore[no-any-return]
