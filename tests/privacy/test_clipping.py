"""Groups, examples that are not finite, units, and the options of all gradient functions."""

import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from batching import clipped_grad_sum, per_sample_grad, per_sample_grad_norm, shared
from batching.gradients.collect.clipping import ClippedSum
from tests.gradients.loop import loop_grads, total_norms
from tests.privacy.reference import clipped_by_loop, flat, loss_of

GROUPS = {"encoder.0.*": 0.05, "encoder.*": 0.2, "*": 0.5}
IDS = [7, 3, 7, 7, 1, 3, 9, 7, 7, 2, 1, 7, 5, 3]


def splitting(model):
    return lambda x, y, w, *rest: loss_of(model)(x, y, w) * [1, -2][int(y) % 2]


def looping(model):
    return lambda x, y, w, *rest: loss_of(model)(torch.from_numpy(x.numpy()), y, w)


def checkpointing(model):
    return lambda x, y, w, *rest: checkpoint(loss_of(model), x, y, w, use_reentrant=False)


@pytest.mark.parametrize("chunk_size", [None, 4, "auto"])
@pytest.mark.parametrize("make_loss", [loss_of, splitting, looping, checkpointing])
@pytest.mark.parametrize(("max_norm", "ids"), [(GROUPS, None), (1.0, IDS), (GROUPS, IDS)])
def test_like_the_loop(model, batch, chunk_size, make_loss, max_norm, ids):
    batch[2][4] = math.nan
    loss = make_loss(model)
    clipped = clipped_grad_sum(
        loss,
        model,
        max_norm,
        nonfinite="zero",
        unit=ids and (lambda *batch: torch.tensor(ids)),
        return_losses=True,
        return_norms=True,
        chunk_size=chunk_size,
        fallback="allow",
    )
    sums, norms = clipped_by_loop(loss, model, batch, max_norm, ids)
    losses = loop_grads(loss, model, *batch)[1]
    assert_close(clipped(*batch), (sums, losses, norms), equal_nan=True)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_what_is_not_finite_in_one_group_leaves_all(model, batch, bad):
    def loss(x, y, w, z):
        return loss_of(model)(x, y, w) + (model.spare * z).sum()

    z = torch.zeros(14).index_fill(0, torch.tensor(3), bad)
    others = [torch.cat([each[:3], each[4:]]) for each in (*batch, z)]
    clipped = clipped_grad_sum(loss, model, GROUPS, nonfinite="zero", return_norms=True)
    sums, norms = clipped(*batch, z)
    assert_close(sums, clipped(*others)[0])
    assert norms["*"].isfinite().tolist() == [n != 3 for n in range(14)]
    assert flat(clipped_grad_sum(loss, model, 1.0)(*batch, z)).isnan().any()


@pytest.mark.parametrize(
    "form",
    [
        lambda ids: [f"user {n}" for n in ids],
        lambda ids: list(torch.tensor(ids)),
        lambda ids: torch.tensor(ids)[:, None] + 2**60,
        lambda ids: np.array(ids),
    ],
)
def test_ids_in_any_form(model, batch, form):
    clipped = clipped_grad_sum(loss_of(model), model, 1.0, unit=lambda *batch: batch[3])
    want = clipped_by_loop(loss_of(model), model, batch, 1.0, IDS)[0]
    assert_close(clipped(*batch, shared(form(IDS))), want)


@pytest.mark.parametrize("ids", [[1, 2], None, torch.ones(14, 2), [math.nan] * 14, "a" * 14])
def test_bad_ids(model, batch, ids):
    with pytest.raises(ValueError, match=r"unit (returned|gives)"):
        clipped_grad_sum(loss_of(model), model, 1.0, unit=lambda *batch: ids)(*batch)


@pytest.mark.parametrize("ids", [None, IDS])
def test_a_chunk_that_runs_again_counts_once(model, batch, ids, monkeypatch):
    clipped = clipped_grad_sum(splitting(model), model, 1.0, unit=ids and (lambda *batch: ids))
    close, calls = ClippedSum.close, []

    def close_and_fail(self):
        close(self)
        calls.append(self.count)
        if self.count > 2:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(ClippedSum, "close", close_and_fail)
    assert_close(clipped(*batch), clipped_by_loop(splitting(model), model, batch, 1.0, ids)[0])
    assert sum(calls) > 14


def test_a_recomputation_that_differs_keeps_the_bound():
    model, scales = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), iter(range(1, 1000, 10))

    def loss(x):
        return checkpoint(lambda x: model(x * next(scales)), x, use_reentrant=False).sum()

    sums = clipped_grad_sum(loss, model, 0.1, chunk_size=None, fallback="allow")(torch.ones(4, 3))
    assert 0 < flat(sums).norm() <= 0.4 * (1 + 1e-6)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"max_norm": {"encoder.*": 1}}, r"no pattern of max_norm matches spare, embed\.weight"),
        ({"max_norm": {"decoder.*": 1, "*": 1}}, r"'decoder\.\*' of max_norm matches no"),
        ({"max_norm": {"*": 1, "encoder.*": 1}}, r"'encoder\.\*' of max_norm gets no parameter"),
        ({"max_norm": {"*": 0}}, r"max_norm\['\*'\] is 0"),
        ({"max_norm": {}}, "max_norm is empty"),
        ({"parameters": ["encoder.*", "conv.*"]}, r"'conv\.\*' of parameters matches no"),
        ({"parameters": [torch.ones(2)]}, "parameters has a tensor"),
        ({"nonfinite": "skip"}, "nonfinite is 'skip'"),
        ({"unit": [1, 2]}, "unit is a list"),
        ({"group": 2}, "group is 2"),
    ],
)
def test_bad_options(model, batch, options, text):
    with pytest.raises((ValueError, TypeError), match=text):
        clipped_grad_sum(loss_of(model), model, **{"max_norm": 1.0, **options})(*batch)


def test_parameters(model, batch):
    loss, patterns = loss_of(model), ["encoder.0.*", "head.weight"]
    grads = loop_grads(loss, model, *batch)[0]
    want = {name: grads[name] for name in ("embed.weight", "encoder.0.weight", "encoder.0.bias")}
    assert_close(per_sample_grad(loss, model, parameters=patterns)(*batch), want)
    assert_close(per_sample_grad_norm(loss, model, parameters=patterns)(*batch), total_norms(want))
    sums = clipped_grad_sum(loss, model, math.inf, parameters="encoder.0.bias")(*batch)
    assert_close(sums, {"encoder.0.bias": grads["encoder.0.bias"].sum(0)})


@pytest.mark.parametrize("ids", [None, IDS])
def test_aux_comes_last_and_in_the_order_of_the_batch(model, batch, ids):
    def loss(x, y, w):
        return loss_of(model)(x, y, w), {"logits": model(x)[0]}

    options = {"has_aux": True, "return_losses": True, "chunk_size": 5}
    want = loop_grads(loss_of(model), model, *batch)[1], {"logits": model(batch[0])}
    unit = ids and (lambda *batch: ids)
    assert_close(clipped_grad_sum(loss, model, 1.0, unit=unit, **options)(*batch)[1:], want)
    assert_close(per_sample_grad(loss, model, **options)(*batch)[1:], want)
    assert_close(per_sample_grad_norm(loss, model, **options)(*batch)[1:], want)


def test_progress(model, batch, capsys):
    clipped_grad_sum(loss_of(model), model, 1.0, chunk_size=5, progress=True)(*batch)
    assert "14/14" in capsys.readouterr().err


def test_the_options_survive_pickling():
    model, x = nn.Linear(3, 1), torch.randn(6, 3)
    clipped = clipped_grad_sum(model, model, {"w*": 0.1}, parameters=["weight"], return_norms=True)
    assert_close(pickle.loads(pickle.dumps(clipped))(x), clipped(x))
