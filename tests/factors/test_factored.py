import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from batching import factored_grad, per_sample_grad
from batching.gradients.factors import sketches
from benchmarks.harness import peak_memory
from tests.factors.models import MODELS, made
from tests.gradients.loop import loop_grads, wavy
from tests.processes import run_python


def flat(grads):
    return torch.cat([rows.reshape(len(rows), -1) for rows in grads.values()], 1)


def close(got, want, tol=2e-5):
    largest = max(
        float(x.abs().max()) for x in (want.values() if isinstance(want, dict) else [want])
    )
    assert_close(got, want, rtol=0, atol=tol * largest)


def looped(loss, model):
    """The same value from a loop, which holds every gradient dense."""

    def hidden(x):
        x.numpy()
        return loss(x)

    return factored_grad(hidden, model, fallback="allow")


@pytest.mark.parametrize("options", [{"chunk_size": None}, {"chunk_size": 2, "max_memory": 20_000}])
@pytest.mark.parametrize("name", MODELS)
def test_every_method_equals_the_loop(name, options):
    model, loss, batch = made(name)
    x, other = batch(7, 4), batch(3, 2)
    function = factored_grad(loss, model, fallback="error", **options)
    g, h = function(x), function(other)
    (want, losses), theirs = loop_grads(loss, model, x), loop_grads(loss, model, other)[0]
    assert len(g) == 7 and g.names == list(want)
    close(g.losses, losses)
    close(g.dense(), want)
    close(g.norms(), flat(want).norm(dim=1))
    close(g.dot(g), flat(want) @ flat(want).T)
    for value in h, looped(loss, model)(other), theirs:
        close(g.dot(value), flat(want) @ flat(theirs).T)
    close(h.dot(g), flat(theirs) @ flat(want).T)
    for count in 1, 50:
        tensors = {name: torch.randn(count, *rows.shape[1:]) for name, rows in want.items()}
        close(g.dot(tensors), flat(want) @ flat(tensors).T)
    close(g.dot({name: rows[0] for name, rows in tensors.items()}), flat(want) @ flat(tensors)[0])
    weights = torch.randn(7)
    close(g.weighted_sum(weights), {k: torch.tensordot(weights, v, 1) for k, v in want.items()})
    close(g.square_sum(), {name: rows.square().sum(0) for name, rows in want.items()})
    for dim in 1, 7, 64:
        close(g.sketch(dim, 3), looped(loss, model)(x).sketch(dim, 3), 1e-4)
    some = g.names[::2]
    close(g.select(some).dense(), {name: want[name] for name in some})
    close(g.select(some).sketch(64) + g.select(g.names[1::2]).sketch(64), g.sketch(64))
    close(g.dense(), want)


@pytest.mark.parametrize("name", ["Tied", "convolutions", "mlp"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(name, dtype, kind_of_device):
    model, loss, batch = made(name)
    x = batch(4, 3)
    g = factored_grad(loss, model.to(dtype))(x.to(dtype) if x.is_floating_point() else x)
    dense, wide = g.dense(), torch.promote_types(dtype, torch.float32)
    rows, tol = flat(dense).to(wide), 8 * torch.finfo(dtype).eps ** 0.9
    assert flat(dense).dtype == dtype
    close(g.norms(), rows.norm(dim=1), tol)
    close(g.dot(g), rows @ rows.T, tol)
    close(g.dot(dense), rows @ rows.T, tol)
    close(g.weighted_sum([1, 1, 1, 1]), {name: x.sum(0) for name, x in dense.items()}, tol)
    close(g.square_sum(), {name: x.to(wide).square().sum(0) for name, x in dense.items()}, tol)
    assert g.sketch(16).dtype == wide


def test_many_examples_with_dropout_in_a_first_call():
    model = nn.Sequential(nn.Linear(64, 80), nn.Dropout(), nn.Linear(80, 3))
    g = factored_grad(wavy(model), model)(torch.randn(70, 40, 64))
    rows = flat(g.dense())
    assert len(rows) == len(g) == 70 and rows.norm(dim=1).all()
    close(g.dot(g), rows @ rows.T)


def test_a_complex_number_counts_as_two_real_ones():
    model, x = nn.Linear(3, 4, dtype=torch.cfloat), torch.randn(5, 3, dtype=torch.cfloat)
    loss = lambda x: model(x).abs().sum()
    g, want = factored_grad(loss, model)(x), loop_grads(loss, model, x)[0]
    close(g.dot(g), (flat(want) @ flat(want).mH).real)
    close(g.dot(want), (flat(want) @ flat(want).mH).real)
    close(g.square_sum(), {name: rows.abs().square().sum(0) for name, rows in want.items()})
    close(g.sketch(4096).norm(dim=1), g.norms(), 0.05)


def test_gram_matrix_of_steps_that_cancel():
    model, direction = nn.Linear(256, 256, bias=False), torch.randn(256)
    x = torch.randn(3, 1, 256) * (1 + 1e-4 * torch.randn(3, 2, 256))
    g = factored_grad(lambda x: model(x).diff(dim=1).flatten() @ direction, model)(x)
    gaps = x.double().diff(dim=1)[:, 0]
    close(g.dot(g), (gaps @ gaps.T * direction.double().square().sum()).float(), 1e-3)


@pytest.mark.parametrize("name", ["Tied", "convolutions", "mlp"])
@pytest.mark.parametrize("dim", [16, 100, 1024])
def test_sketches_keep_cosines(name, dim):
    model, loss, batch = made(name)
    g = factored_grad(loss, model)(batch(24, 3))
    scale = g.norms()[:, None] * g.norms()
    found = torch.stack([x @ x.T for x in (g.sketch(dim, seed) for seed in range(8))])
    errors = (found - g.dot(g)) / scale
    assert 0.2 / dim**0.5 < errors.square().mean().sqrt() < 2 / dim**0.5


def test_a_sketch_is_the_same_by_transform_and_by_hashing(monkeypatch):
    model, loss, batch = made("Tied")
    g = factored_grad(loss, model)(batch(4, 3))
    monkeypatch.setattr(sketches.Sketch, "_suits_transform", lambda *_: True)
    by_transform = g.sketch(33)
    monkeypatch.setattr(sketches.Sketch, "_suits_transform", lambda *_: False)
    close(by_transform, g.sketch(33))


def test_a_saved_value_has_the_same_sketch_in_another_process(tmp_path):
    model, loss, batch = made("mlp")
    g, before = factored_grad(loss, model)(batch(4, 3)), torch.get_rng_state()
    torch.save((g, g.sketch(32, 5)), tmp_path / "saved")
    assert torch.equal(before, torch.get_rng_state())
    program = (
        "import sys, torch; g, want = torch.load(sys.argv[1], weights_only=False); "
        "torch.testing.assert_close(g.sketch(32, 5), want)"
    )
    run_python("-c", program, tmp_path / "saved")


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_is_a_snapshot(chunk_size):
    model = nn.ModuleList([nn.Linear(40, 40), nn.Linear(40, 40), nn.Conv1d(40, 40, 1)])
    model.query, closed = nn.Parameter(torch.randn(1, 40)), torch.randn(1, 40, 1)

    def loss(x):
        hidden = model[0](x).tanh()
        return (model[1](hidden) * model[1](model.query) * model[2](closed)[..., 0]).sum(), hidden

    x = torch.randn(4, 40)
    g, aux = factored_grad(loss, model, chunk_size=chunk_size, has_aux=True)(x)
    before = g.dense()
    for tensor in x, closed, aux, *model.parameters(), *g.dense().values():
        tensor.data.add_(1)
    assert_close(g.dense(), before, rtol=0, atol=0)
    assert not any(x.requires_grad for x in (g.losses, g.norms(), g.dot(g), g.sketch(4)))


def test_memory_is_that_of_the_activations_and_products_respect_the_limit():
    model = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512))
    x, limit = torch.randn(48, 24, 512), 2 << 20
    g = factored_grad(wavy(model), model, max_memory=limit)(x)
    torch.save(g, saved := io.BytesIO())
    assert 4 * x.nbytes < saved.tell() < 4.2 * x.nbytes
    weights = sum(parameter.nbytes for parameter in model.parameters())
    directions = {name: torch.randn(9, *p.shape) for name, p in model.named_parameters()}
    for call in g.norms, lambda: g.dot(g), lambda: g.dot(directions), lambda: g.sketch(256):
        assert peak_memory(call) < limit
    for call in g.square_sum, lambda: g.weighted_sum(g.losses):
        assert peak_memory(call) < limit + 2 * weights


def test_options_of_the_other_gradient_functions(capsys):
    model, loss, batch = made("mlp")
    x, options = batch(5, 2), {"parameters": ["1.*"], "return_losses": True, "progress": True}
    g, losses = factored_grad(loss, model, **options)(x)
    assert "5/5" in capsys.readouterr().err
    assert_close((g.dense(), losses), per_sample_grad(loss, model, **options)(x))
    assert factored_grad(loss, model)(x).select("1.*").names == g.names == ["1.weight", "1.bias"]


def test_methods_ignore_autocast_and_inference_mode():
    model, loss, batch = made("Tied")
    g = factored_grad(loss, model)(batch(4, 3))
    results = lambda: (g.dot(g), g.sketch(19), g.square_sum(), g.weighted_sum(g.losses), g.norms())
    with torch.autocast("cpu"), torch.inference_mode():
        got = results()
    assert_close(got, results())


def test_empty_batch():
    model, loss, batch = made("mlp")
    function = factored_grad(loss, model)
    g, h = function(batch(0, 2)), function(batch(3, 2))
    assert len(g) == 0 and g.norms().shape == (0,) and g.sketch(5).shape == (0, 5)
    assert g.dot(h).shape == g.dot(h.dense()).shape == h.dot(g).T.shape == (0, 3)
    zeros = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    assert_close([g.square_sum(), g.weighted_sum([])], [zeros, zeros])


def test_a_nan_stays_with_its_example():
    model, loss, batch = made("mlp")
    x = batch(3, 2)
    x[1, 0, 0] = torch.nan
    g = factored_grad(loss, model)(x)
    for rows in g.norms()[:, None], g.sketch(8), g.dot(g)[:, ::2]:
        assert rows.isnan().any(1).tolist() == [False, True, False]


def test_prints_its_size_and_contents():
    model = nn.Linear(100, 200)
    g = factored_grad(lambda x, y: F.mse_loss(model(x), y), model, chunk_size=None)
    text = repr(g(torch.randn(50, 100), torch.randn(50, 200)))
    assert "50 examples and 20,200 weights" in text and "1 parameters in factors, 1 dense" in text


WEIGHT, BIAS = torch.zeros(3, 2), torch.zeros(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.select(["weight", "nope"]), "no parameter 'nope'"),
        (lambda g: g.dot({"weight": WEIGHT}), "lacks 'bias'"),
        (lambda g: g.dot(g.select("weight")), "lacks 'bias'"),
        (lambda g: g.dot({"weight": WEIGHT, "bias": BIAS, "nope": BIAS}), "no parameter 'nope'"),
        (lambda g: g.dot({"weight": WEIGHT.T, "bias": BIAS}), r"'weight' has the shape \[2, 3\]"),
        (lambda g: g.dot({"weight": WEIGHT, "bias": None}), "'bias' is None"),
        (lambda g: g.dot({"weight": WEIGHT[None], "bias": BIAS}), "'weight' has 1, 'bias' has no"),
        (lambda g: g.weighted_sum(torch.ones(5)), r"shape \[5\].* 4 examples"),
        (lambda g: g.sketch(0), "dim is 0"),
        (lambda g: g.sketch(8, seed=0.5), "seed is 0.5"),
    ],
)
def test_wrong_sizes_and_names(call, message):
    model = nn.Linear(2, 3)
    with pytest.raises(ValueError, match=message):
        call(factored_grad(wavy(model), model)(torch.randn(4, 2)))
