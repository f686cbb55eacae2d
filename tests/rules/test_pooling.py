import pytest
import torch
import torch.nn.functional as F

from batching import vmap
from tests.rules.layers import assert_any_mapping, randn


@pytest.mark.parametrize("space", [1, 2, 3])
@pytest.mark.parametrize("rows", [(), (2,)])
def test_unpooling(space, rows):
    pool, unpool = (getattr(F, f"max_{name}{space}d") for name in ("pool", "unpool"))

    def f(x, y):
        return unpool(pool(x, 2), pool(y, 2, return_indices=True)[1], 2)

    shape = 3, *rows, 2, *[4] * space
    assert_any_mapping(f, randn(*shape), randn(*shape).detach())


def test_unpooling_checks_its_indices():
    with pytest.raises(RuntimeError, match="index"):
        vmap(F.max_unpool1d)(torch.ones(2, 1, 2), torch.tensor([[[0, 4]], [[0, 2]]]), kernel_size=2)


@pytest.mark.parametrize("space", [2, 3])
@pytest.mark.parametrize("rows", [(), (2,)])
def test_fractional_pooling(space, rows):
    pool = getattr(F, f"fractional_max_pool{space}d")
    f = lambda x, samples: pool(x, 2, 3, return_indices=True, _random_samples=samples)
    samples = torch.rand(3, *(rows or (1,)), 2, space, dtype=torch.float64)
    assert_any_mapping(f, randn(3, *rows, 2, *[7] * space), samples)


@pytest.mark.parametrize("space", [1, 2, 3])
@pytest.mark.parametrize("options", [{"size": 5}, {"scale_factor": 1.7}])
def test_nearest_exact_upsampling(space, options):
    f = lambda x: F.interpolate(x, mode="nearest-exact", **options)
    assert_any_mapping(f, randn(3, 2, 2, *[3] * space))
