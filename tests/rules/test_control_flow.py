"""PyTorch's higher-order operators, and compiled functions, inside a map."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

from tests.oracle import assert_like_loop


def step(state, x):
    state = (0.5 * state + x).tanh()
    return state, state.clone()


FUNCTIONS = {
    "scan": lambda xs: scan(step, torch.zeros(2), xs),
    "map": lambda xs: map_rows(lambda row: row.sin(), xs),
    "cond": lambda xs: torch.cond(xs.sum() > 0, torch.sin, torch.cos, (xs,)),
    "fullgraph": torch.compile(lambda xs: 2 * xs.sin(), backend="eager", fullgraph=True),
}


@pytest.mark.parametrize("chunk_size", [None, "auto"])
@pytest.mark.parametrize("func", FUNCTIONS.values(), ids=FUNCTIONS)
def test_like_the_loop(func, chunk_size):
    assert_like_loop(func, torch.randn(14, 3, 2), chunk_size=chunk_size)
