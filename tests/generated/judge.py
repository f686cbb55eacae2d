"""Compares generated programs with the loop: `python -m tests.generated.judge FAMILY COUNT [SEED]`."""

import linecache
import sys
import warnings
from collections import Counter

import torch

from batching import FallbackError, vmap
from tests.generated.programs import program

# With more examples than the scheduler has free runs, a function that does not rejoin is looped.
SIZE = 96


def load(source, name):
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace := {"__name__": "generated"})
    return namespace["f"]


def loop(f):
    def call(xs, ks, w):
        rows = [f(x, k, w) for x, k in zip(xs, ks)]
        return [torch.stack([torch.as_tensor(value) for value in column]) for column in zip(*rows)]

    return call


def mapped(f, way, fallback):
    options = {"in_dims": (0, 0, None), "fallback": fallback}
    if way == "nested":
        deep = vmap(vmap(f, **options), **options)
        return lambda x, k, w: [y.flatten(0, 1) for y in deep(x.view(3, -1, 4), k.view(3, -1), w)]
    return vmap(f, chunk_size={"flat": None, "chunked": SIZE // 2 - 1}[way], **options)


def observe(call, inputs, with_grad):
    """The outputs, the inputs afterwards and, if asked, the gradients of a random projection."""
    x, k, w = (each.clone() for each in inputs)
    outputs = call(x.requires_grad_(with_grad), k, w.requires_grad_(with_grad))
    seen = {"outputs": list(outputs), "inputs": [x, k, w]}
    if with_grad:
        draw = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
        total = sum((each * torch.randn(each.shape, **draw)).sum() for each in outputs)
        seen["gradients"] = torch.autograd.grad(total + 0 * x.sum() + 0 * w.sum(), (x, w))
    return seen


def _inputs(f, seed):
    """Examples on which the function returns, and those with the types of error that it raises."""
    draw = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float64}
    x, w = torch.randn(SIZE, 4, **draw), torch.randn(4, **draw)
    k = torch.randint(4, (SIZE,), generator=draw["generator"])
    good, errors = [], set()
    for n in range(SIZE):
        try:
            f(x[n].clone(), k[n].clone(), w.clone())
            good.append(n)
        except Exception as error:
            errors.add(type(error))
    rows = [good[n % len(good)] for n in range(SIZE)] if good else []
    return (x[rows], k[rows], w), (x, k, w), tuple(errors)


def judge(source, seed, ways=("flat", "chunked", "nested")):
    """ "vectorised", "looped", "error" or "wrong", and what went amiss."""
    f = load(source, f"<generated {hash(source)}>")
    good, every, errors = _inputs(f, seed)
    if errors:
        try:
            observe(mapped(f, "flat", "allow"), every, False)
            return "wrong", f"the loop raises {errors}, and the map does not"
        except errors:
            pass
        except Exception as error:
            return "error", f"the loop raises {errors}, and the map {error!r}"
    if not len(good[0]):
        return "vectorised", ""
    try:
        expected, with_grad = observe(loop(f), good, True), True
    except RuntimeError:  # autograd forbids one of the writes
        expected, with_grad = observe(loop(f), good, False), False
    verdict = "vectorised", ""
    for way in ways:
        try:
            try:
                actual = observe(mapped(f, way, "error"), good, with_grad)
            except FallbackError as error:
                verdict = "looped", f"{way}: {error}"
                actual = observe(mapped(f, way, "allow"), good, with_grad)
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7, equal_nan=True)
        except Exception as error:
            kind = "wrong" if isinstance(error, AssertionError) else "error"
            return kind, f"{way}, {with_grad=}: {error!r}"
    return verdict


def main(family, count, first_seed=0):
    warnings.simplefilter("ignore", UserWarning)
    tally = Counter()
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        way = ("flat", "chunked", "flat", "nested")[seed % 4]
        verdict, detail = judge(program(family, seed), seed, [way])
        tally[verdict] += 1
        if detail:
            print(f"{family} {seed} {verdict}: {detail}", flush=True)
    print(family, dict(tally))
    return bool(tally["error"] or tally["wrong"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
