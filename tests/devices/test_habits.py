"""What a GPU's kernels demand, checked without one: on the meta device, or by what reaches them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, stack_module_state, vjp
from torch.nn.utils.rnn import pack_padded_sequence

from batching import vmap
from batching.core.internals import dispatcher
from batching.kernels import precision
from batching.rules.operators import cells
from tests.devices.stand_ins import Launches, aten, cuda_kernels
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rules.layers import assert_any_mapping, assert_sample_grads, randn, scalar


def operands(launches, name):
    found = [args for called, args in launches.calls if called == name]
    assert found, launches.names
    return found


def test_ctc_gets_its_saved_results_without_gaps():
    targets = torch.tensor([[1, 2]])
    f = lambda x: F.ctc_loss(x.log_softmax(-1), targets, [5], [2], reduction="sum")
    pull = vjp(f, torch.randn(5, 1, 4))[1]
    with Launches() as launches:
        assert_like_loop(pull, torch.randn(3))
    for args in operands(launches, "_ctc_loss_backward"):
        assert all(x.is_contiguous() for x in args if torch.is_tensor(x))


@pytest.mark.parametrize("name", ["cudnn_batch_norm", "miopen_batch_norm"])
def test_vendor_batch_norms_run_natively_with_the_weight_as_it_is(name):
    weight, bias = randn(4, dtype=torch.float32), randn(4, dtype=torch.float32)
    x = torch.randn(3, 2, 4, 5, 5, dtype=torch.bfloat16)
    vendor = lambda x, w: getattr(aten, name)(x, w, bias, None, None, True, 0.1, 1e-5)[0]
    plain = lambda x, w: F.batch_norm(x, None, None, w, bias, True)
    for way in lambda f: f, lambda f: grad(lambda *args: scalar(f(*args)), (0, 1)):
        got = vmap(way(vendor), (0, None), fallback="error")(x, weight)
        assert_same(got, loop(way(plain), (0, None))(x, weight), 2e-2)


SCALAR_CALLS = [
    lambda s, x: x * s,
    lambda s, x: s - x,
    lambda s, x: x.clone().div_(s),
    lambda s, x: torch.addcmul(x, x, s),
    lambda s, x: x.masked_fill(x > s, s),
    grad(lambda s, x: (x * s).sum(), 1),
]


@pytest.mark.parametrize("f", SCALAR_CALLS)
def test_a_mapped_cpu_scalar_meets_another_device(f):
    scales, x = torch.randn(5), torch.empty(5, 3, device="meta")
    got = vmap(f, fallback="error")(scales, x)
    assert (got.shape, got.device) == (x.shape, x.device)


def test_a_cpu_vector_does_not_meet_another_device():
    with pytest.raises(RuntimeError, match="device"):
        vmap(torch.mul)(torch.randn(5, 3), torch.empty(5, 3, device="meta"))


def test_an_ensemble_does_not_flatten_its_weights(monkeypatch):
    """Here every tensor claims to be one that cuDNN takes, for as long as the module asks."""
    nets, x = [nn.LSTM(4, 8) for _ in range(3)], torch.randn(5, 2, 4)

    def as_on_cuda(module):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
            patch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
            return nn.RNNBase.flatten_parameters(module)

    params, want = stack_module_state(nets)[0], torch.stack([net(x)[0] for net in nets])
    monkeypatch.setattr(nets[0], "flatten_parameters", lambda: as_on_cuda(nets[0]))
    got = vmap(lambda p: functional_call(nets[0], p, x)[0], fallback="error")(params)
    assert_same(got, want)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_shared_weights_reach_the_fused_layer(dropout):
    model = nn.LSTM(3, 4, 2, dropout=dropout)
    with Launches() as launches:
        vmap(model, randomness="different", fallback="error")(torch.randn(7, 5, 3))
    assert [args[0].shape[1] for args in operands(launches, "mkldnn_rnn_layer")] == [7, 7]


def test_packed_sequences_with_shared_weights_are_one_plain_call():
    model, lengths, x = nn.GRU(3, 4), torch.tensor([4, 2]), torch.randn(7, 4, 2, 3)
    f = lambda x: model(pack_padded_sequence(x, lengths))[1]
    counts = []
    for call in lambda: vmap(f)(x), lambda: f(x[0]):
        with Launches() as launches:
            call()
        counts.append(launches.names.count("addmm"))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU])
def test_steps_in_the_fused_cells(make, monkeypatch):
    calls = []

    def fused(cell):
        def kernel(from_input, from_hidden, state):
            assert from_input.ndim == from_hidden.ndim == state.ndim == 2
            calls.append(None)
            with monkeypatch.context() as patch:
                patch.setattr(cells, "_has_kernel", lambda *args: False)
                return *cell.step(from_input, from_hidden, [state, state]), None

        return kernel

    monkeypatch.setattr(cells, "_has_kernel", lambda *args: True)
    monkeypatch.setattr(cells.operators, "fused_lstm_cell", fused(cells.LSTM))
    monkeypatch.setattr(cells.operators, "fused_gru_cell", fused(cells.GRU))
    models, x = [make(3, 4).double() for _ in range(2)], randn(2, 5, 2, 3)
    f = lambda params, x: functional_call(models[0], params, x)
    assert_like_loop(f, stack_module_state(models)[0], x)
    assert len(calls) == 2 * 5  # in a cold and a warm call
    assert_sample_grads(models[0], x.detach())


def test_the_fused_lstm_cell():
    def f(gates, memory, bias):
        return aten._thnn_fused_lstm_cell(gates, gates.cos(), memory, bias, bias * 2)[:2]

    args = randn(3, 1, 8), randn(3, 1, 2), randn(3, 8)
    with cuda_kernels():
        assert_any_mapping(f, *args)
        pull = vjp(f, *(x[0] for x in args))[1]
        with torch.no_grad():
            assert_like_loop(pull, tuple(torch.randn(2, 3, 1, 2, dtype=torch.float64)))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_between_layers_in_a_loop(randomness):
    model = nn.GRU(3, 8, 2, dropout=0.5, batch_first=True)
    f = lambda x: model(torch.tensor(x.numpy()))[0]
    xs = torch.randn(2, 5, 3).expand(2, -1, -1, -1)
    torch.manual_seed(1)
    first, second = vmap(f, randomness=randomness, fallback="allow")(xs)
    assert torch.equal(first, second) == (randomness == "same")
    torch.manual_seed(1)
    assert_same(first, f(xs[0]))


@pytest.mark.skipif(not torch.backends.mps.is_built(), reason="needs a build for MPS")
def test_autocast_on_mps_is_seen():
    torch.set_autocast_enabled("mps", True)
    try:
        assert dispatcher.any_autocast()
    finally:
        torch.set_autocast_enabled("mps", False)


@pytest.mark.parametrize("wrt", [0, 1])
@pytest.mark.parametrize("weight_dim", [0, None])
def test_more_groups_than_the_kernel_takes(weight_dim, wrt):
    a, b = torch.randn(300, 8, 8), torch.randn(300, 4, 8, 8)
    args = a, b if weight_dim == 0 else b[0]
    ends = torch.tensor([1, 4, 4, 8], dtype=torch.int32)
    f = grad(lambda a, b: torch._grouped_mm(a, b, ends).sin().sum(), wrt)
    with Launches() as launches:
        got = vmap(f, (0, weight_dim), fallback="error")(*args)
    assert max(len(args[2]) for args in operands(launches, "_grouped_mm")) < 1024
    assert_same(got, loop(f, (0, weight_dim))(*args), 1e-4)


def test_more_groups_of_channels_than_a_grid_holds():
    x, seeds = torch.randn(2, 16, 2).double(), torch.randn(9000, 2, 16, 2).double()
    pull = vjp(lambda x, weight: F.group_norm(x, 8, weight), x, torch.randn(16).double())[1]
    with Launches() as launches, torch.no_grad():
        got = vmap(pull, fallback="error")(seeds)
    assert max(args[8] for args in operands(launches, "native_group_norm_backward")) <= 65_535
    assert_same(tuple(each[-2:] for each in got), loop(pull)(seeds[-2:]))


def test_bad_offsets_are_found_on_the_host():
    """A failed assertion on the device would leave CUDA unusable."""
    f = lambda offsets: F.embedding_bag(torch.arange(4), torch.ones(4, 2), offsets)
    with Launches() as launches, pytest.raises(RuntimeError, match=r"offsets.* start"):
        vmap(f)(torch.tensor([[0, 2], [1, 2]]))
    assert "_assert_async" not in launches.names


def test_a_models_rules_read_no_values():
    """Meta tensors have none."""
    table, ids = torch.empty(9, 8, device="meta"), torch.zeros(3, 6, dtype=int, device="meta")

    def loss(table, ids):
        x = F.dropout(F.embedding(ids, table, 0), 0.1)[None, None]
        x = F.scaled_dot_product_attention(x, x, x, (ids > 0)[None], 0.1)[0, 0]
        return F.cross_entropy(x @ table.T + F.one_hot(ids, 9), ids, ignore_index=0)

    got = vmap(grad(loss), (None, 0), randomness="different", fallback="error")(table, ids)
    assert got.shape == (3, 9, 8)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.randperm(5).sort().values + x,
        lambda x: torch.randint_like(torch.zeros(9), x.long() + 1).le(x).all(),
        lambda x: x * int(x / 9),
        lambda x: torch.linspace(0, 2 * x, 3, dtype=torch.int64),
    ],
)
def test_a_device_without_float64_is_given_none(f, monkeypatch):
    monkeypatch.setattr(precision, "widest", lambda device: torch.float32)
    xs = torch.tensor([1.0, 4.0, 7.0])
    with Launches() as launches:
        got = vmap(f, randomness="different", fallback="error")(xs)
    assert_same(got, torch.stack([f(x) for x in xs]))
    given = [x for _, args in launches.calls for x in args if torch.is_tensor(x)]
    assert torch.float64 not in {x.dtype for x in given}
