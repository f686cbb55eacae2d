"""No example leaves its data in the model, or changes what another adds."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from batching import clipped_grad_sum, per_sample_grad, private_backward
from tests.privacy.reference import clipped_by_loop, grads_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Stateful(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work, self.first, self.last = work, nn.Linear(4, 4), nn.Linear(4, 1)
        self.table = nn.Embedding(9, 4, max_norm=0.5)
        self.register_buffer("mean", torch.ones(4))
        self.calls, self.history, self.plain, self.number = 0, [], torch.ones(4), 1.0

    def forward(self, x):
        return self.last(self.work(self, self.first(x)))


class NotesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, model):
        ctx.model = model
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.model.mean.add_(grad[0]), None


def average(m, x):
    return x * m.mean.mul_(0.9).add_(x[0].detach())


def rebinding(m, x):
    m.mean = m.mean + x[0].detach()
    return x * m.mean


def without_data(m, x):
    m.calls += 1
    return x * m.mean.mul_(2) * m.calls


def in_python(m, x):
    m.number += x.sum().item()
    return x * m.number


def logging(m, x):
    m.calls += 1
    m.history.append(x)
    return x


def first_example(m, x):
    if not m.calls:
        m.last.bias.data = x[0, :1].detach().clone()
        m.first.bias.data.copy_(x[0].detach())
        m.calls = 1
    return x


def through_numpy(m, x):
    m.mean.numpy()[:] += x[0].detach().numpy()
    return x * m.mean


def weights_through_numpy(m, x):
    m.last.bias.detach().numpy()[0] += x.sum().item()
    m.plain.numpy()[0] += x.sum().item()
    return x * m.plain


def initialising(m, x):
    nn.init.constant_(m.last.bias, x.sum().item())
    return x


def in_a_branch(m, x):
    return x * m.plain.add_(1) if x[0, 0] > 0 else x * m.plain


WORKS = [average, rebinding, without_data, in_python, logging, first_example, through_numpy]
WORKS += [
    weights_through_numpy,
    initialising,
    in_a_branch,
    lambda m, x: x * m.table((x[:, 0] > 0).long()),
    lambda m, x: NotesGradient.apply(x, m),
    lambda m, x: checkpoint(lambda x: logging(m, x).sin(), x, use_reentrant=False),
]


def state_of(model):
    return model.state_dict(), model.calls, model.history, model.plain, model.number


def each_alone(model, loss_of, x):
    """The sum if every example had the model to itself."""
    twins = [copy.deepcopy(model) for _ in x]
    sums = [clipped_by_loop(loss_of(m), m, [one], 1.0)[0] for m, one in zip(twins, x.split(1))]
    return {name: sum(each[name] for each in sums) for name in sums[0]}


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("work", WORKS)
def test_each_example_finds_the_model_as_it_was(work, chunk_size):
    model, loss_of = Stateful(work), lambda model: lambda x: model(x).square().sum()
    backward = private_backward(
        loss_of(model), model, 1.0, 0, 1, chunk_size=chunk_size, fallback="allow"
    )
    before = copy.deepcopy(state_of(model))
    for x in torch.randn(2, 6, 4):
        model.zero_grad()
        want = each_alone(model, loss_of, x)
        backward(x)
        assert_close(grads_of(model), want)
        assert_close(state_of(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("loops", [False, True])
def test_batch_norm_outside_the_model(loops):
    backbone, head = nn.BatchNorm1d(4).requires_grad_(False), nn.Linear(5, 1)
    before, constant = copy.deepcopy(backbone.state_dict()), torch.randn(2, 4, 5)

    def loss(x):
        x = torch.from_numpy(x.numpy()) if loops else x
        return head(backbone(x) + backbone(constant)).sum()

    private_backward(loss, head, 1.0, 1.0, 1, fallback="allow")(torch.randn(6, 4, 5) + 7)
    assert_close(backbone.state_dict(), before, rtol=0, atol=0)


def test_quantisation_aware_training():
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 2))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model, x = (
        quantization.prepare_qat(model),
        torch.cat([torch.full((1, 4), 1e4), torch.rand(5, 4)]),
    )
    before, loss_of = copy.deepcopy(model.state_dict()), lambda model: lambda x: model(x).sum()
    want = each_alone(model, loss_of, x)
    assert_close(clipped_grad_sum(loss_of(model), model, 1.0, fallback="allow")(x), want)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, parametrizations.spectral_norm])
@pytest.mark.parametrize("size", [0, 1, 7])
def test_a_spectral_norm_moves_once_in_a_step(norm, size):
    model = norm(nn.Linear(4, 6))
    nn.init.normal_(max(model.parameters(), key=torch.numel))
    twin, x = copy.deepcopy(model), torch.randn(size, 4)
    backward = private_backward(lambda x: model(x).sum(), model, 1.0, 1.0, 1, chunk_size=2)
    backward.accumulate(x)
    backward(x)
    twin(x)
    assert_close(model.state_dict(), twin.state_dict())


def test_a_loss_that_reads_its_own_log():
    model, seen = nn.Linear(1, 1, bias=False), []

    def loss(x):
        seen.append(float(x))
        return model(x) * len(seen)

    x = torch.rand(9, 1)
    got = clipped_grad_sum(loss, model, 9.0, fallback="allow")(x)
    assert_close(got["weight"], x.sum(0, keepdim=True))
    assert seen == []


@pytest.mark.parametrize("draw", [random.random, np.random.rand, np.random.default_rng(0).random])
def test_each_example_draws_for_itself(draw):
    model, seen = nn.Linear(1, 1), []

    def loss(x):
        seen.append(value := draw())
        return model(x) * value

    grads = per_sample_grad(loss, model, fallback="allow")(torch.ones(6, 1))
    assert len(set(seen)) == 6
    assert_close(grads["bias"].flatten(), torch.tensor(seen))


def test_spec_augment_has_a_mask_for_each():
    from tests.gradients.zoo import build

    model, _, batch = build("wav2vec2")
    model.config.mask_time_prob, model.config.mask_time_length = 0.3, 2
    model.wav2vec2.masked_spec_embed = nn.Parameter(torch.randn(16))
    alike = {name: x[:1].expand(4, -1) for name, x in batch.items()}
    options = {"return_losses": True, "fallback": "allow"}
    losses = private_backward(lambda x: model(**x).loss, model, 1.0, 1.0, 4, **options)(alike)
    assert len(losses.unique()) > 2


@pytest.mark.parametrize("fails", [False, True])
def test_a_backward_in_the_loss_fills_no_grad(fails):
    model, other = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), nn.Linear(4, 4)
    other.bias.grad = earlier = torch.ones(4)

    def loss(x, y):
        change = torch.zeros_like(x, requires_grad=True)
        model(other(x + change)).sum().backward()
        return nn.functional.cross_entropy(model(x + change.grad.sign()), y)

    backward = private_backward(loss, model, 1.0, 0, 1, parameters="0.*", fallback="allow")
    x, y = torch.randn(3, 4), torch.tensor([0, 1, 5 * fails])
    if fails:
        with pytest.raises(IndexError):
            backward(x, y)
    else:
        backward(x, y)
    assert model[1].weight.grad is other.weight.grad is None
    assert other.bias.grad is earlier and earlier.eq(1).all()
    assert (model[0].weight.grad is None) == fails


def test_an_example_that_freezes_a_layer_does_so_for_itself_alone():
    model, x = nn.Linear(1, 1), torch.tensor([[1.0], [-1.0], [-2.0]])

    def loss(x):
        if x.sum() > 0:
            model.bias.requires_grad_(False)
        return model(x).sum()

    assert per_sample_grad(loss, model)(x)["bias"].flatten().tolist() == [0, 1, 1]
    assert model.bias.requires_grad


@pytest.mark.parametrize("loops", [False, True])
def test_a_loss_may_keep_notes_outside_the_model(loops):
    model, notes, x = nn.Linear(1, 1), {"last": torch.zeros(1), "all": []}, torch.randn(5, 1)

    def loss(x):
        notes["last"] = torch.from_numpy(x[0].numpy()) if loops else x[0]
        notes["all"].append(x[0] * 2)
        return model(x).sum()

    function = per_sample_grad(loss, model, fallback="allow", chunk_size=None)
    assert_close(function(x)["weight"], x[:, None])
    assert_close(torch.stack(notes["all"]), 2 * x)
