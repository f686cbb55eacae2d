"""What the tests of `each` share."""

import copy

import torch
from torch import nn

from batching import each, vmap
from tests.oracle import assert_same


def mlp(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 2))


def state(model):
    return dict(model.state_dict()), [p.grad for p in model.parameters()], model.training


def assert_like_loop(func, items, fallback="error", observe=lambda item: None, **options):
    """Twice, so that the second call is warm and starts from what the first left in the items."""
    theirs, mapped = copy.deepcopy(items), vmap(func, (0, None), fallback=fallback, **options)
    for _ in range(2):
        x = torch.randn(5, 3)
        want = torch.stack([func(item, x) for item in theirs])
        assert_same(got := mapped(each(items), x), want, 1e-4)
        assert_same(list(map(observe, items)), list(map(observe, theirs)), 1e-4)
    return got, want, theirs


def step_by_optimizer(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
    return loss.detach()
