"""Models of the size that people train on one GPU, with random weights.

`MODELS[name](size)` builds on the default device. All but `mlp` and `lstm` compute in bfloat16.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import LastStep


class Job(NamedTuple):
    """`loss(*batch)` is the mean over the examples."""

    model: nn.Module
    loss: Callable[..., Tensor]
    batch: tuple[Tensor, ...]


def _in_bfloat16(like: Tensor, enabled: bool = True) -> torch.autocast:
    return torch.autocast(like.device.type, torch.bfloat16, enabled)


def _classifier(model: nn.Module, x: Tensor, classes: int, autocast: bool = True) -> Job:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        with _in_bfloat16(x, autocast):
            output = model(x)
        return F.cross_entropy(getattr(output, "logits", output).float(), y)

    return Job(model, loss, (x, torch.randint(classes, (len(x),))))


def _reader(model: Any, size: int, length: int, classes: int = 0, autocast: bool = True) -> Job:
    """On padded text. Without `classes` it predicts the next token."""
    ids = torch.randint(model.config.vocab_size, (size, length))
    mask = (torch.arange(length) < torch.randint(length * 3 // 4, length + 1, (size, 1))).long()
    labels = torch.randint(classes, (size,)) if classes else ids.masked_fill(mask == 0, -100)

    def loss(ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        # Opacus needs the examples in the input of every layer.
        own = {"position_ids": torch.arange(length, device=ids.device).expand_as(ids)}
        own |= {"token_type_ids": torch.zeros_like(ids)} if classes else {"use_cache": False}
        with _in_bfloat16(ids, autocast):
            return model(input_ids=ids, attention_mask=mask, labels=labels, **own).loss

    return Job(model, loss, (ids, mask, labels))


def mlp(size: int = 1024) -> Job:
    layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return _classifier(nn.Sequential(*layers), torch.randn(size, 784), 10, autocast=False)


def lstm(size: int = 256) -> Job:
    reader = nn.Embedding(10_000, 256), nn.LSTM(256, 256, 2, batch_first=True), LastStep()
    model = nn.Sequential(*reader, nn.Linear(256, 2))
    return _classifier(model, torch.randint(10_000, (size, 128)), 2, autocast=False)


class _Residual(nn.Module):
    def __init__(self, given: int, width: int, stride: int) -> None:
        super().__init__()
        first = nn.GroupNorm(16, given), nn.ReLU(), nn.Conv2d(given, width, 3, stride, 1)
        second = nn.GroupNorm(16, width), nn.ReLU(), nn.Conv2d(width, width, 3, 1, 1)
        self.body = nn.Sequential(*first, *second)
        self.skip = nn.Identity() if given == width else nn.Conv2d(given, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.skip(x)


def wide_resnet(size: int = 512) -> Job:
    """WRN-16-4 with group norm, the usual model of private training on CIFAR."""
    sizes = (16, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)
    body = nn.Conv2d(3, 16, 3, 1, 1), *(_Residual(*each) for each in sizes)
    head = nn.GroupNorm(16, 256), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*body, *head, nn.Linear(256, 10))
    return _classifier(model, torch.randn(size, 3, 32, 32), 10)


def vit(size: int = 64) -> Job:
    from transformers import ViTConfig, ViTForImageClassification

    model = ViTForImageClassification(ViTConfig(num_labels=100))
    return _classifier(model, torch.randn(size, 3, 224, 224), 100)


def bert(size: int = 64) -> Job:
    from transformers import BertConfig, BertForSequenceClassification

    return _reader(BertForSequenceClassification(BertConfig()), size, 256, classes=2)


def gpt2(size: int = 64, length: int = 128) -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    return _reader(GPT2LMHeadModel(GPT2Config()), size, length)


def llama(size: int = 16, lora: bool = False) -> Job:
    """1.1 billion parameters."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    config = LlamaConfig(num_attention_heads=32, num_key_value_heads=4, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if lora:
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(model, adapters)
    return _reader(model, size, 512, autocast=False)


MODELS: dict[str, Callable[..., Job]] = {
    **{make.__name__: make for make in (mlp, lstm, wide_resnet, vit, bert, gpt2)},
    "gpt2_long": lambda size=16: gpt2(size, 1024),
    "llama": llama,
    "llama_lora": functools.partial(llama, lora=True),
}
