"""Sweeps with `torch.optim`, other people's solvers, and many models, beside the loop."""

import copy
import functools
import warnings

import torch
from torch import nn
from torch.func import functional_call, stack_module_state

import batching
from benchmarks.harness import LOOP, OURS, Case, main
from benchmarks.solvers_plain import JOBS

EXAMPLES = 512


def solver(name: str) -> Case:
    torch.set_default_dtype(torch.float64)
    plain, args = JOBS[name](EXAMPLES)
    mapped = batching.vmap(plain)

    def loop() -> torch.Tensor:
        return torch.stack([plain(*row) for row in zip(*args)])

    return Case(loop, {OURS: lambda: mapped(*args)}, {LOOP: 3}, tol=1e-5)


def many_models() -> Case:
    """256 small MLPs. `torch.vmap` has to stack their parameters first."""
    torch.set_default_dtype(torch.float32)
    models = [nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)) for _ in range(256)]
    template, x = copy.deepcopy(models[0]).to("meta"), torch.randn(8, 16)
    ours = batching.vmap(lambda model: model(x))
    theirs = torch.vmap(lambda *state: functional_call(template, state, x))
    contenders = {
        OURS: lambda: ours(batching.each(models)),
        "torch.vmap": lambda: theirs(*stack_module_state(models)),
    }
    return Case(lambda: torch.stack([m(x) for m in models]), contenders, {"torch.vmap": 1 / 1.5})


if __name__ == "__main__":
    warnings.simplefilter("error", batching.FallbackWarning)
    main({**{name: functools.partial(solver, name) for name in JOBS}, "256 MLPs": many_models})
