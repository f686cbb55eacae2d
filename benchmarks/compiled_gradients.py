"""The clipped sum with `compile=True`, as a multiple of an ordinary gradient that is not compiled.

Set TORCHINDUCTOR_CACHE_DIR to an empty folder to see the whole time of compiling.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import batching
from benchmarks import gradient_peers as peers
from benchmarks import harness, host_cost, workloads
from benchmarks.gradients import BASE, Deferred
from benchmarks.harness import OURS, Case

EAGER = f"{OURS}, eager"
# The most time that ours may take, in batch gradients.
CEILINGS = {"mlp": 1.15, "cnn": 1.4, "transformer": 1.4, **dict.fromkeys(host_cost.MODELS, 0.6)}


def compiled_gradient(model: nn.Module, loss: Callable[..., Tensor], *batch: Tensor) -> peers.Call:
    compiled = torch.compile(loss)
    return lambda: torch.autograd.grad(compiled(*batch), list(model.parameters()))


def compiled_vmap(model: nn.Module, x: Tensor, y: Tensor) -> peers.Call:
    model = copy.deepcopy(model)
    values = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def loss(values: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return peers.summed_loss(torch.func.functional_call(model, values, x[None]), y[None])

    grads = torch.vmap(torch.func.grad(loss), (None, 0, 0))
    compiled = torch.compile(lambda *inputs: peers.finish("clipped", grads(*inputs)))
    return lambda: compiled(values, x, y)


def contenders_for(model: nn.Module, loss: Callable[..., Tensor], *batch: Tensor) -> dict[str, Any]:
    def clipped(**options: bool) -> peers.Call:
        function = batching.clipped_grad_sum(loss, model, peers.MAX_NORM, **options)
        return lambda: function(*batch)

    parameters = list(model.parameters())
    return {
        BASE: lambda: torch.autograd.grad(loss(*batch), parameters),
        f"{BASE}, compiled": Deferred(compiled_gradient, model, loss, *batch),
        EAGER: clipped(),
        OURS: Deferred(functools.partial(clipped, compile=True)),
    }


def wide(name: str) -> Case:
    model, x, y = workload = workloads.WORKLOADS[name]()
    contenders = contenders_for(model, lambda x, y: peers.summed_loss(model(x), y), x, y)
    contenders["torch.vmap, compiled"] = Deferred(compiled_vmap, *workload)
    contenders["JAX"] = Deferred(peers.jax_jit, "clipped", *workload)
    unchecked = BASE, f"{BASE}, compiled"
    return Case(peers.loop("clipped", *workload), contenders, tol=1e-3, unchecked=unchecked)


def deep(name: str) -> Case:
    """These have dropout, so no two calls agree."""
    model, loss, batch = host_cost.workload(name)
    contenders = contenders_for(model, loss, *batch)
    looped = batching.clipped_grad_sum(loss, model, peers.MAX_NORM, chunk_size=1)
    return Case(lambda: looped(*batch), contenders, unchecked=tuple(contenders))


def main() -> None:
    warnings.simplefilter("ignore")
    cases = {x: functools.partial(deep if x in host_cost.MODELS else wide, x) for x in CEILINGS}
    for n, (name, _, figures) in enumerate(harness.measure(cases, always=(BASE, EAGER, OURS))):
        if n == 0:
            harness.print_header("case", "contender", "time", "× gradient", "first call", "target")
        figures.pop(harness.LOOP, None)
        for contender, found in figures.items():
            ratio, verdict = found.seconds / figures[BASE].seconds, ""
            if contender == OURS:
                met = ratio <= CEILINGS[name] and found.seconds <= figures[EAGER].seconds
                verdict = f"≤ {CEILINGS[name]} and eager: {'met' if met else 'MISSED'}"
            cells = harness.duration(found.seconds), f"{ratio:.2f}"
            cells += (harness.duration(found.first), verdict)
            shown = (found.failure, "", "", "") if found.failure else cells
            harness.print_row([name, contender, *shown])


if __name__ == "__main__":
    main()
