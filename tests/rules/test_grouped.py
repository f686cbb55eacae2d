import itertools

import pytest
import torch

from batching import vmap
from tests.oracle import assert_like_loop

ENDS = torch.tensor([[2, 2, 6], [0, 5, 6], [3, 4, 5]], dtype=torch.int32)


def product(a, b, ends):
    used = torch.arange(6)[:, None] < ends[-1]
    return torch._grouped_mm(a.where(used, 0), b, ends).where(used, 0)


@pytest.mark.parametrize("in_dims", list(itertools.product([0, None], repeat=3))[:-1])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_mm(in_dims, transposed):
    a, b = (
        torch.randn(3, 6, 8),
        torch.randn(3, 3, 4, 8).mT if transposed else torch.randn(3, 3, 8, 4),
    )
    given = a.requires_grad_(), b.requires_grad_(), ENDS
    args = [x if dim == 0 else x[0] for x, dim in zip(given, in_dims)]
    assert_like_loop(product, *args, in_dims=in_dims)


def test_nested():
    a, b, ends = torch.randn(2, 3, 6, 8), torch.randn(3, 8, 4), torch.stack([ENDS, ENDS.flip(0)])
    assert_like_loop(vmap(lambda a, ends: product(a, b, ends), fallback="error"), a, ends)
