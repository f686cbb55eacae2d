"""Values at the edges of an operator's domain, and tensors that are not what they seem."""

import gc
import math
import os
import weakref

import pytest
import torch
from torch.nn import functional as F

from batching import FallbackError, explain, vmap
from tests.compiler.checks import assert_compiles, examples
from tests.oracle import assert_same, loop
from tests.processes import run_python

ONE = torch.ones((), dtype=torch.float64)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.hardswish(x) + 2 * F.hardsigmoid(x) + 4 * F.mish(x) + 8 * x.sinc(),
        lambda x: ONE.clamp(x, x) + 2 * ONE.clamp(ONE, x) + 4 * x.clamp(1, 1),
        lambda x: F.binary_cross_entropy(x.clamp(0, 1), ONE / 4) + x.logit(0.25),
        lambda x: torch.cdist(x.view(1, 1), ONE.view(1, 1)),
        lambda x: x.sign() + x**0 + ONE.div(x, rounding_mode="trunc").clamp(-9, 9),
    ],
)
def test_slopes_at_whole_numbers(function):
    x = torch.arange(-4.0, 5, dtype=torch.float64, requires_grad=True)
    got, want = vmap(function, compile=True)(x), loop(function)(x)
    assert_same(*([y, *torch.autograd.grad(y.sum(), x)] for y in (got, want)))


def test_large_and_infinite_values():
    x = torch.tensor([[0.0, 1e30], [1.0, 2.0]])
    assert_compiles(lambda x: x.std(), x)
    assert_compiles(lambda x: torch.xlogy(x[0], x[1] * 1e30), x)
    with pytest.raises(RuntimeError, match="overflow"):
        vmap(lambda x: x.clamp(max=x[1].item() * 1e30), compile=True)(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda n: F.one_hot(n, 3),
        lambda n: F.binary_cross_entropy(n / 2, ONE.float()),
        lambda n: F.cross_entropy(torch.arange(3.0), n),
    ],
)
def test_what_the_loop_rejects_is_rejected(function):
    assert_compiles(function, torch.arange(3))
    for bad in -1, 3:
        with pytest.raises((RuntimeError, IndexError)):
            vmap(function, compile=True, fallback="allow")(torch.tensor([0, bad]))


def test_pytorchs_decompositions_get_no_indices():
    with pytest.raises(FallbackError, match="no multilabel_margin_loss"):
        vmap(lambda x: F.multilabel_margin_loss(x, torch.tensor([0, -1])), compile=True)(
            examples(2)
        )


def test_zeros_without_memory():
    x = examples(2, grad=True)
    (found,) = torch.autograd.grad(vmap(torch.sin, compile=True)(x).sgn().sum(), x)
    assert not found.any()
    assert vmap(torch.cos, compile=True)(torch._efficientzerotensor((3, 2))).eq(1).all()


def test_a_parameter_that_no_example_uses_gets_no_gradient():
    weights = [torch.ones(2, dtype=torch.float64, requires_grad=True) for _ in range(5)]

    def f(x):
        y = x * weights[0] if x[0] < 50 else x * weights[1]
        if x[1] > 0:
            y = y + 0 * weights[2] + weights[3].sign()
        return y, x * weights[4]

    x = examples(2)
    for x[7, 0] in 0, 99:
        got, want = (
            torch.autograd.grad(y(x)[0].sum(), weights, allow_unused=True)
            for y in (vmap(f, compile=True), loop(f))
        )
        assert [y is None for y in got] == [y is None for y in want]
        assert_same(*([y for y in each if y is not None] for each in (got, want)))


@pytest.mark.parametrize("is_seen", [False, True])
def test_inputs_that_change_before_the_backward_pass(is_seen):
    weight, x = torch.ones(2, requires_grad=True), torch.ones(5, 2)
    y = vmap(lambda x: (x + 1) * (weight + 1).square(), compile=True)(x)
    with torch.no_grad():
        for each in x, weight:
            (each if is_seen else each.data).add_(4)
    assert torch.autograd.grad(y.sum(), weight)[0].tolist() == [40, 40]


def test_a_backward_pass_frees_the_arguments():
    x = examples(2, grad=True) * 2
    reference, loss = weakref.ref(x), vmap(torch.sin, compile=True)(x).sum()
    del x
    loss.backward(retain_graph=True)
    loss.backward()
    gc.collect()
    assert reference() is None
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def whole_numbers(n):
    a, b, c = n.tolist()
    return math.gcd(a, b), math.isqrt(abs(a)), pow(a, abs(b), abs(c) + 1), math.radians(a)


def sorts(n):
    items = [*enumerate(n.tolist())]
    order = sorted(range(3), key=lambda k: n[k], reverse=True)
    return sorted(n.tolist()), order, [k for k, _ in sorted(items, key=lambda x: x[1] % 2)]


def queue(n):
    waiting, total = [abs(int(n[0]))], 0
    while waiting:
        total = 3 * total % 1009 + (first := waiting.pop(0))
        if first > 2:
            waiting.append(first // 2)
            waiting.append(first // 3)
    return total


def comparisons(n):
    x = n.double()
    is_near = torch.allclose(x, x.flip(0), atol=5)
    return is_near, torch.equal(n % 2, n % 3)


@pytest.mark.parametrize("function", [whole_numbers, sorts, queue, comparisons])
def test_functions_of_numbers(function):
    assert_compiles(function, torch.randint(-20, 20, (60, 3)))


def test_hypot_has_every_digit_of_pythons():
    def f(x):
        return torch.tensor(math.hypot(x[0].item(), x[1].item()), dtype=torch.float64)

    xs = torch.randn(5000, 2, dtype=torch.float64) * 10.0 ** torch.randint(-9, 9, (5000, 2))
    xs[:3] = torch.tensor([[0, 0], [3, 4], [1e200, 1e-200]], dtype=torch.float64)
    mapped = vmap(f, compile=True)
    assert mapped(xs).tolist() == [math.hypot(*x) for x in xs.tolist()]
    assert not explain(mapped, xs[3:]).findings


def test_a_nan_is_sorted_by_python():
    x = torch.tensor([[2.0, math.nan, 1.0], [3.0, 1.0, 2.0]])
    assert_compiles(lambda x: sorted(x.tolist()), x, left=1)


_PROCESSES = """
import os, signal, sys, threading, torch, batching
print("llvmlite" in sys.modules)
torch.set_num_threads(2)
def f(x):
    while x > 0:
        x = x + 1
    return x
mapped = batching.vmap(f, compile=True)
mapped(-torch.ones(2))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
# It can only go off if the kernel has let go of the GIL.
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    mapped(torch.ones(100_000))
except KeyboardInterrupt:
    print("stopped", mapped(-torch.ones(2)).tolist(), flush=True)

from batching.compiler import cache
def compile_for_a_while():
    with cache.lock:
        started.set()
        threading.Event().wait(0.2)
started, many = threading.Event(), -torch.ones(1_000_000)
threading.Thread(target=compile_for_a_while).start()
started.wait()
if not os.fork():
    signal.alarm(30)
    print("forked", batching.vmap(lambda x: x + 1, compile=True)(torch.ones(1)).item(), flush=True)
    os._exit(0)
os.wait()

def outlive():
    threading.main_thread().join()
    print("late", mapped(many)[-1].item())
threading.Thread(target=outlive).start()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs signals and fork")
def test_imports_interrupts_forks_and_the_end_of_the_main_thread(tmp_path):
    (path := tmp_path / "processes.py").write_text(_PROCESSES)
    lines = run_python(str(path)).stdout.splitlines()
    assert lines == ["False", "stopped [-1.0, -1.0]", "forked 2.0", "late -1.0"]


def test_a_draw_gives_its_parameters_a_gradient_of_zero():
    x = examples(2, grad=True)
    y = vmap(lambda x: torch.normal(x, 1.0), randomness="different", compile=True)(x)
    assert not torch.autograd.grad(y.sum(), x)[0].any()


def test_a_first_call_leaves_its_input_in_no_cycle():
    gc.disable()
    try:
        reference = weakref.ref((x := torch.randn(1000, 2)).untyped_storage())
        vmap(lambda x: 2 * x if x[0] > 0 else -x)(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_a_second_derivative_beside_a_pole():
    def f(x):
        length = x.norm()
        return length**3 if length > 0 else x.sum() ** 2

    x, found = examples(2).relu().requires_grad_(), []
    for mapped in vmap(f, compile=True), loop(f):
        (first,) = torch.autograd.grad(mapped(x).sin().sum(), x, create_graph=True)
        found.append([first, *torch.autograd.grad(first.sin().sum(), x)])
    assert_same(*found)


def test_batched_cotangents_beside_a_pole():
    def f(x):
        root = x.sqrt()
        return root if x > 0 else x

    x, jacobian = examples(), torch.autograd.functional.jacobian
    assert_same(jacobian(vmap(f, compile=True), x, vectorize=True), jacobian(loop(f), x))
