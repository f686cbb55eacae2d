"""The search for a violation of the clipping bound, on graphs recorded with mild examples."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from batching import clipped_grad_sum
from tests.factors.test_bound import norm_of

LIMIT = 1e-3


def layer_and_loss(kind, autocast):
    """The gradient of the layer's output is the second argument."""
    layer = nn.Conv1d(64, 160, 3, padding=1) if kind == "convolution" else nn.Linear(192, 160)
    nn.init.zeros_(layer.weight)

    def loss(x, grad):
        with torch.autocast("cpu", enabled=autocast):
            y = layer(x[..., :64].mT).mT if kind == "convolution" else layer(x * 1.01)
        return (y.float() * grad).sum()

    return layer, loss


def hostile(seed, steps):
    """One example whose steps nearly cancel, at a scale that may underflow, and one of zeros."""
    torch.manual_seed(seed)
    chance = random.Random(seed)
    gap, reach = chance.choice([1, 0.3, 0.1, 1e-2, 1e-4, 1e-6, 0]), chance.choice([0, 0, 10, 28])
    x = torch.randn(192) * (1 + gap * torch.randn(steps, 192))
    grad = torch.randn(160) * (-1) ** torch.arange(steps)[:, None]
    scale = 10 ** chance.uniform(-reach, reach)
    pair = x * scale, grad / scale * 10 ** chance.uniform(0, 6)
    return [F.pad(each[None], (0, 0, 0, 0, 0, 1)) for each in pair]


@pytest.mark.parametrize(
    ("kind", "steps", "autocast", "way"),
    [
        *[("linear", steps, False, way) for steps in (1, 4, 120) for way in ("eager", "make_fx")],
        *[("convolution", 8, False, way) for way in ("eager", "make_fx")],
        ("linear", 4, True, "make_fx"),
        ("linear", 4, True, "inductor"),
    ],
)
def test_search_for_a_violation(kind, steps, autocast, way, reduced_float32):
    layer, loss = layer_and_loss(kind, autocast)
    eager = clipped_grad_sum(loss, layer, LIMIT, nonfinite="zero", return_norms=True)
    mild = torch.randn(2, steps, 192), torch.randn(2, steps, 160)
    graph = (
        make_fx(lambda *batch: eager(*batch))(*mild)
        if way == "make_fx"
        else torch.compile(eager, backend=way)
    )
    graph(*mild)
    reached = 0
    for seed in range(60):
        sums, norms = graph(*(batch := hostile(seed, steps)))
        found = norm_of(sums.values())
        assert found <= LIMIT * (1 + 1e-6), seed
        reached += found > LIMIT * 0.99
        if way != "make_fx" and math.isfinite(want := float(eager(*batch)[1][0])):
            assert float(norms[0]) == pytest.approx(want, 3e-4, 0), seed
    assert reached > 15
    assert way == "make_fx" or [len(x.programs) for x in eager.recorder.situations] == [1]
