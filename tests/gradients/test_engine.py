"""What the engine gives its clients besides gradients."""

import pytest
import torch
from torch import nn

from batching import rejoin
from batching.core.options import Options
from batching.gradients import batches, collectors
from batching.gradients.models import ModelSnapshot
from batching.rules.dispatch import loader
from batching.schedule.plan import Plan


def run(loss, model, x, chosen=None, **options):
    loader.load()
    from batching.gradients.engine import GradientCall

    options = Options(loss, owner="test", **options)
    collector = collectors.Gradients(ModelSnapshot(model, "test", chosen), len(x))
    batch = batches.read(options, (x,), {})
    call = GradientCall(Plan(options, rejoin.interpreted), batch, collector, has_aux=True)
    call.run()
    return call, collector.result()


@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("way", ["direct", "branch", "loop"])
def test_aux_is_stacked_and_only_chosen_parameters_are_differentiated(way, chunk_size):
    model, x = nn.Linear(3, 2), torch.randn(10, 3)

    def loss(x):
        out = model(torch.from_numpy(x.numpy()) if way == "loop" else x)
        if way == "branch" and x.sum() > 0:
            out = out * 2
        return out.square().sum(), {"out": out}

    call, grads = run(loss, model, x, {"bias"}, chunk_size=chunk_size, fallback="allow")
    expected = torch.stack([loss(row[None])[1]["out"] for row in x])
    torch.testing.assert_close(call.aux(), {"out": expected})
    assert call.reached and not call.aux()["out"].requires_grad
    rows = [torch.autograd.grad(loss(row[None])[0], model.bias)[0] for row in x]
    torch.testing.assert_close(grads, {"bias": torch.stack(rows)})


def test_a_detached_loss_reaches_nothing():
    model = nn.Linear(3, 2)
    assert not run(lambda x: (model(x).detach().sum(), 1), model, torch.randn(4, 3))[0].reached
