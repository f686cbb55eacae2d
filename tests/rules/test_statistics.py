import pytest
import torch
import torch.nn.functional as F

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


@pytest.mark.parametrize(("rows", "shape"), [((), ()), ((), (2, 3)), ((2,), (2, 3))])
def test_searchsorted(rows, shape):
    sequence, values = ints(0, 6, 3, *rows, 5).float(), ints(0, 6, 3, *shape).double() + 1e-12
    func = lambda s, v: torch.searchsorted(s, v, side="right", out_int32=True)
    assert_all_layouts(func, sequence.sort().values, values, grad=False)
    func = lambda s, v: torch.searchsorted(s, v, sorter=s.argsort())
    assert_all_layouts(func, sequence, values, grad=False)


def test_only_the_sorter_is_mapped():
    func = lambda order: torch.searchsorted(torch.tensor([1, 1, 0]), 0.5, sorter=order)
    assert_like_loop(func, torch.tensor([[2, 0, 1], [2, 1, 0]]))


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_bucketize(shape):
    func = lambda x, edges: (torch.bucketize(x, edges, right=True), torch.bucketize(2.5, edges))
    assert_all_layouts(func, ints(0, 6, 3, *shape), ints(0, 6, 3, 4).sort().values)
    assert_raises_like_loop(torch.bucketize, floats(2, 3, 3), floats(2, 3, 3))


@pytest.mark.parametrize("shape", [(), (2, 4)])
@pytest.mark.parametrize("candidates", [(), (0,), (3,), (4, 9)])
def test_isin(shape, candidates):
    def func(x, among):
        found = torch.isin(x, among), torch.isin(x, among, invert=True)
        return *found, torch.isin(x, 2), torch.isin(2.0, among)

    assert_all_layouts(func, ints(0, 9, 3, *shape), ints(0, 18, 3, *candidates) / 2, grad=False)


def test_isin_with_nan_and_with_unique_values():
    among = torch.tensor([[NAN] * 30 + [1, INF], [NAN] * 30 + [2, 3]])
    assert_like_loop(torch.isin, torch.tensor([[1, NAN, INF], [1, 3, INF]]), among)
    func = lambda x: torch.isin(x, torch.arange(5, 99), assume_unique=True)
    assert_like_loop(func, torch.tensor([[1, 7], [1, 2]]))


@pytest.mark.parametrize("func", [torch.quantile, torch.nanquantile])
@pytest.mark.parametrize(("shape", "dim"), [((), 0), ((2, 5), None), ((5, 2), -2)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_quantile(func, shape, dim, keepdim):
    x = floats(3, *shape)
    assert_all_layouts(lambda x: func(x, 0.3, dim, keepdim, interpolation="midpoint"), x)
    assert_all_layouts(lambda x, q: func(x, q, dim, keepdim), x, floats(3, 2).sigmoid())
    x.view(-1)[0] = NAN
    assert_like_loop(lambda x: func(x, 0.6, dim, keepdim), x)


def test_a_quantile_out_of_range_raises():
    lower = lambda x, q: x.quantile(q, interpolation="lower")
    assert_raises_like_loop(lower, torch.rand(2, 3), torch.tensor([0.5, 1.1]), match="outside")


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "prod"])
def test_segment_reduce(reduce):
    lengths = torch.tensor([[2, 0, 3], [1, 1, 3], [5, 0, 0]])
    func = lambda x, n: torch.segment_reduce(x, reduce, lengths=n, initial=0.5)
    assert_all_layouts(func, floats(3, 5, 2), lengths, jvp=False)
    func = lambda x, at: torch.segment_reduce(x, reduce, offsets=at.expand(2, 3), axis=1, initial=1)
    assert_all_layouts(func, floats(3, 2, 5), lengths.cumsum(1), jvp=False)


def test_a_segment_reaches_no_neighbour():
    func = lambda x, at: torch.segment_reduce(x, "sum", offsets=at)
    with pytest.raises(RuntimeError, match="offsets that reach outside"):
        vmap(func)(floats(2, 3), torch.tensor([[0, 5], [0, 3]]))
    func = lambda x, n: torch.segment_reduce(x, "sum", lengths=n)
    assert_raises_like_loop(func, floats(2, 3), torch.tensor([[1, 1], [1, 2]]))


@pytest.mark.parametrize("dim", [0, -1])
def test_renorm(dim):
    func = lambda x: (x.renorm(2, dim, 1.5), x.clone().renorm_(1, dim, 2))
    assert_all_layouts(func, floats(3, 2, 3, 2))
    assert_raises_like_loop(lambda x: x.renorm(2, dim, 1), floats(3, 3))


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, INF])
def test_pdist(p):
    x = floats(3, 4, 3)
    x[1, 2] = x[1, 0]
    assert_all_layouts(lambda x: F.pdist(x, p), x, jvp=False)


@pytest.mark.parametrize("shape", [(1, 3), (3, 0), (30, 2)])
def test_pdist_of_few_and_many_points(shape):
    assert_all_layouts(F.pdist, floats(3, *shape), jvp=False)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("shape", [(4, 2), (3, 27, 2)])
def test_cdist(p, shape):
    assert_all_layouts(
        lambda a, b: torch.cdist(a, b, p), floats(3, *shape), floats(3, 3, 2), jvp=False
    )


@pytest.mark.parametrize(("shape", "options"), [((), {}), ((2, 3), {}), ((2, 3), {"dim": -1})])
def test_hash_tensor(shape, options):
    func = lambda x: torch.hash_tensor(x, keepdim=True, **options).long()
    assert_all_layouts(func, ints(0, 99, 3, *shape))


def test_covariance_and_combinations():
    x = floats(3, 2, 5)
    assert_all_layouts(lambda x: (x.cov(), x.corrcoef(), torch.combinations(x[0], 3)), x, jvp=False)
    func = lambda x, f, a: x.cov(fweights=f, aweights=a)
    assert_all_layouts(func, x, ints(1, 4, 3, 5), floats(3, 5).abs(), jvp=False)


def test_no_loop():
    func = lambda x: (x.quantile(0.3), F.pdist(x), torch.isin(x, x[0]), x.renorm(2, 0, 1))
    assert_no_loop(func, floats(4, 3, 2))
