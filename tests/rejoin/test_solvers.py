"""The jobs of the solvers' benchmark, on a few examples."""

import pytest
import torch

from batching import vmap
from benchmarks.solvers_plain import JOBS
from tests.oracle import assert_same, loop


@pytest.fixture
def doubles():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", JOBS)
def test_job(name, doubles):
    func, args = JOBS[name](48)
    got = vmap(func, fallback="error")(*args)
    assert_same(got[::8], loop(func)(*(x[::8] for x in args)), 1e-5)
