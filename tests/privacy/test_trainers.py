"""The manual's recipes take the step that the loop would. tests/docs runs them as they stand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from tests.docs.test_docs import samples
from tests.privacy.reference import clipped_by_loop
from tests.processes import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def recipes():
    for package in "accelerate", "lightning", "opacus":
        pytest.importorskip(package)
    names = {"__name__": __name__}
    for sample in samples(ROOT / "docs" / "trainers.md"):
        exec(sample.partition("\nwith tempfile")[0], names)
    names.update(RATE=1.0, NOISE=0.0, MAX_NORM=0.1)
    return names


def after_a_step(loss, model, *batch):
    sums = clipped_by_loop(loss, model, batch, 0.1)[0]
    return {name: p.detach() - sums[name] / len(batch[0]) for name, p in model.named_parameters()}


@pytest.mark.parametrize("size", [2, 11])
def test_the_trainer_counts_every_micro_batch(recipes, tmp_path, size):
    transformers, ids = recipes["transformers"], torch.randint(32, (size, 6))
    off = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, **off)
    model = transformers.GPT2LMHeadModel(config)
    want = after_a_step(lambda ids: model(ids, labels=ids).loss, model, ids)
    options = {"max_steps": 1, "gradient_accumulation_steps": 4, "optim": "sgd", "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, learning_rate=1, **options)
    rows = [{"input_ids": row, "labels": row} for row in ids]
    recipes["PrivateTrainer"](model, arguments, train_dataset=rows).train()
    assert_close(dict(model.named_parameters()), want)


@pytest.mark.parametrize("size", [2, 11])
def test_so_does_lightning(recipes, tmp_path, size):
    class Module(recipes["PrivateModule"]):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    batch = torch.randn(size, 8), torch.randint(3, (size,))
    module = Module(TensorDataset(*batch))
    net = copy.deepcopy(module.net)
    trainer = recipes["lightning"].Trainer(
        accelerator="cpu", default_root_dir=tmp_path, max_steps=1
    )
    trainer.fit(module)
    want = after_a_step(lambda x, y: F.cross_entropy(net(x), y), net, *batch)
    assert_close(dict(module.net.named_parameters()), want)


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.filterwarnings("ignore::batching.FallbackWarning")
def test_the_loss_may_call_the_log_of_lightning(recipes, tmp_path, loops):
    class Module(recipes["PrivateModule"]):
        def loss(self, x, y):
            value = super().loss(torch.from_numpy(x.numpy()) if loops else x, y)
            self.log("loss", value)
            return value

    x, y = torch.randn(5, 8), torch.randint(3, (5,))
    module = Module(TensorDataset(x, y), micro_batches=1)
    want = F.cross_entropy(module.net(x), y)
    trainer = recipes["lightning"].Trainer(
        accelerator="cpu", default_root_dir=tmp_path, max_steps=1
    )
    trainer.fit(module)
    assert_close(trainer.callback_metrics["loss"], want)
