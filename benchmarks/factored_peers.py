"""The jobs of `factored_grad`, by a loop, `torch.vmap`, TorchJD, BackPACK and dattri-LLM.

Each function takes a job and a workload, and returns a call. The vector of `dot(vector)` is the
gradient of the first example, so that every library can hold it in its own form.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import gradient_peers
from benchmarks.gradient_peers import Call, summed_loss

VECTOR, GRAM, SQUARES, SKETCH = JOBS = "dot(vector)", "dot(g)", "square_sum", "sketch(2048)"
DIM = 2048


def vector(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    names, parameters = zip(*model.named_parameters())
    return dict(zip(names, torch.autograd.grad(summed_loss(model(x[:1]), y[:1]), parameters)))


def _from_dense(job: str, gradients: Call, model: nn.Module, x: Tensor, y: Tensor) -> Call:
    """The sketch is a CountSketch, the cheapest projection of dense gradients."""
    direction, generator = vector(model, x, y), torch.Generator().manual_seed(0)
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    places = {name: torch.randint(DIM, (n,), generator=generator) for name, n in sizes.items()}
    signs = {name: torch.randn(n, generator=generator).sign() for name, n in sizes.items()}

    def call() -> Any:
        if job == SQUARES:
            return {name: rows.square_().sum(0) for name, rows in gradients().items()}
        flat = {name: rows.flatten(1) for name, rows in gradients().items()}
        if job == VECTOR:
            return sum(rows @ direction[name].flatten() for name, rows in flat.items())
        if job == GRAM:
            return sum(rows @ rows.T for rows in flat.values())
        out = torch.zeros(len(x), DIM)
        for name, rows in flat.items():
            out.scatter_add_(1, places[name].expand_as(rows), rows.mul_(signs[name]))
        return out

    return call


def loop(job: str, model: nn.Module, x: Tensor, y: Tensor) -> Call:
    return _from_dense(job, gradient_peers.loop("gradients", model, x, y), model, x, y)


def torch_vmap(job: str, model: nn.Module, x: Tensor, y: Tensor) -> Call:
    mapped = gradient_peers.torch_vmap("gradients", model, x, y)
    # Equal gradients, as of an LSTM's two biases, may share memory.
    return _from_dense(job, lambda: _apart(mapped()), model, x, y)


def _apart(gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: rows.clone() if rows.ndim == 2 else rows for name, rows in gradients.items()}


def torchjd(job: str, model: nn.Module, x: Tensor, y: Tensor) -> Call:
    from torchjd.autogram import Engine

    model = copy.deepcopy(model)
    # Its batched mode rejects recurrent layers.
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    engine = Engine(model, batch_dim=None if is_recurrent else 0)
    return lambda: engine.compute_gramian(F.cross_entropy(model(x), y, reduction="none"))


def backpack(job: str, model: nn.Module, x: Tensor, y: Tensor) -> Call:
    import backpack
    from backpack.extensions import SumGradSquared

    model = backpack.extend(copy.deepcopy(model))

    def call() -> Any:
        model.zero_grad()
        with backpack.backpack(SumGradSquared()):
            summed_loss(model(x), y).backward()
        return {name: parameter.sum_grad_squared for name, parameter in model.named_parameters()}

    return call


def _gaussian(feature: Tensor, size: int, proj_dim: int, proj_seed: int = 0, **_: Any) -> Callable:
    generator = torch.Generator().manual_seed(proj_seed)
    matrix = torch.randn(feature.shape[-1], proj_dim, generator=generator) / math.sqrt(proj_dim)
    return lambda values, **_: values @ matrix


def dattri(job: str, model: nn.Module, x: Tensor, y: Tensor) -> Call:
    """Its sketch projects each layer's two factors, and the layers share the 2,048 numbers."""
    from dattri_llm import REGISTER_ALL, HookManager, HookManagerConfig
    from dattri_llm.gradient.ops import DattriProjector

    model = copy.deepcopy(model)
    manager = HookManager(model, config=HookManagerConfig(linear_io=REGISTER_ALL))

    def capture(x: Tensor, y: Tensor) -> Any:
        model.zero_grad()
        with manager.collect():
            summed_loss(model(x), y).backward()
        return manager.get_gradient()

    target = capture(x[:1], y[:1]).materialize()
    owners = {name.rpartition(".")[0] for name, _ in model.named_parameters()}
    if missed := owners - target.layer_names:
        raise NotImplementedError(f"dattri-LLM does not cover {missed}")
    share, projector = DIM // len(owners), DattriProjector(_gaussian)
    styles = {
        name: {"style": "dense", "proj_dim": share}
        if isinstance(model.get_submodule(name), nn.LayerNorm)
        else {"style": "logra", "proj_dim": math.isqrt(share)}
        for name in owners
    }

    def call() -> Any:
        g = capture(x, y)
        if job == VECTOR:
            return g.similarity(target, reduce="all")[:, 0]
        if job == GRAM:
            return g.similarity(g, reduce="all")
        layers = g.project(projector, styles, capture_style="materialized").data
        return torch.cat([values.flatten(1) for values in layers.values()], 1)

    return call
