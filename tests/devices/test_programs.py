import pytest
import torch
import torch.nn.functional as F
from torch import nn

import batching
from tests.devices.compare import assert_near, assert_sample_gradients, backward, forward, vmap
from tests.oracle import loop


def test_a_python_while(device):
    def f(x):
        while x.norm() < 20:
            x = x * 1.7
        return x

    forward(f, torch.randn(512, 4, device=device), 1e-5)


def test_explicit_control_flow(device):
    step = lambda x: (batching.cond(x[0] > 0, lambda v: v * 2, lambda v: v * 3, (x,)),)
    f = lambda x: batching.while_loop(lambda x: x.norm() < 20, step, (x,))[0]
    backward(f, torch.randn(64, 4, device=device), 1e-5)


def test_a_python_number_as_a_result(device):
    x = torch.randn(64, device=device)
    assert_near(vmap(lambda x: x * 2 if x > 0 else 0.0)(x), x.clamp(min=0) * 2)


def test_writes(device):
    def f(t):
        r = torch.zeros(2, 2, device=t.device)
        r[0, 0], r[1, 0] = t.cos(), t.sin()
        return r + torch.tensor([[t, 1.0], [0.0, t]], device=t.device)

    forward(f, torch.randn(9, device=device), 1e-5)


def test_ragged_and_reduced_results(device):
    x = torch.randn(64, 6, device=device)
    want = nn.utils.rnn.pad_sequence([row[row > 0] for row in x], batch_first=True)
    assert_near(vmap(lambda row: row[row > 0], ragged="pad")(x), want)
    assert_near(vmap(torch.sin, reduce="mean", chunk_size=10)(x), x.sin().mean(0))


@pytest.mark.parametrize(("randomness", "masks"), [("same", 1), ("different", 64)])
def test_dropout_in_branches(randomness, masks, device):
    f = lambda x: F.dropout(x.abs() + 1, 0.5) if x[0] > 0 else F.dropout(x.abs() + 2, 0.5)
    kept = vmap(f, randomness=randomness, chunk_size=20)(torch.randn(64, 200, device=device)) > 0
    assert len(kept.unique(dim=0)) == masks


def test_a_mapped_cpu_scalar(device):
    scales, x = torch.randn(5), torch.randn(3, device=device)
    f = lambda scale: torch.where(x > scale, x * scale, scale - x)
    assert_near(vmap(f)(scales), loop(f)(scales))


def test_chunks_bound_the_memory(cuda):
    points, x = torch.randn(20_000, 8, device=cuda), torch.randn(4096, 8, device=cuda)
    density = lambda v: (-(v - points).square().sum(-1)).exp().sum()
    torch.cuda.reset_peak_memory_stats(cuda)
    before = torch.cuda.memory_allocated(cuda)
    got = vmap(density, max_memory="200MB")(x)
    assert torch.cuda.max_memory_allocated(cuda) - before <= 240e6
    assert_near(got[:8], loop(density)(x[:8]))


def test_a_default_device(device):
    with torch.device(device):
        net = nn.Linear(4, 3)
        loss = lambda x: (net(x).exp() if x.sum() > 0 else net(x)).sum()
        assert_sample_gradients(net, loss, (torch.randn(32, 4),), 1e-4)


def captured(function):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()
    return graph, result


def test_a_cuda_graph_of_vmap(cuda):
    x, mapped = torch.randn(16, 8, device=cuda), vmap(lambda v: v.softmax(0) @ v)
    graph, got = captured(lambda: mapped(x))
    x.normal_()
    graph.replay()
    assert_near(got, mapped(x))


def test_a_cuda_graph_of_a_clipped_sum(cuda):
    model = nn.Sequential(nn.Embedding(50, 8), nn.LayerNorm(8), nn.Flatten(), nn.Linear(40, 4))
    model.to(cuda)
    x, y = torch.randint(50, (16, 5), device=cuda), torch.randint(4, (16,), device=cuda)
    loss = lambda x, y: F.cross_entropy(model(x), y)
    step = batching.clipped_grad_sum(loss, model, 1.0, fallback="error")
    graph, got = captured(lambda: step(x, y))
    x.random_(50)
    graph.replay()
    assert_near(got, step(x, y))
