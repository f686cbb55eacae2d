"""Hugging Face models as they come, and a private step beside Opacus's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from batching import clipped_grad_sum, per_sample_grad_norm
from tests.gradients.loop import assert_like_loop, loop_grads, total_norms

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SMALL, "vocab_size": 31, "bos_token_id": 1, "eos_token_id": 2}
WIDE = {"intermediate_size": 24}
MODELS = {
    "gpt2": ("CausalLM", {**TEXT, "n_positions": 12}),
    "bert": ("MaskedLM", {**TEXT, **WIDE, "max_position_embeddings": 12}),
    "llama": ("CausalLM", {**TEXT, **WIDE, "num_key_value_heads": 2}),
    "mixtral": ("CausalLM", {**TEXT, **WIDE, "num_key_value_heads": 2, "num_local_experts": 4}),
    "vit": ("ImageClassification", {**SMALL, **WIDE, "image_size": 8, "patch_size": 4}),
}


def build(name, **options):
    task, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **sizes, initializer_range=0.2)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, **options).eval()


def batch_for(name):
    if name == "vit":
        return {"pixel_values": torch.randn(5, 3, 8, 8), "labels": torch.randint(2, (5,))}
    mask = torch.arange(7) < torch.tensor([[7], [3], [5], [7], [4]])
    tokens = torch.randint(3, 31, (5, 7)) * mask
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_small_configs(name, attention):
    model = build(name, attn_implementation=attention)
    assert_like_loop(lambda batch: model(**batch).loss, model, batch_for(name), tol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_in_training_mode_with_dropout(name):
    model, batch = build(name).train(), batch_for(name)
    norms = per_sample_grad_norm(lambda **batch: model(**batch).loss, model, fallback="error")
    first, second = norms(**batch), norms(**batch)
    assert first.isfinite().all() and (first != second).all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, batch = build("llama").train(), batch_for("llama")
    loss = lambda batch: model(**batch, use_cache=False).loss
    want = total_norms(loop_grads(loss, model, batch)[0])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(per_sample_grad_norm(loss, model, fallback="error")(batch), want)


def test_pretrained_distilgpt2():
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The cat sat on the mat.", "Gradients differ.", "One, two, three, four, five and six."]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    loss = lambda batch: model(**batch).loss
    want = []
    for n in range(len(texts)):
        one = loss({key: rows[n : n + 1] for key, rows in batch.items()})
        grads = torch.autograd.grad(one, list(model.parameters()))
        want.append(sum(grad.square().sum() for grad in grads).sqrt())
    got = per_sample_grad_norm(loss, model, fallback="error")(batch)
    torch.testing.assert_close(got, torch.stack(want), rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_private_step_equals_that_of_opacus():
    opacus = pytest.importorskip("opacus")
    layers = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)
    model, x, y = nn.Sequential(*layers), torch.randn(16, 1, 6, 6), torch.randint(3, (16,))
    twin, limit = copy.deepcopy(model), 5.0

    private = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(twin.parameters(), lr=0.5),
        noise_multiplier=0.0,
        max_grad_norm=limit,
        expected_batch_size=len(x),
    )
    F.cross_entropy(opacus.GradSampleModule(twin)(x), y).backward()
    private.step()

    loss = lambda x, y: F.cross_entropy(model(x), y)
    sums, norms = clipped_grad_sum(loss, model, limit, return_norms=True)(x, y)
    for name, parameter in model.named_parameters():
        parameter.grad = sums[name] / len(x)
    torch.optim.SGD(model.parameters(), lr=0.5).step()

    assert norms.min() < limit < norms.max()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
