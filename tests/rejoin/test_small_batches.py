"""A few examples that keep parting run faster as plain calls, which is no fallback."""

import pytest
import torch

from batching import explain, psum, vmap
from tests.oracle import assert_same, loop

WIDE = torch.zeros(2000, 2000)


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


def test_a_long_run_with_few_partings_is_plain_calls_too():
    def f(n):
        for _ in range(40):
            n = n + 1
        return n if n > 63 else -n

    assert runs_when_warm(f, 8) == 8


@pytest.mark.parametrize(
    "pack",
    [
        lambda s: int(s),
        lambda s: (int(s), (float(s) / 3, bool(s > 9)), s, ()),
        lambda s: int(s) if s > 9 else float(s),
        lambda s: (s, None),
    ],
)
def test_plain_calls_stack_numbers_and_tuples_as_a_run_does(pack):
    ns = torch.arange(8) + 20
    mapped = vmap(lambda n: pack(collatz(n)))
    torch.testing.assert_close(mapped(ns), mapped(ns), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("f", "size", "options"),
    [
        (collatz, 100, {}),
        (collatz, 8, {"fallback": "error"}),
        (lambda n: collatz(n, lambda n: psum(n, "b")), 8, {"axis_name": "b"}),
        (lambda n: collatz(n, lambda n: torch.rand(()) > 2), 8, {"randomness": "different"}),
        (
            lambda n: collatz(n, lambda n: sum((WIDE @ (WIDE[0] * n)).sum() for _ in range(9))),
            8,
            {},
        ),
        (lambda n: n if n > 23 else -n, 60, {}),
    ],
    ids=["a larger batch", "forbidden", "collective", "draws", "heavy work", "one branch"],
)
def test_otherwise_it_is_one_run(f, size, options):
    assert runs_when_warm(f, size, **options) == 1
