"""Every way to name the dims of a reduction, on examples of every rank, empty ones included."""

import itertools
from functools import partial

import pytest
import torch

from batching import vmap
from tests.oracle import assert_like_loop, assert_same, loop

REDUCTIONS = ["all", "any", "amax", "amin", "aminmax", "argmax", "argmin", "count_nonzero"]
REDUCTIONS += ["cummax", "cumprod", "cumsum", "hash_tensor", "logcumsumexp", "logsumexp", "max"]
REDUCTIONS += ["mean", "median", "min", "mode", "nanmean", "nanmedian", "nansum", "norm", "prod"]
REDUCTIONS += ["std", "std_mean", "sum", "var", "var_mean", "vector_norm"]


def outcome(transform, func, xs, dim):
    try:
        return transform(func, dim)(xs)
    except (RuntimeError, IndexError, TypeError):
        return "raises"


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", REDUCTIONS)
def test_dims(name):
    reduce = getattr(torch.linalg if name == "vector_norm" else torch, name)
    dims = [{}, *({"dim": dim} for dim in (None, (), 0, -1, (0,), (1, 0)))]
    compared = 0
    for shape, dim, keep in itertools.product(
        [(), (2,), (2, 4), (0, 2)], dims, [{}, {"keepdim": True}]
    ):
        func, xs = partial(reduce, **dim, **keep), torch.randn(*shape, 3)
        want = outcome(loop, func, xs, -1)
        if not isinstance(want, str):
            got = vmap(func, -1, fallback="error")(xs)
            if name == "hash_tensor":
                got, want = got.view(torch.int64), want.view(torch.int64)
            assert_same(got, want)
            compared += 1
    assert compared


@pytest.mark.parametrize("reduce", [torch.max, torch.min, torch.median, torch.nanmedian])
def test_ties_share_the_gradient(reduce):
    rows = [[1, 1, 1.0], [0, 2, 2], [torch.inf, 0, 0], [torch.nan, 1, torch.nan]]
    assert_like_loop(reduce, torch.tensor(rows, requires_grad=True))
