import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from batching import vmap
from tests.oracle import assert_like_loop

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def test_a_score_that_reads_its_example():
    def f(q, bias):
        return flex_attention(q, q.sin(), q.cos(), lambda s, b, h, i, j: s + bias[i, j] * h + b)

    q, bias = torch.randn(3, 2, 2, 16, 8), torch.randn(3, 16, 16)
    assert_like_loop(f, q, bias)
    assert_like_loop(f, q[0], bias, in_dims=(None, 0))


def test_a_block_mask_for_each_example():
    def f(q, documents):
        same = lambda b, h, i, j: documents[i] == documents[j]
        mask = create_block_mask(same, None, None, 16, 16, device="cpu")
        return flex_attention(q, q[:, :1], q[:, 1:], block_mask=mask, enable_gqa=True)

    assert_like_loop(f, torch.randn(3, 2, 2, 16, 8), torch.randint(3, (3, 16)))


def test_nested_maps_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        f = lambda q: flex_attention(q, q, q)
        got = vmap(vmap(f, fallback="error"), fallback="error")(q := torch.randn(2, 3, 1, 2, 8, 8))
        torch.testing.assert_close(got[1, 2], f(q[1, 2]))
