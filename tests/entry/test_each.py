"""`each` over numbers, tensors, functions and containers."""

import copy
import functools
import pickle
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import batching
from batching import each, vmap
from tests.entry.members import assert_like_loop, mlp
from tests.oracle import assert_same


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


def test_what_items_share_is_changed_in_turn():
    def func(item, x):
        item["counter"]["calls"] += 1
        return x * item["counter"]["calls"] + item["row"].sum()

    counter = {"calls": 0}
    items = [{"counter": counter, "row": torch.ones(1 + n // 4)} for n in range(5)]
    assert_like_loop(func, items, "allow", lambda item: item["counter"])


def test_closures_run_together_and_keep_their_state():
    def make(n):
        calls, scale = 0, torch.full((3,), float(n))

        def func(x, depth=n % 2):
            nonlocal calls
            calls += 1
            return func(x, depth - 1) if depth else x * scale + calls

        return functools.partial(func)

    ours, theirs, x = [*map(make, range(70))], [*map(make, range(70))], torch.randn(3)
    mapped = vmap(lambda func: func(x), fallback="error")
    for _ in range(2):
        assert_same(mapped(each(ours)), torch.stack([func(x) for func in theirs]))


LAYOUTS = {
    "transposed": lambda: torch.arange(6.0).view(3, 2).t(),
    "gaps": lambda: torch.arange(12.0).view(3, 4)[:, :2],
    "expanded": lambda: torch.ones(1, 2).expand(3, 2),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_items_keep_their_layout(name):
    def func(x):
        x.reshape(-1).add_(1)
        return x + x.is_contiguous()

    ours, theirs = ([LAYOUTS[name]() for _ in range(3)] for _ in range(2))
    fallback = "error" if name == "transposed" else "allow"
    assert_same(vmap(func, fallback=fallback)(each(ours)), torch.stack([*map(func, theirs)]))
    assert_same(ours, theirs)


def test_a_leaf_stays_a_leaf():
    leaves = [torch.ones(2, requires_grad=True) for _ in range(3)]
    with pytest.raises(RuntimeError, match="leaf Variable"):
        vmap(lambda x: x.add_(1), fallback="allow")(each(leaves))
    vmap(lambda x: x.detach_(), fallback="allow")(each(leaves))
    assert not any(x.requires_grad or x[0] != 1 for x in leaves)


def test_numpy_scalars():
    assert_like_loop(lambda n, x: x[n], list(numpy.arange(200) % 2))
    with pytest.warns(batching.FallbackWarning, match=r"differ in a numpy\.float64"):
        assert_like_loop(lambda n, x: x * n, list(numpy.linspace(0, 1, 200)), "warn")


@pytest.mark.parametrize("func", [lambda a, b: a.add_(1) + b, lambda a, b: b.add_(1) + a])
def test_items_with_the_memory_of_another_argument(func):
    x = torch.arange(3.0)
    assert vmap(func, fallback="allow")(each(list(x)), x).tolist() == [2, 4, 6]
    assert x.tolist() == [1, 2, 3]
