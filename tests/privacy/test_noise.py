"""The noise and the other draws of a private step, when no generator is given."""

import math
import random
import ssl

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

from batching import private_backward
from batching.core import devices
from batching.privacy import noise


def seed_all():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


def noise_of(model, **options):
    private_backward(model, model, 1.0, 1.0, 1, **options)()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def test_only_a_generator_makes_it_repeat():
    model, found = nn.Linear(8, 4), []
    for generator in None, None, torch.default_generator, torch.default_generator:
        seed_all()
        found.append(noise_of(model, generator=generator))
    assert (found[0] != found[1]).all() and torch.equal(*found[2:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_is_normal_and_independent(dtype, monkeypatch):
    monkeypatch.setattr(ssl, "RAND_bytes", random.Random(0).randbytes)
    drawn = noise_of(nn.Linear(333, 401, dtype=dtype)).double()
    assert stats.kstest(drawn, "norm").pvalue > 0.01
    for lag in 1, noise._BLOCK, 2 * noise._BLOCK:
        for values in drawn, drawn.square():
            assert abs(stats.pearsonr(values[lag:], values[:-lag])[0]) < 0.015


def test_the_tails_pass_eight_deviations(monkeypatch):
    monkeypatch.setattr(ssl, "RAND_bytes", bytes)
    assert 8 < noise_of(nn.Linear(1, 1)).norm() < math.inf


def test_no_gradient_holds_the_noise_of_another():
    noise_of(model := nn.Linear(3, 2))
    assert model.bias.grad.untyped_storage().nbytes() == model.bias.grad.nbytes


@pytest.mark.parametrize(
    "draw",
    [lambda x: F.dropout(x), lambda x: x * random.random(), lambda x: x * np.random.rand()],
)
def test_a_known_seed_tells_nothing_of_what_the_loss_draws(draw):
    model = nn.Linear(40, 1)
    loss = lambda x: (model(x), draw(x))

    def step(size):
        seed_all()
        options = {"has_aux": True, "chunk_size": 1, "fallback": "allow"}
        drawn = private_backward(loss, model, 1.0, 1.0, 1, **options)(torch.ones(size, 40))
        return drawn, (torch.rand(()), random.random(), np.random.rand())

    (first, after_few), (second, after_more) = step(2), step(5)
    assert not torch.equal(first, second[:2])
    assert after_few == after_more


def test_a_captured_graph_would_repeat_it(monkeypatch):
    model = nn.Linear(2, 1)
    monkeypatch.setattr(devices, "may_read_values", lambda: False)
    with pytest.raises(RuntimeError, match=r"private_backward.*CUDA graph"):
        noise_of(model)
    assert noise_of(model, generator=torch.Generator()).all()
