"""The ways to a product that only float32 and larger layers take."""

import pytest
import torch
from torch import nn

from batching import vmap
from batching.kernels import patches, products
from tests.gradients.loop import assert_gradients_match, wavy
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rules.layers import assert_sample_grads

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def spy(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or original(*args))
    return calls


def mean_of(loss):
    return lambda x: loss(x) / x.numel()


CONVOLUTIONS = {
    "1d": (lambda: nn.Conv1d(8, 16, 5, 2, 3, 2), (8, 150)),
    "2d": (lambda: nn.Conv2d(16, 24, (3, 2), (1, 2), (1, 0), groups=2), (16, 9, 17)),
    "3d": (lambda: nn.Conv3d(8, 8, 2, dilation=2), (8, 6, 6, 7)),
    "depthwise": (lambda: nn.Conv2d(5, 5, 3, groups=5), (5, 6, 7)),
    "channels last": (
        lambda: nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last),
        (8, 11, 11),
    ),
    "several images": (lambda: nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(8, 9, 3)), (3, 8, 7, 7)),
    "transposed": (lambda: nn.ConvTranspose2d(16, 32, 3, 2, 1, 1, groups=2), (16, 8, 9)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_examples_as_groups(name, monkeypatch):
    calls = spy(monkeypatch, patches, "_write_as_groups")
    make, shape = CONVOLUTIONS[name]
    model, x = make(), torch.randn(5, *shape)
    assert_gradients_match(mean_of(wavy(model)), model, x, tol=1e-5)
    assert_sample_grads(model, x[:, None], tol=1e-3)
    assert calls


@pytest.mark.parametrize("stride", [1, 2])
def test_few_input_channels(stride):
    model = nn.Conv2d(3, 32, 3, stride, 1)
    assert_gradients_match(mean_of(wavy(model)), model, torch.randn(5, 3, 20, 20), tol=1e-5)


def test_output_padding_that_leaves_room_for_a_window():
    model = nn.ConvTranspose1d(8, 8, 2, 1, 0, 2, dilation=3)
    assert_gradients_match(mean_of(wavy(model)), model, torch.randn(5, 8, 70), tol=1e-5)


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(16, 40), nn.Linear(40, 24, bias=False)
        self.turned, self.lstm = nn.Parameter(torch.randn(24, 32) / 5), nn.LSTM(32, 16)

    def forward(self, x):
        x = self.narrow(self.wide(x).relu_()) @ self.turned
        return self.lstm(x.view(-1, 1, 32))[0], x.sum(-1)


@pytest.mark.parametrize("shape", [(16,), (3, 16)])
def test_linear_layers_through_onednn(shape, monkeypatch):
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(products, "_LEAST", 1)
    calls = spy(monkeypatch, products, "_by_onednn")
    model = Products()
    assert_gradients_match(wavy(model), model, torch.randn(6, *shape), tol=1e-4)
    assert calls


@pytest.mark.parametrize("part", [lambda y, h, c: c, lambda y, h, c: h, lambda y, h, c: y.relu_()])
def test_each_result_of_an_lstm_alone(part):
    model = nn.ModuleList([nn.Linear(3, 4), nn.LSTM(3, 4, batch_first=True)]).double()

    def loss(x):
        first = model[0](x[:, :1])
        y, (h, c) = model[1](x, (first, first.sin()))
        return part(y * 1, h, c).sin().sum()

    assert_gradients_match(loss, model, torch.randn(5, 6, 3).double())


def test_shared_layers_through_onednn_under_vmap(monkeypatch):
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: True)
    calls = spy(monkeypatch, products, "_by_onednn")
    weight, bias = torch.randn(256, 128) / 16, torch.randn(128)
    f = lambda x: torch.addmm(bias, x, weight).relu_().sin() @ weight.T
    xs = torch.randn(8, 80, 256, requires_grad=True)
    assert_like_loop(f, xs, tol=1e-4)
    assert len(calls) == 6  # two products: forward, backward, and in the warm call
    assert_like_loop(lambda x: x.mm(weight).mul_(2), xs, tol=1e-4)
    seeds = torch.randn(2, *xs.shape)
    rows = lambda ys: torch.autograd.grad(ys, xs, seeds, is_grads_batched=True)
    assert_same(rows(vmap(f)(xs)), rows(loop(f)(xs)), 1e-3)
    twice = lambda ys: torch.autograd.grad(ys.sin().sum(), xs, create_graph=True)[0].square().sum()
    got, want = (torch.autograd.grad(twice(way(f)(xs)), xs) for way in (vmap, loop))
    assert_same(got, want, 1e-3)
