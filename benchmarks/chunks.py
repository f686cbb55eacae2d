"""chunk_size="auto" beside fixed sizes, and how time and memory grow with the batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import batching
from benchmarks.harness import OURS, Case, main
from benchmarks.workloads import WORKLOADS

WITHIN = 1 / 1.15


def _sweep(make: Callable[..., Any], sizes: tuple[int | None, ...], *args: Any) -> dict[str, Any]:
    made = {OURS: make(chunk_size="auto")}
    made |= {f"chunk_size={size}": make(chunk_size=size) for size in sizes}
    return {name: lambda function=function: function(*args) for name, function in made.items()}


def _targets(contenders: dict[str, Any]) -> dict[str, float]:
    return {name: WITHIN for name in contenders if name.startswith("chunk_size")}


def density() -> Case:
    import jax

    queries, points = torch.randn(8192, 8), torch.randn(1024, 8)

    def at(query: Tensor) -> Tensor:
        return (-0.5 * (query - points).square().sum(-1)).exp().mean()

    jax_points, jax_queries = jax.numpy.asarray(points.numpy()), jax.numpy.asarray(queries.numpy())
    compiled = jax.jit(
        jax.vmap(lambda query: jax.numpy.exp(-0.5 * ((query - jax_points) ** 2).sum(-1)).mean())
    )
    sizes = (32, 64, 128, 256, 512, 1024)
    contenders = _sweep(lambda **options: batching.vmap(at, **options), sizes, queries)
    contenders["torch.vmap"] = lambda: torch.vmap(at)(queries)
    contenders["JAX jit(vmap)"] = lambda: torch.from_dlpack(
        compiled(jax_queries).block_until_ready()
    )
    targets = _targets(contenders) | {"torch.vmap": 4}
    return Case(lambda: torch.stack([at(query) for query in queries]), contenders, targets)


def _sizes(count: int) -> tuple[int | None, ...]:
    return count // 8, count // 4, count // 2, None


def forward(name: str) -> Case:
    model, xs, _ = WORKLOADS[name]()
    one = torch.no_grad()(lambda x: model(x[None])[0])
    contenders = _sweep(lambda **options: batching.vmap(one, **options), _sizes(len(xs)), xs)
    return Case(lambda: torch.stack([one(x) for x in xs]), contenders, _targets(contenders))


def gradients(name: str, transform: Callable[..., Any]) -> Case:
    model, xs, ys = WORKLOADS[name]()
    names, parameters = zip(*model.named_parameters())

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model(x), y)

    def loop() -> Any:
        rows = [torch.autograd.grad(loss(x[None], y[None]), parameters) for x, y in zip(xs, ys)]
        if transform is batching.per_sample_grad:
            return dict(zip(names, map(torch.stack, zip(*rows))))
        return torch.stack([torch.stack([g.norm() for g in row]).norm() for row in rows])

    contenders = _sweep(
        lambda **options: transform(loss, model, **options), _sizes(len(xs)), xs, ys
    )
    return Case(loop, contenders, _targets(contenders), tol=1e-3)


def growth(**options: Any) -> Case:
    """The loop and "ours" run one batch. The other contender runs ten times as many examples."""
    xs = torch.randn(20_000, 64)

    def f(x: Tensor) -> Tensor:
        return x.outer(x).tanh().sum(0)

    def loop() -> Tensor:
        stacked = torch.stack([f(x) for x in xs[:2000]])
        return stacked.mean(0) if "reduce" in options else stacked

    mapped = batching.vmap(f, **options)
    contenders = {OURS: lambda: mapped(xs[:2000]), "10 × the batch": lambda: mapped(xs)}
    return Case(loop, contenders, unchecked=("10 × the batch",))


CASES: dict[str, Callable[[], Case]] = {"kernel density": density}
for _name in WORKLOADS:
    CASES[f"{_name} forward"] = lambda name=_name: forward(name)
    for _transform in batching.per_sample_grad, batching.per_sample_grad_norm:
        CASES[f"{_name} {_transform.__name__}"] = lambda n=_name, t=_transform: gradients(n, t)
CASES["growth, 8 MB"] = lambda: growth(max_memory="8MB")
CASES["growth, mean"] = lambda: growth(chunk_size="auto", reduce="mean")

if __name__ == "__main__":
    main(CASES)
