"""Comparing a function with the loop at a size where splitting by running again would show."""

import torch

from batching import explain, vmap
from tests.oracle import assert_like_loop

SIZE = 100


def examples(grad=False, size=SIZE):
    """A vector and a small count for each example."""
    return torch.randn(size, 6, dtype=torch.float64, requires_grad=grad), torch.randint(7, (size,))


def assert_rejoins(f, *args, **options):
    """It gives the loop's result, with no fallback and no run on a part of the examples."""
    assert_like_loop(f, *args, **options)
    options.pop("wrt", None)
    report = explain(vmap(f, **options), *args)
    assert report.step == "rejoined", report


def collector():
    """A list, and a decorator that adds a function to it."""
    found = []
    return found, lambda f: found.append(f) or f


def name(f):
    return f.__name__
