import torch
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

from tests.oracle import assert_like_loop


def test_per_channel():
    x, scales = torch.randn(4, 3, 2, requires_grad=True), torch.rand(4, 2) / 50 + 0.01
    zeros = torch.tensor([0, 3], dtype=torch.int32)
    quantise = lambda x, s: torch.fake_quantize_per_channel_affine(x, s, zeros, 1, -32, 31)
    assert_like_loop(quantise, x, scales)
    assert_like_loop(torch.func.grad(lambda *a: quantise(*a).square().sum()), x.detach(), scales)


def test_learned_scales():
    def loss(scale, x):
        zeros = torch.zeros(2)
        return torch._fake_quantize_learnable_per_channel_affine(x, scale, zeros, 1, -8, 7).sum()

    scale = torch.tensor([0.1, 0.2])
    assert_like_loop(torch.func.grad(loss), scale, torch.randn(4, 3, 2), in_dims=(None, 0))


def test_an_observer_that_is_off():
    quantiser = FusedMovingAvgObsFakeQuantize()
    quantiser(torch.randn(20, 3))
    quantiser.disable_observer()
    assert_like_loop(quantiser, torch.randn(4, 3, requires_grad=True))
