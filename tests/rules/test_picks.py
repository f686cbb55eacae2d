import pytest
import torch

from batching import FallbackError, vmap
from tests.oracle import assert_like_loop
from tests.rules.layouts import assert_all_layouts, floats, ints, runs_of

PAIR = torch.tensor([1, 2])


SUBSCRIPTS = pytest.mark.parametrize(
    "where",
    [
        lambda i: i,
        lambda i: (None, ..., i, 1, -i),
        lambda i: (slice(None), i),
        lambda i: (i, slice(None), PAIR),
        lambda i: (slice(None), PAIR, slice(None), i),
        lambda i: (slice(None), PAIR, i, PAIR),
        lambda i: (PAIR, slice(None), i, PAIR),
        lambda i: (i, ..., torch.arange(3) > 0),
    ],
)


def read_and_write(where):
    def func(x, i):
        target = x * (1 + 0 * i)
        target[where(i)] = x[where(i)].cos().float() if where(i) is i else x[where(i)].cos()
        target[where(i)] += 1
        return x[where(i)], target

    return func


@SUBSCRIPTS
def test_a_0d_index_acts_as_an_int(where):
    assert_all_layouts(read_and_write(where), floats(3, 3, 3, 3, 3), torch.tensor([2, 0, -2]))


@SUBSCRIPTS
def test_it_needs_no_split_under_grad(where):
    loss = lambda x, i: sum(y.sin().sum() for y in read_and_write(where)(x, i))
    assert runs_of(torch.func.grad(loss), floats(20, 3, 3, 3, 3), torch.arange(20) % 5 - 2) == 2


def test_counting_into_a_new_tensor():
    def func(labels):
        counts = torch.zeros(50)
        for label in labels:
            counts[label] += 1
        return counts

    assert runs_of(func, ints(0, 50, 100, 3)) <= 4


def chained(x, i):
    x = x.clone()
    x[i][0] = 7
    return x


def through_a_row(x, i):
    x = x.clone()
    row = x[i]
    row += 1
    return x


@pytest.mark.parametrize("func", [chained, through_a_row])
@pytest.mark.parametrize("in_dims", [0, (None, 0)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_through_the_view_reaches_its_base(func, in_dims, mode):
    x, i = floats(6, 6, 6), torch.arange(6)
    with mode():
        assert_like_loop(func, x, i, in_dims=in_dims, fallback="allow")
        with pytest.raises(FallbackError, match=r"as in `x\[i, j\] = value`"):
            vmap(func, in_dims, fallback="error")(x, i)


@pytest.mark.parametrize("func", [chained, through_a_row])
def test_its_gradient(func):
    loss = torch.func.grad(lambda x, i: func(x, i).square().sum())
    assert_like_loop(loss, floats(6, 6, 2), torch.arange(6), fallback="allow")
