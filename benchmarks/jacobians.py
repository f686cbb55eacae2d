"""jacrev, jacfwd and hessian beside those of torch.func."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import functional

import batching
from benchmarks.harness import OURS, Case, main


def _case(name: str, f: Callable[[Tensor], Tensor], x: Tensor, target: float = 1) -> Case:
    ours: Any = getattr(batching, name)(f)
    theirs: Any = getattr(torch.func, name)(f)
    by_rows = functional.hessian if name == "hessian" else functional.jacobian
    contenders = {OURS: lambda: ours(x), "torch.func": lambda: theirs(x)}
    return Case(lambda: by_rows(f, x), contenders, {"torch.func": target})


def tiny(name: str) -> Case:
    return _case(
        name, (lambda x: x.sin().sum()) if name == "hessian" else torch.sin, torch.randn(8)
    )


def mlp(name: str) -> Case:
    outputs = 1 if name == "hessian" else 128
    model = nn.Sequential(
        nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, outputs)
    )
    return _case(name, lambda x: model(x).squeeze(-1), torch.randn(128))


def attention() -> Case:
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    return _case("jacrev", layer, torch.randn(1, 8, 32))


def lstm() -> Case:
    layer = nn.LSTM(16, 256)
    return _case("jacrev", lambda x: layer(x)[0][-1, 0], torch.randn(8, 1, 16), target=3)


CASES: dict[str, Callable[[], Case]] = {
    f"{name}, {make.__name__}": lambda make=make, name=name: make(name)
    for name in ("jacrev", "jacfwd", "hessian")
    for make in (tiny, mlp)
}
CASES |= {"jacrev, attention": attention, "jacrev, lstm": lstm}

if __name__ == "__main__":
    main(CASES)
