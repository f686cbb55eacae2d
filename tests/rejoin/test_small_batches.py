"""A few examples that keep parting run faster as plain calls, which is no fallback."""

import pytest
import torch

from batching import explain, psum, vmap
from tests.oracle import assert_same, loop

WIDE = torch.zeros(200, 200)


def collatz(n, extra=lambda n: 0):
    steps = n * 0 + extra(n)
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps = steps + 1
    return steps


def runs_when_warm(f, size, **options):
    runs, ns = [], torch.arange(size) + 20
    mapped = vmap(lambda n: runs.append(0) or f(n), **options)
    first = mapped(ns[:8])
    runs.clear()
    assert_same(mapped(ns)[:8], first)
    return len(runs)


def test_a_warm_call_is_plain_calls_in_silence():
    assert runs_when_warm(collatz, 8) == 8
    ns = torch.arange(8) + 20
    assert_same(vmap(collatz)(ns), loop(collatz)(ns))
    assert "later calls of this size are plain calls" in str(explain(vmap(collatz), ns))


@pytest.mark.parametrize(
    ("f", "size", "options"),
    [
        (collatz, 100, {}),
        (collatz, 8, {"fallback": "error"}),
        (lambda n: collatz(n, lambda n: psum(n, "b")), 8, {"axis_name": "b"}),
        (lambda n: collatz(n, lambda n: torch.rand(()) > 2), 8, {"randomness": "different"}),
        (lambda n: collatz(n, lambda n: (WIDE * n).sum()), 8, {}),
        (lambda n: n if n > 23 else -n, 8, {}),
    ],
    ids=["a larger batch", "forbidden", "collective", "draws", "heavy work", "one branch"],
)
def test_otherwise_it_is_one_run(f, size, options):
    assert runs_when_warm(f, size, **options) == 1
