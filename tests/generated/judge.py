"""Compares generated programs with the loop.

python -m tests.generated.judge COUNT [FIRST_SEED] [compiled]
"""

import linecache
import sys
import warnings
from collections import Counter

import torch

from batching import FallbackError, vmap
from batching.core.levels import state
from tests.generated.programs import GRAMMARS, program

# With more examples than the scheduler has free runs, a function that does not rejoin is looped.
SIZE = 72
WAYS = ("flat", "chunked", "flat", "nested", "few")


def load(source, name):
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace := {"__name__": "generated"})
    return namespace["f"]


def _mapped(f, way):
    options = {"in_dims": (0, 0, None), "fallback": "allow", "compile": way == "compiled"}
    if way != "nested":
        # The last chunk has exactly one example.
        return vmap(f, chunk_size=SIZE - 1 if way == "chunked" else None, **options)
    deep = vmap(vmap(f, **options), **options)
    return lambda x, k, w: [y.flatten(0, 1) for y in deep(x.view(3, -1, 4), k.view(3, -1), w)]


def _stacked(rows):
    return [torch.stack([torch.as_tensor(value) for value in column]) for column in zip(*rows)]


def _observe(call, inputs, with_grad):
    """The outputs, the inputs afterwards and, if asked, the gradients of a random projection."""
    x, k, w = (each.clone() for each in inputs)
    outputs = call(x.requires_grad_(with_grad), k, w.requires_grad_(with_grad))
    seen = {"outputs": list(outputs), "inputs": [x, k, w]}
    if with_grad:
        draw = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
        total = sum((each * torch.randn(each.shape, **draw)).sum() for each in outputs)
        seen["gradients"] = torch.autograd.grad(total + 0 * x.sum() + 0 * w.sum(), (x, w))
    return seen


def _expected(f, inputs):
    """What the loop gives, and whether that includes gradients."""
    looped = lambda xs, ks, w: _stacked([f(x, k, w) for x, k in zip(xs, ks)])
    try:
        return _observe(looped, inputs, True), True
    except RuntimeError:  # autograd forbids one of the writes
        return _observe(looped, inputs, False), False


def _errors(f, inputs):
    """By example, what the function raises."""
    x, k, w = (each.clone() for each in inputs)
    errors = {}
    for n in range(len(x)):
        try:
            f(x[n], k[n], w)
        except Exception as error:
            errors[n] = error
    return errors


def judge(source, seed, way):
    """How the program ran, and what went amiss if the answer is "wrong" or "error"."""
    f = load(source, f"<generated {hash(source)}>")
    draw, size = torch.Generator().manual_seed(seed), 3 if way == "few" else SIZE
    x, w = (torch.randn(n, generator=draw, dtype=torch.float64) for n in ((size, 4), 4))
    k = torch.randint(4, (size,), generator=draw)
    try:
        expected, with_grad = _expected(f, (x, k, w))
    except Exception:
        errors = _errors(f, (x, k, w))
        kinds = {type(error) for error in errors.values()}
        try:
            _observe(_mapped(f, way), (x, k, w), False)
            return "wrong", f"the loop raises {kinds}, and the map does not"
        except FallbackError as error:
            return "declined", str(error)
        except Exception as error:
            if type(error) not in kinds:
                return "error", f"the loop raises {kinds}, and the map {error!r}"
        if not (good := [n for n in range(size) if n not in errors]):
            return "raises", ""
        rows = [good[n % len(good)] for n in range(size)]
        x, k = x[rows], k[rows]
        expected, with_grad = _expected(f, (x, k, w))
    try:
        state.events = events = []
        actual = _observe(_mapped(f, way), (x, k, w), with_grad)
        # Where a program works in float32, so does the sum of the examples' gradients.
        tol = 1e-5 if ".float()" in source else 1e-7
        torch.testing.assert_close(actual, expected, rtol=tol, atol=tol, equal_nan=True)
    except FallbackError as error:
        return "declined", str(error)
    except Exception as error:
        return "wrong" if isinstance(error, AssertionError) else "error", repr(error)
    finally:
        state.events = None
    causes = {event.kind: event.cause for event in reversed(events)}
    if way == "compiled":
        return ("left", causes["left"]) if "left" in causes else ("compiled", "")
    for kinds, verdict in (("loop", "operator"), "looped"), (("split",), "split"):
        if found := [causes[kind] for kind in kinds if kind in causes]:
            return verdict, found[0]
    return "vectorised", ""


def trial(seed, way=None):
    """The family, the verdict and the details for the program with this seed."""
    family = list(GRAMMARS)[seed % len(GRAMMARS)]
    way = way or WAYS[seed // len(GRAMMARS) % len(WAYS)]
    return family, *judge(program(family, seed), seed, way)


def main(count, first_seed=0, way=None):
    warnings.simplefilter("ignore", UserWarning)
    tally = Counter()
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        family, verdict, detail = trial(seed, way)
        tally[verdict] += 1
        print(seed, family, verdict, detail, flush=True)
    print(dict(tally))
    return bool(tally["error"] or tally["wrong"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
