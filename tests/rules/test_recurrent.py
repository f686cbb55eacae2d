import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jvp, stack_module_state, vjp
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from batching import vmap
from batching.rules.operators.recurrent_kernels import for_mapped_cotangents
from tests.devices.stand_ins import Launches
from tests.oracle import OperatorCount, assert_like_loop, assert_same, loop
from tests.rules.layers import assert_any_mapping, assert_sample_grads, randn, scalar

aten = torch.ops.aten

KINDS = {
    "lstm": nn.LSTM,
    "projected": lambda *args, **options: nn.LSTM(*args, proj_size=2, **options),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *args, **options: nn.RNN(*args, nonlinearity="relu", **options),
}
DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@every_kind
@pytest.mark.parametrize("options", [{}, {"bias": False}, DEEP])
@pytest.mark.parametrize("shape", [(5, 3), (2, 5, 3)])
def test_shared_weights(make, options, shape):
    model, x = make(3, 4, **options), randn(3, *shape, dtype=torch.float32)
    assert_like_loop(model, x, wrt=model.parameters(), tol=1e-5)
    assert_sample_grads(model, x.detach(), tol=1e-5)


@every_kind
def test_mapped_weights(make):
    models = [make(3, 4, **DEEP).double() for _ in range(3)]
    params, x = stack_module_state(models)[0], randn(3, 2, 4, 3)
    f = lambda params, x: functional_call(models[0], params, x)
    assert_like_loop(f, params, x)
    assert_like_loop(f, params, x[0], in_dims=(0, None))
    assert_like_loop(grad(lambda *args: scalar(f(*args))), params, x)


@pytest.mark.parametrize("name", ["weight_hh_l0", "bias_hh_l0"])
@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU])
def test_any_mapping_of_input_state_and_one_weight(make, name):
    model = make(3, 4).double()

    def f(x, h, weight):
        return functional_call(model, {name: weight}, (x, (h, h.cos()) if make is nn.LSTM else h))

    assert_any_mapping(
        f, randn(3, 3, 2, 3), randn(3, 1, 2, 4), randn(3, *getattr(model, name).shape)
    )


@every_kind
def test_second_and_forward_derivatives(make):
    model, x = make(3, 4).double(), randn(3, 4, 3)
    params = dict(model.named_parameters())
    loss = lambda params, x: scalar(functional_call(model, params, x))
    assert_like_loop(grad(loss), params, x, in_dims=(None, 0))
    assert_like_loop(lambda x: jvp(model, (x,), (x.cos(),)), x.detach())


@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU])
def test_nested_maps(make):
    models = [make(3, 4).double() for _ in range(2)]
    params, x = stack_module_state(models)[0], randn(3, 4, 3)
    f = lambda params, x: scalar(functional_call(models[0], params, x))
    for g in f, grad(f):
        for inner, outer in ((0, None), (None, 0)), ((None, 0), (0, None)):
            assert_same(*(mapper(mapper(g, inner), outer)(params, x) for mapper in (vmap, loop)))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("options", [{"bias": False}, DEEP])
@pytest.mark.parametrize("with_weights", [False, True])
def test_only_the_cotangent_is_mapped(create_graph, options, with_weights):
    model, x = nn.LSTM(3, 4, **options), randn(2, 5, 3, dtype=torch.float32)
    output = model(x)[0]
    inputs = [x, *model.parameters()] if with_weights else [x]
    seeds = torch.randn(3, *output.shape)
    pull = lambda seed: torch.autograd.grad(output, inputs, seed, True, create_graph)
    assert_like_loop(pull, seeds, wrt=[model.weight_hh_l0] * create_graph, tol=1e-5)
    pull = vjp(lambda x: model(x)[0], x.detach())[1]
    assert_like_loop(lambda seed: pull(seed, create_graph=create_graph), seeds, tol=1e-5)


@pytest.mark.parametrize("options", [{}, DEEP])
def test_a_jacobian_forms_no_weight_gradients_and_stays_differentiable(options):
    model, x = nn.LSTM(3, 32, **options), randn(2, 2, 3, dtype=torch.float32)
    output = model(x)[0]
    seeds = torch.randn(3, *output.shape)

    def pull(seed):
        with for_mapped_cotangents([output]):
            return torch.autograd.grad(output, x, seed, create_graph=True)

    assert_like_loop(pull, seeds, wrt=[x, *model.parameters()], tol=1e-5)
    with Launches() as launches:
        vmap(pull)(seeds)
    assert launches.largest < len(seeds) * model.weight_hh_l0.numel()


def test_a_hook_on_the_fused_layer_keeps_its_products():
    model, x, mix = nn.LSTM(3, 4), randn(5, 1, 3, dtype=torch.float32), torch.randn(4, 4)
    output = model(x)[0]
    output.register_hook(lambda seed: seed @ mix)
    pull = lambda seed: torch.autograd.grad(output, x, seed, create_graph=True)
    assert_like_loop(pull, torch.randn(3, 5, 1, 4), tol=1e-5)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_randomness(randomness):
    model, x = nn.GRU(3, 8, 2, dropout=0.5), torch.randn(5, 3)
    for f in lambda x: model(x)[0], lambda _: model(x)[0], grad(lambda x: model(x)[0].sum()):
        first, second = vmap(f, randomness=randomness, fallback="error")(x.expand(2, -1, -1))
        assert torch.allclose(first, second) == (randomness == "same")
    assert_like_loop(model.eval(), torch.randn(2, 5, 3))


@every_kind
@pytest.mark.parametrize("lengths", [[[2, 4, 1]] * 32, [[2, 4, 1], [3, 3, 3]] * 16])
def test_packed_sequences(make, lengths):
    model, x = make(3, 4, **DEEP).double(), randn(32, 3, 5, 3)

    def call(model, x, lengths):
        output, last = model(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(output, True, -1.0, total_length=6), last

    lengths = torch.tensor(lengths)
    assert_like_loop(lambda *args: call(model, *args), x, lengths, wrt=model.parameters())

    def plain_grads(x, lengths):
        return torch.autograd.grad(scalar(call(model, x, lengths)), model.weight_hh_l0)

    assert_like_loop(plain_grads, x.detach(), lengths)


@pytest.mark.parametrize("make", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(make):
    model, x = make(3, 4).double(), randn(3, 2, 3)
    assert_like_loop(lambda x: model(x, model(x)), x, wrt=model.parameters())
    assert_sample_grads(model, x.detach()[:, 0])


@pytest.mark.parametrize("make", [nn.GRU, nn.RNN, nn.GRUCell, nn.LSTMCell])
def test_autocast(make):
    models = [make(3, 4) for _ in range(2)]
    params, x = stack_module_state(models)[0], torch.randn(2, 5, 3)
    params = {name: value.detach() for name, value in params.items()}
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_like_loop(models[0], x, tol=3e-2)
        assert_like_loop(lambda p, x: functional_call(models[0], p, x), params, x, tol=3e-2)


@pytest.mark.parametrize("size", [0, 1])
def test_small_batches(size):
    model, x = nn.LSTM(3, 4), torch.randn(size, 5, 3)
    assert vmap(model, fallback="error")(x)[0].shape == (size, 5, 4)
    assert vmap(grad(lambda x: model(x)[0].sum()), fallback="error")(x).shape == x.shape


def test_the_work_does_not_grow_with_the_batch():
    model, counts = nn.LSTM(3, 4), []
    for size in 4, 16:
        with OperatorCount() as counter:
            vmap(grad(lambda x: model(x)[0].sum()))(torch.ones(size, 5, 3))
        counts.append(counter.count)
    assert counts[0] == counts[1]


def test_the_fused_cpu_layer():
    def f(x, w_ih, w_hh, bias, h):
        settings = True, [], 2, 4, 1, True, False, False, True
        return aten.mkldnn_rnn_layer(x, w_ih, w_hh, bias, bias, h, h, *settings)[:3]

    shapes = (5, 2, 3), (16, 3), (16, 4), (16,), (2, 4)
    assert_like_loop(f, *(randn(3, *shape, dtype=torch.float32) for shape in shapes), tol=1e-4)


@pytest.mark.parametrize(("make", "mode"), [(nn.RNN, 1), (nn.LSTM, 2), (nn.GRU, 3)])
def test_cudnn_operators_are_rewritten_without_cudnn(make, mode):
    model, x, h = make(3, 4, **DEEP), torch.randn(3, 2, 5, 3), torch.randn(4, 2, 4)
    params, c, none = list(model.parameters()), h.cos() if mode == 2 else None, torch.empty(0)
    settings = mode, 4, 0, 2, True, 0.0, True, True, [], None
    layer = lambda x: model(x, (h, c) if mode == 2 else h)[0]
    forward = lambda x: aten._cudnn_rnn(x, params, 4, None, h, c, *settings)[0]
    assert_same(vmap(forward)(x), loop(layer)(x), 1e-5)

    def backward(seed):
        inputs = x[0], params, 4, none, h, c, none, seed, None, None
        grads = aten._cudnn_rnn_backward(*inputs, *settings, none, [True] * 4)
        return [grads[0], *grads[3]]

    seeds = torch.randn(3, 2, 5, 8)
    first = x[0].clone().requires_grad_()
    want = loop(lambda seed: list(torch.autograd.grad(layer(first), [first, *params], seed)))(seeds)
    assert_same(vmap(backward)(seeds), want, 1e-5)


def test_the_output_may_be_changed_in_place():
    model = nn.GRU(3, 4).double()
    assert_sample_grads(model, randn(3, 5, 3).detach(), call=lambda model, x: model(x)[0].relu_())


@every_kind
def test_slight_dropout_between_layers_changes_little(make):
    model, x = make(3, 4, dropout=1e-12, **DEEP).double(), randn(3, 2, 5, 3)
    assert_like_loop(model, x, wrt=model.parameters(), randomness="different")
    packed = lambda x: model(pack_padded_sequence(x, [5, 2], True))[1]
    assert_like_loop(packed, x, wrt=model.parameters(), randomness="different")
