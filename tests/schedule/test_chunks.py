import sys

import pytest
import torch
import torch.nn.functional as F

from batching import FallbackError, explain, pmean, vmap
from batching.core.internals import native
from batching.core.sizes import parse_bytes
from batching.schedule.chunking import memory
from benchmarks.harness import peak_memory
from tests.oracle import assert_like_loop, assert_same, loop


@pytest.mark.parametrize("chunk_size", [1, 2, 5, 9, "auto"])
@pytest.mark.parametrize("grad", [False, True])
def test_chunks_change_nothing(chunk_size, grad):
    f = lambda x, w: ({"y": x.outer(w)}, w + 1, w.sum(), None)
    xs, w = torch.randn(3, 5, requires_grad=grad), torch.randn(2, requires_grad=grad)
    dims = {"in_dims": (1, None), "out_dims": ({"y": -2}, None, 0, 0)}
    assert_like_loop(f, xs, w, chunk_size=chunk_size, **dims)


def test_out_dims_none_must_agree_between_chunks():
    f = lambda x: torch.ones(()) if x > 0 else torch.zeros(())
    with pytest.raises(ValueError, match="depends on the example"):
        vmap(f, out_dims=None, chunk_size=1)(torch.tensor([1.0, -1.0]))


def test_chunks_write_through_to_the_argument():
    xs = torch.zeros(5, 2)
    vmap(lambda x: x.add_(1).sum(), chunk_size=2)(xs)
    assert xs.eq(1).all()


@pytest.mark.parametrize("out_dims", [0, 1])
def test_the_output_is_held_once(out_dims):
    xs, mapped = torch.randn(256, 32), vmap(lambda x: x.outer(x), out_dims=out_dims, chunk_size=16)
    assert peak_memory(lambda: mapped(xs)) <= 1.25 * 256 * 32 * 32 * 4


def collatz(n):
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
    return n


def fills(x):
    out = torch.zeros(2)
    out[0] = x.sum()
    return out


EMPTY = {
    "pointwise": torch.sin,
    "reshape": lambda x: x.reshape(-1, 2).argmax(),
    "branch": lambda x: x[0] if x.sum() > 0 else x[1],
    "loop": lambda x: collatz(x[0, 0].long().abs() + 1),
    "endless on ones": lambda x: collatz(x[0, 0].eq(1).long().neg() + 1),
    "write": fills,
    "numpy": lambda x: torch.from_numpy(x.numpy().cumsum()),
    "fails on made-up data": lambda x: torch.linalg.inv(x).reshape(-1).max(),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
}


@pytest.mark.parametrize("chunk_size", [None, 2, "auto"])
@pytest.mark.parametrize("name", EMPTY)
def test_an_empty_batch(name, chunk_size):
    f, xs = EMPTY[name], torch.randn(1, 2, 2)
    assert_same(vmap(f, chunk_size=chunk_size, fallback="error")(xs[:0]), loop(f)(xs)[:0])


def test_an_empty_batch_has_zero_gradients_and_draws_nothing():
    layer, state = torch.nn.Linear(2, 2), torch.get_rng_state()
    f = lambda x: layer(x) * torch.rand(()) if x.sum() > 0 else x
    vmap(f, randomness="different")(torch.empty(0, 2)).sum().backward()
    assert layer.weight.grad.eq(0).all() and torch.equal(state, torch.get_rng_state())


def test_an_empty_batch_writes_no_made_up_example_anywhere():
    total = torch.zeros(2)
    with pytest.raises(ValueError, match="batch is empty"):
        vmap(lambda x: total.add_(x) * 1)(torch.empty(0, 2))
    assert total.eq(0).all()


REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


@pytest.mark.parametrize("chunk_size", [None, 1, 3, "auto"])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_reduce_with_splits_and_ties(reduce, chunk_size):
    f = lambda x: {"y": x * 2 if x[0] > 0 else x.abs(), "unit": "m"}
    xs = torch.randint(-2, 3, (7, 6)).float().requires_grad_()
    got = vmap(f, reduce=reduce, chunk_size=chunk_size, fallback="error")(xs)
    want = REDUCTIONS[reduce](loop(f)(xs)["y"], 0)
    assert_same(got, {"y": want, "unit": "m"})
    assert_same(*(torch.autograd.grad(y @ torch.arange(6.0), xs) for y in (got["y"], want)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    xs = torch.full((3000,), 100.0, dtype=dtype)
    assert_same(vmap(torch.abs, reduce="mean", chunk_size=7)(xs), xs[0])


def test_reduce_counts_and_keeps_nan():
    xs = torch.tensor([1.0, float("nan"), 3.0])
    assert_same(vmap(torch.isfinite, reduce="sum", chunk_size=2)(xs), torch.tensor(2))
    assert vmap(torch.abs, reduce="max", chunk_size=1)(xs).isnan()


def test_reduce_over_nothing():
    assert_same(vmap(torch.sin, reduce="sum")(torch.empty(0, 2)), torch.zeros(2))
    with pytest.raises(ValueError, match='no "max" over an empty batch'):
        vmap(torch.sin, reduce="max")(torch.empty(0, 2))


def hungry(x):
    return x.outer(x).tanh().sum(0)


def hungry_and_branching(x):
    return hungry(x) if x[0] > 0 else -hungry(x)


@pytest.mark.parametrize("f", [hungry, hungry_and_branching])
@pytest.mark.parametrize("limit", ["400kB", "3 MiB"])
def test_auto_stays_within_max_memory(f, limit):
    xs, mapped = torch.randn(300, 128), vmap(f, max_memory=limit, fallback="error")
    for _ in range(2):
        assert peak_memory(lambda: mapped(xs)) <= 1.2 * parse_bytes(limit)
    assert_same(mapped(xs), loop(f)(xs))
    assert max(explain(mapped, xs).runs) >= parse_bytes(limit) // (4 * 128 * 128 * 4 * 2)


def test_memory_with_reduce_does_not_grow():
    mapped = vmap(lambda x: x.outer(x), reduce="sum", max_memory="2MB")
    small, large = (torch.randn(size, 64) for size in (500, 5000))
    assert peak_memory(lambda: mapped(large)) <= 1.1 * peak_memory(lambda: mapped(small))


@pytest.mark.parametrize("limit", [None, "1MB"])
def test_an_output_that_cannot_fit_is_refused_at_once(limit):
    xs = torch.ones(1, 1000).expand(10**7, 1000)
    with pytest.raises(torch.OutOfMemoryError, match=r"needs 40.0 TB.*reduce="):
        vmap(lambda x: x.outer(x), chunk_size="auto", max_memory=limit)(xs)


def test_estimating_has_no_side_effects():
    cache, norm, xs = {}, torch.nn.BatchNorm1d(3), torch.randn(4, 5, 3)

    def f(x):
        if not cache:
            cache["ramp"] = torch.arange(3.0).mul_(2)
        return x * cache["ramp"] + torch.randn(3)

    torch.manual_seed(1)
    got = vmap(f, randomness="different", chunk_size="auto")(xs)
    torch.manual_seed(1)
    assert_same(got, vmap(f, randomness="different")(xs))
    vmap(norm, chunk_size="auto")(xs)
    assert norm.num_batches_tracked == 4


def test_auto_repeats_its_draws_after_measuring():
    mapped = vmap(
        lambda x: torch.randn(3) if x > 0 else x * torch.rand(3),
        0,
        0,
        "different",
        chunk_size="auto",
    )
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(mapped(torch.ones(40)))
    assert_same(*results)


def test_running_out_of_memory_halves_and_keeps_what_is_done():
    done = []

    def f(x):
        rows = native.plain(x)
        if rows.__class__ is torch.Tensor:
            if len(rows) > (10 if rows[0] < 30 else 3):
                raise torch.OutOfMemoryError("out of memory")
            done.extend(rows.tolist())
        return x * 2

    xs = torch.arange(64.0)
    assert_same(vmap(f, chunk_size="auto")(xs), xs * 2)
    assert done == xs.tolist()
    with pytest.raises(torch.OutOfMemoryError):
        vmap(f, chunk_size=16)(xs)


def test_container_limits_count(tmp_path):
    group = tmp_path / "pods" / "one"
    group.mkdir(parents=True)
    (tmp_path / "own").write_text("0::/pods/one\n")
    for folder, limit in (group, "max"), (group.parent, "1000"):
        (folder / "memory.max").write_text(limit)
        (folder / "memory.current").write_text("700")
        (folder / "memory.stat").write_text("anon 600\ninactive_file 100\n")
    assert memory._free_in_container(tmp_path, tmp_path / "own") == [400]
    (group / "memory.high").write_text("800")
    (group / "memory.stat").write_text("anon 100\nshmem 50\nactive_file 500\ninactive_file 50\n")
    assert sorted(memory._free_in_container(tmp_path, tmp_path / "own")) == [400, 650]


@pytest.mark.parametrize(
    ("text", "amount"),
    [("200MB", 2e8), ("2 GiB", 2**31), ("1.5kb", 1500), (1e3, 1000), ("-1", None), (True, None)],
)
def test_amounts_of_memory(text, amount):
    assert parse_bytes(text) == amount


def test_progress_counts_examples(capsys):
    vmap(lambda x: x if x > 0 else -x, chunk_size=3, progress=True)(torch.randn(7))
    assert "7/7" in capsys.readouterr().err


def test_progress_without_tqdm(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        vmap(torch.sin, progress=True)(torch.ones(2))


@pytest.mark.parametrize("chunk_size", [8, 32])
def test_the_budget_is_for_the_whole_call(chunk_size):
    f = lambda n: torch.tensor(len(str(int(n))))
    with pytest.raises(FallbackError, match="too many different paths"):
        vmap(f, chunk_size=chunk_size, fallback="error")(torch.arange(2048))
    assert_like_loop(f, torch.arange(2048) % 2 * 10, chunk_size=chunk_size)


def test_a_warm_call_with_draws_runs_once_also_on_shorter_examples():
    runs = []
    f = lambda x: runs.append(0) or F.dropout(x)
    mapped = vmap(f, randomness="different", chunk_size="auto")
    mapped(torch.ones(40, 16))
    runs.clear()
    mapped(torch.ones(40, 16)), mapped(torch.ones(40, 13))
    assert len(runs) == 2


@pytest.mark.parametrize("effect", ["argument", "outside", "statistics"])
def test_measuring_repeats_no_effect(effect):
    xs, total = torch.zeros(20, 2, 3), torch.zeros(())
    norm = torch.nn.InstanceNorm1d(2, momentum=0.01, track_running_stats=True)
    f = {
        "argument": lambda x: x.add_(1),
        "outside": lambda x: total.add_(x.sum() + 1),
        "statistics": lambda x: norm(x + 1),
    }[effect]
    noisy = lambda x: f(x).sum() + torch.rand(())
    vmap(noisy, randomness="different", chunk_size="auto", fallback="allow")(xs)
    seen = {"argument": xs.max(), "outside": total / 20, "statistics": norm.running_mean[0]}
    assert seen[effect] == pytest.approx(1 - 0.99**20 if effect == "statistics" else 1, rel=1e-5)


def test_auto_keeps_the_batch_whole_for_a_collective():
    xs = torch.randn(30)
    mapped = vmap(lambda x: x - pmean(x, "b"), axis_name="b", chunk_size="auto")
    assert_same([mapped(xs), mapped(xs)], [xs - xs.mean()] * 2)


def test_auto_goes_by_the_device_that_the_function_moves_its_example_to(monkeypatch):
    monkeypatch.setattr(memory, "_recent", {})
    monkeypatch.setattr(memory, "free", lambda device: 1 << (22 if device.type == "meta" else 40))
    mapped = vmap(lambda x: x.to("meta").outer(x.to("meta")).sum(), chunk_size="auto")
    assert 11 < max(explain(mapped, torch.randn(4096, 64)).runs) <= (1 << 21) / (64 * 64 * 4)


@pytest.mark.parametrize("f", [torch.sin, lambda x: x if x[0] > 0 else -x])
def test_a_tiny_call_with_auto_and_then_a_larger_one(f):
    mapped = vmap(f, chunk_size="auto", fallback="error")
    for size in 8, 8, 8, 0, 300:
        xs = torch.randn(size, 4)
        assert torch.equal(mapped(xs), torch.stack([f(x) for x in xs]) if size else xs)
