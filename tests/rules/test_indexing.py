import pytest
import torch

from tests.oracle import assert_like_loop
from tests.rules.layouts import (
    assert_all_layouts,
    assert_no_loop,
    assert_raises_like_loop,
    floats,
    ints,
)

# The shape of an example, a dim, and the shape of an index along it.
PLACES = pytest.mark.parametrize(
    ("shape", "dim", "count"),
    [((3, 4), 0, (3,)), ((3, 4), -1, (2,)), ((3, 4), 0, ()), ((), 0, (1,)), ((3,), 0, (0,))],
)


def indices(shape, dim, count, negative=False):
    length = shape[dim] if shape else 1
    return ints(-length * negative, length, 3, *count)


def sources(shape, dim, count):
    return floats(3, *(torch.empty(shape).index_select(dim, ints(0, 1, *count)).shape))


def both_forms(name, *options, **keywords):
    """The method and its in-place form, whose target is mapped if any argument is."""

    def func(x, *args):
        target = x * (1 + 0 * sum(arg.sum() for arg in args))
        functional = getattr(x, name)(*options[:1], *args, *options[1:], **keywords)
        getattr(target, name + "_")(*options[:1], *args, *options[1:], **keywords)
        return functional, target

    return func


@PLACES
def test_index_select(shape, dim, count):
    func = lambda x, index: x.index_select(dim, index)
    assert_all_layouts(func, floats(3, *shape), indices(shape, dim, count))


@PLACES
def test_index_add_and_copy(shape, dim, count):
    args = floats(3, *shape), indices(shape, dim, count), sources(shape, dim, count)
    assert_all_layouts(both_forms("index_add", dim, alpha=2), *args)
    assert_all_layouts(both_forms("index_copy", dim), *args)


@pytest.mark.parametrize("reduce", ["prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("include_self", [False, True])
def test_reductions(reduce, include_self):
    x, source = floats(3, 3, 2), floats(3, 4, 2).relu()
    func = both_forms("index_reduce", 0, reduce, include_self=include_self)
    assert_all_layouts(func, x, ints(0, 3, 3, 4), source, jvp=False)
    func = both_forms("scatter_reduce", 0, reduce, include_self=include_self)
    assert_all_layouts(func, x, ints(0, 3, 3, 4, 2), source, jvp=False)


@PLACES
def test_index_fill(shape, dim, count):
    x, func = floats(3, *shape), both_forms("index_fill", dim)
    index = indices(shape, dim, count, negative=True)
    assert_all_layouts(both_forms("index_fill", dim, 9.0), x, index)
    assert_all_layouts(func, x, index, floats(3), grad=False)
    assert_all_layouts(func, x, indices(shape, dim, count), floats(3))


@pytest.mark.parametrize(("shape", "count"), [((3, 4), (2, 4)), ((), ()), ((3,), ())])
def test_scatter(shape, count):
    x, index = floats(3, *shape), indices(shape, 0, count)
    assert_all_layouts(both_forms("scatter", 0), x, index, floats(3, *count))
    assert_all_layouts(both_forms("scatter_add", 0), x, index, floats(3, *count))
    assert_all_layouts(both_forms("scatter", 0, 2.0, reduce="multiply"), x, index, grad=False)


@pytest.mark.parametrize(("shape", "count"), [((2, 3), (2, 2)), ((), ()), ((4,), (0,))])
def test_take_and_put(shape, count):
    x, length = floats(3, *shape), torch.Size(shape).numel()
    index = ints(-length, length, 3, *count)
    assert_all_layouts(torch.take, x, index)
    for accumulate in (False, True):
        assert_all_layouts(both_forms("put", accumulate=accumulate), x, index, floats(3, *count))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("where", [lambda i: [None, i], lambda i: [i, None, i.flip(0)]])
def test_a_write_in_place_that_skips_a_dim(where, accumulate):
    def func(x, index, values):
        target = x * (1 + 0 * (index.sum() + values.sum()))
        return torch.ops.aten.index_put_(target, where(index), values, accumulate)

    index = torch.tensor([[2, 0, 1], [-1, 1, 0], [0, -2, 2]])
    assert_all_layouts(func, floats(3, 3, 3, 3), index, floats(3, 3, 3))


@pytest.mark.parametrize("bounds", [(None, None, 2), (-3, -1, 1), (1, 99, 1), (3, 1, 1)])
def test_slice_scatter(bounds):
    source = floats(3, 2, 5)[..., slice(*bounds)]
    assert_all_layouts(lambda x, y: x.slice_scatter(y, -1, *bounds), floats(3, 2, 5), source)


def test_select_scatter():
    func = lambda x, y: x.select_scatter(y, -1, -2)
    assert_all_layouts(func, floats(3, 2, 5), floats(3, 2).float())


@pytest.mark.parametrize(("shape", "dim", "window"), [((7, 2), 0, 3), ((2, 7), -1, 1), ((), 0, 1)])
def test_gradient_of_unfold(shape, dim, window):
    assert_all_layouts(lambda x: x.unfold(dim, window, 2).sin(), floats(3, *shape))


WRITES = {
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_add_": lambda x, i: x.clone().index_add_(0, i, x[:1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:1], "amax"),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "index_fill_": lambda x, i: x.clone().index_fill_(0, i, x[0]),
    "scatter_": lambda x, i: x.clone().scatter_(0, i, 1),
    "index_put": lambda x, i: x.index_put((i,), x[:1]),
    "take": torch.take,
    "put": lambda x, i: x.put(i, x[:1]),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("bad", [3, -4])
def test_an_index_out_of_range_reaches_no_neighbour(name, bad):
    assert_raises_like_loop(WRITES[name], floats(3, 3), torch.tensor([[0], [bad], [1]]))


@pytest.mark.parametrize("name", WRITES)
def test_no_loop(name):
    assert_no_loop(WRITES[name], floats(4, 3), ints(0, 3, 4, 1))


def test_a_source_of_the_wrong_shape_raises():
    func = lambda x, i: x.index_copy(0, i, x)
    assert_raises_like_loop(func, floats(2, 3), ints(0, 3, 2, 2))


def test_positions_given_as_tensors():
    x, at = floats(4, 6), torch.tensor([0, 2, -3, 2])
    assert_all_layouts(lambda x, at: x.narrow(0, at, 2), x, at)
    parts = lambda x, at: [part.sum() for part in x.tensor_split(torch.stack([at, at + 1]))]
    assert_like_loop(parts, x, at)
    assert_like_loop(lambda x, at: x.tensor_split(at.abs() + 1)[0].sum(), x, at)
    assert_like_loop(lambda at: torch.arange(at, 4).sum(), at)
