"""`each`, and modules that the function returns."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import batching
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


@pytest.mark.parametrize("options", [{}, {"chunk_size": 5}, {"chunk_size": "auto"}], ids=str)
def test_gradients_and_statistics_reach_the_members(options):
    models = [mlp(4 + n % 2) for n in range(12)]
    got, want, theirs = assert_like_loop(lambda m, x: m(x), models, "allow", state, **options)
    got.square().sum().backward()
    want.square().sum().backward()
    assert_same(list(map(state, models)), list(map(state, theirs)), 1e-4)


def step_by_optimizer(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
    return loss.detach()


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


def test_values_of_any_form():
    def func(item, x):
        scale = {"double": 2, "half": 0.5}[item["kind"]]
        item["log"].append(x.sum() + item["row"].sum())
        return item["options"].act(x).sum() * scale + item["row"].sum()

    items = [
        {
            "kind": ["double", "half"][n % 2],
            "row": torch.randn(1 + n % 3),
            "options": SimpleNamespace(act=F.relu),
            "log": [],
        }
        for n in range(120)
    ]
    assert_like_loop(func, items, observe=lambda item: item["log"])


def test_numbers_keep_their_type_and_sign():
    items = [0.0, -0.0, 1, True, 1.0, float("nan"), 2**70]
    func = lambda n, x: torch.tensor(len(repr(n)))
    assert_like_loop(func, items, "allow")


def test_beside_tensors_and_by_keyword():
    rows, x = [torch.randn(2) for _ in range(3)], torch.randn(3)
    got = vmap(lambda batch, *, row: batch["x"] * batch["row"] + row, fallback="error")(
        {"x": x, "row": each(rows)}, row=each(iter(rows))
    )
    assert_same(got, (x[:, None] + 1) * torch.stack(rows))


def test_a_write_reaches_overlapping_rows_in_order():
    x = torch.zeros(4)
    vmap(lambda row: row.add_(1).sum(), fallback="allow")(each([x[:2], x[1:3], x[2:]]))
    assert x.tolist() == [1, 2, 2, 1]


def test_errors_name_each():
    with pytest.raises(ValueError, match=r"batching\.each"):
        vmap(lambda model: model)([mlp(), mlp()])
    with pytest.raises(ValueError, match=r"(?s)a  2  \(the items of each\).*b  3"):
        vmap(lambda a, b: b)(each([1, 2]), torch.ones(3))
    with pytest.raises(TypeError, match="in a list"):
        each({"lr": 0.1})
    assert pickle.loads(pickle.dumps(each([1, 2]))).items == (1, 2)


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


def test_gradient_functions_take_unpadded_rows():
    model = nn.EmbeddingBag(10, 2)
    rows = [{"ids": torch.randint(10, (2 + n % 2,)), "name": "ab"[n % 2]} for n in range(40)]

    def loss(row):
        assert row["ids"].shape[0] == 1
        return model(row["ids"]).square().sum() * (2 if row["name"] == "a" else 1)

    want = torch.stack(
        [torch.autograd.grad(loss({**x, "ids": x["ids"][None]}), model.weight)[0] for x in rows]
    )
    assert_same(batching.per_sample_grad(loss, model, fallback="error")(each(rows))["weight"], want)
    scales = (1 / want.flatten(1).norm(dim=1)).clamp(max=1)
    batching.private_backward(loss, model, max_norm=1.0, noise_multiplier=0, batch_size=1)(
        each(rows)
    )
    assert_same(model.weight.grad, (want * scales[:, None, None]).sum(0), 1e-4)


def test_numbers_that_differ_run_together():
    def func(item, x):
        item["total"] += x.sum().item() * item["rate"]
        for _ in range(item["steps"]):
            x = x * item["rate"]
        return -x if item["flips"] else x

    items = [{"rate": n / 90, "steps": n % 3, "flips": n % 2 == 0, "total": 0.0} for n in range(90)]
    assert_like_loop(func, items, observe=lambda item: item["total"])


def test_a_sweep_over_optimisers():
    start = nn.Linear(3, 1)

    def fit(settings, x):
        model = copy.deepcopy(start)
        kind = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[settings["kind"]]
        optimizer = kind(model.parameters(), lr=settings["lr"])
        model(x).square().mean().backward()
        optimizer.step()
        return model.weight.detach()

    assert_like_loop(fit, [{"kind": ("adam", "sgd")[n % 2], "lr": n / 999} for n in range(150)])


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


def test_what_items_share_is_changed_in_turn():
    def func(item, x):
        item["counter"]["calls"] += 1
        return x * item["counter"]["calls"] + item["row"].sum()

    counter = {"calls": 0}
    items = [{"counter": counter, "row": torch.ones(1 + n // 4)} for n in range(5)]
    assert_like_loop(func, items, "allow", lambda item: item["counter"])
