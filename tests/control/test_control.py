import math

import numpy as np
import pytest
import torch
from torch.func import grad, jvp
from torch.utils.checkpoint import checkpoint

from batching import (
    all_gather,
    axis_index,
    cond,
    custom_vmap,
    per_example,
    pmax,
    pmean,
    psum,
    scan,
    vmap,
    while_loop,
)
from batching.core.internals import native
from tests.oracle import assert_like_loop, assert_same, loop


def two_way(x, w):
    return cond(x[0] > 0, lambda t: t[0].sqrt() * t * w, lambda t: x.cos() + w, (x,))


def over_trees(x, w):
    swap = lambda d: {"a": d["b"][0], "b": [d["a"] * w], "n": 1}
    out = cond((x * w).sum() > 0, swap, lambda d: {**d, "n": 2}, [{"a": x, "b": [w]}])
    return out["a"] * out["n"] + out["b"][0].sin()


def nested(x, w):
    y = x * w
    inner = lambda: cond(x[1] > 0, lambda: y.exp(), lambda: cond(w[0] > 0, lambda: x, lambda: w))
    return cond(x[0] > 0, inner, lambda: y * y)


def grow(x, w):
    step = lambda value, n: (value * 1.5 + w.abs() * x.abs(), n + 1)
    value, n = while_loop(lambda value, n: value.sum() < 10, step, (x.abs() + 0.1, 0))
    return value * n


def loops_in_loops(x, w):
    def body(state):
        halved = while_loop(lambda v: v.abs().max() > 1, lambda v: v / 2, state["v"] * 3 + w)
        return {"v": cond(halved[0] > 0, lambda: halved + x, lambda: -halved), "i": state["i"] + 1}

    trips = (x[0].abs() * 3).long()
    return while_loop(lambda s: s["i"] < trips, body, {"v": x * w, "i": trips * 0})["v"]


def map_in_branch(x, w):
    return cond(
        x[0] > 0, lambda: vmap(lambda a, b: a * b + x[1])(x, w), lambda: grad(torch.prod)(x * w)
    )


def looped_call(x, w):
    return per_example(lambda t: t * w * max(t.argmax().item(), 1))(x).sin() * x


def looped_call_in_branch(x, w):
    return cond(x[0] > 0, lambda: looped_call(x, w), lambda: x * w)


def scanned(x, w):
    carry, ys = scan(lambda c, t: (c * t["x"] + t["w"], {"y": c.sin()}), x[0], {"x": x, "w": w})
    return carry + ys["y"]


PROGRAMS = [two_way, over_trees, nested, grow, loops_in_loops, map_in_branch, scanned]
PROGRAMS += [looped_call, looped_call_in_branch]


def counted(f):
    def wrapper(*args):
        wrapper.calls += 1
        return f(*args)

    wrapper.calls = 0
    return wrapper


@pytest.mark.parametrize("w_dim", [0, None])
@pytest.mark.parametrize("f", PROGRAMS)
def test_one_run_gives_the_loops_values_and_gradients(f, w_dim):
    xs = torch.randn(12, 3, requires_grad=True)
    w = torch.randn(*[12] * (w_dim == 0), 3, requires_grad=True)
    assert_like_loop(f, xs, w, in_dims=(0, w_dim), tol=1e-4)
    once = counted(f)
    vmap(once, (0, w_dim))(xs, w)
    assert once.calls == 1


@pytest.mark.parametrize("f", PROGRAMS)
def test_under_grad_and_jvp(f):
    xs, w = torch.randn(12, 3), torch.randn(3)
    scalar = lambda x, w: f(x, w).sin().sum()
    options = {"in_dims": (0, None), "tol": 1e-3}
    assert_like_loop(grad(scalar, (0, 1)), xs, w, **options)
    assert_like_loop(lambda x, w: jvp(f, (x, w), (x.cos(), w.cos())), xs, w, **options)
    assert_like_loop(grad(lambda x, w: grad(scalar, 1)(x, w).sum()), xs, w, **options)


@pytest.mark.parametrize("f", PROGRAMS)
def test_under_autograd_inside(f):
    w = torch.randn(3, requires_grad=True)
    gradient = lambda x: torch.autograd.grad((f(x, w) * w).sin().sum(), w)[0]
    assert_like_loop(gradient, torch.randn(8, 3), tol=1e-3)
    xs = torch.randn(2, 3, 3)
    assert_same(vmap(vmap(gradient), fallback="error")(xs), loop(loop(gradient))(xs), 1e-3)


@pytest.mark.parametrize("dims", [(0, None), (None, 0)])
@pytest.mark.parametrize("f", PROGRAMS)
def test_in_nested_maps(f, dims):
    xs, ws, once = torch.randn(5, 3), torch.randn(4, 3), counted(f)
    got = vmap(vmap(once, dims, fallback="error"), dims[::-1], fallback="error")(xs, ws)
    assert_same(got, loop(loop(f, dims), dims[::-1])(xs, ws), 1e-4)
    assert once.calls == 1
    gradient = grad(lambda x, w: f(x, w).sin().sum(), (0, 1))
    got = vmap(vmap(gradient, dims, fallback="error"), dims[::-1], fallback="error")(xs, ws)
    assert_same(got, loop(loop(gradient, dims), dims[::-1])(xs, ws), 1e-3)


def test_finished_examples_are_dropped():
    def body(n):
        return n - 1, torch.tensor(len(native.plain(n + 0)))

    last_size = vmap(lambda n: while_loop(lambda n, _: n > 0, lambda n, _: body(n), (n, n))[1])
    assert last_size(torch.tensor([0, 3, 1, 3, 2])).tolist() == [0, 2, 4, 2, 3]


def test_thousands_of_trip_counts_overflow_no_stack():
    ns = torch.arange(1500)
    count = lambda n: while_loop(lambda i: i < n, lambda i: i + 1, n * 0)
    assert_same(vmap(count, fallback="error")(ns), ns)


def test_python_inside_a_branch_still_works():
    def branch(x):
        out = torch.zeros(3)
        out[0] = x[2] if x[1] > 0 else x[0]
        return out

    assert_like_loop(lambda x: cond(x[0] > 0, branch, torch.sin, (x,)), torch.randn(12, 3))


@pytest.mark.parametrize("make", [torch.clone, lambda x: torch.zeros(3)])
def test_a_branch_that_writes_outside_itself_gives_the_loops_result(make):
    def f(x):
        y = make(x)
        cond(x[0] > 0, lambda: y.add_(1), lambda: y)
        return y

    assert_like_loop(f, torch.randn(8, 3), fallback="allow")


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (
            lambda x: cond(x > 0, torch.sin, torch.cos, (x,)),
            ValueError,
            "pred is a tensor of shape",
        ),
        (lambda x: cond(x[0] > 0, x, torch.cos), TypeError, "true_fn is a tensor"),
        (lambda x: cond(x[0] > 0, torch.sin, torch.cos, x), TypeError, r"write \(x,\)"),
        (
            lambda x: cond(x[0] > 0, torch.sum, torch.cos, (x,)),
            ValueError,
            r"example 0 +\[\]\n +example 1 +\[2\]",
        ),
        (lambda x: cond(x[0] > 0, lambda: [x], lambda: x), ValueError, "different structures"),
        (lambda x: while_loop(lambda a: True, lambda a: (a, a), (x,)), ValueError, "2 values"),
        (lambda x: scan(lambda c, t: c, x, x), TypeError, "Return a pair"),
        (lambda x: scan(lambda c, t: (c, c), x, (x, x[:1])), ValueError, r"xs\[1\] +a tensor"),
    ],
)
def test_bad_input(f, error, message):
    with pytest.raises(error, match=message):
        vmap(f)(torch.tensor([[1.0, 2.0], [-1.0, 2.0]]))


def test_scan_against_a_written_loop():
    xs = torch.randn(5, 2)
    assert_same(scan(lambda c, x: (c + x, c + x), 0, xs), (xs.sum(0), xs.cumsum(0)))
    assert_same(scan(lambda c, x: (c + x, None), 0, xs), (xs.sum(0), None))
    assert_same(scan(lambda c, x: (c + x, [x]), 7, xs[:0]), (7, [xs[:0]]))


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * 3


@pytest.mark.parametrize(
    "slow",
    [
        lambda t: torch.from_numpy(np.sort(t.detach().numpy())),
        lambda t: math.gamma(abs(t[0].item()) + 1),
        Triple.apply,
        lambda t: checkpoint(torch.sin, t, use_reentrant=False),
    ],
)
def test_per_example_loops_one_call_in_silence(slow):
    f = lambda x: per_example(slow)(x * 2) * x
    assert_like_loop(f, torch.randn(4, 3, requires_grad=True))
    xs = torch.randn(2, 4, 3)
    assert_same(vmap(vmap(f, fallback="error"), fallback="error")(xs), loop(loop(f))(xs))
    assert vmap(f, fallback="error")(xs[0, :0]).shape == (0, 3)


def test_custom_vmap_uses_its_rule_at_every_level():
    seen = []

    @custom_vmap
    def scaled(x, settings):
        return {"y": x.cumsum(-1) * settings["by"]}

    @scaled.register_vmap
    def _(info, in_dims, xs, settings):
        seen.append((info.batch_size, in_dims))
        return scaled(xs.movedim(in_dims[0], 0), settings), 0

    f = lambda x: scaled(x, {"by": 2})
    assert_like_loop(vmap(f, 1), torch.randn(2, 3, 4, requires_grad=True))
    assert seen[-2:] == [(4, (1, {"by": None})), (2, (0, {"by": None}))]
    assert_like_loop(grad(lambda x: f(x)["y"].sin().sum()), torch.randn(2, 3))


def test_a_custom_rule_that_loses_the_examples_is_refused():
    total = custom_vmap(torch.sum)
    total.register_vmap(lambda info, in_dims, xs: (xs.sum(0), 0))
    with pytest.raises(ValueError, match="does not have the 2 examples in dim 0"):
        vmap(total)(torch.ones(2, 3))


COLLECTIVES = {
    psum: lambda xs: xs.sum(0),
    pmean: lambda xs: xs.mean(0),
    pmax: lambda xs: xs.amax(0),
    all_gather: lambda xs: xs,
}


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_collectives_and_their_gradients(collective):
    xs = torch.randint(3, (5, 2)).float().requires_grad_()
    loss = lambda x: (collective(x.exp(), "b") * x).sin().sum()
    want = torch.stack([(COLLECTIVES[collective](xs.exp()) * x).sin().sum() for x in xs])
    (want_grad,) = torch.autograd.grad(want.sum(), xs)
    got = vmap(loss, axis_name="b", fallback="error")(xs)
    assert_same((got, torch.autograd.grad(got.sum(), xs)[0]), (want, want_grad), 1e-4)
    assert_same(vmap(grad(loss), axis_name="b", fallback="error")(xs.detach()), want_grad, 1e-4)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_an_inner_map_can_name_an_outer_one(collective):
    xs = torch.randn(3, 4, 2)
    inner = vmap(lambda x: collective({"x": x}, "rows"), axis_name="columns", chunk_size=3)
    got = vmap(inner, out_dims=None, axis_name="rows")(xs)["x"]
    assert_same(got, torch.stack([COLLECTIVES[collective](column) for column in xs.unbind(1)]))


def test_indices_and_counts():
    f = lambda: 10 * axis_index("i") + axis_index("j") + 100 * psum(1, "j")
    got = vmap(vmap(f, batch_size=2, axis_name="j"), batch_size=2, axis_name="i")()
    assert got.tolist() == [[200, 201], [210, 211]]


@pytest.mark.parametrize(
    ("f", "options", "why"),
    [
        (lambda x: psum(x, "b"), {"chunk_size": 2}, "chunks"),
        (lambda x: axis_index("b"), {"chunk_size": 2}, "chunks"),
        (lambda x: psum(x, "b") if x > 0 else x, {}, "branch"),
        (eval('lambda x: x if psum(x, "b") > x else -x'), {}, "split"),
        (lambda x: psum(x, "b") * x.numpy().item(), {"fallback": "allow"}, "loop"),
        (lambda x: cond(x > 0, lambda: psum(x, "b"), lambda: x), {}, "branch"),
        (per_example(lambda x: psum(x, "b")), {}, "each example"),
    ],
)
def test_a_collective_never_reduces_over_a_part(f, options, why):
    with pytest.raises(RuntimeError, match=f"needs all the examples at once, but .*{why}"):
        vmap(f, axis_name="b", **options)(torch.tensor([2.0, -1.0, -1.0]))


def test_an_unknown_name_lists_the_open_ones():
    with pytest.raises(NameError, match=r"'typo'.*\['j', 'i'\]"):
        vmap(vmap(lambda x: psum(x, "typo"), axis_name="j"), axis_name="i")(torch.ones(2, 2))


def test_python_numbers_from_cond_stay_python_numbers():
    def f(x):
        steps = cond(x[0] > 0, lambda: 2, lambda: 3)
        return x * len(range(steps)) + (type(steps) is int) + steps / 7

    assert_like_loop(f, torch.randn(70, 3, dtype=torch.float64))


def test_a_write_into_an_operand_that_cond_returns_reaches_it():
    def f(x):
        y = x * 2
        cond(x[0] > 0, lambda: y, lambda: -y).add_(1)
        return y

    assert_like_loop(f, torch.randn(70, 3), fallback="allow")
