"""`torch.compile(vmap(f))` with the default backend, beside eager and JAX's `jit(vmap)`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, grad

import batching
from benchmarks import gradient_peers as peers
from benchmarks.harness import OURS, Case, main
from benchmarks.workloads import WORKLOADS

COMPILED = "batching, compiled"
JAX = "JAX jit(vmap)"


def _both(mapped: Callable[..., Any], *args: Any) -> dict[str, Callable[[], Any]]:
    torch.compiler.reset()
    compiled = torch.compile(mapped)
    return {OURS: lambda: mapped(*args), COMPILED: lambda: compiled(*args)}


def forward(name: str) -> Case:
    model, xs, _ = WORKLOADS[name]()
    model.requires_grad_(False)

    def one(x: Tensor) -> Tensor:
        return model(x[None])[0]

    contenders = _both(batching.vmap(one, fallback="error"), xs)
    contenders[JAX] = peers.jax_forward(model, xs)
    return Case(lambda: torch.stack([one(x) for x in xs]), contenders, tol=1e-3)


def gradients(name: str) -> Case:
    model, xs, ys = workload = WORKLOADS[name]()
    values = {key: value.detach() for key, value in model.named_parameters()}

    def loss(values: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return peers.summed_loss(functional_call(model, values, x[None]), y[None])

    contenders = _both(batching.vmap(grad(loss), (None, 0, 0), fallback="error"), values, xs, ys)
    contenders[JAX] = peers.jax_jit("gradients", *workload)
    return Case(peers.loop("gradients", *workload), contenders, tol=1e-3)


CASES: dict[str, Callable[[], Case]] = {
    f"{name} {make.__name__}": partial(make, name)
    for make in (forward, gradients)
    for name in WORKLOADS
}

if __name__ == "__main__":
    main(CASES)
