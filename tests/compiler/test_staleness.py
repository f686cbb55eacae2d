"""A kernel is never stale, and is not made again for a new float or tensor."""

import collections
import dataclasses
import enum
import functools
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from batching import vmap
from batching.compiler import cache
from tests.compiler.checks import examples
from tests.oracle import assert_same, loop

GAIN = 2.0
Pair = collections.namedtuple("Pair", "low high")


def helper(x):
    return x + 1


def assert_follows(function, *changes):
    x, mapped, seen = examples(2), vmap(function, compile=True), []
    for change in (lambda: None, *changes):
        change()
        seen.append(loop(function)(x))
        assert_same(mapped(x), seen[-1])
        assert len(seen) == 1 or not torch.equal(*seen[-2:])


def test_globals_and_helpers(monkeypatch):
    assert_follows(
        lambda x: helper(x) * GAIN if x[0] > 0 else abs(x),
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 4),
        lambda: monkeypatch.setitem(globals(), "GAIN", torch.tensor([1.0, 2.0])),
        lambda: monkeypatch.setattr(helper, "__code__", (lambda x: x - 1).__code__),
        lambda: monkeypatch.setitem(globals(), "helper", torch.sin),
        lambda: monkeypatch.setitem(globals(), "abs", torch.cos),
    )


def test_functions_of_pytorch_that_share_their_code():
    chosen = [torch.Tensor.__rsub__]
    assert_follows(lambda x: chosen[0](x, 2), lambda: chosen.__setitem__(0, torch.Tensor.__rdiv__))


def test_attributes_of_objects_classes_and_modules():
    class Base:
        rate = 0.5

        def __call__(self, x):
            return self.apply(x) + config.shift

        def apply(self, x, scale=1.0):
            return x * self.rate * scale

    class Model(Base):
        pass

    model, config = Model(), types.ModuleType("config")
    config.shift = 1.0
    assert_follows(
        lambda x: model(x),
        lambda: setattr(Base, "rate", 0.25),
        lambda: setattr(Model, "rate", 0.125),
        lambda: setattr(model, "rate", 3.0),
        lambda: setattr(config, "shift", 2.0),
        lambda: setattr(Base.apply, "__defaults__", (5.0,)),
        lambda: setattr(Model, "apply", lambda self, x: x.sin()),
        lambda: setattr(Model, "__call__", lambda self, x: x.cos()),
        lambda: setattr(model, "__class__", Base),
    )


def test_containers():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        value: float

    Mode = enum.Enum("Mode", "ON OFF")
    items, queue, names, array = [1.0, 2.0], collections.deque([1.0]), {"a"}, np.ones(2)
    table = {"pair": Pair(0.0, 1.0), "mode": Mode.ON, "slotted": Slotted(1.0)}

    def f(x):
        low, high = table["pair"]
        total = sum(items) + max(items) + queue[0] + ("b" in names) + float(array[1]) + low + high
        return x * (total + table.get("more", 0) + table["slotted"].value) + (
            table["mode"] is Mode.ON
        )

    assert_follows(
        f,
        lambda: items.__setitem__(0, 5.0),
        lambda: items.append(1.5),
        lambda: queue.appendleft(4.0),
        lambda: names.add("b"),
        lambda: array.fill(3),
        lambda: table.update(pair=Pair(2.0, 1.0)),
        lambda: table.update(more=2),
        lambda: table.update(mode=Mode.OFF),
        lambda: setattr(table["slotted"], "value", 7.0),
    )


def test_what_is_reached_in_other_ways(monkeypatch):
    class Holder:
        value = 1

    Level = enum.IntEnum("Level", "LOW")
    holder, table, Level.LOW.value_of = Holder(), {"a": 1}, 1
    reference, values = weakref.ref(holder), table.values()
    monkeypatch.setattr(torch.Tensor, "own", lambda self: self, raising=False)
    assert_follows(
        lambda x: x.own() * (reference().value + sum(values) + Level.LOW.value_of),
        lambda: setattr(holder, "value", 2),
        lambda: table.update(b=3),
        lambda: setattr(Level.LOW, "value_of", 5),
        lambda: monkeypatch.setattr(torch.Tensor, "own", lambda self: -self),
    )
    with pytest.raises(Exception, match="taken apart"):
        vmap(lambda x: x * len("{0.value}".format(holder)), compile=True)(examples())  # noqa: UP030, UP032


def test_two_floats_that_were_one_object():
    rates = types.SimpleNamespace(a=0.5)
    rates.b = rates.a
    assert_follows(lambda x: x * rates.a + rates.b + 0.5, lambda: setattr(rates, "b", 2.0))


def test_objects_that_become_one():
    first, others = types.SimpleNamespace(), [types.SimpleNamespace()]
    assert_follows(lambda x: x + (first is others[0]), lambda: others.__setitem__(0, first))


def test_weights_hooks_and_flags():
    class Gate(nn.Module):
        def forward(self, x):
            return x * 2 if self.training else x

    net, hooks = nn.Sequential(nn.Linear(2, 2), Gate()).double(), []
    assert_follows(
        net,
        lambda: net[0].weight.data.mul_(2),
        lambda: setattr(net[0], "bias", nn.Parameter(torch.ones(2, dtype=torch.float64))),
        lambda: setattr(net[0], "bias", None),
        net.eval,
        lambda: hooks.append(net[0].register_forward_hook(lambda module, args, y: y + 1)),
        lambda: hooks.pop().remove(),
        lambda: net.append(nn.Tanh()),
    )


def test_a_float_that_decides_a_length():
    span = types.SimpleNamespace(end=4.0)

    def f(x):
        t, path = 0.0, []
        while t < span.end:
            t, x = t + 0.1, x.sin() + t
            path.append(x)
        return torch.stack(path).mean(0) + torch.ones(int(span.end)).sum()

    assert_follows(f, lambda: setattr(span, "end", 6.5))


def test_settings():
    f, x = lambda x: x.sum().item() * torch.ones(2), examples(2, grad=True)
    assert vmap(f, compile=True)(x).dtype == torch.float32
    try:
        torch.set_default_dtype(torch.float64)
        assert vmap(f, compile=True)(x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.no_grad():
        assert not vmap(helper, compile=True)(x).requires_grad
    assert vmap(helper, compile=True)(x).requires_grad


def test_a_training_loop_compiles_once(compilations):
    class Trainer:
        def __init__(self):
            self.losses, self.steps = [], 0
            self.weight = torch.ones(2, dtype=torch.float64, requires_grad=True)

        def loss(self, x, scale, rate, *, floor):
            y = (x * self.weight * scale).sum()
            return y * rate if y > floor else -y

    trainer = Trainer()
    for step in range(4):
        scale, rate = torch.rand(2, dtype=torch.float64), 0.1 * step
        loss = functools.partial(trainer.loss, floor=step / 7)
        f = lambda x, rate=rate: loss(x, scale, rate)  # noqa: B023
        x = torch.randn(20 + step, 2, dtype=torch.float64)
        total = vmap(f, compile=True)(x).sum()
        assert_same(total, loop(f)(x).sum())
        total.backward()
        trainer.weight = (trainer.weight - trainer.weight.grad).detach().requires_grad_()
        trainer.losses.append(total.item())
        trainer.steps += 1
    assert compilations == ["staged", "built", "built"]


def test_an_int_that_keeps_changing_compiles_twice(compilations):
    def f(x, count):
        for _ in range(count):
            x = x.sin() + count
        return x

    for count in range(40, 45):
        x = examples()
        assert_same(vmap(f, (0, None), compile=True)(x, count), loop(f, (0, None))(x, count))
    assert compilations.count("built") == 2


def test_the_cache_is_bounded_and_keeps_no_tensor(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_FUNCTIONS", 2)
    monkeypatch.setattr(cache, "_entries", collections.OrderedDict())
    weight = torch.ones(())
    for size in range(1, 5):
        vmap(lambda x, weight=weight: x * weight, compile=True)(x := torch.ones(3, size))
    assert len(cache._entries) == 2
    cycle = [*cache._entries.values()]
    cycle.append(cycle)
    references = weakref.ref(weight), weakref.ref(x)
    del weight, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    cache._entries.clear()
    del cycle
    gc.collect()


@pytest.mark.parametrize("seen", ["globals", "vars"])
def test_a_look_into_a_namespace_is_not_compiled(seen):
    f = lambda x: x * (helper.__globals__ if seen == "globals" else vars(torch.math))["GAIN"]
    with pytest.raises(Exception, match="looks into a namespace"):
        vmap(f, compile=True)(examples())
