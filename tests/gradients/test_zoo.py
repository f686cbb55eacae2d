"""Hugging Face models as they come, in training mode."""

import pytest
import torch

from batching import clipped_grad_sum, factored_grad, per_sample_grad_norm
from benchmarks import host_cost
from tests.gradients.loop import clipped_sum_of, loop_grads, total_norms
from tests.gradients.zoo import SIZE, ZOO, build

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
kinds_of_checkpoint = pytest.mark.parametrize("reentrant", [False, True])


def assert_near(got, want):
    """Some gradients are zero but for rounding, as that of the bias of attention's keys."""
    floor = 1e-3 * max(x.norm() for x in want.values())
    assert got.keys() == want.keys()
    for name, value in want.items():
        assert (got[name] - value).norm() <= 1e-3 * (value.norm() + floor), name


def assert_factors_match(model, loss, batch, then=lambda: None, **options):
    want = loop_grads(loss, model, batch)[0]
    norms, options = total_norms(want), {"fallback": "error", **options}
    limit = float(norms.quantile(0.5))
    then()
    got = per_sample_grad_norm(loss, model, **options)(batch)
    torch.testing.assert_close(got, norms, rtol=1e-4, atol=0)
    assert_near(clipped_grad_sum(loss, model, limit, **options)(batch), clipped_sum_of(want, limit))
    g, flat = (
        factored_grad(loss, model, **options)(batch),
        [x.reshape(SIZE, -1) for x in want.values()],
    )
    assert_near(g.dense(), want)
    assert_near({"gram": g.dot(g)}, {"gram": sum(x @ x.T for x in flat)})


@pytest.mark.parametrize("kind", ZOO)
def test_like_the_loop(kind):
    assert_factors_match(*build(kind), chunk_size=None)


@pytest.mark.parametrize("kind", ["gpt2", "bert", "llama", "mixtral", "vit"])
def test_attention_written_out_and_automatic_chunks(kind):
    assert_factors_match(*build(kind, attn_implementation="eager"))


def test_lora():
    peft = pytest.importorskip("peft")
    base, _, batch = build("llama")
    adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, adapters)
    assert_factors_match(model, lambda batch: model(**batch).loss, batch)


@kinds_of_checkpoint
@pytest.mark.parametrize("kind", ["llama", "bloom", "t5"])
def test_checkpoints(kind, reentrant):
    model, loss, batch = build(kind)
    enable = lambda: model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_factors_match(model, loss, batch, enable, chunk_size=3)


@kinds_of_checkpoint
@pytest.mark.parametrize("chunk_size", [None, 3, "auto"])
def test_checkpoints_repeat_the_dropout(chunk_size, reentrant):
    model, loss, batch = build("gpt2", dropout=True)

    def clipped(seed):
        torch.manual_seed(seed)
        return clipped_grad_sum(loss, model, 0.1, chunk_size=chunk_size, fallback="error")(batch)

    want, other = clipped(1), clipped(2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(clipped(1), want)
    with pytest.raises(AssertionError):
        assert_near(other, want)


@pytest.mark.parametrize(("chunk_size", "chunks"), [("auto", 1), (3, 2)])
@pytest.mark.parametrize("kind", ["gpt2", "bert", "llama", "t5"])
def test_a_warm_call_runs_the_loss_once_for_each_chunk(kind, chunk_size, chunks):
    (model, loss, batch), runs = build(kind, dropout=True), []
    model.register_forward_pre_hook(lambda *_: runs.append(1))
    clipped = clipped_grad_sum(loss, model, 1.0, chunk_size=chunk_size, fallback="error")
    clipped(batch)
    runs.clear()
    clipped(batch)
    assert len(runs) == chunks


@pytest.mark.parametrize("kind", host_cost.MODELS)
def test_launches_and_waits(kind):
    counts = {name: host_cost.counted(call) for name, call in host_cost.calls_of(kind).items()}
    for name, (_, most) in host_cost.CEILINGS.items():
        assert 0 < counts[name].launches <= most * counts[host_cost.BASE].launches
        assert counts[name].waits == 0


def test_the_count_of_waits_sees_every_kind():
    x = torch.ones(1)
    assert host_cost.counted(lambda: (x.item(), x.tolist(), x.numpy())).waits == 3
