"""Every optimiser and scheduler of `torch.optim`, with settings that differ between examples."""

import pytest
import torch
from torch import optim

from tests.oracle import assert_like_loop


def descend(make, start, steps=3):
    w, b = start.clone().requires_grad_(), torch.ones((2, 1), dtype=start.dtype, requires_grad=True)
    optimizer = make([w, b])
    for _ in range(steps):
        optimizer.zero_grad()
        (w * b).cos().square().sum().backward()
        optimizer.step()
    return w.detach(), b.detach()


FUSED = {
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"maximize": True},
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1},
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_with_a_tensor_as_the_rate(name):
    def func(start, rate):
        return descend(lambda p: getattr(optim, name)(p, rate, fused=True, **FUSED[name]), start)

    assert_like_loop(func, torch.randn(5, 2, 3), torch.rand(5) / 10 + 0.01)
