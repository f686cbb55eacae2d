"""Parameters in einsum and its kin are held in factors, and recurrent layers under autocast."""

import pytest
import torch
from torch import nn

from batching import per_sample_grad, per_sample_grad_norm
from batching.gradients.capture.forward import ForwardPass
from batching.kernels import lstm
from tests.gradients.loop import assert_gradients_match, loop_grads, total_norms, wavy


@pytest.fixture
def no_copies(monkeypatch):
    mapped = ForwardPass.mapped

    def checked(run, tensor):
        assert id(tensor) not in run.slots, "a parameter got a mapped copy"
        return mapped(run, tensor)

    monkeypatch.setattr(ForwardPass, "mapped", checked)


def einsum(equation):
    return lambda *operands: torch.einsum(equation, *operands)


# A product, an example's shape, and the shapes of the parameters.
PRODUCTS = {
    "linear": (einsum("bti,oi->bto"), (2, 9), [(8, 9)]),
    "transposed, implicit": (einsum("...i, io"), (2, 9), [(9, 8)]),
    "parameter first": (lambda x, w: torch.einsum("oi,bti->otb", [w, x]), (2, 9), [(8, 9)]),
    "long": (einsum("bti,oi->bto"), (20, 3), [(4, 3)]),
    "heads out": (einsum("btd,dhk->bthk"), (2, 9), [(9, 3, 4)]),
    "heads in": (einsum("bthk,hkd->btd"), (2, 3, 4), [(3, 4, 9)]),
    "heads apart": (einsum("btd,hdk->bhtk"), (2, 9), [(3, 9, 8)]),
    "summed heads apart": (einsum("bthk,hdk->btd"), (2, 3, 8), [(3, 9, 8)]),
    "a weight for each head": (einsum("bthd,hde->bthe"), (2, 3, 9), [(3, 9, 8)]),
    "interleaved heads": (einsum("bthd,dhe->bthe"), (2, 3, 9), [(9, 3, 8)]),
    "scale": (einsum("btd,d->btd"), (2, 9), [(9,)]),
    "scalar": (einsum("btd,d->"), (2, 9), [(9,)]),
    "broadcast weight": (einsum("bhd,hde->bhe"), (2, 9), [(1, 9, 8)]),
    "broadcast input": (einsum("bhd,hde->bhe"), (1, 9), [(3, 9, 8)]),
    "input summed alone": (einsum("bti,oi->bo"), (2, 9), [(8, 9)]),
    "chain": (einsum("bti,ro,ir->bto"), (2, 9), [(6, 8), (9, 6)]),
    "bilinear": (lambda x, w: torch.einsum("bi,oij,bj->bo", x, w, x.cos()), (7,), [(5, 7, 7)]),
    "a view": (lambda x, w: torch.einsum("bi,io->bo", x, w[1, 2:].T), (9,), [(2, 8, 9)]),
    "shared input": (
        lambda x, w: torch.einsum("ti,oi->to", torch.ones(2, 9), w).mul_(x[0]),
        (8,),
        [(8, 9)],
    ),
    "matmul of stacks": (lambda x, w: x @ w, (3, 2, 9), [(3, 9, 8)]),
    "stack on the left": (lambda x, w: w @ x, (1, 9, 2), [(3, 8, 9)]),
    "bmm": (lambda x, w: x[0].bmm(w.mT), (3, 2, 9), [(3, 8, 9)]),
    "tensordot": (lambda x, w: torch.tensordot(x, w), (2, 3, 4), [(3, 4, 9)]),
    "tensordot by dims": (lambda x, w: torch.tensordot(w, x, ([0], [-1])), (2, 9), [(9, 3, 4)]),
}


def check(product, shape, shapes):
    model = nn.ParameterList(torch.randn(each) / 3 for each in shapes)
    assert_gradients_match(wavy(lambda x: product(x, *model)), model, torch.randn(5, *shape))


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_run_in_factors(name, double, no_copies):
    check(*PRODUCTS[name])


@pytest.mark.parametrize(
    "product",
    [
        einsum("bi,ii->bi"),
        einsum("bi,ij->b"),
        lambda x, w: x @ torch.einsum("ij,jk->ik", w, w),
        lambda x, w: torch.einsum("bi,ij,kj->bk", x, w, w),
    ],
)
def test_odd_equations_are_right(product, double):
    check(product, (4,), [(4, 4)])


@pytest.mark.parametrize("equation", ["bi,ij->bk", "bi->b", "bi,ijk->b", "bi,ij->jj", "b1,1j"])
def test_a_bad_equation_fails_as_in_pytorch(equation):
    model = nn.Linear(4, 4)
    with pytest.raises(RuntimeError, match="einsum"):
        per_sample_grad(lambda x: torch.einsum(equation, x, model.weight).sum(), model)(
            torch.randn(3, 4)
        )


LAYERS = {
    "lstm": lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(4, 6, 2, bidirectional=True),
    "gru without bias": lambda: nn.GRU(4, 6, bias=False),
    "relu": lambda: nn.RNN(4, 6, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers_by_the_kernel_of_the_device(name, double, no_copies, monkeypatch):
    """The way of every accelerator, which a CPU takes under saved-tensor hooks."""
    calls, fused = [], lstm.fused
    monkeypatch.setattr(lstm, "fused", lambda *args: calls.append(args) or fused(*args))
    monkeypatch.setattr("batching.core.internals.native.saved_tensor_hooks", lambda _: True)
    model = LAYERS[name]()
    assert_gradients_match(wavy(model), model, torch.randn(5, 3, 4))
    assert calls


@pytest.mark.parametrize("name", [*LAYERS, "lstm cell", "gru cell"])
def test_recurrent_layers_under_autocast(name, no_copies, any_cpu_takes_bfloat16):
    cells = {"lstm cell": lambda: nn.LSTMCell(4, 6), "gru cell": lambda: nn.GRUCell(4, 6)}
    model = {**LAYERS, **cells}[name]()
    x = torch.randn(5, 4) if name in cells else torch.randn(5, 3, 4)
    loss = torch.autocast("cpu", torch.bfloat16)(wavy(model))
    want, losses = loop_grads(loss, model, x)
    got = per_sample_grad(loss, model, fallback="error", return_losses=True)(x)
    torch.testing.assert_close(got, (want, losses), rtol=0.05, atol=0.1)
    norms = per_sample_grad_norm(loss, model, fallback="error")(x)
    torch.testing.assert_close(norms, total_norms(want), rtol=0.03, atol=0)
