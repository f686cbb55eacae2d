"""Arguments, results, options and errors."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import batching
from batching import clipped_grad_sum, per_sample_grad, per_sample_grad_norm
from tests.gradients.loop import (
    assert_gradients_match,
    clipped_sum_of,
    loop_grads,
    total_norms,
    wavy,
)

ALL = [per_sample_grad, per_sample_grad_norm, lambda *a, **k: clipped_grad_sum(*a, 1.0, **k)]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))

    def forward(self, x, y):
        return F.cross_entropy(self.net(x), y)


@pytest.fixture
def model():
    return Classifier()


@pytest.fixture
def batch():
    return torch.randn(20, 4), torch.randint(3, (20,))


@pytest.mark.parametrize("chunk_size", [1, 7, 20, 50, "auto"])
def test_chunks(model, batch, chunk_size):
    assert_gradients_match(model, model, *batch, chunk_size=chunk_size)


def test_max_memory(model, batch):
    assert_gradients_match(model, model, *batch, chunk_size="auto", max_memory="10kB")
    with pytest.raises(torch.OutOfMemoryError, match="reduce them to norms"):
        per_sample_grad(model, model, max_memory=1000)(*batch)


def test_one_example(model, batch):
    assert_gradients_match(model, model, batch[0][:1], batch[1][:1], chunk_size="auto")


def test_no_examples(model, batch):
    empty = batch[0][:0], batch[1][:0]
    grads, losses = per_sample_grad(model, model, return_losses=True)(*empty)
    assert_close(grads, {name: torch.empty(0, *p.shape) for name, p in model.named_parameters()})
    assert losses.shape == per_sample_grad_norm(model, model)(*empty).shape == (0,)
    zeros = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    assert_close(clipped_grad_sum(model, model, 1.0)(*empty), zeros)


def test_extras_and_how_they_combine(model, batch):
    grads, losses = loop_grads(model, model, *batch)
    clipped = clipped_grad_sum(model, model, 0.5, return_norms=True, return_losses=True)
    norms = per_sample_grad_norm(model, model, return_losses=True)
    assert_close(clipped(*batch), (clipped_sum_of(grads, 0.5), losses, total_norms(grads)))
    assert_close(norms(*batch), (total_norms(grads), losses))
    assert not any(x.requires_grad for x in norms(*batch))
    assert (clipped.combination(), norms.combination()) == (("sum", 0, 0), (0, 0))
    assert [make(model, model).combination() for make in ALL] == [0, 0, "sum"]


def test_an_infinite_limit_gives_the_plain_sum(model, batch):
    want = {name: rows.sum(0) for name, rows in loop_grads(model, model, *batch)[0].items()}
    assert_close(clipped_grad_sum(model, model, float("inf"))(*batch), want)


def test_trees_keywords_and_settings(model, batch):
    @dataclasses.dataclass
    class Labels:
        y: torch.Tensor
        name: str

    def loss(data, scale, *, labels, mode, self):
        assert data["x"][0].shape == (1, 4) and labels.y.shape == (1,)
        assert (data["n"], labels.name, mode, self) == (3, "a", [1, "b"], None)
        return scale * model(data["x"][0], labels.y)

    x, y = batch
    grads = per_sample_grad(loss, model)
    got = grads({"x": [x], "n": 3}, 2.0, labels=Labels(y, "a"), mode=[1, "b"], self=None)
    assert_close(got, loop_grads(lambda x, y: 2 * model(x, y), model, x, y)[0])


def test_a_tensordict_is_a_batch_of_one(model, batch):
    data = pytest.importorskip("tensordict").TensorDict(x=batch[0], y=batch[1], batch_size=[20])

    def loss(data):
        assert data.batch_size == (1,)
        return model(**data)

    assert_close(per_sample_grad(loss, model)(data), loop_grads(model, model, *batch)[0])


def test_nested_inputs_of_different_lengths(model):
    rows = [torch.randn(n, 4) for n in (2, 3, 2)]
    loss = wavy(model.net)
    got = per_sample_grad_norm(loss, model)(torch.nested.nested_tensor(rows, layout=torch.jagged))
    assert_close(got, torch.cat([total_norms(loop_grads(loss, model, x[None])[0]) for x in rows]))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_called_without_grad(model, batch, context):
    with context():
        got = per_sample_grad(model, model)(*(x.clone() for x in batch))
        assert not torch.is_grad_enabled()
    assert_close(got, loop_grads(model, model, *batch)[0])


def test_follows_freezing_between_calls(model, batch):
    functions = [make(model, model) for make in ALL]
    assert len(functions[0](*batch)) == 4
    model.net[0].requires_grad_(False)
    assert_close(functions[0](*batch), loop_grads(model, model, *batch)[0])
    model.requires_grad_(False)
    assert_close([function(*batch) for function in functions], [{}, torch.zeros(20), {}])


@pytest.mark.parametrize("make", ALL)
def test_pickles(make, model, batch):
    function = make(model, model, chunk_size=6)
    assert_close(function(*batch), pickle.loads(pickle.dumps(function))(*batch))


def test_threads_share_a_model(model):
    function = clipped_grad_sum(model, model, 0.5, chunk_size=5)
    batches = [(torch.randn(20, 4), torch.randint(3, (20,))) for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda batch: function(*batch), batches))
    assert_close(got, [function(*batch) for batch in batches])


def test_the_model_is_untouched_after_an_error(model, batch):
    model(*batch).backward()
    before = [(p, p.clone(), p.grad.clone()) for p in model.parameters()]
    with pytest.raises(ZeroDivisionError):
        per_sample_grad(lambda x, y: model(x, y) + 1 / 0, model)(*batch)
    for p, (same, value, grad) in zip(model.parameters(), before):
        assert p is same and p.requires_grad and p.equal(value) and p.grad.equal(grad)
    assert not torch._C._len_torch_function_stack()


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_dropout(chunk_size):
    model, x = nn.Linear(64, 1, bias=False), torch.ones(8, 64)
    loss = lambda x: model(F.dropout(x)).sum()
    options = {"chunk_size": chunk_size, "return_losses": True}
    for randomness, masks in ("different", 8), ("same", 1):
        grads, losses = per_sample_grad(loss, model, randomness=randomness, **options)(x)
        assert len(grads["weight"].unique(dim=0)) == masks
        assert_close(losses, (grads["weight"] * model.weight).sum((1, 2)))
    with pytest.raises(RuntimeError, match="randomness"):
        per_sample_grad(loss, model, randomness="error")(x)


def test_dropout_between_recurrent_layers():
    model = nn.GRU(3, 16, 2, dropout=0.5, batch_first=True)
    x = torch.ones(4, 2, 3)
    norms = lambda **options: per_sample_grad_norm(wavy(model), model, **options)(x)
    assert norms().std() > 1e-2 and norms(randomness="same").std() < 1e-4


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("steps", [1, 2, 40])
def test_a_gradient_that_is_not_finite_shows(bad, steps):
    model, x = nn.Linear(8, 8), torch.randn(4, steps, 8)
    x[2, 0, 1] = bad
    sums, norms = clipped_grad_sum(lambda x: model(x).sum(), model, 1.0, return_norms=True)(x)
    assert norms.isfinite().tolist() == [True, True, False, True]
    assert all(total.isnan().all() for total in sums.values())


@pytest.mark.parametrize("make", ALL)
@pytest.mark.parametrize("result", [lambda x: x, lambda x: (x.sum(), x), torch.argmax, lambda x: 1])
def test_a_loss_that_is_not_a_scalar(make, result, model, batch):
    with pytest.raises(ValueError, match="must be a floating-point scalar"):
        make(lambda x: result(model.net(x)), model)(batch[0])


def test_bad_batches(model, batch):
    x, y = batch
    for args, text in [
        ((x, y[:5]), "disagree on the number of examples"),
        ((x, y[0]), "cannot map dim 0 of y"),
        ((x, y.numpy()), "torch.from_numpy"),
        ((1, 2), "no argument is mapped"),
    ]:
        with pytest.raises(ValueError, match=rf"per_sample_grad\(Classifier\): .*{text}") as error:
            per_sample_grad(model, model)(*args)
        assert "in_dims" not in str(error.value)


def test_bad_options(model):
    for limit in 0, -1.0, float("nan"), "1", True, torch.ones(2):
        with pytest.raises(ValueError, match="max_norm"):
            clipped_grad_sum(model, model, limit)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        per_sample_grad(model, wavy(model))
    with pytest.raises(ValueError, match="chunk_size"):
        per_sample_grad_norm(model, model, chunk_size=0)
    lazy = nn.LazyLinear(2)
    with pytest.raises(ValueError, match="weight has no shape yet"):
        per_sample_grad(wavy(lazy), lazy)(torch.ones(2, 2))


def test_explain(model, batch):
    loss = lambda x, y: model(torch.from_numpy(x.numpy()), y)
    assert batching.explain(per_sample_grad_norm(loss, model), *batch).step == "loop"
    assert batching.explain(per_sample_grad(model, model, chunk_size=12), *batch).runs == [12, 8]


def test_under_other_transforms(model, batch):
    norms = per_sample_grad_norm(model, model)
    x, y = batch
    got = batching.vmap(norms, fallback="allow")(x.view(4, 5, 4), y.view(4, 5))
    assert_close(got.flatten(), norms(x, y))
    with pytest.raises(RuntimeError, match="not under a transform"):
        torch.func.grad(lambda x: norms(x, y).sum())(x)
