import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.devices.compare import assert_sample_gradients


class LastStep(nn.Module):
    def forward(self, result):
        return result[0][:, -1]


def classifier(shape, *layers):
    model = nn.Sequential(*layers)

    def loss(x, y):
        return F.cross_entropy(model(x.to(next(model.parameters()).dtype)).float(), y)

    return model, loss, (torch.randn(6, *shape), torch.randint(4, (6,)))


def language_model(kind, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=200, **sizes, **settings)
    head = "AutoModelForMaskedLM" if kind == "bert" else "AutoModelForCausalLM"
    model, ids = getattr(transformers, head).from_config(config).eval(), torch.randint(200, (6, 24))
    mask = (torch.arange(24) < 14 + 2 * torch.arange(6)[:, None]).long()
    loss = lambda ids, mask, labels: model(input_ids=ids, attention_mask=mask, labels=labels).loss
    return model, loss, (ids, mask, ids.masked_fill(mask == 0, -100))


def cnn():
    first = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.GELU()
    second = nn.Conv2d(8, 8, 3, 2), nn.BatchNorm2d(8).eval(), nn.Flatten()
    return classifier((3, 8, 8), *first, *second, nn.Linear(32, 4))


def recurrent(kind):
    return classifier((5, 8), kind(8, 16, batch_first=True), LastStep(), nn.Linear(16, 4))


GROUPED = {"intermediate_size": 128, "num_key_value_heads": 1}
MODELS = {
    "mlp": lambda: classifier((8,), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)),
    "cnn": cnn,
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "gpt2": lambda: language_model("gpt2"),
    "bert": lambda: language_model("bert", intermediate_size=128),
    "llama": lambda: language_model("llama", **GROUPED),
    "mixtral": lambda: language_model("mixtral", num_local_experts=2, **GROUPED),
}


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_sample_gradients(name, precision, device, any_cpu_takes_bfloat16):
    model, loss, batch = MODELS[name]()
    model.to(device, torch.bfloat16 if precision == "bfloat16" else torch.float32)
    if precision == "autocast":
        loss = torch.autocast(torch.device(device).type, torch.bfloat16)(loss)
    batch = [x.to(device) for x in batch]
    assert_sample_gradients(model, loss, batch, 3e-3 if precision == "float32" else 6e-2)
