"""`each` over modules."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

from batching import each, vmap
from tests.entry.members import assert_like_loop, mlp, state, step_by_optimizer
from tests.oracle import assert_same


@pytest.mark.parametrize("options", [{}, {"chunk_size": 5}, {"chunk_size": "auto"}], ids=str)
def test_gradients_and_statistics_reach_the_members(options):
    models = [mlp(4 + n % 2) for n in range(12)]
    got, want, theirs = assert_like_loop(lambda m, x: m(x), models, "allow", state, **options)
    got.square().sum().backward()
    want.square().sum().backward()
    assert_same(list(map(state, models)), list(map(state, theirs)), 1e-4)


def accumulate(model, x):
    model(x).square().mean().backward()
    return model[0].weight.grad.clone()


def only_backward(model, x):
    (loss := model(x).square().mean()).backward()
    return loss.detach()


def set_data(model, x):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.9
    return model(x)


def set_attributes(model, x):
    model.eval()
    model[1].running_mean = model[1].running_mean + model[0](x).mean(0).detach()
    return model(x)


@pytest.mark.parametrize(
    "func", [step_by_optimizer, accumulate, only_backward, set_data, set_attributes]
)
def test_changes_land_in_the_members(func):
    assert_like_loop(func, [mlp() for _ in range(4)], observe=state)


def test_freezing_lands_in_the_members():
    flags = lambda model: [p.requires_grad for p in model.parameters()]
    func = lambda model, x: model.requires_grad_(False)(x)
    assert_like_loop(func, [mlp() for _ in range(3)], "allow", flags)


def test_a_member_that_comes_twice():
    a, b = mlp(), mlp()
    assert_like_loop(step_by_optimizer, [a, b, a], "allow", state)
    a, b = mlp().eval(), mlp().eval()
    assert_like_loop(lambda m, x: m(x), [a, b, a], observe=state)


def test_tied_weights_and_a_shared_backbone():
    def make(is_tied):
        model = nn.Sequential(backbone, nn.Linear(3, 3), nn.Linear(3, 3))
        model[2].weight = model[1].weight if is_tied else model[2].weight
        return model

    backbone = nn.Linear(3, 3)
    func = lambda model, x: model(x) + sum(p.sum() for p in model.parameters())
    assert_like_loop(func, [make(n % 2) for n in range(40)])


def test_recurrent_members():
    assert_like_loop(lambda m, x: m(x)[0], [nn.LSTM(3, 2) for _ in range(3)])


def test_items_that_the_function_can_also_reach():
    models, x = [nn.Linear(3, 2) for _ in range(4)], torch.randn(3)
    holder, scales = SimpleNamespace(models=models, bias=1), {models[2]: 3}
    for func, fallback in [
        (lambda m: m(x) + holder.bias, "error"),
        (lambda m: m(x) * (m is holder.models[1]), "allow"),
        (lambda m: m(x) * (m in models[2:]), "allow"),
        (lambda m: m(x) * (m == models[2]), "allow"),
        (lambda m: m(x) * scales.get(m, 1), "allow"),
    ]:
        assert_same(vmap(func, fallback=fallback)(each(models)), torch.stack([*map(func, models)]))
    rows = [torch.ones(2) for _ in range(3)]
    vmap(lambda row: row.add_(rows[0]), fallback="allow")(each(rows))
    assert [row[0] for row in rows] == [2, 3, 3]


def test_members_with_their_own_optimisers_and_schedulers():
    def make(n):
        optimizer = torch.optim.Adam((model := mlp()).parameters(), lr=0.01 + n / 999)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 1 - n / 99)

    def step(item, x):
        model, optimizer, scheduler = item
        optimizer.zero_grad()
        (loss := model[3](model[0](x)).square().mean()).backward()
        optimizer.step()
        scheduler.step()
        return loss.detach()

    observe = lambda item: (state(item[0]), item[1].state_dict(), item[2].state_dict())
    ours, theirs = (torch.manual_seed(0) and list(map(make, range(70))) for _ in range(2))
    mapped = vmap(step, (0, None), fallback="error")
    for x in torch.randn(2, 5, 3):
        assert_same(mapped(each(ours), x), torch.stack([step(item, x) for item in theirs]), 1e-4)
    rounded = functools.partial(pytree.tree_map_only, float, torch.tensor)
    assert_same(*(rounded(list(map(observe, x))) for x in (ours, theirs)), 1e-4)


def test_a_member_that_counts_in_its_class():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return x * Counting.calls

    models = [Counting(1, 1) for _ in range(3)]
    assert vmap(lambda m: m(torch.ones(())), fallback="allow")(each(models)).tolist() == [1, 2, 3]


def test_transforms_of_a_member():
    def func(model, x):
        loss = lambda own: torch.func.functional_call(model, own, x).square().sum()
        return torch.func.grad(loss)(dict(model.named_parameters()))["weight"]

    assert_like_loop(func, [nn.Linear(3, 2) for _ in range(3)])
    inner = lambda models, x: vmap(lambda model: model(x), fallback="error")(each(models))
    assert_like_loop(inner, [[nn.Linear(3, 2), nn.Linear(3, 2)] for _ in range(3)])


@pytest.mark.parametrize("is_inside", [False, True])
def test_what_a_member_has_not_used_gets_no_gradient(is_inside):
    def func(model, x):
        first = model[0](x)
        loss = (first if model[0].bias[0] > 0 else model[1](x)).square().sum()
        if is_inside:
            loss.backward()
        return loss

    models = [nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)]) for _ in range(6)]
    for n, model in enumerate(models):
        nn.init.constant_(model[0].bias, n % 2 - 0.5)
    got, want, theirs = assert_like_loop(func, models, "allow", state)
    if not is_inside:
        (got.sum() + want.sum()).backward()
    assert models[0][0].weight.grad is None
    assert_same(list(map(state, models)), list(map(state, theirs)), 1e-4)


def test_sparse_gradients_stay_sparse():
    models = [nn.Embedding(4, 2, sparse=True) for _ in range(3)]
    vmap(lambda m: m(torch.tensor([1])), fallback="allow")(each(models)).sum().backward()
    assert all(model.weight.grad.is_sparse for model in models)


def test_members_with_weight_norm_or_backward_hooks():
    models = [mlp() for _ in range(3)]
    for model in models:
        nn.utils.parametrizations.weight_norm(model[3])
    assert_like_loop(step_by_optimizer, models, observe=state)
    for model in models:
        model[3].register_full_backward_hook(lambda _, grads, __: (F.normalize(grads[0], dim=0),))
    assert_like_loop(step_by_optimizer, models, "allow", state)


def test_a_member_that_is_looped_out_of_turn_moves_once():
    def func(model, x):
        result = model(x)
        if model[0].out_features == 5:
            log.append(result.numpy(force=True))
        return result

    log = []
    assert_like_loop(func, [mlp(), mlp(), mlp(5), mlp(5), mlp()], "allow", state)


def test_an_error_leaves_the_members_as_they_were():
    def func(item):
        step_by_optimizer(item["model"], torch.ones(2, 3).cumsum(0))
        return torch.tensor({"good": 1}[item["kind"]])

    items = [{"model": mlp(), "kind": kind} for kind in ("good", "bad", "good")]
    before = copy.deepcopy([state(item["model"]) for item in items])
    with pytest.raises(KeyError, match="bad"):
        vmap(func)(each(items))
    assert_same([state(item["model"]) for item in items], before)
