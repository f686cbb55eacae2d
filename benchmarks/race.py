"""Plain programs as kernels, beside their rewrites for JAX and Numba.

    taskset -c 0 python -m benchmarks.race [values] [gradients] [draws]
    taskset -c 0 python -m benchmarks.race values --chart docs/race.png
    python -m benchmarks.race scaling

JAX takes every core that it finds, hence `taskset`.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import optree
import torch

import batching
from benchmarks.harness import duration, peak_memory, print_header, print_row
from benchmarks.race_programs import PROGRAMS, walk

SIZE = 4096
# JAX has no reverse mode for `while_loop`.
JAX_DIFFERENTIATES = "metropolis", "kalman_with_gaps", "lorenz"


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """On one thread it is the processor's time, which other programs disturb less."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start, result = clock(), call()
    return clock() - start, result


def medians(*calls: Callable[[], Any]) -> list[float]:
    """They take turns."""
    rounds: list[list[float]] = []
    while len(rounds) < 5 or (len(rounds) < 51 and sum(map(sum, rounds)) < 1):
        rounds.append([timed(call)[0] for call in calls])
    return list(map(statistics.median, zip(*rounds)))


def check(got: Any, function: Callable[..., Any], args: Any) -> None:
    """Against plain calls on some examples."""
    for n in torch.linspace(0, len(args[0]) - 1, 6).long():
        want = [torch.as_tensor(x) for x in optree.tree_leaves(function(*(x[n] for x in args)))]
        found = [torch.as_tensor(x)[n] for x in optree.tree_leaves(got)]
        torch.testing.assert_close(found, want, rtol=1e-6, atol=1e-6, equal_nan=True)


def print_mean(ratios: list[float]) -> None:
    mean = statistics.geometric_mean(ratios)
    print(f"\nOver JAX's time for the value: geometric mean {mean:.2f}, worst {max(ratios):.2f}\n")


def draw_chart(times: dict[str, tuple[float, float]], file: str) -> None:
    from matplotlib import pyplot

    figure, axis = pyplot.subplots(figsize=(8, 4), layout="constrained")
    rows = sorted(times.items(), key=lambda row: row[1][0] / row[1][1])
    sides = ("batching.vmap, on plain PyTorch code", "#d9480f"), ("JAX jit(vmap), rewritten", "0.7")
    for n, (label, colour) in enumerate(sides):
        places = [k + 0.4 * n - 0.2 for k in range(len(rows))]
        bars = axis.barh(places, [x[n] / x[1] for _, x in rows], 0.38, color=colour, label=label)
        axis.bar_label(bars, [duration(x[n]) for _, x in rows], padding=3, fontsize=9)
    axis.set_yticks(range(len(rows)), [name.replace("_", " ") for name, _ in rows])
    axis.set_xlabel(f"Time over JAX's, for {SIZE:,} examples on one core. Shorter is faster.")
    axis.invert_yaxis()
    axis.margins(x=0.12, y=0.02)
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(file, dpi=110)


def values(chart: str | None = None) -> None:
    from benchmarks import algorithms_jax, race_numba

    print_header("program", "ours", "JAX", "ratio", "Numba", "first call", "JAX's")
    ratios, charted = [], {}
    for name, make in PROGRAMS.items():
        plain, args = make(SIZE)
        calls = [
            functools.partial(batching.vmap(plain), *args),
            algorithms_jax.compiled(name, args),
        ]
        if name in race_numba.REWRITTEN:
            calls.append(functools.partial(race_numba.REWRITTEN[name], args[0].numpy()))
        firsts, results = zip(*map(timed, calls))
        for result in results:
            check(result, plain, args)
        ours, theirs, *numba = medians(*calls)
        ratios.append(ours / theirs)
        charted[name] = ours, theirs
        times = duration(ours), duration(theirs), f"{ratios[-1]:.2f}", "".join(map(duration, numba))
        print_row([name, *times, *map(duration, firsts[:2])])
    print_mean(ratios)
    if chart is not None:
        draw_chart(charted, chart)


def _gradient(function: Callable[..., Any], first: torch.Tensor, *others: torch.Tensor) -> Any:
    """Of the sum of the first result, by the first argument."""
    first = first.detach().requires_grad_()
    result = optree.tree_leaves(function(first, *others))[0].sum()
    return (
        torch.autograd.grad(result, first)[0] if result.requires_grad else torch.zeros_like(first)
    )


def gradients() -> None:
    from benchmarks import algorithms_jax

    print_header("program", "value and gradient", "JAX's value", "ratio", "JAX's gradient")
    ratios = []
    for name, make in PROGRAMS.items():
        if name == "escape_time":  # its result is an int
            continue
        plain, args = make(SIZE)
        calls = [functools.partial(_gradient, batching.vmap(plain), *args)]
        calls.append(algorithms_jax.compiled(name, args))
        if name in JAX_DIFFERENTIATES:
            calls.append(algorithms_jax.compiled(name, args, with_gradient=True))
        found = [call() for call in calls]
        check(found[0], functools.partial(_gradient, plain), args)
        ours, value, *theirs = medians(*calls)
        ratios.append(ours / value)
        print_row(
            [
                name,
                duration(ours),
                duration(value),
                f"{ratios[-1]:.2f}",
                "".join(map(duration, theirs)),
            ]
        )
    print_mean(ratios)


def draws() -> None:
    from benchmarks import algorithms_jax

    plain, args = walk(SIZE)
    calls = (
        functools.partial(batching.vmap(plain, randomness="different"), *args),
        algorithms_jax.walks(SIZE),
    )
    means = [call().double().mean() for call in calls]
    torch.testing.assert_close(*means, rtol=0.1, atol=0)
    ours, theirs = medians(*calls)
    print_header("program", "ours", "JAX", "ratio")
    print_row(["walk", duration(ours), duration(theirs), f"{ours / theirs:.2f}"])


def scaling() -> None:
    print_header(
        "examples of adaptive_ode", "one thread, for each", "two threads", "gain", "memory"
    )
    for size in 10**4, 10**5, 10**6, 10**7:
        plain, args = PROGRAMS["adaptive_ode"](size)
        mapped, times = batching.vmap(plain), dict[int, list[float]]()
        check(mapped(*args), plain, args)
        for threads in [1, 2] * 5:
            torch.set_num_threads(threads)
            start = time.perf_counter()
            mapped(*args)
            times.setdefault(threads, []).append(time.perf_counter() - start)
        peak = peak_memory(functools.partial(mapped, *args)) / size
        one, two = (statistics.median(x) / size * 1e9 for x in times.values())
        print_row(
            [f"{size:,}", f"{one:.0f} ns", f"{two:.0f} ns", f"{one / two:.2f}", f"{peak:.0f} B"]
        )


if __name__ == "__main__":
    parts: dict[str, Any] = {part.__name__: part for part in (values, gradients, draws, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--chart", metavar="FILE", help="draw the values there")
    given = parser.parse_args()
    parts["values"] = functools.partial(values, given.chart)
    chosen = given.parts or ["values", "gradients", "draws"]
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}. Choose from {', '.join(parts)}.")
    torch.set_default_dtype(torch.float64)
    for name in chosen:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        parts[name]()
