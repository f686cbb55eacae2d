"""Each of Python's ways to branch, against the loop.

PYTEST_DONT_REWRITE, or a failed `assert` would put the text of mapped tensors into its message.
"""

import contextlib
import functools
import itertools
import operator

import pytest
import torch
from torch.func import grad
from torch.utils import _pytree as pytree

from batching import vmap
from tests.oracle import assert_same, loop
from tests.rejoin.checks import assert_rejoins, collector, examples, name

PROGRAMS, program = collector()


@program
def if_elif_else(x, n):
    for value in x:
        if value > 0.5:
            x = x * value.cos()
        elif value < -0.5:
            x = x + value
        else:
            x = x.roll(1)
    return x


@program
def while_with_break_continue_and_else(x, n):
    while x.abs().sum() < 30:
        x = x * 1.4 + 0.1
        if x[0] > 3:
            break
        if x[1] < 0:
            continue
        x = x.flip(0)
    else:
        x = -x
    return x


@program
def range_of_a_mapped_count(x, n):
    for i in range(n):
        for j in range(i, n + 1, 2):
            x = x.sin() + j
    for i in reversed(range(n)):
        x = x * 0.5 + i
    return x


@program
def early_return_from_two_loops(x, n):
    for i, a in enumerate(x):
        for j, b in enumerate(x):
            if a * b > 1:
                return a - b, i * 6 + j
    return x.sum(), -1


@program
def logic(x, n):
    a = x[0] > 0 and x[1] > 0 or not x[2] > 0  # noqa: RUF021
    b = (n and x[3]) or x[4]
    c = x[5] if -0.5 < x[0] < x[1] <= 2 else x[2] if n else x[1]
    return x * a + b + c


@program
def extremes(x, n):
    best = max(x[0], x[1], x[2]) + min(x) + max(x, key=abs) + min(x[3], 0.5)
    return best + max((v for v in x if v < 0), default=x[0]) + sorted(x)[2]


@program
def assertions(x, n):
    assert x.abs().max() < 100, "too large"
    try:
        assert x[0] > 0
        assert x[1] > 0, "second"
    except AssertionError as error:
        return x * len(error.args)
    return x.exp()


@program
def try_except_else_finally(x, n):
    log = 0
    for value in x:
        try:
            if value > 1:
                break
            if value < -1:
                raise KeyError("low")
            if value < 0:
                continue
        except KeyError:
            x = x + value
        else:
            x = x * value.cos()
        finally:
            log += 1
    return x, log


def checked(value):
    if value < -0.5:
        raise ValueError("negative")
    if value > 1:
        raise OverflowError
    return value.exp()


@program
def errors_from_a_helper(x, n):
    total = 0
    for value in x:
        try:
            with contextlib.suppress(OverflowError):
                total = total + checked(value)
        except ValueError:
            total = total - value
    return total + x[0]


@contextlib.contextmanager
def doubled(state):
    state["scale"] *= 2
    try:
        yield state
    finally:
        state["scale"] /= 2


@program
def inside_with(x, n):
    with torch.no_grad():
        shift = x[0]
        while shift < 2:
            shift = shift + x[1].abs() + 0.3
    with doubled({"scale": 1.0}) as state:
        for value in x:
            if value > 0:
                x = x + state["scale"]
    if n > 2:
        with doubled(state), torch.autocast("cpu", enabled=False):
            x = x * state["scale"]
    return x * shift * state["scale"]


@program
def comprehensions(x, n):
    kept = [v.sin() if v > 0 else v * v for v in x]
    by_place = {i: v for i, v in enumerate(kept) if i % 2}
    count = sum(1 for v in x if v > 0) + len({i for i in range(3) if x[i] > 0})
    return torch.stack(kept) * count + by_place[3] * any(v > 1 for v in x) + all(x > -1)


def halvings(value):
    while value.abs() > 0.1:
        value = value / 2
        yield value


@program
def generators(x, n):
    total = sum(halvings(x[0] * 8), x[1])
    for a, b in zip(halvings(x[2] * 4), itertools.count(1)):
        total = total + a * b
    return total + next(halvings(x[3]), x[4]) + sum(map(abs, filter(lambda v: v > 0, x)))


@program
def closures(x, n):
    total = x[0]

    def add(value, *, weight=2):
        nonlocal total
        if value > total:
            total = total + weight * value

    for value in x:
        add(value, weight=n)
    clip = lambda v, top=x[1]: top if v > top else v
    return functools.reduce(lambda a, b: clip(a + b), x, total)


def fibonacci(n, x):
    return x if n < 2 else fibonacci(n - 1, x.sin()) + fibonacci(n - 2, x)


@program
def recursion(x, n):
    return fibonacci(n, x)


def twice(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(function(*args, **kwargs))

    return wrapper


@twice
@torch.enable_grad()
def fold(x, by=1):
    while x.sum() > by:
        x = x - 0.3
    return x * 2


@program
def decorators_and_partials(x, n):
    return functools.partial(fold, by=2)(x) + operator.itemgetter(0)(fold(*[x], **{"by": n}))


@program
def unpacking_and_walrus(x, n):
    first, *rest, last = x
    while (gap := first - last) < 1:
        first, last = first + 0.4, last - rest[0].abs()
    (a, b), c = (gap, last) if n > 3 else (last, gap), first
    del gap
    return a - b * c


@program
def types_that_differ_for_a_while(x, n):
    best = None
    for value in x:
        if value > 0 and (best is None or value > best):
            best = value
    label = "none" if best is None else "some"
    return x[0] if label == "none" else best * 2


@program
def shapes_that_differ_for_a_while(x, n):
    for _ in range(3):
        part = x[x > 0]
        x = x - (part.mean() if len(part) else 1) + x[: n + 1].sum() / 10
    return x


@program
def a_table_of_functions(x, n):
    for value in x:
        x = (torch.sin, torch.cos, torch.tanh)[int(value.abs() * 4) % 3](x)
    return x


class Tally:
    def __init__(self):
        self.exits = 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.exits += 1


@program
def a_manager_whose_name_is_given_to_another_object(x, n):
    tally = Tally()
    with tally:
        if n > 3:
            tally = Tally()
    return x * tally.exits


def _count_and_fail(tally, n):
    if n > 3:
        tally = Tally()
    tally.exits += 1
    raise KeyError


@program
def an_object_that_only_a_callers_handler_reads(x, n):
    tally = Tally()
    try:
        _count_and_fail(tally, n)
    except KeyError:
        x = x * tally.exits
    return x


@contextlib.contextmanager
def _counted(tally):
    yield tally
    tally.exits += 1


@program
def an_object_that_only_a_managers_generator_holds(x, n):
    with _counted(Tally()) as tally:
        if n > 3:
            tally = Tally()
    return x * tally.exits


def _halved(x):
    while x.abs().sum() > 1:
        x = x / 2
    return x


_halved.__code__ = _halved.__code__.replace(co_name="another_name")


@program
def code_that_was_renamed(x, n):
    return _halved(x * n)


@program
def running_totals(x, n):
    if n > 3:
        return sum(itertools.accumulate(x)) + max(itertools.accumulate([1, n], max, initial=5))
    return x.sum()


@program
def pairs_and_cycles(x, n):
    signs = itertools.cycle([1, -1, 2])
    for _ in range(n):
        x = x * next(signs) + sum(b - a for a, b in itertools.pairwise(x))
    return x


@program
def a_map_over_a_pytree(x, n):
    state = {"a": x, "b": [x * 2]}
    for _ in range(n):
        state = pytree.tree_map(torch.sin, state)
    return state["a"] + state["b"][0]


@pytest.mark.parametrize("f", PROGRAMS, ids=name)
def test_values_and_gradients(f):
    assert_rejoins(f, *examples(grad=True))


@pytest.mark.parametrize("f", PROGRAMS, ids=name)
def test_in_chunks_under_grad(f):
    def scalar(x, n):
        result = f(x, n)
        return (result[0] if isinstance(result, tuple) else result).sin().sum()

    assert_rejoins(grad(scalar), *examples(size=40), chunk_size=33)


@pytest.mark.parametrize("f", PROGRAMS, ids=name)
def test_in_nested_maps(f):
    x, n = examples(size=10)
    inner = vmap(f, (None, 0), fallback="error")
    assert_same(
        vmap(inner, (0, None), fallback="error")(x, n), loop(loop(f, (None, 0)), (0, None))(x, n)
    )
