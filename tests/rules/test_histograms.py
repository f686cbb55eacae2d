import pytest
import torch

from batching import vmap
from tests.oracle import assert_like_loop
from tests.rules.layouts import (
    assert_all_layouts,
    assert_no_loop,
    assert_raises_like_loop,
    floats,
    ints,
)

NAN, INF = float("nan"), float("inf")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def on_edges(bins, dtype):
    """Examples that consist of their own bin edges, and of the numbers next to those."""
    ends = torch.randn(200, 2, dtype=dtype).sort().values
    edges = torch.stack([torch.linspace(*pair, bins + 1, dtype=dtype) for pair in ends.tolist()])
    return torch.cat([edges, *(edges.nextafter(ends[:, n, None]) for n in (0, 1))], 1)


@DTYPES
@pytest.mark.parametrize("bins", [1, 7, 10, 33])
def test_values_on_the_edges_fall_into_the_same_bins(bins, dtype):
    x = on_edges(bins, dtype)
    assert_like_loop(lambda x: x.histc(bins), x, tol=0)
    assert_like_loop(lambda x: tuple(x.histogram(bins)), x, tol=0)
    grid = ints(-40, 80, 50, 30).to(dtype) / 100
    assert_like_loop(lambda x: x.histc(bins, -0.3, 0.7), grid, tol=0)
    assert_like_loop(lambda x: tuple(x.histogram(bins, range=(-0.3, 0.7))), grid, tol=0)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("limits", [(0, 0), (-1, 1), (2, 2)])
def test_histc(shape, limits):
    assert_all_layouts(lambda x: x.histc(4, *limits), floats(3, *shape), grad=False)


def test_histc_of_integers_as_on_cuda(monkeypatch):
    monkeypatch.setattr("batching.rules.operators.histograms._counts_integers", lambda *_: True)
    x = torch.randint(-2, 10, (5, 30), dtype=torch.int32)
    want = torch.stack([row.float().histc(8, 0, 7) for row in x]).int()
    torch.testing.assert_close(vmap(lambda x: x.histc(8, 0, 7), fallback="error")(x), want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_histc_in_low_precision(dtype):
    assert_like_loop(lambda x: (x.histc(7), x.histc(9, -1, 1.3)), floats(20, 30).to(dtype))


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("density", [False, True])
def test_histogram(shape, density):
    x, weights = floats(3, *shape), floats(3, *shape).abs()
    for limits in (None, (-1, 1), (0, 0)):
        func = lambda x, w, r=limits: tuple(x.histogram(3, range=r, weight=w, density=density))
        assert_all_layouts(func, x, weights, grad=False)
    func = lambda x, edges, w: tuple(x.histogram(edges, weight=w, density=density))
    assert_all_layouts(func, x, floats(3, 5).sort().values, weights, grad=False)


@pytest.mark.parametrize("density", [False, True])
def test_histogramdd(density):
    x, weights = floats(3, 2, 5, 2), floats(3, 2, 5).abs()
    for bins, limits in ((3, None), ([2, 4], [-1, 1, 0, 2])):
        options = {"bins": bins, "range": limits, "density": density}
        func = lambda x, w, options=options: tuple(torch.histogramdd(x, weight=w, **options))
        assert_all_layouts(func, x, weights, grad=False)
    func = lambda x, a, b: tuple(torch.histogramdd(x, [a, b], density=density))
    assert_all_layouts(func, x, floats(3, 4).sort().values, floats(3, 3).sort().values, grad=False)


def test_values_that_are_not_finite():
    x = torch.tensor([[0.5, 0.1, 0.7], [NAN, 0.2, INF], [-INF, 1, 0]])
    assert_like_loop(lambda x: (x.histc(3, 0, 1), x.histogram(3, range=(0, 1)).hist), x)
    assert_raises_like_loop(torch.histc, x)
    assert_raises_like_loop(torch.histogram, x)


def test_bad_bins_raise():
    x = floats(2, 3)
    assert_raises_like_loop(lambda x: x.histc(0), x)
    assert_raises_like_loop(lambda x: x.histc(3, 1, 0), x)
    assert_raises_like_loop(lambda x: x.histogram(3, range=(1, 0)), x)
    assert_raises_like_loop(lambda x: x.histogram(3, weight=x[:2]), x)


def test_no_loop():
    assert_no_loop(lambda x: (x.histc(4), x.histogram(4).hist), floats(4, 6))


@pytest.mark.parametrize("dtype", [None, torch.float64, torch.int64, torch.complex64])
@pytest.mark.parametrize("steps", [0, 1, 6])
def test_linspace_and_logspace(dtype, steps):
    start, end = 3 * floats(3), ints(-4, 4, 3)
    for func in (torch.linspace, torch.logspace):
        spaced = lambda a, b, f=func: [f(*ends, steps, dtype=dtype) for ends in ((a, b), (1.5, a))]
        assert_all_layouts(spaced, start, end, grad=False)
