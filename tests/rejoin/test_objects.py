"""Containers, objects and tensors that a branch changes."""

import collections
import copy
import dataclasses
import enum
import heapq
import types
import typing

import pytest
import torch

from batching import vmap
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rejoin.checks import assert_rejoins, collector, examples, name

PROGRAMS, program = collector()


@program
def a_list_with_two_names(x, n):
    kept = other = [x[0]]
    for value in x:
        if value > other[-1]:
            kept.append(value)
        elif len(kept) > 2:
            other.pop(0)
    return torch.stack(other).mean(), len(kept)


@program
def dicts(x, n):
    stats, counts = {"sum": 0 * x[0]}, collections.defaultdict(int)
    seen = collections.Counter()
    for value in x:
        side = "up" if value > 0 else "down"
        counts[side] += 1
        seen[side] += 2
        if value.abs() > 1:
            stats["sum"] = stats["sum"] + value
            stats.setdefault("first", value)
    return stats["sum"] + stats.get("first", 0), counts["up"], seen["down"]


@program
def a_window(x, n):
    window, total = collections.deque([x[0]], maxlen=2), 0
    for value in x:
        if value > 0:
            window.append(value)
        total = total + sum(window) / len(window)
    return total


@program
def a_heap(x, n):
    heap = []
    for value in x[:4].tolist():
        heapq.heappush(heap, value)
    return x * heapq.heappop(heap)


class Mood(enum.Enum):
    CALM = 1
    WILD = 2


@dataclasses.dataclass
class Walker:
    position: torch.Tensor
    steps: int = 0
    mood: Mood = Mood.CALM
    trail: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        assert self.position < 100

    @property
    def is_far(self):
        return self.position > 2

    def move(self, by):
        if self.is_far:
            self.mood = Mood.WILD
            return
        self.position, self.steps = self.position + by * self.mood.value, self.steps + 1


@program
def a_dataclass(x, n):
    walker = Walker(x[0])
    for value in x:
        walker.move(value)
        walker.trail.append(walker.position)
    return torch.stack(walker.trail), walker.steps, walker.mood is Mood.WILD


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    low: torch.Tensor
    count: int


class Pair(typing.NamedTuple):
    value: torch.Tensor
    step: float


@program
def records_that_are_replaced(x, n):
    state, pair, space = Frozen(x[0], 0), Pair(x[1], 1.0), types.SimpleNamespace(hits=0)
    for value in x:
        if value < state.low:
            state = dataclasses.replace(state, low=value, count=state.count + 1)
        elif value > pair.value:
            pair = pair._replace(value=value, step=pair.step / 2)
        else:
            space.hits += 1
            state = Frozen(state.low * 0.9, state.count)
    return state.low * pair.step + pair.value, state.count, space.hits


class Vector:
    __slots__ = ("a", "b")

    def __init__(self, a, b):
        self.a, self.b = a, b

    def __add__(self, other):
        return Vector(self.a + other.a, max(self.b, other.b))

    def __mul__(self, by):
        return Vector(self.a * by, self.b)

    def __lt__(self, other):
        return self.a < other.a

    def __bool__(self):
        return bool(self.b > 0)


@program
def operators_of_a_class(x, n):
    total, step = Vector(x[0], x[1]), 1.0
    for a, b in zip(x, x.flip(0)):
        if (new := Vector(a, b)) and total < new:
            total, step = total + new * step, step / 2
    return total.a + total.b


class Base:
    def __init__(self, x):
        self.__total = x

    def add(self, value):
        self.__total = self.__total + value

    def total(self):
        return self.__total


class Picky(Base):
    limit = 0.2

    @classmethod
    def of(cls, x):
        return cls(x if x > 0 else -x)

    @staticmethod
    def squash(value):
        return value.tanh() if value > 1 else value

    def add(self, value):
        if value > self.limit:
            super().add(self.squash(value))

    __call__ = add


@program
def inheritance(x, n):
    picky = Picky.of(x[0])
    for value in x:
        picky(value)
    return picky.total()


@program
def copies(x, n):
    state = {"at": [x[0], 0]}
    for value in x:
        trial = copy.deepcopy({"at": [None, state["at"][1]]})
        trial["at"] = [state["at"][0] + value, trial["at"][1] + 1]
        if trial["at"][0] > state["at"][0]:
            state = copy.copy(trial)
    return tuple(state["at"])


@program
def a_stack_of_work(x, n):
    pending, total = [(0.0, 1.0)], 0
    while pending:
        low, high = pending.pop()
        if high - low > 0.1 and low < x[0].sigmoid() < high:
            pending += [(low, (low + high) / 2), ((low + high) / 2, high)]
        else:
            total = total + x[1] * (high - low) ** 2
    return total


@program
def writes_into_a_buffer(x, n):
    out, place = torch.zeros(6, dtype=x.dtype), 0
    for value in x:
        if value > 0:
            out[place] = value
            place += 1
    return out


@program
def writes_through_a_view(x, n):
    y = x * 1
    head = y[:3]
    for value in x:
        if value > 0:
            head += value
        else:
            y[2:] -= 1
    return y + head.sum()


@program
def a_branch_makes_an_alias(x, n):
    a, b = x * 1, x * 2
    chosen = a if x[0] > 0 else b
    chosen += 1
    b += x
    return a, b, chosen, chosen is a


@program
def insertion_sort(x, n):
    y = x.clone()
    for i in range(1, len(y)):
        j = i
        while j > 0 and y[j - 1] > y[j]:
            y[j - 1], y[j] = y[j].clone(), y[j - 1].clone()
            j -= 1
    return y


@pytest.mark.parametrize("f", PROGRAMS, ids=name)
def test_values_and_gradients(f):
    assert_rejoins(f, *examples(grad=True))


def test_an_argument_that_a_branch_changes():
    def f(x):
        for i in range(len(x)):
            while x[i] < 1:
                x[i] += 0.7
        return x.sum()

    xs = examples()[0]
    expected = xs.clone()
    assert_same((vmap(f, fallback="error")(xs), xs), (loop(f)(expected), expected))


def test_a_dict_of_arguments_is_each_examples_own():
    def f(batch):
        for value in batch["x"]:
            if value > 0:
                batch["n"] = batch["n"] + 1
        return batch

    assert_rejoins(f, dict(zip("xn", examples())))


def test_a_branch_that_changes_an_object_from_outside():
    def f(x, n):
        if x[0] > 0:
            settings.scale = 2
        y = x * settings.scale
        settings.scale = 1
        return y

    settings = types.SimpleNamespace(scale=1)
    assert_like_loop(f, *examples())


def test_finally_runs_when_a_run_is_given_up():
    def f(x, n):
        depth.append(None)
        try:
            out = torch.zeros(6, dtype=x.dtype)
            if x[0] > 0:
                out[0] = x[1]
            return out
        finally:
            depth.pop()

    depth = []
    assert_like_loop(f, *examples())
    assert not depth


def test_an_attribute_of_a_tensor_outlives_a_meeting():
    def f(x):
        y = x * 2
        y.scale = 3
        if x > 0:
            y = y + 1
        return y * getattr(y, "scale", 1)

    assert_like_loop(f, torch.randn(100))
