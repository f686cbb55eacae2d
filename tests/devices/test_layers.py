import contextlib
import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, stack_module_state
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from tests.devices.compare import WAYS, assert_near, forward, inner_grad, plain_grad, vmap
from tests.oracle import loop

every_way = pytest.mark.parametrize("way", WAYS)
attend = F.scaled_dot_product_attention


def test_backward_passes_run_on_another_thread(device):
    threads = []
    x = torch.ones(2, device=device, requires_grad=True)
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads and threads[0] != threading.get_ident()


ATTENTION = {
    "causal": lambda q, mask: attend(q, q.sin(), q.cos(), is_causal=True),
    "shared mask": lambda q, mask: attend(q, q.sin(), q.cos(), mask),
    "mapped mask": lambda q, mask: attend(q, q.sin(), q.cos(), q[:, :1, :, :16].detach()),
    "grouped": lambda q, mask: attend(q, q[:, :2].sin(), q[:, :2].cos(), enable_gqa=True),
}
BACKENDS = [
    *(("FLASH", kind, torch.bfloat16) for kind in ("causal", "grouped")),
    *(("EFFICIENT", kind, torch.float32) for kind in ("causal", "shared mask", "mapped mask")),
    *(("CUDNN", kind, torch.bfloat16) for kind in ATTENTION),
    *((None, kind, torch.bfloat16) for kind in ("causal", "mapped mask")),
]


@every_way
@pytest.mark.parametrize(("backend", "kind", "dtype"), BACKENDS, ids=str)
def test_attention(backend, kind, dtype, way, device, request):
    if backend in ("EFFICIENT", "CUDNN"):
        request.getfixturevalue("cuda")
    mask = (torch.randn(16, 16, device=device) > 0).fill_diagonal_(True)
    q = torch.randn(5, 1, 4, 16, 64, device=device, dtype=dtype)
    choice = backend and sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION"))
    with choice or contextlib.nullcontext():
        way(lambda q: ATTENTION[kind](q, mask), q, 3e-2 if dtype == torch.bfloat16 else 2e-3)


LAYERS = {
    "lstm": (lambda: nn.LSTM(8, 16, 2, bidirectional=True), (6, 1, 8)),
    "gru": (lambda: nn.GRU(8, 16), (6, 8)),
    "rnn": (lambda: nn.RNN(8, 16), (6, 2, 8)),
    "lstm cell": (lambda: nn.LSTMCell(8, 16), (2, 8)),
    "gru cell": (lambda: nn.GRUCell(8, 16), (2, 8)),
    "conv": (lambda: nn.Conv2d(4, 8, 3, groups=2), (1, 4, 9, 9)),
    "batch norm, eval": (lambda: nn.BatchNorm2d(4).eval(), (2, 4, 5, 5)),
    "batch norm": (lambda: nn.BatchNorm2d(4, track_running_stats=False), (2, 4, 5, 5)),
    "instance norm": (lambda: nn.InstanceNorm2d(4, affine=True), (2, 4, 5, 5)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (2, 4, 5, 5)),
    "layer norm": (lambda: nn.LayerNorm(8), (3, 8)),
    "rms norm": (lambda: nn.RMSNorm(8), (3, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True), (1, 8, 32)),
}


@every_way
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, way, device):
    make, shape = LAYERS[name]
    layer = make().to(device)
    way(lambda x: pytree.tree_leaves(layer(x))[0], torch.randn(5, *shape, device=device), 2e-3)


FUNCTIONS = {
    "unpool": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), (1, 2, 4, 4)),
    "quantile": (lambda x: x.quantile(0.3, -1, True), (3, 9)),
    "branch": (lambda x: x.exp() if x.sum() > 0 else x.square(), (7,)),
    "mask": (lambda x: x[x > -0.5].square().sum()[None], (7,)),
}


@every_way
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, way, device):
    f, shape = FUNCTIONS[name]
    way(f, torch.randn(5, *shape, device=device), 2e-3)


def test_index_fill_with_a_mapped_value(device):
    args = torch.randn(5, 6, device=device), torch.randint(6, (5, 1), device=device)
    f = lambda x, index: x.index_fill(0, index, x[0] * 3).square().sum()
    assert_near(vmap(grad(f))(*args), loop(lambda *row: plain_grad(f, *row))(*args))


def test_embedding_tables_with_padding(device):
    ids = torch.tensor([0, 2, 0, 5], device=device)
    f = lambda table: F.embedding(ids, table, padding_idx=0)
    inner_grad(f, torch.randn(4, 6, 3, device=device), 1e-4)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_embedding_bags_scaled_by_frequency(mode, device):
    ids = torch.tensor([[0, 0, 3], [1, 3, 0]], device=device)
    f = lambda table: F.embedding_bag(ids, table, scale_grad_by_freq=True, mode=mode)
    inner_grad(f, torch.randn(4, 6, 3, device=device), 1e-4)


def test_an_ensemble_of_lstms(device):
    nets, x = [nn.LSTM(4, 8).to(device) for _ in range(3)], torch.randn(5, 2, 4, device=device)
    f = lambda params: functional_call(copy.deepcopy(nets[0]), params, (x,))[0]
    assert_near(vmap(f)(stack_module_state(nets)[0]), torch.stack([net(x)[0] for net in nets]))


def test_ctc(device):
    args = torch.randn(5, 9, 5, device=device), torch.randint(1, 5, (5, 3), device=device)
    f = lambda x, target: F.ctc_loss(x.log_softmax(-1), target, torch.tensor(9), torch.tensor(3))
    assert_near(vmap(grad(f))(*args), loop(lambda *row: plain_grad(f, *row))(*args))


@pytest.mark.parametrize("name", ["lstm", "gru", "batch norm", "conv", "encoder"])
def test_autocast(name, device, any_cpu_takes_bfloat16):
    make, shape = LAYERS[name]
    layer, x = make().to(device), torch.randn(5, *shape, device=device)
    params = {key: torch.stack([value.detach()] * 5) for key, value in layer.named_parameters()}
    f = lambda params, x: pytree.tree_leaves(functional_call(layer, params, x))[0]
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        forward(lambda x: f({}, x), x, 3e-2)
        assert_near(vmap(f)(params, x), loop(f)(params, x), 3e-2)
