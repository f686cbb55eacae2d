"""Layers under `vmap`, and `vmap(grad)` of whole models: python -m benchmarks.layers [REGEX]"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, jacrev, vjp

import batching
from benchmarks.harness import Case, main
from benchmarks.workloads import WORKLOADS


def _stack(results: list[Any]) -> Any:
    if isinstance(results[0], dict):
        return {name: torch.stack([result[name] for result in results]) for name in results[0]}
    return torch.stack(results)


def _mapped(function: Callable[..., Any], *args: Tensor, target: float | None = None) -> Case:
    ours, theirs = batching.vmap(function, fallback="error"), torch.vmap(function)
    return Case(
        loop=lambda: _stack([function(*example) for example in zip(*args)]),
        contenders={"batching": lambda: ours(*args), "torch.vmap": lambda: theirs(*args)},
        targets={} if target is None else {"torch.vmap": target},
    )


def attention() -> Case:
    return _mapped(F.scaled_dot_product_attention, *torch.randn(3, 1024, 1, 2, 8, 16), target=3)


def gradients(name: str, target: float) -> Case:
    model, inputs, labels = WORKLOADS[name]()
    params = {key: value.detach() for key, value in model.named_parameters()}

    def loss(params: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, params, x[None]), y[None])

    return _mapped(partial(grad(loss), params), inputs, labels, target=target)


def lstm_jacobian() -> Case:
    """Only the cotangents are mapped, and no weight's gradient is wanted."""
    model, x = nn.LSTM(16, 64), torch.randn(4, 16)
    basis = torch.eye(256).view(256, 4, 64)

    def outputs(x: Tensor) -> Tensor:
        return model(x)[0]

    def ours() -> Tensor:
        return batching.vmap(vjp(outputs, x)[1], fallback="error")(basis)[0].view(4, 64, 4, 16)

    return Case(
        loop=lambda: torch.autograd.functional.jacobian(outputs, x),
        contenders={"batching": ours, "torch.func.jacrev": lambda: jacrev(outputs)(x)},
        targets={"torch.func.jacrev": 3},
    )


def recurrent() -> Case:
    model = nn.GRU(32, 64).requires_grad_(False)
    return _mapped(lambda x: model(x)[0], torch.randn(256, 16, 32))


def encoder() -> Case:
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval().requires_grad_(False)
    return _mapped(layer, torch.randn(256, 1, 16, 32))


def embedding_bag() -> Case:
    table = torch.randn(1000, 32)
    return _mapped(lambda ids: F.embedding_bag(ids, table), torch.randint(1000, (1024, 4, 8)))


def ctc() -> Case:
    scores, targets = torch.randn(256, 24, 1, 8).log_softmax(-1), torch.randint(1, 8, (256, 1, 6))
    lengths = torch.randint(16, 25, (256, 1)), torch.randint(1, 7, (256, 1))
    return _mapped(F.ctc_loss, scores, targets, *lengths)


CASES: dict[str, Callable[[], Case]] = {
    "attention": attention,
    **{
        f"vmap(grad), {name}": partial(gradients, name, 1) for name in ("mlp", "cnn", "transformer")
    },
    "vmap(grad), lstm": partial(gradients, "lstm", 3),
    "lstm jacobian": lstm_jacobian,
    "gru": recurrent,
    "encoder layer": encoder,
    "embedding bag": embedding_bag,
    "ctc": ctc,
}

if __name__ == "__main__":
    main(CASES)
