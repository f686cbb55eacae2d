"""No example adds more than `max_norm` to a clipped sum, and norms survive cancellation."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from batching import clipped_grad_sum, per_sample_grad_norm
from batching.gradients.factors.runs import RunGradients, clip_weights
from batching.gradients.factors.sums import Form, ParameterGradient, Region
from batching.gradients.factors.terms import Dense, Lookup, Outer, Patches, Routed
from batching.kernels import precision

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


def norm_of(tensors):
    flat = torch.cat([x.double().flatten() for x in tensors])
    largest = float(flat.abs().max()) or 1.0
    return float((flat / largest).norm()) * largest


def close_tokens(gap, width=256):
    token = torch.randn(width)
    return torch.stack([token, token * (1 + gap * torch.randn(width))])[None]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6])
def test_two_close_tokens_whose_outputs_are_subtracted(gap, dtype, autocast, reduced_float32):
    model, x = nn.Linear(256, 256, bias=False).to(dtype), close_tokens(gap).to(dtype)
    direction = torch.randn(256).bfloat16().to(dtype)

    def loss(x):
        with torch.autocast("cpu", enabled=autocast):
            y = model(x)
        return (y[0, 0] - y[0, 1]).to(dtype) @ direction

    x = x.bfloat16().to(dtype) if autocast else x
    want = norm_of([direction]) * norm_of([x[0, 0].double() - x[0, 1].double()])
    sums, norms = clipped_grad_sum(loss, model, 1e-3, return_norms=True)(x)
    assert float(norms) == float(per_sample_grad_norm(loss, model)(x)) == pytest.approx(want, 1e-4)
    assert norm_of(sums.values()) == pytest.approx(
        min(want, 1e-3), 2 * torch.finfo(dtype).eps + 1e-4
    )
    assert norm_of(sums.values()) <= 1e-3 * (1 + 8 * torch.finfo(dtype).eps)
    assert torch.get_float32_matmul_precision() == "medium"
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"


@pytest.mark.parametrize("gap", [1e-2, 1e-4])
def test_two_uses_of_a_tied_weight_that_cancel(gap):
    model, direction = nn.Embedding(500, 128), torch.randn(128)
    ids, x = torch.tensor([[7]]), (direction * (1 + gap * torch.randn(128)))[None]

    def loss(ids, x):
        return model(ids)[0, 0] @ direction - F.linear(x, model.weight)[0, 7]

    want = norm_of([direction.double() - x[0].double()])
    sums, norms = clipped_grad_sum(loss, model, 1e-5, return_norms=True)(ids, x)
    assert float(norms) == pytest.approx(want, 1e-5)
    assert norm_of(sums.values()) == pytest.approx(1e-5, 2e-6)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("scales", [(1e25, 1), (1e-25, 1), (1e-30, 1e30), (1e18, 1e18)])
def test_squares_that_overflow_or_underflow(scales, steps):
    model = nn.Linear(256, 256, bias=False)
    x, grad = (torch.randn(1, steps, 256) * scale for scale in scales)
    model.weight.data.zero_()
    want = norm_of([grad[0].double().T @ x[0].double()])
    limit = min(1e-9, want / 10)
    clipped = clipped_grad_sum(lambda x, g: (model(x) * g).sum(), model, limit, return_norms=True)
    sums, norms = clipped(x, grad)
    if want < torch.finfo().max:
        assert float(norms) == pytest.approx(want, 1e-5, 0)
    assert norm_of(sums.values()) == pytest.approx(limit, 1e-5, 0)


class Hostile:
    """Draws the terms of one parameter for two examples, with steps that nearly cancel."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.random = random.Random(seed)
        self.dtype = self.random.choice(DTYPES)
        self.half = self.random.choice([1, 1, 2, 5, 16])
        self.gap = self.random.choice([0, *(10.0**-n for n in (0, 1, 2, 3, 4, 5, 6, 7, 10, 14))])
        reach = math.log10(torch.finfo(self.dtype).max) * self.random.choice([0, 0, 0.3, 0.7])
        self.scales = [10 ** self.random.uniform(-reach, reach) for _ in range(2)]
        self.repeats = self.random.random() < 0.3

    def factor(self, side, *shape):
        """The second half of the steps is the first, nearly on side 1 and negated on side 0."""
        first = torch.randn(2, 1 if self.repeats else self.half, *shape, dtype=torch.float64)
        first = first.expand(2, self.half, *shape) + self.random.choice([0, 0, 30])
        second = first * (1 + self.gap * torch.randn_like(first)) if side else -first
        return (torch.cat([first, second], 1) * self.scales[side]).to(self.dtype)

    def numbers(self, count):
        return torch.randint(count, (2, self.half)).repeat(1, 2)

    def outer(self):
        return Outer(self.factor(0, 48), self.factor(1, 64))

    def linear(self):
        return (48, 64), [(None, self.outer())]

    def one_step(self):
        return (48, 64), [(None, self.outer().map(lambda x: x[:, :1]))]

    def slices(self):
        offsets = 0, self.random.choice([48, 24])
        return (96, 64), [(Region((48, 64), (64, 1), 64 * n), self.outer()) for n in offsets]

    def reused_densely(self):
        outer = self.outer().map(lambda x: x[:, :1])
        product = -outer.left.double().mT @ outer.right.double() * (1 + self.gap)
        return (48, 64), [(None, outer), (None, Dense(product.to(self.dtype)))]

    def signed(self):
        return self.factor(1, 64) * torch.tensor([1, -1]).repeat_interleave(self.half)[:, None]

    def bias(self):
        return (64,), [(None, Dense(x)) for x in self.signed().unbind(1)]

    def embedding(self):
        return (48, 64), [(None, Lookup(self.numbers(4), self.signed(), 48))]

    def tied(self):
        (first, second), indices = self.factor(1, 64).chunk(2, 1), self.numbers(48)[:, : self.half]
        outer = Outer(-F.one_hot(indices, 48).to(self.dtype), first)
        return (48, 64), [(None, outer), (None, Lookup(indices, second, 48))]

    def experts(self):
        return (3, 48, 64), [(None, Routed(self.outer(), self.numbers(3), 3))]

    def convolution(self):
        size, weight = self.random.choice([1, 3, 6]), torch.empty(24, 16, 3, 3, dtype=self.dtype)
        factors = self.factor(1, 16, size, size), self.factor(0, 24, size, size)
        term = Patches(*factors, weight, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
        return weight.shape, [(None, term)]


KINDS = ["linear", "one_step", "slices", "reused_densely", "bias"]
KINDS += ["embedding", "tied", "experts", "convolution"]


@pytest.mark.parametrize("kind", KINDS)
def test_search_for_a_violation(kind, kind_of_device, in_factors, reduced_float32):
    searched = 0
    for seed in range(60):
        hostile = Hostile(seed)
        shape, parts = getattr(hostile, kind)()
        form = Form(torch.Size(shape), hostile.dtype, torch.device("cpu"))
        gradient = ParameterGradient(form, parts)
        true = gradient.widened().dense()
        if not (true.abs().max() < torch.finfo(gradient.dtype).max / 1e4):
            continue
        want = norm_of([true[0]])
        limit = (want or 1.0) * hostile.random.choice([0.999, 0.3, 1e-3, 1e-6])
        if limit < torch.finfo(gradient.dtype).tiny * 1e8:
            continue
        run = RunGradients(2, form.device)
        run.add(0, gradient)
        norms = run.norms()
        weights = clip_weights(norms.bounds, [limit])
        if kind_of_device == "accelerator" and weights[0, 0].isnan():
            assert max(hostile.scales) > 1e8, seed
            continue
        [(_, total)] = run.weighted(weights, skip=torch.tensor([False, True]))
        assert norm_of([total]) <= limit * (1 + 8 * torch.finfo(total.dtype).eps), seed
        searched += 1
        is_exact = hostile.gap >= 1e-4 and max(map(abs, map(math.log10, hostile.scales))) < 8
        if is_exact and (kind_of_device == "host" or hostile.dtype == torch.float32):
            assert float(norms.values[0, 0]) == pytest.approx(want, 1e-3, 0), seed
    assert searched > 30


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("steps", [1, 8, 100])
def test_ordinary_examples_are_clipped_to_the_bound_itself(steps, dtype, kind_of_device):
    left, right = (torch.randn(3, steps, n).add(0.2).to(dtype) for n in (300, 400))
    run = RunGradients(3, left.device)
    run.add(0, ParameterGradient(left.new_empty(300, 400), [(None, Outer(left, right))]))
    [(_, total)] = run.weighted(clip_weights(run.norms().bounds, [1.0]))
    want = F.normalize((left.double().mT @ right.double()).flatten(1)).sum(0)
    in_halves = kind_of_device == "accelerator" and dtype == torch.bfloat16
    assert total.dtype == torch.float32
    assert norm_of([total.flatten() - want]) < norm_of([want]) * (2e-4 if in_halves else 5e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_device_without_values_can_clip(kind, dtype, in_factors):
    hostile = Hostile(0)
    hostile.dtype, device = dtype, torch.device("meta")
    shape, parts = getattr(hostile, kind)()
    run = RunGradients(2, device)
    gradient = ParameterGradient(Form(torch.Size(shape), dtype, device), parts)
    run.add(0, gradient.map(lambda x: x.to(device)))
    weights = clip_weights(run.norms().bounds, [1.0])
    [(_, total)] = run.weighted(weights, skip=weights[0].isnan())
    assert (total.shape, total.dtype) == (shape, torch.float32)


@pytest.mark.parametrize("experts", [[0, 1, 2, 3], [1], [0, 0, 0, 2]])
def test_the_sum_for_experts_is_not_rounded_to_their_dtype(experts, kind_of_device):
    left, right = (torch.randn(61, 3, n).add(2).bfloat16() for n in (16, 8))
    term = Routed(
        Outer(left, right), torch.tensor(experts)[torch.randint(len(experts), (61, 3))], 3
    )
    term.write(each := torch.empty(61, 3, 16, 8, dtype=torch.float64), False)
    weights = torch.rand(61)
    want = torch.tensordot(weights.double(), each, 1).float()
    torch.testing.assert_close(term.weighted(weights), want, rtol=2e-5, atol=0)


@pytest.mark.parametrize(("capability", "takes_bfloat16"), [((7, 5), False), ((8, 0), True)])
def test_older_gpus_get_no_product_of_bfloat16(capability, takes_bfloat16, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    for dtype, want in (torch.bfloat16, takes_bfloat16), (torch.float16, True):
        x = SimpleNamespace(is_cuda=True, dtype=dtype, device="cuda")
        assert precision.multiplies_halves(x, x) == want


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def test_small_layers_of_one_shape_share_their_kernels(kind_of_device):
    def launches(depth):
        weight, factors = torch.empty(16, 16), torch.randn(depth, 2, 4, 8, 16)
        with Launches() as mode:
            run = RunGradients(4, weight.device)
            for number, pair in enumerate(factors):
                run.add(number, ParameterGradient(weight, [(None, Outer(*pair))]))
            assert len([*run.weighted(clip_weights(run.norms().bounds, [1.0]))]) == depth
        return mode.count

    launches(1)  # the first call also fills caches
    assert launches(12) == launches(2)


def test_full_float32_leaves_inherited_settings_inherited():
    with torch.backends.flags(fp32_precision="tf32"):
        torch.backends.cuda.matmul.fp32_precision = "none"
        with precision.full_float32():
            with precision.full_float32():
                pass
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.backends.cuda.matmul.fp32_precision == "none"
