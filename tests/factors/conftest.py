import pytest
import torch
from torch.library import _scoped_library

from batching.gradients.factors import runs
from batching.kernels import precision


@pytest.fixture
def in_factors(monkeypatch):
    """Small layers take the ways of large ones."""
    monkeypatch.setattr(runs, "_SMALL_ON_CPU", 0)


@pytest.fixture(params=["host", "accelerator"])
def kind_of_device(request, monkeypatch):
    """The CPU as itself, or with an accelerator's ways: no value is read, no half converted."""
    if request.param == "host":
        yield request.param
        return

    def product(left, right, out_dtype, *, out=None):
        return torch.bmm(left.to(out_dtype), right.to(out_dtype), out=out)

    def are_halves(left, right):
        return left.dtype == right.dtype and left.dtype in precision.HALVES

    monkeypatch.setattr(precision, "is_readable", lambda tensor: False)
    monkeypatch.setattr(precision, "multiplies_halves", are_halves)
    with _scoped_library("aten", "IMPL") as library:
        library.impl("bmm.dtype", product, "CPU")
        library.impl("bmm.dtype_out", product, "CPU")
        yield request.param


@pytest.fixture
def reduced_float32():
    """Products may round their operands to TF32 or bfloat16, where the device has those."""
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")
