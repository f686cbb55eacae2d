import pytest
import torch

from batching import vmap
from tests.oracle import assert_like_loop, assert_same, loop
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
    assert runs_of(torch.func.grad(loss), floats(20, 3, 3, 3, 3), torch.arange(20) % 5 - 2) == 1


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


def moved_elsewhere(x, i):
    x = x.clone()
    x[5 - i] = x[i].add_(1)
    return x


def read_before_it_is_put_back(x, i):
    x = x.clone()
    row = x[i]
    row += 1
    total = x.sum(0)
    x[i] = row
    return total


@pytest.mark.parametrize(
    "func", [chained, through_a_row, moved_elsewhere, read_before_it_is_put_back]
)
@pytest.mark.parametrize("in_dims", [0, (None, 0)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_through_the_view_reaches_its_base(func, in_dims, mode):
    x, i = floats(6, 6, 6), torch.arange(6)
    with mode():
        assert_like_loop(func, x, i, in_dims=in_dims)


@pytest.mark.parametrize("func", [chained, through_a_row])
def test_its_gradient(func):
    loss = torch.func.grad(lambda x, i: func(x, i).square().sum())
    assert_like_loop(loss, floats(6, 6, 2), torch.arange(6))


def swapped(x, i):
    x, j = x * 1, (i + 1) % 3
    x[i], x[j] = x[j], x[i]
    return x


def kept_over_a_write(x, i):
    x = x * 1
    row = x[i]
    x[1] *= 3
    return row.sin()


def returned_after_a_write(x, i):
    x = x * 1
    row = x[i]
    x.mul_(2)
    return {"row": row}["row"]


def part_kept_over_a_write(x, i):
    x = x * 1
    part, entry = x[i][1:], x[i][i]
    x[:2] += x[2].clone()
    return part + entry


def index_moves_on(x, i):
    x, i = x * 1, i.clone()
    row = x[i]
    i.zero_()
    x[2] = 5
    return row


def shared_source(x, i):
    table = torch.arange(3.0)
    entry = table[i]
    table.neg_()
    return x * entry


def count_while_keeping(x, i):
    x = x * 1
    first = x[i * 0]
    x[i] += 1
    return first * 2


KEEPERS = [swapped, kept_over_a_write, returned_after_a_write, index_moves_on, shared_source]
KEEPERS += [count_while_keeping, part_kept_over_a_write]


@pytest.mark.parametrize("func", KEEPERS)
@pytest.mark.parametrize("way", ["plain", "backward", "grad", "nested"])
def test_the_view_shows_a_later_write_into_its_base(func, way):
    x, i = floats(6, 3, 3).detach(), torch.arange(6) % 3
    fallback = "allow" if func is part_kept_over_a_write else "error"
    if way == "nested":
        want = torch.stack([torch.stack([func(row, n) for row in x]) for n in i])
        inner = vmap(func, (0, None), fallback="allow")
        return assert_same(vmap(inner, (None, 0), fallback="allow")(x, i), want)
    tested = torch.func.grad(lambda x, i: func(x, i).square().sum()) if way == "grad" else func
    assert_like_loop(tested, x.requires_grad_(way == "backward"), i, fallback=fallback)


def test_it_does_so_in_inference_mode():
    with torch.inference_mode():
        assert_like_loop(kept_over_a_write, floats(6, 3, 3), torch.arange(6) % 3)


def test_an_argument_is_changed_once():
    def func(x, i):
        old = x[i]
        x[i] = old + 1
        x[0] = x[i]
        return old * 2

    x, i = floats(6, 3).detach(), torch.arange(6) % 3
    copy = x.clone()
    assert_same(vmap(func, fallback="error")(x, i), loop(func)(copy, i))
    assert_same(x, copy)


def test_a_view_that_is_gone_by_the_write_needs_no_second_run():
    def func(x, i):
        x = x * 1
        x[i] = x[i] + x[2 - i]
        x[i] = x[2 - i]
        x[i] += 1
        return x

    assert runs_of(func, floats(6, 3, 3).detach(), torch.arange(6) % 3) == 1
