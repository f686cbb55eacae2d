import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.oracle import assert_like_loop
from tests.rules.layers import assert_any_mapping, assert_sample_grads, randn, with_grads

OPTIONS = [{}, {"stride": 2, "padding": 1}, {"dilation": 2, "padding": 3}, {"groups": 2}]
OPTIONS += [{"padding": "same"}, {"padding": 1, "padding_mode": "circular", "bias": False}]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("space", [1, 2, 3])
@pytest.mark.parametrize("leading", [(), (2,)])
def test_weight_gradients(space, options, leading):
    layer = getattr(nn, f"Conv{space}d")(4, 128, (3, 1, 3)[:space], **options).double()
    assert_sample_grads(layer, randn(3, *leading, 4, *(7, 6, 5)[:space]).detach())


def test_examples_in_several_groups():
    assert_sample_grads(nn.Conv2d(8, 64, 3).double(), randn(7, 1, 8, 36, 36).detach())


def test_any_mapping():
    f = lambda x, w, b: F.conv2d(x, w, b, (2, 1), (0, 1))
    assert_any_mapping(f, randn(3, 2, 3, 5, 6), randn(3, 8, 3, 2, 3), randn(3, 8))


def test_weight_gradients_are_differentiable():
    args = randn(3, 2, 3, 5), randn(8, 3, 2)
    assert_like_loop(with_grads(lambda x, w: F.conv1d(x, w).sin(), args), *args, in_dims=(0, None))


def test_examples_in_the_last_dim_and_channels_last():
    x, w = randn(2, 5, 5, 3, 4).permute(0, 3, 1, 2, 4), randn(8, 3, 2, 2)
    f = with_grads(lambda x, w: F.conv2d(x, w).sin(), (x, w))
    assert_like_loop(f, x.detach(), w.detach(), in_dims=(-1, None))


def test_weight_gradients_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_sample_grads(nn.Conv2d(2, 8, 3), torch.randn(3, 1, 2, 5, 5), tol=6e-2)
