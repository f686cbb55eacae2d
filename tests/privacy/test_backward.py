"""`private_backward`: its value, its noise, and its use with Opacus and Hugging Face."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from batching import private_backward, shared
from tests.privacy.reference import clipped_by_loop, flat, grads_of, loss_of


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def test_it_sets_the_clipped_mean_over_the_expected_size(model, batch):
    batch[2][1] = math.inf
    sums, norms = clipped_by_loop(loss_of(model), model, batch, 0.5)
    backward = private_backward(loss_of(model), model, 0.5, 0, 12.5)
    for _ in range(2):
        assert backward(*batch) is None
        assert_close(grads_of(model), {name: total / 12.5 for name, total in sums.items()})
        model.zero_grad()
    got = private_backward(loss_of(model), model, 0.5, 0, 12.5, return_norms=True)(*batch)
    assert_close(got.nan_to_num(-1, -1), norms.nan_to_num(-1, -1))


@pytest.mark.parametrize("generator", [seeded, lambda: torch.default_generator])
def test_the_noise_does_not_depend_on_the_examples(model, batch, generator):
    def loss(x, y, w):
        return loss_of(model)(x, y, w) + 0 * F.dropout(w).sum()

    def step(*batch):
        torch.manual_seed(3)
        private_backward(loss, model, 0.5, 2.0, 4, generator=generator(), chunk_size=3)(*batch)
        return flat(grads_of(model))

    noise = step(*(each[:0] for each in batch))
    assert noise.all() and torch.equal(step(), noise) and torch.equal(step(None), noise)
    assert_close(step(*batch), noise + flat(clipped_by_loop(loss, model, batch, 0.5)[0]) / 4)


@pytest.mark.parametrize(("max_norm", "bound"), [(0.5, 0.5), ({"0.*": 3.0, "*": 4.0}, 5.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_the_deviation(max_norm, bound, dtype):
    model = nn.Sequential(*(nn.Linear(150, 150, bias=False, dtype=dtype) for _ in range(2)))
    private_backward(model, model, max_norm, 1.5, 10)()
    first, second = (
        (torch.view_as_real(x) if x.is_complex() else x).flatten().float()
        for x in grads_of(model).values()
    )
    for noise in first, second:
        assert float(noise.std()) == pytest.approx(1.5 * bound / 10, rel=0.03)
    assert torch.corrcoef(torch.stack([first, second]))[0, 1].abs() < 0.04


def test_half_precision_is_rounded_once_at_the_end():
    model = nn.Linear(1, 1, bias=False, dtype=torch.float16)
    x = torch.full((300, 1), 1000.0, dtype=torch.float16)
    private_backward(model, model, 500.0, 1.0, 300, generator=seeded(), chunk_size=7)(x)
    want = (300 * 500 + 500 * torch.randn(1, 1, generator=seeded())) / 300
    assert_close(model.weight.grad, want.half())


@pytest.mark.parametrize("generator", [None, torch.default_generator])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_a_loss_that_seeds_cannot_repeat_the_noise(randomness, generator):
    model = nn.Linear(3, 1)

    def loss(x):
        torch.manual_seed(0)
        return 0 * model(F.dropout(x))

    options = {"randomness": randomness, "generator": generator, "fallback": "allow"}
    backward = private_backward(loss, model, 1.0, 1.0, 1, **options)
    noises = [model.zero_grad() or backward(torch.ones(2, 3)) or model.weight.grad for _ in "123"]
    assert len(torch.cat(noises).unique()) == 9


def test_a_failure_leaves_the_gradients(model, batch):
    model.spare.grad = old = torch.ones(3)
    with pytest.raises(ZeroDivisionError):
        private_backward(lambda *batch: 1 / 0, model, 1.0, 1.0, 4)(*batch)
    assert model.spare.grad is old and model.embed.weight.grad is None


def test_a_fused_optimizer_follows_in_any_layout():
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    private_backward(lambda x: model(x).sum(), model, 1.0, 1.0, 2)(torch.randn(2, 3, 4, 4))
    want = model.weight - model.weight.grad
    torch.optim.SGD(model.parameters(), lr=1, fused=True).step()
    assert_close(model.weight, want)


@pytest.mark.parametrize(
    "bad",
    [
        {"noise_multiplier": -1},
        {"noise_multiplier": math.nan},
        {"batch_size": 0},
        {"batch_size": None},
        {"max_norm": math.inf},
        {"generator": 0},
    ],
)
def test_bad_options(model, bad):
    options = {"max_norm": 1.0, "noise_multiplier": 1.0, "batch_size": 4, **bad}
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(bad))} is"):
        private_backward(model, model, **options)


def test_it_equals_the_step_of_opacus():
    opacus = pytest.importorskip("opacus")
    model, x, y = nn.Linear(5, 3), torch.randn(9, 5), torch.randint(3, (9,))
    twin = opacus.GradSampleModule(copy.deepcopy(model))
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(twin.parameters(), lr=0),
        noise_multiplier=1.3,
        max_grad_norm=0.7,
        expected_batch_size=8,
        generator=seeded(),
    )
    F.cross_entropy(twin(x.clone().requires_grad_()), y).backward()
    optimizer.step()
    loss = lambda x, y: F.cross_entropy(model(x), y)
    private_backward(loss, model, 0.7, 1.3, 8, generator=seeded())(x, y)
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_a_model_that_opacus_has_wrapped():
    opacus = pytest.importorskip("opacus")
    model = nn.Linear(2, 1)
    made_before = private_backward(model, model, 1.0, 1.0, 4)
    wrapped = opacus.GradSampleModule(model)
    for attempt in (
        lambda: private_backward(wrapped, wrapped, 1.0, 1.0, 4),
        lambda: private_backward(model, model, 1.0, 1.0, 4),
        lambda: made_before(torch.ones(2, 2)),
    ):
        with pytest.raises(TypeError, match=r"Opacus.*to_standard_module"):
            attempt()
    wrapped.to_standard_module()
    made_before(torch.ones(2, 2))
    assert model.weight.grad.all()


@pytest.fixture
def gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config).eval()


def test_with_the_sampler_and_accountant_of_opacus(gpt2):
    opacus = pytest.importorskip("opacus")
    from transformers import default_data_collator

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (12, 5)).tolist()]
    loader = opacus.data_loader.DPDataLoader(
        rows, sample_rate=1 / 12, collate_fn=default_data_collator, generator=seeded(1)
    )
    loss = lambda batch: gpt2(**batch).loss
    backward = private_backward(loss, gpt2, 1.0, 1.0, 1, return_losses=True, fallback="error")
    optimizer, accountant = torch.optim.SGD(gpt2.parameters()), opacus.accountants.RDPAccountant()
    optimizer.register_step_post_hook(
        lambda *_: accountant.step(noise_multiplier=1.0, sample_rate=loader.sample_rate)
    )
    sizes = []
    for batch in loader:
        before = gpt2.lm_head.weight.clone()
        sizes.append(len(backward(batch)))
        optimizer.step()
        assert (gpt2.lm_head.weight != before).any()
    assert min(sizes) == 0 and max(sizes) > 1
    assert accountant.history == [(1.0, 1 / 12, 12)]


def test_a_hugging_face_batch_with_shared_entries(gpt2):
    from transformers import BatchEncoding

    ids, common = torch.randint(20, (4, 5)), {"position_ids": torch.arange(2, 7)[None]}
    common["num_items_in_batch"] = torch.tensor(16)
    marked = {key: shared(value) for key, value in common.items()}
    backward = private_backward(lambda batch: gpt2(**batch).loss, gpt2, 0.1, 0, 1)
    backward(BatchEncoding({"input_ids": ids, "labels": ids, **marked}))
    loss = lambda ids: gpt2(ids, labels=ids, **common).loss
    assert_close(grads_of(gpt2), clipped_by_loop(loss, gpt2, [ids], 0.1)[0])
