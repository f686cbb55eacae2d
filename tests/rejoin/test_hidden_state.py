"""State that a branch could change, or show, behind the interpreter's back."""

import functools
import io
import itertools
import random
import traceback
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from batching import explain, vmap
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rejoin.checks import assert_rejoins, collector, examples, name

REJOINING, rejoins = collector()
SPLITTING, splits = collector()


class Field(nn.Module):
    """It lives outside the function, counts its calls and fills a cache."""

    def __init__(self):
        super().__init__()
        self.calls, self.rates = 0, None
        self.register_buffer("sign", torch.ones(()))

    def forward(self, x):
        self.calls += 1
        if self.rates is None:
            self.rates = torch.arange(1.0, 7) / 9
        return -x * self.rates


FIELD = Field()


@rejoins
def a_module_from_outside(x, n):
    FIELD.sign = torch.ones(())
    while x.abs().sum() > 1:
        x = x + FIELD(x) * (1 if x[0] > 0 else 0.5)
    if n > 3:
        FIELD.sign = -FIELD.sign
    return x * FIELD.sign


@rejoins
def a_tensor_as_a_key(x, n):
    a, b = x * 1, x * 2
    return x * {a: 1, b: 2}[a if n > 3 else b]


@rejoins
def asks_what_requires_grad(x, n):
    y = x.detach() if n > 3 else x
    return x * y.requires_grad


@splits
def the_exception_being_handled(x, n):
    try:
        try:
            if n > 3:
                raise KeyError("mine")
        except KeyError:
            x = x * ("mine" in traceback.format_exc())
            [].pop()
    except IndexError as error:
        return x * 2 * isinstance(error.__context__, KeyError)
    return x


@splits
def a_weak_reference_that_dies_in_a_branch(x, n):
    a = Field.__new__(Field)
    reference = weakref.ref(a)
    if n > 3:
        del a
    return x * (reference() is None)


@rejoins
def a_weak_reference(x, n):
    a, b = Field.__new__(Field), functools.partial(abs)
    reference = weakref.ref(a)
    chosen = a if n > 3 else b
    return x * (reference() is chosen)


@rejoins
def annotations(x, n):
    def clip(value: float, *, top: int = 1) -> float:
        return top if value > top else value

    return x * clip(x[0]) * len(clip.__annotations__)


@rejoins
def the_value_of_a_generator(x, n):
    def steps(y):
        yield
        return y

    next(items := steps(x if n > 3 else -x))
    try:
        next(items)
    except StopIteration as stop:
        return stop.value


@rejoins
def an_iterator_at_different_paces(x, n):
    counter = itertools.count()
    for value in x:
        if value > 0:
            next(counter)
    return x * next(counter)


@splits
def an_array(x, n):
    values = np.zeros(3)
    if n > 3:
        np.add(values, 1, out=values)
    return x * values[0]


@splits
def a_view_of_an_array(x, n):
    values = np.zeros(3)
    if n > 3:
        values[:2][0] = 2
    return x * values[0]


@splits
def a_random_generator(x, n):
    source = random.Random(0)
    if n > 3:
        source.uniform(0, 1)
    return x * source.random()


@splits
def a_file_in_memory(x, n):
    file = io.StringIO()
    if n > 3:
        print("text", file=file)
    return x * len(file.getvalue())


@rejoins
def a_layout_that_only_some_have(x, n):
    matrix = x[:4].view(2, 2) * 1
    matrix = matrix.t() if n > 3 else matrix
    return x[:4] if n > 3 else matrix.view(-1)


@rejoins
def grad_mode_without_a_block(x, n):
    if n > 3:
        torch.set_grad_enabled(False)
    y = x * 2
    torch.set_grad_enabled(True)
    return x + y


@rejoins
def constants_that_differ_in_the_sign_of_zero(x, n):
    zero = torch.tensor(-0.0) if n > 3 else torch.tensor(0.0)
    return x.copysign(zero)


@rejoins
def reads_before_and_after_a_write(x, n):
    y = x * 2
    if n > 3:
        before = y + 1
        y[0] = 5
        return before * y
    return y


@rejoins
def reads_without_and_with_gradients(x, n):
    if n > 3:
        with torch.no_grad():
            scale = x + 1
        return scale * x
    return x


@rejoins
def operands_of_other_dtypes_and_ranks(x, n):
    if n > 3:
        x = x * 2
    single, row = x.float(), x[:1].detach()
    return single * x[0].detach(), (single / 3 > x[1] / 3), x[:, None] + row, row - x[0]


@pytest.mark.parametrize("f", REJOINING, ids=name)
def test_rejoining(f):
    assert_rejoins(f, *examples(grad=True))


@pytest.mark.parametrize("f", SPLITTING, ids=name)
def test_splitting(f):
    assert_like_loop(f, *examples(grad=True))
    assert explain(vmap(f), *examples(grad=True)).step == "split"


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this release has no tracer")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_torchscript_in_a_branch():
    add = torch.jit.trace(lambda a, b: a + b, (torch.ones(6), torch.ones(6)))
    assert_rejoins(lambda x, n: add(x, x * 2) if n > 3 else x, *examples(grad=True))


def test_numbers_that_are_collected_outside_come_from_every_example():
    xs, seen = torch.randn(100), []
    vmap(lambda x: seen.append({"x": x.item()}) or x, fallback="allow")(xs)
    assert [each["x"] for each in seen] == xs.tolist()


def switches(setter, on, off):
    def f(x, n):
        y = (x[None] @ x[:, None])[0] + torch.ones(6) / 3
        setter(on)
        z = x if n > 3 else -x
        setter(off)
        return y + z

    return f


ABANDONED = {
    "grad mode": switches(torch.set_grad_enabled, False, True),
    "autocast": switches(lambda on: torch.set_autocast_enabled("cpu", on), True, False),
    "default dtype": switches(torch.set_default_dtype, torch.float16, torch.float32),
}


@pytest.mark.parametrize("name", ABANDONED)
@pytest.mark.parametrize("chunk_size", [None, 30])
def test_an_abandoned_run_leaves_no_setting_behind(name, chunk_size):
    x, n = torch.randn(40, 6, requires_grad=True), torch.arange(40) % 7
    assert_like_loop(ABANDONED[name], x, n, chunk_size=chunk_size)


def test_a_manager_is_left_as_often_as_it_is_entered():
    manager = torch.autocast("cpu", enabled=False)
    with torch.autocast("cpu"), manager:
        pass  # it remembers the state around it, so the next entry changes it

    def f(x, n):
        if n > 3:
            with manager:
                x = x * 2
        return x

    x, n = examples()
    assert_same(vmap(f, fallback="error")(x, n), loop(f)(x, n))
    assert torch.autocast_increment_nesting() == 1
    torch.autocast_decrement_nesting()


def test_new_objects_are_known_as_the_functions_own_under_a_frame_hook():
    def f(x, n):
        items = list((x,))  # noqa: C410
        if n > 3:
            items.extend([x])
            items.pop(0)
        return items[0] * 2

    torch._dynamo.run(assert_rejoins)(f, *examples())
