"""Modules that the function returns."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

from batching import each, vmap
from tests.entry.members import mlp, state, step_by_optimizer
from tests.oracle import assert_same


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}], ids=str)
def test_an_ensemble_is_built(options):
    models = vmap(mlp, batch_size=5, randomness="different", fallback="error", **options)()
    tensors = [x for model in models for x in model.state_dict().values()]
    assert len({x.untyped_storage().data_ptr() for x in tensors}) == len(tensors)
    assert len({model[0].weight[0, 0].item() for model in models}) == 5
    for model in pickle.loads(pickle.dumps(models)):
        assert type(model[0].weight) is nn.Parameter
        step_by_optimizer(model, torch.randn(5, 3))
        assert model[1].num_batches_tracked == 2


def test_trained_modules_are_returned():
    start, backbone, xs = mlp(), nn.Linear(3, 3).requires_grad_(False), torch.randn(4, 5, 3)

    def fit(x):
        model = nn.Sequential(backbone, copy.deepcopy(start))
        optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
        model(x).square().mean().backward()
        optimizer.step()
        return {"model": model, "best": copy.deepcopy(model[1][0].state_dict())["bias"]}

    got, want = vmap(fit, fallback="error")(xs), list(map(fit, xs))
    assert_same(list(map(state, got["model"])), [state(x["model"]) for x in want], 1e-4)
    assert_same(got["best"], torch.stack([x["best"] for x in want]), 1e-4)
    assert all(model[0] is backbone for model in got["model"])


def test_a_returned_member_is_the_member():
    models = [mlp(4 + n % 2) for n in range(6)]
    got = vmap(lambda model: model.eval(), fallback="allow")(each(models))
    assert got == models and not any(model[1].training for model in models)


def test_a_module_with_a_closure_over_itself():
    def make(x):
        model = nn.Linear(1, 1, bias=False)
        model.weight.data.copy_(x)
        model.read = lambda: model.weight.item()
        return model

    models = vmap(make, randomness="different", fallback="allow")(torch.arange(3.0))
    assert [model.read() for model in models] == [0, 1, 2]


@pytest.mark.parametrize("make", [mlp, functools.partial(copy.deepcopy, mlp())])
def test_an_output_leads_back_to_the_module_beside_it(make):
    def build(x):
        model = make()
        return model, model(x)

    def fit(x):
        optimizer = torch.optim.SGD((model := make()).parameters(), lr=0.1)
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return model, loss, model(x).detach()

    xs = torch.randn(3, 5, 3)
    models, outputs = vmap(build, randomness="different", fallback="allow")(xs)
    outputs.square().sum().backward()
    for model, x in zip(models, xs):
        (want,) = torch.autograd.grad(model(x).square().sum(), model[3].weight)
        assert_same(model[3].weight.grad, want)
    models, _, outputs = vmap(fit, randomness="different", fallback="error")(xs)
    assert_same(outputs, torch.stack([model(x) for model, x in zip(models, xs)]), 1e-4)


def test_numbers_in_a_returned_module():
    def make(rate):
        model = nn.Dropout(rate.item())
        model.history = [{"is_high": model.p > 0.5}]
        return model

    rates = torch.rand(70, dtype=torch.float64)
    got = vmap(make, fallback="error")(rates)
    assert [(x.p, x.history) for x in got] == [(x.p, x.history) for x in map(make, rates)]
    assert type(got[0].p) is float
