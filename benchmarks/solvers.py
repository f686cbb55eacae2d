"""Sweeps with `torch.optim`, other people's solvers, and many models: solvers.py [REGEX]

A whole loop would take minutes, so it runs on 16 of the examples, which also check the result.
"""

import copy
import re
import statistics
import sys
import time
import timeit
from collections.abc import Callable

import torch
from torch import nn
from torch.func import functional_call, stack_module_state

import batching
from benchmarks.harness import duration, print_header, print_row
from benchmarks.solvers_plain import JOBS

EXAMPLES, LOOPED = 512, 16


def seconds(function: Callable[[], object], rounds: int) -> float:
    return min(timeit.repeat(function, "gc.enable()", time.process_time, rounds, 1))


def solver(name: str) -> float:
    torch.manual_seed(0)
    plain, args = JOBS[name](EXAMPLES)
    some = torch.linspace(0, EXAMPLES - 1, LOOPED).long()
    mapped = batching.vmap(plain, fallback="error")

    def loop() -> torch.Tensor:
        return torch.stack([plain(*(x[n] for x in args)) for n in some])

    want, start = loop(), time.process_time()
    torch.testing.assert_close(mapped(*args)[some], want, rtol=1e-5, atol=1e-5)
    first = time.process_time() - start
    warm, looped = seconds(lambda: mapped(*args), 2), seconds(loop, 2) * EXAMPLES / LOOPED
    print_row([name, *map(duration, (first, warm, looped)), f"{looped / warm:.1f}"])
    return looped / warm


def many_models() -> None:
    """`torch.vmap` has to stack the parameters first."""
    models = [nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)) for _ in range(256)]
    template, x = copy.deepcopy(models[0]).to("meta"), torch.randn(8, 16)
    ours = batching.vmap(lambda model: model(x), fallback="error")
    theirs = torch.vmap(lambda *state: functional_call(template, state, x))
    ways = {
        "loop": lambda: torch.stack([model(x) for model in models]),
        "each": lambda: ours(batching.each(models)),
        "torch.vmap": lambda: theirs(*stack_module_state(models)),
    }
    for name, way in ways.items():
        torch.testing.assert_close(way(), ways["loop"]())
        print(f"256 MLPs, {name}: {duration(seconds(way, 30))}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    many_models()
    torch.set_default_dtype(torch.float64)
    print_header("Job", "First call", "Warm call", "Loop", "Times as fast")
    gains = [solver(name) for name in JOBS if re.search("".join(sys.argv[1:]), name)]
    print(f"\nMedian {statistics.median(gains):.1f}, worst {min(gains):.1f}")
