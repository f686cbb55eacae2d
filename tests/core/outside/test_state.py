"""State outside the function: what carries over is right, and a count or a log costs no loop."""

import collections
import contextvars
import copy
import functools
import io
import itertools
import os
import queue
import random
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from batching import FallbackWarning, explain, per_example, vmap
from tests.oracle import assert_same, loop
from tests.rejoin.checks import collector, name

CARRYING, carries = collector()
SETTLING, settles = collector()
COUNT = 0


def batch():
    return torch.randn(130, 4, dtype=torch.float64)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4, dtype=torch.float64))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x
        return x - self.mean


carries(Centred)


@carries
def spectral_norm():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(4, 40)).double()


@carries
def keys_and_values():
    cache = []
    return lambda x: cache.append(x) or torch.stack(cache).mean(0)


@carries
def a_count_that_matters_late():
    state = types.SimpleNamespace(calls=0)

    def f(x):
        state.calls += 1
        return x * (state.calls > 100)

    return f


@carries
def a_count_in_a_branch():
    stats = {"hits": 0}

    def f(x):
        if x[0] > 0:
            stats["hits"] += 1
        return torch.tensor(stats["hits"])

    return f


@carries
def a_count_in_a_tensor():
    steps = torch.tensor(0)
    return lambda x: x * steps.add_(1)


@carries
def a_global():
    global COUNT
    COUNT = 0

    def f(x):
        global COUNT
        COUNT += 1
        return x * COUNT

    return f


@carries
def an_attribute_of_a_class():
    class Tally:
        seen = 0

    def f(x):
        Tally.seen += 1
        return x * Tally.seen

    return f


@carries
def the_previous_example_returned():
    state = {"last": torch.zeros(4, dtype=torch.float64)}

    def f(x):
        before, state["last"] = state["last"], x
        return before

    return f


@carries
def a_flag_that_an_example_sets():
    state = {"last": None}

    def f(x):
        was_empty, state["last"] = state["last"] is None, x if x[0] > 0 else None
        return x * was_empty

    return f


@carries
def an_iterator():
    numbers = itertools.count()
    return lambda x: x * next(numbers)


@carries
def a_queue():
    waiting = queue.SimpleQueue()
    for n in range(300):
        waiting.put(n)
    return lambda x: x * waiting.get()


@carries
def an_array():
    total = np.zeros(1)
    return lambda x: x * np.add(total, 1, out=total).item()


@carries
def a_context_variable():
    depth = contextvars.ContextVar("depth", default=0)
    return lambda x: depth.set(depth.get() + 1) and x * depth.get()


@carries
def a_variable_of_the_thread():
    local = threading.local()

    def f(x):
        local.n = getattr(local, "n", 0) + 1
        return x * local.n

    return f


@carries
def pythons_generator():
    random.seed(0)
    return lambda x: x * random.gauss(0, 1)


@carries
def numpys_generator():
    np.random.seed(0)
    return lambda x: x * np.random.randn()


@carries
def a_generator_of_its_own():
    source = np.random.default_rng(0)
    return lambda x: x * source.normal()


@carries
def only_some_examples_change_it():
    seen = [0]

    def f(x):
        if x[0] > 1.5:
            seen[0] += len(x.numpy())
            return x
        return x * (seen[0] > 8)

    return f


@carries
def what_a_cached_function_returns():
    state = functools.lru_cache(lambda: {"n": 0})

    def f(x):
        state()["n"] += 1
        return x * state()["n"]

    return f


@carries
def a_dataset_that_augments():
    class Noisy(torch.utils.data.Dataset):
        def __init__(self):
            self.source = np.random.default_rng(0)

        def __getitem__(self, n):
            return n + self.source.normal()

    data = Noisy()
    return lambda x: x * data[0]


@carries
def a_log_that_a_tuple_holds_too():
    log = []
    holder = (log,)
    return lambda x: log.append(0) or x * len(holder[0])


@carries
def a_file():
    file = io.StringIO("".join(f"{n}\n" for n in range(300)))
    return lambda x: x * int(file.readline())


@carries
def a_scripted_module():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0
            self.register_buffer("total", torch.zeros((), dtype=torch.float64))

        def forward(self, x):
            self.calls += 1
            self.total.add_(2)
            return x * self.calls + self.total

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(Average())


@carries
def statistics_that_are_read_back():
    norm = nn.BatchNorm1d(2).double()
    return lambda x: norm(x.view(2, 2)) + norm.running_mean


@carries
def a_gradient_that_is_added_to():
    weight = torch.ones(4, dtype=torch.float64, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    return lambda x: x * weight.grad.add_(1)


@carries
def a_write_through_numpy():
    total = torch.zeros(1, dtype=torch.float64)

    def f(x):
        total.numpy()[0] += 1
        return x * total

    return f


@settles
def a_number_that_a_tensor_overwrites():
    state = types.SimpleNamespace(penalty=0)

    def f(x):
        state.penalty = x.square().sum()
        return x + state.penalty

    return f


@carries
def an_embedding_that_shortens_rows_which_are_read():
    table = nn.Embedding(5000, 4, max_norm=0.5).double().requires_grad_(False)
    return lambda x: table((x[0].abs() * 1000).long()) + table.weight.sum(0)


@settles
def an_embedding_that_shortens_its_rows():
    table = nn.Embedding(5000, 4, max_norm=0.5).double()
    return lambda x: table((x[0].abs() * 1000).long())


@settles
def a_hook_that_only_some_examples_register():
    model = nn.Linear(4, 4).double()

    def f(x):
        handle = model.register_forward_hook(lambda m, given, out: out * 2) if x[0] > 0 else None
        y = model(x)
        if handle:
            handle.remove()
        return y

    return f


@settles
def a_lazy_module():
    return nn.LazyLinear(3, dtype=torch.float64)


@settles
def a_global_hook_that_is_removed_after_a_branch():
    model = nn.Linear(4, 4).double()

    def f(x):
        handle = nn.modules.module.register_module_forward_hook(lambda module, given, out: out + 1)
        y = model(x) if x[0] > 0 else x
        handle.remove()
        return y

    return f


@settles
def weights_that_are_clamped_through_data():
    model = nn.Linear(4, 4).double()

    def f(x):
        model.weight.data = model.weight.data.clamp(-0.1, 0.1)
        return model(x)

    return f


@settles
def a_cache():
    state = types.SimpleNamespace(table=None)

    def f(x):
        if state.table is None:
            state.table = torch.arange(4.0)
        return x * state.table

    return f


@settles
def a_scale_from_the_first_example():
    state = {}
    return lambda x: x / state.setdefault("scale", x.abs().max())


@settles
def a_memo():
    memo = {}

    def f(x):
        if (n := int(x[0] > 0)) not in memo:
            memo[n] = torch.arange(4.0) ** n
        return x * memo[n]

    return f


@settles
def a_hook_that_is_removed_after_a_branch():
    model = nn.Linear(4, 4).double()

    def f(x):
        handle = model.register_forward_hook(lambda module, given, out: out + 1)
        y = model(model(x)) if x[0] > 0 else x
        handle.remove()
        return y

    return f


@settles
def a_tensor_that_is_put_back():
    shift = torch.zeros(4, dtype=torch.float64)

    def f(x):
        shift.add_(1)
        y = x + shift if x[0] > 0 else x
        shift.sub_(1)
        return y

    return f


@settles
def the_older_weight_norm():
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(nn.Linear(4, 4).double())


def twice(make, call):
    torch.manual_seed(0)
    batches, f = (batch(), batch()), call(make())
    return [f(xs) for xs in batches]


@pytest.mark.parametrize("chunk_size", [None, 50])
@pytest.mark.parametrize("make", CARRYING, ids=name)
def test_state_that_carries_over_is_the_loops_and_says_so(make, chunk_size):
    with pytest.warns(FallbackWarning):
        got = twice(make, lambda f: vmap(f, chunk_size=chunk_size))
    assert_same(got, twice(make, loop))


@pytest.mark.parametrize("make", SETTLING, ids=name)
def test_state_that_comes_to_rest_stays_vectorised(make):
    assert_same(twice(make, lambda f: vmap(f, fallback="error")), twice(make, loop))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.log, self.recent = 0, [], collections.deque(maxlen=3)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        self.steps += 1
        self.last = x.sum()
        if x[0] > 0:
            self.calls += 1
            self.log.append((x * 2, x[1].item()))
        self.recent.append(x)
        return x.sin()


@pytest.mark.parametrize("chunk_size", [None, 50])
def test_what_is_only_written_stays_vectorised_and_holds_the_examples(chunk_size):
    ours = Counting()
    theirs, mapped = copy.deepcopy(ours), vmap(ours, fallback="error", chunk_size=chunk_size)
    for xs in batch(), batch():
        assert_same(mapped(xs), loop(theirs)(xs))
        assert_same(
            (ours.log, ours.last, [*ours.recent]), (theirs.log, theirs.last, [*theirs.recent])
        )
    assert_same((ours.calls, ours.steps), (theirs.calls, theirs.steps))
    assert (type(ours.calls), type(ours.steps)) == (int, torch.Tensor)


def test_a_log_may_be_an_argument_a_default_or_a_bound_method():
    logs = [], [], []
    add = logs[2].append
    first, second = logs[:2]
    del logs

    def f(x, given, kept=second):
        given.append(x)
        kept.append(x)
        add(x)
        return x

    vmap(f, (0, None), fallback="error")(xs := batch(), first)
    assert_same([first, second, add.__self__], [list(xs)] * 3)


def test_a_failure_leaves_no_stand_in_and_no_change():
    model, weight = Counting(), torch.ones(4)

    def f(x):
        weight.mul_(2)
        raise KeyError(model(x).shape)

    with pytest.raises(KeyError):
        vmap(f)(batch())
    assert weight.tolist() == [2] * 4
    assert (type(model.calls), type(model.log), type(model.steps)) == (int, list, torch.Tensor)


def test_a_generator_that_the_system_seeds_draws_for_each_example():
    for draw in lambda: random.Random().random(), lambda: np.random.default_rng().random():
        mapped = vmap(lambda x, draw=draw: x + draw(), fallback="allow")
        assert len(mapped(torch.zeros(20, dtype=torch.float64)).unique()) == 20


def test_one_draw_for_all_or_one_for_each_costs_no_loop_when_asked_for():
    xs = torch.zeros(20, dtype=torch.float64)
    same = vmap(lambda x: x + random.random(), randomness="same", fallback="error")
    each = vmap(lambda x: x + per_example(random.random)(), fallback="error")
    assert (len(same(xs).unique()), len(each(xs).unique())) == (1, 20)


def test_an_empty_batch_changes_nothing():
    model = Counting()
    assert vmap(model)(batch()[:0]).shape == (0, 4)
    assert (model.calls, model.log, model.steps) == (0, [], 0)


def test_explain_names_what_carries_over():
    report = explain(vmap(Centred()), batch())
    assert report.step == "loop" and "`mean`" in str(report)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, h: h if x[0] > 0 else x,
        lambda x, h: torch.func.grad(lambda h: (h * h * x).sum())(h),
        lambda x, h: h,
    ],
)
def test_no_road_reads_the_last_tensor_unnoticed(use):
    def make():
        state = types.SimpleNamespace(h=torch.ones(4, dtype=torch.float64))

        def f(x):
            y, state.h = use(x, state.h), x * 2
            return y

        return f

    assert_same(twice(make, lambda f: vmap(f, fallback="allow")), twice(make, loop))


def tallies(x, state):
    state.seen += 1
    if x[0] > 0:
        state.correct += 1
    state.positives += len(x[x > 0])
    state.log.append("up" if x[1] > 0 else "down")


def logs_its_count(x, state):
    state.seen += 1
    state.log.append((state.seen, x.sum()))


def fills_an_entry_later(x, state):
    state.log.append(trips := [])
    while x.norm() < 4:
        x = x * 2
        trips.append(len(trips))


def _add_entry(state, entry):
    state.log.append(entry)


def fills_an_entry_that_a_helper_adds(x, state):
    _add_entry(state, path := [])
    while x.norm() < 4:
        x = x * 2
        path.append(x[0])


def fills_an_entry_with_numbers(x, state):
    state.log.append(path := [])
    while x.norm() < 4:
        x = x * 2
        path.append(x[0].item())


def fills_a_list_in_an_entry(x, state):
    state.log.append(entry := {"steps": types.SimpleNamespace(taken=[])})
    if x[0] > 0:
        entry["steps"].taken.append(1)


def logs_one_object_twice(x, state):
    entry = {}
    for value in x[:2]:
        entry["last"] = value
        if value > 0:
            state.log.append(entry)


def changes_a_logged_tensor(x, state):
    y = x * 2
    if x[0] > 0:
        state.log.append(y)
        y += 1


def ends_a_streak(x, state):
    state.seen = state.seen + 1 if x[0] > 0 else 0


@pytest.mark.parametrize(
    "effect",
    [
        tallies,
        logs_its_count,
        fills_an_entry_later,
        fills_a_list_in_an_entry,
        logs_one_object_twice,
        fills_an_entry_that_a_helper_adds,
        fills_an_entry_with_numbers,
        changes_a_logged_tensor,
        ends_a_streak,
    ],
    ids=name,
)
def test_what_depends_on_the_examples_is_left_as_the_loop_leaves_it(effect):
    xs, ours = batch(), types.SimpleNamespace(seen=0, correct=0, positives=0, log=[])
    theirs = copy.deepcopy(ours)
    fallback = "error" if effect is tallies else "allow"
    vmap(lambda x: effect(x, ours) or x, fallback=fallback)(xs)
    loop(lambda x: effect(x, theirs) or x)(xs)
    assert_same(vars(ours), vars(theirs))


def test_settings_of_the_process_are_put_back():
    def f(x):
        was_on = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(True)
        os.environ["DEPTH"] = str(int(os.environ.get("DEPTH", "0")) + 1)
        y = x * int(os.environ["DEPTH"]) if x[0] > 0 else -x
        del os.environ["DEPTH"]
        torch.use_deterministic_algorithms(was_on)
        return y

    assert_same(vmap(f, fallback="allow")(xs := batch()), loop(f)(xs))
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_checkpoint_that_runs_again_leaves_what_it_stored():
    def run(call):
        state, xs = types.SimpleNamespace(last=torch.zeros(4)), data.clone().requires_grad_()

        def part(x):
            state.last = x.detach().sin()
            return x.sin() * x

        call(lambda x: checkpoint(part, x, use_reentrant=False))(xs).sum().backward()
        return xs.grad, state.last.shape

    data = batch()
    assert_same(run(vmap), run(loop))


def test_a_lock_is_not_left_locked():
    lock = threading.Lock()

    def f(x):
        assert lock.acquire(timeout=1)
        y = x if x[0] > 0 else -x
        lock.release()
        return y

    assert_same(vmap(f, fallback="allow")(xs := batch()), loop(f)(xs))
