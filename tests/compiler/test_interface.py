"""When a kernel is made, what the options do to it, and the ways out of it."""

import pickle
import threading

import pytest
import torch
from torch import nn

from batching import FallbackError, explain, vmap
from tests.compiler.checks import SIZE, assert_compiles, examples, leavers
from tests.oracle import assert_same, loop


def halve(x):
    count = 0
    while x.abs().max() > 0.1:
        x, count = x.sin() / 2, count + 1
    return x, count


def long_loop(x):
    for _ in range(100):
        x = x.cos()
    return x


def steps(function, size, *shape, **options):
    return explain(vmap(function, **options), torch.randn(size, *shape)).step


def test_auto_compiles_branches_and_long_loops_from_a_thousand_examples_on():
    assert steps(halve, 1000, 3) == steps(long_loop, 1000, 3) == "compiled"
    assert steps(halve, 999, 3) == steps(halve, 1000, 3, compile=False) == "rejoined"
    assert steps(lambda x: x.sin().sum(), 1000, 3) == "direct"
    assert steps(halve, 1, 3, compile=True) == "compiled"


def test_neural_networks_keep_the_kernels_of_pytorch():
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    assert steps(net, 1000, 64) == "direct"
    report = explain(vmap(lambda x: net(x) if x[0] > 0 else -net(x)), torch.randn(1000, 64))
    assert report.step == "rejoined" and "PyTorch's own kernel is better" in repr(report)


def test_what_does_not_compile_says_why_and_where():
    def f(x):
        y = x if x.sum() > 0 else -x
        return torch.fft.rfft(y).abs()

    x, line = torch.randn(1000, 4), f.__code__.co_firstlineno + 2
    with pytest.raises(
        FallbackError, match=rf"compile=True, but .*fft.*test_interface.py:{line}\."
    ):
        vmap(f, compile=True)(x)
    report = explain(vmap(f), x)
    assert report.step == "rejoined"
    assert [x.place.line for x in report.findings if x.kind == "uncompiled"] == [line]
    assert_same(vmap(f)(x), loop(f)(x))


@pytest.mark.parametrize("effect", ["append", "print", "write"])
def test_staging_leaves_no_trace(effect, capsys):
    log, total = [], torch.zeros(())

    def f(x):
        if x > 0:
            log.append(1) if effect == "append" else print(1) if effect == "print" else total.add_(
                x
            )
        return x

    state = torch.get_rng_state()
    with pytest.raises(FallbackError):
        vmap(f, compile=True)(torch.ones(3))
    assert not log and not total and not capsys.readouterr().out
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("value", ["yes", 1, None, torch.ones(2)])
def test_a_bad_option(value):
    with pytest.raises(ValueError, match=r'compile is .*Give "auto", True or False'):
        vmap(halve, compile=value)


def test_the_option_is_pickled():
    assert (
        explain(pickle.loads(pickle.dumps(vmap(halve, compile=True))), examples(2)).step
        == "compiled"
    )


@pytest.mark.parametrize("size", [0, 1, 31, 32, 33, 1000])
def test_sizes(size):
    x = torch.randn(size, 2)
    assert_same(vmap(halve, compile=True)(x), vmap(halve, compile=False)(x))


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: (x[::2], 0),
        lambda x: (x[:, ::2], 0),
        lambda x: (x.transpose(1, 2), 0),
        lambda x: (x[:1].expand(5, 4, 6), 0),
        lambda x: (x[:, :1].expand(-1, 3, 6), 0),
        lambda x: (x, 1),
        lambda x: (x.permute(2, 1, 0), -1),
    ],
)
def test_strides_and_dims(layout):
    def f(x, w):
        y = x * w[0]
        y.reshape(-1).add_(1)  # a view or a copy, by the layout
        return y if x[0, 1] > 0 else x * w[1]

    x, dim = layout(examples(4, 6, grad=True))
    w = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)[:, 2]
    got, want = (
        vmap(f, (dim, None), 1, compile=True)(x, w),
        loop(f, (dim, None))(x, w).movedim(0, 1),
    )
    assert_same(*([y, *torch.autograd.grad(y.sin().sum(), (x, w))] for y in (got, want)))


@pytest.mark.parametrize("chunk_size", [None, 10, "auto"])
@pytest.mark.parametrize("reduce", [None, "sum", "max"])
def test_chunks_and_reductions(chunk_size, reduce):
    x = examples(3, grad=True)
    want = loop(halve)(x)[0]
    want = want if reduce is None else want.sum(0) if reduce == "sum" else want.amax(0)
    mapped = vmap(halve, compile=True, chunk_size=chunk_size, reduce=reduce)
    got = mapped(x)[0]
    assert_same(
        [got, *torch.autograd.grad(got.sum(), x)], [want, *torch.autograd.grad(want.sum(), x)]
    )
    assert explain(mapped, x).step == "compiled"


def test_ragged_results():
    f, x = lambda x: x[x > 0], examples(3)
    assert_same(vmap(f, ragged="list", compile=True)(x), [f(y) for y in x])
    with pytest.raises(ValueError, match="differs between examples"):
        vmap(f, compile=True)(x)


@pytest.mark.parametrize("outer, inner", [(True, True), (True, False), ("auto", True)])
def test_nested_maps(outer, inner):
    def f(x, w):
        return halve(x * w)

    x, w = examples(5, 2, grad=True), examples(2, grad=True)
    mapped = vmap(vmap(f, (0, None), compile=inner), compile=outer)
    got, want = mapped(x, w), loop(loop(f, (0, None)))(x, w)
    assert_same(got, want)
    assert_same(*(torch.autograd.grad(y[0].sum(), (x, w)) for y in (got, want)))
    assert explain(mapped, x, w).step == "compiled"


def test_the_examples_of_inner_maps_count():
    rates, starts = torch.rand(40), torch.randn(30, 2)
    grid = vmap(lambda rate: vmap(lambda x: halve(x * rate))(starts))
    assert explain(grid, rates).step == "compiled" != explain(grid, rates[:30]).step
    assert_same(grid(rates), loop(lambda rate: loop(lambda x: halve(x * rate))(starts))(rates))
    assert explain(vmap(vmap(halve)), torch.ones(4, 250, 2)).step == "compiled"
    assert explain(vmap(vmap(torch.sin)), torch.ones(40, 40)).step == "direct"


def test_containers_as_arguments():
    def f(given):
        return given["x"][0] * given["scale"] if given["x"][1] > 0 else given["x"][1]

    assert_compiles(f, {"x": [examples(), examples()], "scale": examples()})


def test_inference_mode():
    with torch.inference_mode():
        assert_compiles(halve, examples(3))


def test_threads_change_no_bit():
    x = torch.randn(20_000, 3, dtype=torch.float64, requires_grad=True)
    w, found = torch.tensor(1.3, dtype=torch.float64, requires_grad=True), []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            y = vmap(lambda x: halve(x * w)[0])(x)
            found.append([y, *torch.autograd.grad(y, (x, w), x.detach())])
    finally:
        torch.set_num_threads(1)
    assert all(map(torch.equal, *found))
    assert any(x.name.startswith("batching") for x in threading.enumerate())


def test_big_ints_stay_exact():
    def f(n):
        product = 1
        for k in range(1, n.item()):
            product *= k
        return product % 1_000_003

    assert_compiles(f, torch.arange(SIZE), left=SIZE - 22)


@pytest.mark.parametrize("size", [4, 5000])
def test_an_index_out_of_range_raises_from_the_users_line(size):
    table = torch.arange(float(size))

    def f(n):
        own = table * 2
        own[n] += 1
        return table[n] + own.sum()

    indices = torch.tensor([0, -size, size - 1, 2**40, -(2**62), size])
    assert_compiles(f, indices[:3])
    for bad in indices[3:]:
        with pytest.raises(IndexError) as caught:
            vmap(f, compile=True, fallback="allow")(torch.stack([indices[0], bad]))
        assert any("own[n] += 1" in str(entry.statement) for entry in caught.traceback)


def test_a_raise_is_the_users_own():
    def f(x):
        if x > 5:
            raise KeyError(f"{x:.1f} is too large")
        return x * 2

    assert_compiles(f, examples())
    with pytest.raises(KeyError, match=r"7\.0 is too large"):
        vmap(f, compile=True, fallback="allow")(torch.tensor([1.0, 7.0]))
    with pytest.raises(RuntimeError, match="size"):
        vmap(lambda x: x @ torch.ones(5), compile=True)(torch.ones(2, 3))


def test_deep_recursion_and_a_full_list_run_again():
    def depth(n):
        return 0 if n == 0 else 1 + depth(n - 1)

    def listed(n):
        found = []
        while len(found) < n:
            found.append(len(found))
        return found[-1]

    assert_compiles(lambda n: depth(int(n)), torch.tensor([0, 150, 220]), left=1)
    assert_compiles(lambda n: listed(int(n)), torch.tensor([1, 100, 5000]), left=1)


def test_gradients_of_examples_that_leave():
    def f(x, w):
        try:
            scale = 1 / int(x[0])
        except ZeroDivisionError:
            scale = 3.0
        return (x * w).sin() * scale

    x, w = examples(2, grad=True), torch.randn(2, dtype=torch.float64, requires_grad=True)
    assert leavers(f, x, w, in_dims=(0, None)) > 5
    assert_compiles(f, x, w, in_dims=(0, None), left=int((x[:, 0].abs() < 1).sum()))
