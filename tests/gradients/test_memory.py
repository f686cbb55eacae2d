import functools
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from batching import clipped_grad_sum, factored_grad, per_sample_grad, per_sample_grad_norm
from benchmarks.harness import peak_memory
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_norms_and_clipped_sums_need_about_the_memory_of_a_training_step(name):
    model, x, y = WORKLOADS[name]()
    loss = lambda x, y: F.cross_entropy(model(x), y)
    step = peak_memory(lambda: torch.autograd.grad(loss(x, y), list(model.parameters())))
    norms = per_sample_grad_norm(loss, model, chunk_size=None)
    clipped = clipped_grad_sum(loss, model, 1.0, chunk_size=None)
    assert 0 < peak_memory(lambda: (norms(x, y), clipped(x, y))) <= 1.5 * step


@pytest.mark.parametrize("chunk_size", [None, 48])
def test_gradients_are_held_once(chunk_size):
    model, x, y = WORKLOADS["mlp"]()
    loss = lambda x, y: F.cross_entropy(model(x), y)
    grads = per_sample_grad(loss, model, chunk_size=chunk_size)
    result = len(x) * sum(parameter.nbytes for parameter in model.parameters())
    assert result <= peak_memory(lambda: grads(x, y)) <= 1.1 * result
    want = torch.autograd.grad(loss(x[-1:], y[-1:]), list(model.parameters()))
    torch.testing.assert_close([rows[-1] for rows in grads(x, y).values()], list(want))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_clipped_sum_keeps_what_checkpoints_save(chunk_size, reentrant):
    blocks = nn.ModuleList(
        nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Dropout(), nn.Linear(512, 32))
        for _ in range(10)
    )

    def peak(run):
        def loss(x):
            x = x.clone().requires_grad_()
            for block in blocks:
                x = x + run(block, x)
            return x.square().sum()

        clipped = clipped_grad_sum(loss, blocks, 1.0, chunk_size=chunk_size, fallback="error")
        return peak_memory(lambda: clipped(torch.randn(4, 256, 32)))

    saving = peak(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    assert saving < 0.4 * peak(lambda block, x: block(x))


USES = {
    "dropout": lambda m, x: F.dropout(m[0](x)),
    "autocast": torch.autocast("cpu")(lambda m, x: m[0](x)),
    "checkpoint": lambda m, x: checkpoint(lambda x: F.dropout(m[0](x)), x, use_reentrant=False),
    "branch": lambda m, x: m[0](x) if x.sum() > 0 else m[0](x).sin(),
    "copy": lambda m, x: torch.einsum("bti,oi->bto", x * m[0].bias, m[0].weight),
    "unused layer": lambda m, x: (m[1](x), m[0](x))[1],
    "recurrent": lambda m, x: m[1](x)[0],
    "loop": lambda m, x: m[0](torch.from_numpy(x.numpy())),
}


@pytest.mark.parametrize("name", USES)
def test_no_tensor_waits_for_the_garbage_collector(name):
    model = nn.ModuleList([nn.Linear(6, 6), nn.LSTM(6, 6, batch_first=True)])
    loss = lambda x: USES[name](model, x).sum()
    makers = per_sample_grad, per_sample_grad_norm, factored_grad
    for make in *makers, functools.partial(clipped_grad_sum, max_norm=1):
        function = make(loss, model, fallback="allow")
        function(torch.randn(24, 3, 6))
        gc.collect(0)
        gc.disable()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            function(torch.randn(24, 3, 6))
            gc.collect(0)
            assert [x.shape for x in gc.garbage if type(x) is torch.Tensor] == []
        finally:
            gc.enable()
            gc.set_debug(0)
            gc.garbage.clear()
