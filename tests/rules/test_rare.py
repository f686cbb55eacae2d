"""Rules for operators that the other tests and the slice of the sweep do not reach."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad

from batching import FallbackError, vmap
from tests.oracle import assert_like_loop
from tests.rules.layouts import assert_raises_like_loop, floats

aten = torch.ops.aten
MASK = torch.tensor([True, False, True])
REPEATED = torch.tensor([0, 0, 1, 2])


def batch_norm_into(x):
    outs = {name: x.new_empty(0) for name in ("out", "save_mean", "save_invstd")}
    statistics = x[0].clone(), x[1].abs()
    return aten._native_batch_norm_legit(x, None, None, *statistics, False, 0.1, 1e-5, **outs)[0]


def batch_norm_backward(x):
    saved = x.mean(0), x.var(0).rsqrt()
    reserve = torch.empty(0, dtype=torch.uint8)
    settings = True, 1e-5, [True] * 3, reserve
    return aten.batch_norm_backward(x.sin(), x, x[0], None, None, *saved, *settings)


CALLS = {
    "addr of mixed dtypes": lambda x: torch.addr(x.float(), x[:, 0], x[0].int()),
    "batch norm, no statistics": lambda x: aten._native_batch_norm_legit(
        x, x[0], x[1], True, 0.1, 1e-5
    ),
    "batch norm, out": batch_norm_into,
    "batch norm, backward": batch_norm_backward,
    "masked_select_backward": lambda x: aten.masked_select_backward(x[1, :2], x[0], MASK),
    "scatter of another dtype": lambda x: x.select_scatter(x[0].float().cos(), 0, 1),
    "consecutive rows": lambda x: aten.unique_dim_consecutive(x[REPEATED], 0, True, True),
    "rrelu_ in evaluation": lambda x: F.rrelu(x.clone(), inplace=True),
    "rrelu_with_noise": lambda x: aten.rrelu_with_noise(x, torch.empty_like(x)),
    "median of nothing": lambda x: x[:0].median(),
    "scatter_": lambda x: x.clone().scatter_(1, x.argmax(1, keepdim=True), 7.0),
    "polygamma_": lambda x: (x.abs() + 1).polygamma_(1),
}


@pytest.mark.parametrize("f", CALLS.values(), ids=CALLS)
def test_like_the_loop(f):
    assert_like_loop(f, floats(5, 4, 3))


def test_what_a_batch_dim_would_make_valid_still_raises():
    assert_raises_like_loop(torch.tril, floats(3, 3), match="at least 2 dimensions")
    assert_raises_like_loop(
        lambda x: x.clone().fill_(x), floats(3, 3), match="0-d(imension)? value"
    )


def test_an_assertion_holds_for_every_example():
    f = lambda x: (torch._assert_async(x > 0, "too low"), x)[1]
    assert_like_loop(f, torch.tensor([1.0, 2.0]))
    assert_raises_like_loop(f, torch.tensor([1.0, -2.0]))


def test_sparse_gradients_are_a_reported_fallback():
    f = grad(lambda table, ids: F.embedding(ids, table, sparse=True).sum())
    with pytest.raises(FallbackError, match="sparse"):
        vmap(f, (None, 0), fallback="error")(floats(4, 2), torch.randint(4, (3, 2)))
