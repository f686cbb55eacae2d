"""A private step beside Opacus's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from batching import clipped_grad_sum


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_private_step_equals_that_of_opacus():
    opacus = pytest.importorskip("opacus")
    layers = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)
    model, x, y = nn.Sequential(*layers), torch.randn(16, 1, 6, 6), torch.randint(3, (16,))
    twin, limit = copy.deepcopy(model), 5.0

    private = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(twin.parameters(), lr=0.5),
        noise_multiplier=0.0,
        max_grad_norm=limit,
        expected_batch_size=len(x),
    )
    F.cross_entropy(opacus.GradSampleModule(twin)(x), y).backward()
    private.step()

    loss = lambda x, y: F.cross_entropy(model(x), y)
    sums, norms = clipped_grad_sum(loss, model, limit, return_norms=True)(x, y)
    for name, parameter in model.named_parameters():
        parameter.grad = sums[name] / len(x)
    torch.optim.SGD(model.parameters(), lr=0.5).step()

    assert norms.min() < limit < norms.max()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
