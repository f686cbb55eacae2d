"""Code that we did not write: a slice of Python's own tests, and modules of its library."""

import bisect
import collections
import colorsys
import difflib
import fractions
import heapq
import importlib.util
import statistics
import textwrap

import pytest
import torch

from batching import explain, vmap
from tests.oracle import assert_like_loop
from tests.python import language

# For each, how many of its tests at least are interpreted to their end with all examples together.
SLICE = {
    "scope": 15,
    "generators": 5,
    "with": 25,
    "augassign": 5,
    "raise": 15,
    "exception_variations": 10,
    "decorators": 8,
    "property": 10,
}


@pytest.mark.parametrize("module", SLICE)
def test_each_language_test_passes_or_steps_down(module):
    if not importlib.util.find_spec("test") or not importlib.util.find_spec(f"test.test_{module}"):
        pytest.skip("this Python comes without its tests")
    cases = language.cases(module)
    found = {(x.id(), way): language.verdict(x, way) for x in cases for way in language.WAYS}
    assert {key: details for key, (outcome, details) in found.items() if outcome == "failed"} == {}
    passed = [key for key, (outcome, _) in found.items() if outcome == "passed"]
    assert sum(way == "together" for _, way in passed) >= SLICE[module]


def smallest(values, counts):
    heap = []
    for value in values.tolist():
        heapq.heappush(heap, value)
    return heapq.heappop(heap) + heapq.heapreplace(heap, 0.0) + heap[0]


def ranks(values, counts):
    ordered = []
    for value in values.tolist():
        bisect.insort(ordered, value)
    return ordered[1], bisect.bisect(ordered, 0.0)


def ratios(values, counts):
    a, b, c = counts[:3].tolist()
    total = fractions.Fraction(a, b + 1) + fractions.Fraction(c + 1, 3)
    return total.numerator, total.denominator, total > 1


REJOINING = {
    "heapq": smallest,
    "bisect": ranks,
    "fractions": ratios,
    "median": lambda values, counts: statistics.median(values.tolist()),
    "fmean": lambda values, counts: statistics.fmean(values.tolist()),
    "colorsys": lambda values, counts: colorsys.rgb_to_hsv(*values[:3].abs().tolist()),
}
OTHERS = {
    "merge": lambda v, c: sum(n * x for n, x in enumerate(heapq.merge(sorted(c.tolist()), [1, 2]))),
    "nlargest": lambda v, c: heapq.nlargest(2, v.tolist())[1],
    "mean": lambda v, c: statistics.mean(c.tolist()) * 1.0,
    "stdev": lambda v, c: statistics.stdev(v.tolist()),
    "mode": lambda v, c: statistics.mode(c.tolist()),
    "quantiles": lambda v, c: statistics.quantiles(v.tolist(), n=3),
    "limit": lambda v, c: fractions.Fraction(v[0].item()).limit_denominator(9).numerator,
    "counter": lambda v, c: collections.Counter(c.tolist()).most_common(1)[0],
    "difflib": lambda v, c: difflib.SequenceMatcher(None, c.tolist(), [0, 1, 2]).ratio(),
    "textwrap": lambda v, c: len(textwrap.wrap("a bb ccc dddd " * 2, int(c[0]) + 3)),
}


def inputs():
    return torch.randn(70, 4, dtype=torch.float64), torch.randint(3, (70, 4))


@pytest.mark.parametrize("name", REJOINING)
def test_a_module_rejoins(name):
    assert_like_loop(REJOINING[name], *inputs(), tol=0)
    assert explain(vmap(REJOINING[name], fallback="error"), *inputs()).step in (
        "rejoined",
        "direct",
    )


@pytest.mark.parametrize("name", OTHERS)
def test_a_module_is_right(name):
    assert_like_loop(OTHERS[name], *inputs(), tol=0, fallback="allow")
