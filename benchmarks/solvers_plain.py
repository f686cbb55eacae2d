"""Jobs that optimise or integrate, written for one example with other people's code.

Each takes the number of examples, and returns a function of one example and its arguments.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn, optim
from torchdiffeq import odeint, odeint_adjoint
from torchmin import minimize

JOBS = {}


def job(make):
    JOBS[make.__name__] = make
    return make


def regression():
    x = torch.randn(96, 8)
    y = (x[:, :1] * x[:, 1:2]).tanh()
    return (
        nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)),
        (x[:64], y[:64]),
        (x[64:], y[64:]),
    )


def train_step(model, optimizer, x, y):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()


@job
def learning_rate_sweep(n):
    start, train, (x, y) = regression()

    def fit(rate):
        model = copy.deepcopy(start)
        optimizer = optim.AdamW(model.parameters(), lr=rate.item())
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        for _ in range(20):
            train_step(model, optimizer, *train)
            schedule.step()
        return F.mse_loss(model(x), y).detach()

    return fit, (torch.logspace(-3, -1, n),)


@job
def early_stopping(n):
    start, train, (x, y) = regression()

    def fit(rate):
        model = copy.deepcopy(start)
        optimizer, best, waited = optim.Adam(model.parameters(), lr=rate.item()), float("inf"), 0
        for _ in range(40):
            train_step(model, optimizer, *train)
            with torch.no_grad():
                loss = F.mse_loss(model(x), y).item()
            if loss < best:
                best, waited, kept = loss, 0, copy.deepcopy(model.state_dict())
            elif (waited := waited + 1) == 3:
                break
        return kept["2.weight"]

    return fit, (torch.logspace(-3, -1, n),)


def valley(x):
    return (10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@job
def lbfgs(n):
    def descend(start):
        x = start.clone().requires_grad_()
        optimizer = optim.LBFGS([x], max_iter=10, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := valley(x)).backward()
            return loss

        optimizer.step(closure)
        return x.detach()

    return descend, (0.5 * torch.randn(n, 3),)


@job
def bfgs(n):
    return lambda x: minimize(valley, x, method="bfgs", max_iter=10).x, (0.5 * torch.randn(n, 3),)


@job
def conjugate_gradients(n):
    return lambda x: minimize(valley, x, method="cg", max_iter=10).x, (0.5 * torch.randn(n, 3),)


def oscillate(solver, y, mu, **options):
    def slope(t, y):
        return torch.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    return solver(slope, y, torch.linspace(0, 2, 3), rtol=1e-4, atol=1e-6, **options)[-1]


def oscillators(n):
    return torch.randn(n, 2), 0.5 + 2 * torch.rand(n)


@job
def dopri5(n):
    return lambda y, mu: oscillate(odeint, y, mu), oscillators(n)


@job
def dopri5_gradient(n):
    def slope(y, mu):
        mu = mu.clone().requires_grad_()
        return torch.autograd.grad(oscillate(odeint, y, mu).sum(), mu)[0]

    return slope, oscillators(n)


@job
def adjoint_gradient(n):
    def slope(y, mu):
        mu = mu.clone().requires_grad_()
        return torch.autograd.grad(
            oscillate(odeint_adjoint, y, mu, adjoint_params=(mu,)).sum(), mu
        )[0]

    return slope, oscillators(n)
