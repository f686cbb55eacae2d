"""Layers with no examples, and with a symbolic number of them."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from batching import vmap
from tests.oracle import assert_same, loop


def classes(x):
    return (x > 0).long()


LAYERS = {
    "convolution": lambda x: F.conv2d(x, torch.ones(3, 4, 2, 2), torch.ones(3)),
    "mapped weight": lambda x: F.conv_transpose2d(x, x.transpose(0, 1), x[:, 0, 0, 0]),
    "max pool": lambda x: F.max_pool2d(x, 2),
    "average pool": lambda x: F.avg_pool3d(x, 2),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, 3),
    "padding": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "upsampling": lambda x: F.interpolate(x, 5, mode="bilinear"),
    "shuffle": lambda x: F.pixel_shuffle(x, 2),
    "patches": lambda x: F.unfold(x[0], 2),
    "grid": lambda x: F.grid_sample(x, x[..., :2], align_corners=False),
    "layer norm": lambda x: F.layer_norm(x, (4,), x[0, 0, 0], torch.ones(4)),
    "group norm": lambda x: F.group_norm(x, 2),
    "cross entropy": lambda x: F.cross_entropy(x, classes(x[:, 0])),
    "weighted rows": lambda x: F.nll_loss(
        x[0, 0], classes(x[1, 0, 0]), torch.arange(4.0), reduction="none"
    ),
    "one row": lambda x: F.nll_loss(x[0, 0, 0], classes(x[1, 0, 0, 0]), reduction="sum"),
    "embedding": lambda x: F.embedding(classes(x), x[0, 0], 1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}
every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


@every_layer
def test_an_empty_batch_keeps_the_shape(layer):
    x = torch.randn(1, 2, 4, 4, 4)
    assert vmap(layer, fallback="error")(x[:0]).shape == (0, *layer(x[0]).shape)


@every_layer
def test_a_traced_layer_takes_any_number_of_examples(layer):
    mapped = lambda x: vmap(layer, fallback="error")(x)
    graph = make_fx(mapped, tracing_mode="symbolic")(torch.randn(7, 2, 4, 4, 4))
    x = torch.randn(3, 2, 4, 4, 4)
    assert_same(graph(x), loop(layer)(x), 1e-4)


@pytest.mark.parametrize("make", [torch.nn.RNN, torch.nn.Conv1d])
def test_an_exported_module_takes_any_number_of_examples(make):
    class Mapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = make(4, 4, 2)

        def forward(self, x):
            return vmap(self.layer, fallback="error")(x)

    model, shapes = Mapped(), ({0: torch.export.Dim("examples")},)
    program = torch.export.export(model, (torch.randn(7, 2, 4, 4),), dynamic_shapes=shapes)
    x = torch.randn(3, 2, 4, 4)
    assert_same(program.module()(x), loop(model.layer)(x), 1e-4)
