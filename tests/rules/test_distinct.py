import pytest
import torch

from batching import vmap
from tests.oracle import assert_like_loop
from tests.rules.layouts import assert_all_layouts, assert_raises_like_loop, ints, padded

FUNCTIONS = pytest.mark.parametrize("func", [torch.unique, torch.unique_consecutive])


def everything(func, **options):
    def call(x):
        extras = func(x, return_inverse=True, return_counts=True, **options)
        counts = func(x, return_counts=True, **options)[1]
        return [padded(result, 64) for result in (func(x, **options), *extras, counts)]

    return call


@FUNCTIONS
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.bool])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 4)])
def test_values(func, dtype, shape):
    assert_all_layouts(everything(func), ints(-2, 3, 4, *shape).to(dtype), grad=False)


@FUNCTIONS
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((6,), 0), ((6,), -1), ((8, 2), 0), ((3, 9), 1), ((2, 6, 5), -2), ((0, 2), 0)],
)
def test_slices(func, shape, dim):
    assert_all_layouts(everything(func, dim=dim), ints(-1, 1, 4, *shape).float(), grad=False)


@FUNCTIONS
def test_every_nan_is_distinct(func):
    nan = float("nan")
    assert_like_loop(everything(func), torch.tensor([[nan, 1, nan, 1], [2, 2, nan, nan]]))


def test_examples_with_equally_many_values_run_together():
    calls = []
    x = torch.rand(50, 3).repeat(1, 2)
    assert vmap(lambda v: (calls.append(None), v.unique())[1])(x).shape == (50, 3)
    assert len(calls) == 1


@FUNCTIONS
def test_a_missing_dim_raises(func):
    assert_raises_like_loop(lambda x: func(x, dim=2), ints(0, 2, 2, 3, 3))
