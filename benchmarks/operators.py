"""Operators that torch.vmap loops over or refuses: python -m benchmarks.operators [pattern]"""

import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import batching
from benchmarks.harness import Case, main


def case(function: Callable[..., Tensor], *args: Tensor, **targets: float) -> Case:
    ours, theirs = batching.vmap(function, fallback="error"), torch.vmap(function)
    return Case(
        loop=lambda: torch.stack([function(*example) for example in zip(*args)]),
        contenders={"batching": lambda: ours(*args), "torch.vmap": lambda: theirs(*args)},
        targets={name.replace("_", "."): target for name, target in targets.items()},
    )


def values() -> Tensor:
    return torch.randn(2048, 24)


def places() -> Tensor:
    return torch.randint(24, (2048, 24))


def shared_solve() -> Case:
    matrix = torch.randn(24, 24) + 10 * torch.eye(24)
    return case(partial(torch.linalg.solve, matrix), values())


def shared_sparse() -> Case:
    matrix = (torch.rand(24, 24) < 0.2).float().to_sparse()
    return case(partial(torch.sparse.mm, matrix), torch.randn(2048, 24, 4))


CASES = {
    "masked sum": lambda: case(lambda v: v[v > 0].sum(), torch.randn(4096, 16), loop=5),
    "masked write": lambda: case(lambda v: v.index_put((v > 0,), torch.zeros(())), values()),
    "unique": lambda: case(lambda v: v.unique().sum(), places()),
    "histc": lambda: case(lambda v: v.histc(10), values(), torch_vmap=5),
    "histogram": lambda: case(lambda v: v.histogram(10).hist, values()),
    "take": lambda: case(torch.take, values(), places(), torch_vmap=5),
    "quantile": lambda: case(lambda v: v.quantile(0.3), values(), torch_vmap=5),
    "bincount": lambda: case(lambda v: v.bincount(minlength=24), places(), torch_vmap=5),
    "pdist": lambda: case(F.pdist, torch.randn(2048, 6, 4), torch_vmap=3),
    "isin": lambda: case(torch.isin, places(), places()),
    "index_add": lambda: case(lambda v, at: v.index_add(0, at, v), values(), places()),
    "shared solve": shared_solve,
    "shared sparse": shared_sparse,
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "There is a performance drop")
    main(CASES)
