"""Each tapped layer against the loop, and without a mapped copy of its weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from batching import per_sample_grad, per_sample_grad_norm
from batching.core.values import buffers
from batching.gradients.capture.forward import ForwardPass
from tests.gradients.loop import assert_gradients_match, loop_grads, total_norms, wavy

pytestmark = pytest.mark.usefixtures("double")


@pytest.fixture(autouse=True)
def no_copies(monkeypatch):
    def mapped(run, tensor):
        assert id(tensor) not in run.slots, "a parameter got a mapped copy"
        return tensor

    monkeypatch.setattr(ForwardPass, "mapped", mapped)


def shaken(model):
    for parameter in model.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model


LAYERS = {
    "linear": (lambda: nn.Linear(6, 4), (6,)),
    "linear, no bias": (lambda: nn.Linear(6, 4, bias=False), (6,)),
    "linear, few steps": (lambda: nn.Linear(16, 12), (3, 16)),
    "linear, many steps": (lambda: nn.Linear(3, 4), (5, 4, 3)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (4, 11)),
    "conv1d, unbatched": (lambda: nn.Conv1d(1, 6, 3), (11,)),
    "conv2d": (lambda: nn.Conv2d(3, 4, (3, 2), stride=(2, 1), padding=(1, 0)), (3, 8, 7)),
    "conv2d, few steps": (lambda: nn.Conv2d(16, 24, 3, groups=2), (16, 4, 4)),
    "conv2d, depthwise": (lambda: nn.Conv2d(3, 6, 3, groups=3, bias=False), (3, 6, 6)),
    "conv2d, 1x1": (lambda: nn.Conv2d(3, 4, 1), (3, 5, 5)),
    "conv2d, same": (lambda: nn.Conv2d(2, 3, (4, 3), padding="same", dilation=(1, 2)), (2, 6, 6)),
    "conv2d, valid": (lambda: nn.Conv2d(2, 3, 3, padding="valid"), (2, 6, 6)),
    "conv2d, reflect": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 5, 5)),
    "conv2d, circular": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"), (2, 5, 5)),
    "conv2d, channels last": (
        lambda: nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last),
        (2, 5, 5),
    ),
    "conv2d, several images": (
        lambda: nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(4, 6, 2, groups=2), nn.GroupNorm(2, 6)),
        (3, 4, 5, 5),
    ),
    "conv3d": (lambda: nn.Conv3d(2, 4, 2, stride=(1, 2, 1), padding=1, groups=2), (2, 4, 5, 3)),
    "transposed 1d": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), (4, 5)),
    "transposed 1d, dilated": (lambda: nn.ConvTranspose1d(2, 3, 2, 1, 0, 2, dilation=3), (2, 5)),
    "transposed 2d": (lambda: nn.ConvTranspose2d(3, 2, (3, 4), (2, 3), 1, (1, 0)), (3, 4, 3)),
    "transposed 2d, few steps": (lambda: nn.ConvTranspose2d(16, 8, 3, 2), (16, 2, 2)),
    "transposed 3d": (lambda: nn.ConvTranspose3d(2, 2, 2, 2), (2, 2, 3, 2)),
    "layer norm": (lambda: nn.LayerNorm(5), (3, 5)),
    "layer norm, 2d": (lambda: nn.LayerNorm((3, 5), bias=False), (3, 5)),
    "group norm": (lambda: nn.GroupNorm(2, 6), (6, 3, 4)),
    "group norm, flat": (lambda: nn.GroupNorm(2, 6), (6,)),
    "rms norm": (lambda: nn.RMSNorm(5), (3, 5)),
    "lstm": (lambda: nn.LSTM(3, 4, batch_first=True), (5, 3)),
    "lstm, few steps": (lambda: nn.LSTM(8, 8, batch_first=True), (2, 8)),
    "lstm, deep": (lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), (5, 3)),
    "lstm, several sequences": (lambda: nn.Sequential(nn.Flatten(0, 1), nn.LSTM(3, 4)), (5, 2, 3)),
    "lstm, unbatched": (lambda: nn.Sequential(nn.Flatten(0, 1), nn.LSTM(3, 4, bias=False)), (5, 3)),
    "gru": (lambda: nn.GRU(3, 4, 2, batch_first=True, bidirectional=True), (5, 3)),
    "gru, no bias": (lambda: nn.GRU(3, 4, batch_first=True, bias=False), (5, 3)),
    "rnn": (lambda: nn.RNN(3, 4, 2, batch_first=True), (5, 3)),
    "rnn, relu": (lambda: nn.RNN(3, 4, nonlinearity="relu", batch_first=True), (5, 3)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True), (3, 8)),
    "in place": (
        lambda: nn.Sequential(
            *(nn.Conv1d(2, 4, 3), nn.ReLU(True), nn.GroupNorm(2, 4), nn.ELU(inplace=True)),
            *(nn.Linear(5, 6), nn.ReLU(True), nn.LayerNorm(6), nn.ReLU(True)),
        ),
        (2, 7),
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    make, shape = LAYERS[name]
    model = shaken(make())
    assert_gradients_match(wavy(model), model, torch.randn(5, *shape))


@pytest.mark.parametrize("name", ["linear, few steps", "conv2d", "conv2d, few steps", "gru"])
def test_in_blocks_of_examples(name, monkeypatch):
    monkeypatch.setattr(buffers, "_BLOCK_ON_CPU", 40)
    test_layer(name)


@pytest.mark.parametrize("name", ["linear", "conv2d", "layer norm", "lstm", "gru"])
def test_any_one_parameter_alone_trainable(name):
    make, shape = LAYERS[name]
    model = shaken(make())
    for trainable in list(model.parameters())[:4]:
        model.requires_grad_(False)
        trainable.requires_grad_()
        assert_gradients_match(wavy(model), model, torch.randn(3, *shape))


@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": -2}, {"scale_grad_by_freq": True}, {"sparse": True}]
)
@pytest.mark.parametrize("shape", [(), (9,), (2, 4)])
def test_embedding(options, shape):
    model = nn.Embedding(5, 3, **options)
    assert_gradients_match(wavy(model), model, torch.randint(5, (6, *shape), dtype=torch.int32))


def test_an_index_out_of_range_raises():
    model = nn.Embedding(5, 3)
    with pytest.raises(IndexError):
        per_sample_grad(wavy(model), model)(torch.tensor([[0], [5], [1]]))


PRODUCTS = {
    "x @ w": lambda x, w, b: x @ w,
    "vector @ w": lambda x, w, b: x[0, 0] @ w,
    "x @ w.T": lambda x, w, b: x[..., :8] @ w.T,
    "w @ x": lambda x, w, b: (w @ x[..., :8].mT).view(-1),
    "w @ vector": lambda x, w, b: torch.matmul(w.t(), x[0, 0]),
    "mm": lambda x, w, b: x[0].mm(w),
    "addmm": lambda x, w, b: torch.addmm(b, x[0], w),
    "keywords": lambda x, w, b: F.linear(input=x, weight=w.transpose(0, 1), bias=b),
    "same dtype": lambda x, w, b: x.to(w.dtype) @ w.to(x.dtype).contiguous(),
    "both ways": lambda x, w, b: (x @ w).tanh() @ w.T,
    "some rows": lambda x, w, b: F.linear(x[..., :8], w[2:7], b[1:6]),
    "some columns": lambda x, w, b: x @ w[:, 1:4] + x @ w[:, 3:6],
    "overlapping rows": lambda x, w, b: x[..., :6] @ w[:6] + x[..., :6] @ w[3:9] + x @ w,
    "reshaped": lambda x, w, b: F.conv1d(x, w.view(-1, 2, 4), stride=2),
    "no steps": lambda x, w, b: torch.cat([x[:, :0] @ w, x @ w], 1),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_views(name):
    model = nn.ParameterList([torch.randn(10, 8), torch.randn(8)])
    loss = wavy(lambda x: PRODUCTS[name](x, *model))
    assert_gradients_match(loss, model, torch.randn(4, 2, 10))


@pytest.mark.parametrize("options", [{}, {"kdim": 6, "vdim": 6}, {"bias": False}])
@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_over_other_keys(options, need_weights):
    model = shaken(nn.MultiheadAttention(8, 2, batch_first=True, **options))
    loss = wavy(lambda q, k, mask: model(q, k, k, mask, need_weights=need_weights))
    mask = torch.arange(4) >= torch.tensor([[4], [2], [3]])
    assert_gradients_match(loss, model, torch.randn(3, 2, 8), torch.randn(3, 4, model.kdim), mask)


@pytest.mark.parametrize("steps", [2, 30])
def test_tied_embedding_and_shared_positions(steps):
    model = nn.ModuleList([nn.Embedding(11, 8), nn.Embedding(30, 8), nn.Linear(8, 11)])
    model[2].weight = model[0].weight

    def loss(tokens):
        hidden = model[0](tokens) + model[1](torch.arange(steps)) + model[0](tokens.flip(1))
        return F.cross_entropy(model[2](hidden.tanh()).mT, tokens)

    assert_gradients_match(loss, model, torch.randint(11, (5, steps)))


@pytest.mark.parametrize("name", ["linear, few steps", "layer norm"])
def test_a_layer_called_twice(name):
    make, shape = LAYERS[name]
    model = make()
    assert_gradients_match(wavy(lambda x: model(x) * model(x.cos())), model, torch.randn(4, *shape))


def test_a_convolution_called_on_two_sizes():
    model = nn.Conv2d(2, 2, 3)
    assert_gradients_match(wavy(lambda x: model(model(x).tanh())), model, torch.randn(4, 2, 7, 7))


def test_a_recurrent_state_from_another_layer():
    model = nn.ModuleList([nn.LSTM(3, 4, batch_first=True), nn.LSTM(3, 4, batch_first=True)])
    assert_gradients_match(wavy(lambda x: model[1](x, model[0](x)[1])), model, torch.randn(4, 5, 3))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [6, 40])
def test_experts(transposed, rows):
    model = nn.ParameterList([torch.randn(4, 8, 8).float() / 3])
    ends = torch.tensor([[2, 2, rows, rows], [0, 5, 5, 5], [3, 4, rows, rows]], dtype=torch.int32)

    def experts(x, ends):
        result = torch._grouped_mm(x[0], model[0].mT if transposed else model[0], ends[0])
        return result.where(torch.arange(rows)[:, None] < ends[0, -1], 0)

    assert_gradients_match(wavy(experts), model, torch.randn(3, rows, 8).float(), ends, tol=1e-4)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells_in_a_python_loop(kind):
    model = kind(3, 4)

    def unrolled(x):
        state = None
        for step in x.unbind(1):
            state = model(step, state)
        return state

    assert_gradients_match(wavy(unrolled), model, torch.randn(4, 5, 3))


def test_lora():
    base, down, up = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2), nn.Linear(2, 8)
    model = nn.ModuleList([base, down, up])
    assert_gradients_match(wavy(lambda x: base(x) + up(down(x))), model, torch.randn(4, 3, 8))


@pytest.mark.parametrize(
    "name", ["linear, few steps", "conv2d", "transposed 2d", "in place", "encoder"]
)
@pytest.mark.parametrize("autocast", [True, False])
def test_low_precision(name, autocast):
    make, shape = LAYERS[name]
    dtype = torch.float32 if autocast else torch.bfloat16
    model, x = make().to(dtype), torch.randn(4, *shape, dtype=dtype)
    with torch.autocast("cpu", enabled=autocast):
        want, losses = loop_grads(wavy(model), model, x)
        got, our_losses = per_sample_grad(wavy(model), model, return_losses=True)(x)
        norms = per_sample_grad_norm(wavy(model), model)(x)
    assert {grad.dtype for grad in got.values()} == {dtype} and norms.dtype == torch.float32
    assert our_losses.dtype == losses.dtype
    error = total_norms({name: got[name] - want[name] for name in want})
    assert (error < 0.03 * total_norms(want)).all()
    torch.testing.assert_close(norms, total_norms(want).float(), rtol=0.02, atol=0)


@pytest.mark.parametrize("variant", ["plain", "tied", "frozen", "twice", "eps"])
def test_small_layers_of_one_kind_that_are_explained_together(variant):
    linears = [nn.Linear(4, 4) for _ in range(8)]
    norms = [nn.LayerNorm(4, eps=n + 0.1 if variant == "eps" else 0.1) for n in range(8)]
    if variant == "tied":
        linears[5].weight = linears[1].weight
    elif variant == "frozen":
        for n in range(4):
            linears[n].bias.requires_grad_(False)
            linears[n + 4].weight.requires_grad_(False)
    elif variant == "twice":
        norms[6] = norms[2]
    model = nn.Sequential(*(x for pair in zip(linears, norms) for x in pair)).double()
    assert_gradients_match(wavy(model), model, torch.randn(5, 3, 4).double())
