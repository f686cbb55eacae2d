import random
import signal
import time

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, jacrev, jvp, vjp

from batching import cond, extend, vmap
from batching.core.internals import native
from batching.core.levels import state
from tests.oracle import assert_like_loop, assert_same, loop
from tests.processes import run_python


def f(x):
    return (x.sin() * x.sum()).cumsum(-1)


TRANSFORMS = {
    "grad": lambda g: grad(lambda x: g(x).square().sum()),
    "vjp": lambda g: lambda x: vjp(g, x)[1](x.cos())[0],
    "jvp": lambda g: lambda x: jvp(g, (x,), (x.cos(),))[1],
    "jacrev": jacrev,
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_inside_and_outside(name, chunk_size):
    transform, xs = TRANSFORMS[name], torch.randn(3, 4)
    if name != "functionalize":
        assert_like_loop(transform(f), xs, chunk_size=chunk_size)
    assert_same(transform(vmap(f, chunk_size=chunk_size))(xs), transform(loop(f))(xs))


def test_nesting_with_torch_vmap():
    xs = torch.randn(2, 3, 4, 5)
    want = loop(loop(loop(f)))(xs)
    assert_same(vmap(torch.vmap(vmap(f, chunk_size=3)))(xs), want)
    assert_same(torch.vmap(vmap(torch.vmap(f), chunk_size=2))(xs), want)


def test_an_ensemble_through_functional_call():
    layer = torch.nn.Linear(3, 2)
    params = {
        name: torch.randn(4, *p.shape, requires_grad=True) for name, p in layer.named_parameters()
    }
    call = lambda params, x: functional_call(layer, params, x)
    assert_like_loop(call, params, torch.randn(5, 3), in_dims=(0, None))


def test_an_error_closes_every_level():
    def fails(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        vmap(grad(vmap(fails)))(torch.ones(2, 2))
    assert native.depth() == 0
    with torch.autograd.graph.save_on_cpu():
        assert_like_loop(f, torch.randn(2, 3, requires_grad=True))


def fills(x):
    out = torch.zeros(2)
    out[0] = x.sum()
    return out if x[0] > 0 else -out


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "mapped",
    [
        vmap(vmap(torch.sin)),
        vmap(lambda x: F.relu(F.softsign(x))),
        vmap(fills),
        vmap(vmap(lambda x: F.linear(x[None], torch.ones(2, 1)))),
        vmap(lambda x: cond(x[1] > 0, lambda: x if x[0] > 0 else -x, lambda: x * 2)),
    ],
    ids=["nested", "in Python functions", "watched", "in a rule", "in a branch"],
)
def test_interrupts_leave_nothing_open(mapped):
    xs, rng = torch.randn(4, 3), random.Random(0)
    want = mapped(xs)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 5e-4))
                # An interrupt that lands in a finaliser is dropped, so the wait has an end.
                deadline = time.monotonic() + 0.5
                while time.monotonic() < deadline:
                    mapped(xs)
            except KeyboardInterrupt:
                pass
            assert native.depth() == 0 and state.top is state.subset is None
            assert not torch._C._len_torch_function_stack()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_same(mapped(xs), want)


def test_eight_threads_on_a_cold_start():
    run_python(
        "-c",
        """
import threading, warnings
from concurrent.futures import ThreadPoolExecutor
import torch, torch.nn.functional as F
from batching import vmap
warnings.simplefilter("error")
barrier = threading.Barrier(8)

def f(x):
    y = F.scaled_dot_product_attention(x, x, x)
    return y if y.sum() > 0 else -y

def work(seed):
    xs = torch.randn(3 + seed, 1, 2, 4, 8, generator=torch.Generator().manual_seed(seed))
    barrier.wait()
    for _ in range(20):
        torch.testing.assert_close(vmap(f, fallback="error")(xs), torch.stack([f(x) for x in xs]))

with ThreadPoolExecutor(8) as pool:
    list(pool.map(work, range(8)))
""",
    )


def test_importing_registers_nothing_and_loads_no_heavy_module():
    run_python(
        "-c",
        """
import sys, torch, optree
def kernels():
    keys = "FuncTorchBatched", "FuncTorchBatchedDecomposition", "FuncTorchVmapMode"
    found = [sorted(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in keys]
    return found, sorted(torch._C._dispatch_get_all_op_names())
before = kernels()
import batching
assert kernels() == before
batching.vmap(torch.sin)(torch.ones(2))
assert kernels() != before
assert not {"torch._dynamo", "transformers", "tensordict"} & set(sys.modules)
""",
    )


def test_our_rules_are_off_outside_our_levels():
    xs = torch.randn(3, 2)
    vmap(lambda x: x if x.sum() > 0 else -x)(xs)
    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        torch.vmap(lambda x: x if x.sum() > 0 else -x)(xs)


def test_gates_step_aside_for_torch_vmap_and_come_back():
    run_python(
        "-c",
        """
import sys, torch
from batching import vmap
xs = torch.tensor([[1.0, 2.0], [3.0, -4.0]])
plain = torch.vmap(lambda x: x.clone().add_(1).take(torch.tensor([0])))
def ours(x):
    out = torch.zeros(2)
    return out.add_(x).take(torch.tensor([1]))
def our_calls():
    files = []
    sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
    plain(xs)
    sys.setprofile(None)
    return sum(file.endswith("driver.py") for file in files)
for _ in range(2):
    assert vmap(ours, fallback="error")(xs).tolist() == [[2], [-4]]
    assert our_calls() > 0
    for _ in range(200):
        assert plain(xs).tolist() == [[2], [4]]
    assert our_calls() == 0
""",
    )


def test_levels_opened_by_hand_nest():
    a, b = torch.randn(2, 4), torch.randn(4, 3)
    with extend.level(2) as outer, extend.level(3) as inner:
        x, ys = extend.wrap(a, 0, outer), extend.wrap({"y": b, "k": 2}, {"y": -1, "k": None}, inner)
        result, dims = extend.unwrap({"dot": x @ ys["y"], "x": x}, inner)
        assert dims["x"] is None
        result, dim = extend.unwrap(result["dot"].movedim(dims["dot"], 0), outer)
    assert_same(result.movedim(dim, 0), a @ b)


def test_a_level_opened_by_hand_has_our_rules_but_cannot_split():
    xs = torch.randn(3, 1, 2, 4, 8)
    with extend.level(3, fallback="error") as number:
        x = extend.wrap(xs, 0, number)
        result, dim = extend.unwrap(F.scaled_dot_product_attention(x, x, x), number)
        with pytest.raises(RuntimeError, match="needs another run"):
            bool(extend.wrap(torch.tensor([True, False, True]), 0, number))
    assert_same(result.movedim(dim, 0), F.scaled_dot_product_attention(xs, xs, xs))


def test_restore_vmap_validates_nothing():
    xs, marker = torch.randn(2, 3), object()
    restored = extend.restore_vmap(lambda x, y: (x, y, marker), (1, None), 3, "error")
    outputs, dims = restored(xs, 5)
    assert dims == (1, None, None) and outputs[0] is xs and outputs[1:] == (5, marker)
    assert extend.restore_vmap(lambda: 1, (), 3, "error")() == (1, None)
