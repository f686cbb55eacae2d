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


SETTINGS = {
    "Adadelta": "lr rho eps weight_decay",
    "Adafactor": "lr weight_decay",
    "Adagrad": "lr lr_decay weight_decay initial_accumulator_value eps",
    "Adam": "lr betas eps weight_decay",
    "AdamW": "lr betas eps weight_decay",
    "Adamax": "lr betas eps weight_decay",
    "ASGD": "lr lambd alpha weight_decay",
    "Muon": "lr weight_decay momentum",
    "NAdam": "lr betas weight_decay momentum_decay",
    "RAdam": "lr betas eps weight_decay",
    "RMSprop": "lr alpha eps weight_decay momentum",
    "Rprop": "lr",
    "SGD": "lr momentum dampening weight_decay",
}
WAYS = [(name, "") for name in SETTINGS] + [(name, "fused") for name in FUSED]
WAYS += [(name, "foreach") for name in SETTINGS if name != "Muon"]
VALUES = torch.linspace(0.1, 0.9, 70, dtype=torch.float64)


@pytest.mark.parametrize(("name", "way"), WAYS)
def test_optimisers(name, way):
    kind, start = getattr(optim, name), torch.randn(2, 3, dtype=torch.float64)

    def func(value):
        v = value.item()
        settings = {key: (v, v / 2) if key == "betas" else v for key in SETTINGS[name].split()}
        settings |= {way: True} if way else {"ns_steps": 1} if name == "Muon" else {}
        return descend(lambda p: kind(p, **settings), start, 2)

    assert_like_loop(func, VALUES, tol=0.05 if name == "Muon" else 1e-6)  # it computes in bfloat16


S = optim.lr_scheduler
SCHEDULERS = {
    "Lambda": lambda o, v: S.LambdaLR(o, lambda step: v**step),
    "Multiplicative": lambda o, v: S.MultiplicativeLR(o, lambda step: v),
    "Step": lambda o, v: S.StepLR(o, 1 + int(3 * v), v),
    "MultiStep": lambda o, v: S.MultiStepLR(o, [1, 3], v),
    "Polynomial": lambda o, v: S.PolynomialLR(o, 3, v),
    "Cosine": lambda o, v: S.CosineAnnealingLR(o, 2 + int(3 * v), v / 100),
    "Restarts": lambda o, v: S.CosineAnnealingWarmRestarts(o, 1 + int(3 * v), 2, v / 100),
    "Cyclic": lambda o, v: S.CyclicLR(o, v / 10, v, 2, mode="exp_range", gamma=v),
    "OneCycle": lambda o, v: S.OneCycleLR(o, v, 6, pct_start=v),
    "Plateau": lambda o, v: S.ReduceLROnPlateau(o, factor=v, patience=0, threshold=v / 2),
    "Sequential": lambda o, v: S.SequentialLR(o, [S.ConstantLR(o, v), S.LinearLR(o, v)], [2]),
    "Chained": lambda o, v: S.ChainedScheduler([S.ExponentialLR(o, v), S.ConstantLR(o, v, 2)]),
    "SWA": lambda o, v: optim.swa_utils.SWALR(o, v / 10, 3),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(name):
    def func(value):
        w = torch.ones(2, dtype=torch.float64, requires_grad=True)
        optimizer = optim.SGD([w], lr=value.item() / 5, momentum=0.5)
        scheduler = SCHEDULERS[name](optimizer, value.item())
        for _ in range(4):
            optimizer.zero_grad()
            (loss := w.square().sum()).backward()
            optimizer.step()
            scheduler.step(*([loss.item()] if name == "Plateau" else []))
        return w.detach()

    assert_like_loop(func, VALUES)


def test_a_number_as_a_keyword_operand():
    def func(value):
        v, xs = value.item(), [torch.ones(2, dtype=torch.float64) * value]
        torch._foreach_lerp_(xs, [xs[0].exp()], weight=v)
        return torch.mul(xs[0], other=v).lerp(value, weight=v).pow(exponent=v)

    assert_like_loop(func, VALUES)
