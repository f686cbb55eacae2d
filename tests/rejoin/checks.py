"""Comparing a function with the loop at a size where splitting by running again would show."""

import torch
from torch.overrides import TorchFunctionMode

from batching import explain, vmap
from tests.oracle import assert_like_loop, loop

SIZE = 100


def examples(grad=False, size=SIZE):
    """A vector and a small count for each example."""
    return torch.randn(size, 6, dtype=torch.float64, requires_grad=grad), torch.randint(7, (size,))


class _Answers(TorchFunctionMode):
    """Notes the Python numbers that tensors give."""

    def __init__(self):
        self.found = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) in (bool, int):
            self.found.append(result)
        return result


def two_that_part(f, args, in_dims):
    paths = []

    def trace(*example):
        if len(set(paths)) < 2:
            with _Answers() as answers:
                f(*example)
            paths.append(tuple(answers.found))

    loop(trace, in_dims)(*args)
    return len(paths) - 1, 0


def assert_rejoins(f, *args, **options):
    """It gives the loop's result, with no fallback and no run on a part of the examples."""
    assert_like_loop(f, *args, pair=two_that_part(f, args, options.get("in_dims", 0)), **options)
    options.pop("wrt", None)
    report = explain(vmap(f, **options), *args)
    assert report.step == "rejoined", report


def collector():
    """A list, and a decorator that adds a function to it."""
    found = []
    return found, lambda f: found.append(f) or f


def name(f):
    return f.__name__
