"""The cost of a call, and of ordinary Python under the map."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import batching
from benchmarks.harness import LOOP, OURS, Case, main

EXAMPLES = 4096


def _looped(f: Callable[..., Tensor], *args: Tensor) -> Callable[[], Tensor]:
    return lambda: torch.stack([f(*example) for example in zip(*args)])


def tiny(target: float, f: Callable[..., Tensor] = torch.sin, **options: Any) -> Case:
    x = torch.randn(8, 4)
    ours, theirs = batching.vmap(f, **options), torch.vmap(f)
    contenders = {OURS: lambda: ours(x), "torch.vmap": lambda: theirs(x)}
    return Case(_looped(f, x), contenders, {"torch.vmap": target})


def dictionary() -> Case:
    tensors = {f"key {n}": torch.randn(8, 4) for n in range(200)}
    ours, theirs = batching.vmap(lambda d: d), torch.vmap(lambda d: d)

    def loop() -> dict[str, Tensor]:
        examples = [{key: value[n] for key, value in tensors.items()} for n in range(8)]
        return {key: torch.stack([example[key] for example in examples]) for key in tensors}

    contenders = {OURS: lambda: ours(tensors), "torch.vmap": lambda: theirs(tensors)}
    return Case(loop, contenders, {"torch.vmap": 4})


def _against_loop(
    f: Callable[..., Tensor], target: float, *args: Tensor, plain: Any = None
) -> Case:
    ours = batching.vmap(f, fallback="error" if target > 1 else "allow")
    return Case(_looped(plain or f, *args), {OURS: lambda: ours(*args)}, {LOOP: target})


def two_way(x: Tensor) -> Tensor:
    return x.sqrt() if x > 0 else x * x


def kepler(mean: Tensor, e: Tensor) -> Tensor:
    x = mean
    while (x - e * x.sin() - mean).abs() > 1e-10:
        x = x - (x - e * x.sin() - mean) / (1 - e * x.cos())
    return x


def kepler_explicit(mean: Tensor, e: Tensor) -> Tensor:
    (x,) = batching.while_loop(
        lambda x: (x - e * x.sin() - mean).abs() > 1e-10,
        lambda x: (x - (x - e * x.sin() - mean) / (1 - e * x.cos()),),
        (mean,),
    )
    return x


def _orbits() -> tuple[Tensor, Tensor]:
    return 2 * torch.pi * torch.rand(EXAMPLES).double(), 0.9 * torch.rand(EXAMPLES).double()


def rotation(angle: Tensor) -> Tensor:
    matrix = torch.zeros(3, 3)
    matrix[0, 0] = angle.cos()
    matrix[0, 1] = -angle.sin()
    matrix[1, 0] = angle.sin()
    matrix[1, 1] = angle.cos()
    matrix[2, 2] = 1
    return matrix


def own_path(x: Tensor) -> Tensor:
    total = x[0]
    for value in x:
        total = total + value if value > 0 else total * value
    return total


def own_trips(n: Tensor) -> Tensor:
    total = n * 0
    while total < n:
        total = total + 1
    return total


CASES = {
    "sin on [8, 4]": lambda: tiny(4),
    "sin on [8, 4], in a lambda": lambda: tiny(4, lambda x: x.sin()),
    'sin on [8, 4], "auto"': lambda: tiny(1, chunk_size="auto"),
    "identity on 200 tensors": dictionary,
    "two-way if": lambda: _against_loop(two_way, 20, torch.randn(EXAMPLES)),
    "Kepler, while": lambda: _against_loop(kepler, 20, *_orbits()),
    "Kepler, while_loop": lambda: _against_loop(kepler_explicit, 50, *_orbits(), plain=kepler),
    "rotation by entries": lambda: _against_loop(rotation, 50, torch.randn(EXAMPLES)),
    "v[v > 0].sum()": lambda: _against_loop(lambda v: v[v > 0].sum(), 5, torch.randn(EXAMPLES, 16)),
    "all differ: int(n)": lambda: _against_loop(
        lambda n: n * int(n), 1 / 1.5, torch.arange(EXAMPLES)
    ),
    "all differ: 16 ifs": lambda: _against_loop(own_path, 1 / 1.5, torch.randn(EXAMPLES, 16)),
    "all differ: trips": lambda: _against_loop(own_trips, 1 / 1.5, torch.randperm(512)),
}

if __name__ == "__main__":
    main(CASES)
