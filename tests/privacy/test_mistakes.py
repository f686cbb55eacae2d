"""Mistakes that would give plausible numbers."""

import copy
import dataclasses
import functools
import random
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from batching import (
    clipped_grad_sum,
    per_sample_grad,
    per_sample_grad_norm,
    private_backward,
    shared,
)

ALL = [per_sample_grad, per_sample_grad_norm, functools.partial(clipped_grad_sum, max_norm=1.0)]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def model():
    return nn.Linear(3, 1)


@pytest.fixture
def x():
    return torch.randn(4, 3)


@pytest.mark.parametrize(
    "break_off",
    [
        copy.deepcopy,
        lambda model: torch.no_grad()(model.forward),
        lambda model: lambda x: model(x).detach(),
        lambda model: model.requires_grad_(False),
    ],
)
def test_a_loss_that_reaches_no_parameter(model, x, break_off):
    loss = break_off(model)
    for make in ALL:
        with pytest.warns(UserWarning, match="reaches no parameter") as caught:
            make(loss, model)(x)
        assert caught[0].filename == __file__
    with pytest.raises(RuntimeError, match="reaches no parameter"):
        private_backward(loss, model, 1.0, 1.0, 4)(x)
    assert model.weight.grad is None


def test_a_gradient_of_zero_is_no_mistake(model, x):
    private_backward(lambda x: 0 * model(x), model, 1.0, 0, 4)(x)
    assert not model.weight.grad.any()


@dataclasses.dataclass
class Weighted:
    weights: object


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda w: w, r"extra"),
        (lambda w: UserDict(w=w, x=torch.ones(4)), r"extra\['w'\]"),
        (lambda w: [Weighted(w)], r"extra\[0\]\.weights"),
    ],
)
def test_a_list_as_long_as_the_batch(model, x, wrap, name):
    norms = per_sample_grad_norm(lambda x, extra: model(x), model)
    norms(x, wrap([1.0, 2.0]))
    norms(x, wrap(shared([1.0, 2.0, 3.0, 4.0])))
    with pytest.warns(UserWarning, match=rf"{name} has 4 entries.*torch\.tensor\("):
        norms(x, extra=wrap([1.0, 2.0, 3.0, 4.0]))


@pytest.mark.parametrize(
    ("column", "read"),
    [
        ([1.0, 2.0, 3.0, 4.0], lambda rows: torch.tensor(rows).mean()),
        (tuple("1234"), lambda rows: len("".join(rows))),
        ([{"y": n} for n in range(4)], lambda rows: rows[0]["y"]),
        (dict.fromkeys("abcd", 1), lambda rows: sum(rows.values())),
        ([list("1234"), list("5678")], lambda rows: int(rows[0][0])),
        (SimpleNamespace(y=torch.ones(4)), lambda rows: rows.y.sum()),
        (range(4), len),
    ],
)
@pytest.mark.parametrize(
    "wrap", [lambda x, rows: [rows, x], lambda x, rows: UserDict({0: rows, 1: x})]
)
def test_where_examples_are_clipped_none_reads_such_a_list(model, x, column, read, wrap):
    loss = lambda batch: model(batch[1]) * read(batch[0])
    for function in private_backward(loss, model, 1.0, 0, 1), clipped_grad_sum(loss, model, 1.0):
        with pytest.raises(ValueError, match=r"batch\[0\].* has 4 entries.*shared"):
            function(wrap(x, column))
        assert model.weight.grad is None
    want = function(wrap(x, shared(column)))
    assert_close(function(wrap(torch.cat([x, x]), column)), {n: 2 * g for n, g in want.items()})


def test_a_list_that_the_loss_ignores_can_name_the_units(model, x):
    clipped = clipped_grad_sum(lambda x, users: model(x), model, 1.0, unit=lambda x, users: users)
    assert_close(clipped(x, list("abab")), clipped(x, torch.tensor([0, 1, 0, 1])))


@pytest.mark.parametrize("value", [torch.tensor(7.0), torch.tensor([[1.0, 2, 3]])])
def test_a_shared_entry(model, x, value):
    grads = per_sample_grad(lambda batch: model(batch["x"] * batch["scale"]), model)
    with pytest.raises(ValueError, match=r"(?s)batch\['scale'\].*batching\.shared"):
        grads(UserDict(x=x, scale=value))
    assert_close(grads(UserDict(x=x, scale=shared(value)))["weight"][:, 0], x * value)


def test_an_unbatched_entry_of_a_tensordict_is_shared(model, x):
    tensordict, scale = pytest.importorskip("tensordict"), torch.arange(4.0)
    data = tensordict.TensorDict(x=x, scale=tensordict.UnbatchedTensor(scale), batch_size=[4])
    grads = per_sample_grad(lambda data: model(data["x"]) * data["scale"].data.sum(), model)
    assert_close(grads(data)["weight"][:, 0], 6 * x)


@pytest.mark.parametrize(("draw", "name"), [(random.random, "Python"), (np.random.rand, "NumPy")])
def test_one_draw_for_all_examples(model, x, draw, name):
    def loss(x):
        return model(x) * draw()

    with pytest.warns(UserWarning, match=f"draws from {name}"):
        per_sample_grad(loss, model)(x)
    per_sample_grad(loss, model, randomness="same")(x)
    assert len(per_sample_grad(loss, model, chunk_size=1)(x)["bias"].unique()) == 4


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_each_draw_from_numpy_is_noticed(model, x, kind):
    """Most draws of a twister move only its position."""
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(0))
    try:
        for _ in range(3):
            with pytest.warns(UserWarning, match="draws from NumPy"):
                per_sample_grad(lambda x: model(x) * np.random.rand(), model)(x)
            per_sample_grad(model, model)(x)
    finally:
        np.random.set_bit_generator(before)
