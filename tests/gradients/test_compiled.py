"""`compile=True` gives the eager call's results. Most tests replay the graph uncompiled."""

import copy
import ctypes
import functools
import math
import random
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from batching import (
    clipped_grad_sum,
    per_sample_grad,
    per_sample_grad_norm,
    private_backward,
    shared,
    vmap,
)
from tests.factors.models import made
from tests.gradients.loop import clipped_sum_of, loop_grads, total_norms, wavy
from tests.privacy.reference import Tagger, clipped_by_loop, examples, grads_of, loss_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
clipped = functools.partial(clipped_grad_sum, max_norm=0.5, return_norms=True)


class Replay:
    """A backend that counts its graphs, and their runs."""

    graphs = runs = 0

    def __call__(self, graph, inputs):
        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        self.graphs += 1
        return run

    def of(self, function):
        return torch.compile(function, backend=self)


@pytest.fixture
def replay():
    return Replay()


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *middle, nn.Linear(6, 2))


def by_loop(loss, model, *batch):
    grads = loop_grads(loss, model, *batch)[0]
    return clipped_sum_of(grads, 0.5), total_norms(grads)


@pytest.mark.parametrize("name", ["Tied", "Mixed", "Experts", "convolutions"])
def test_every_kind_of_term(name, replay):
    model, loss, batch = made(name)
    grads, sums = replay.of(per_sample_grad(loss, model)), replay.of(clipped(loss, model))
    for x in batch(5, 4), batch(4, 4):
        assert_close(grads(x), loop_grads(loss, model, x)[0], atol=2e-5, rtol=1e-4)
        assert_close(sums(x), by_loop(loss, model, x), atol=2e-5, rtol=1e-4)
    assert (replay.graphs, replay.runs) == (2, 4)


def test_with_inductor():
    model, x = mlp(nn.Dropout(0.5)), torch.ones(6, 4)
    function = clipped(lambda x: (model(x).sum(), model[:3](x)), model, has_aux=True, compile=True)
    first, second = (function(x)[2].flatten(1) for _ in range(2))
    assert len(first.unique(dim=0)) > 1 and not torch.equal(first, second)
    assert function.recorder.situations[0].programs


@pytest.mark.parametrize("chunk_size", [None, 4, "auto"])
@pytest.mark.parametrize("unit", [None, lambda x, y, weight: y % 3])
def test_the_options(replay, chunk_size, unit):
    model, batch = Tagger(), examples(14)
    batch[2][5] = math.nan
    loss = lambda x, y, weight: (loss_of(model)(x, y, weight), {"y": y + 1, "name": "y"})
    options = {"nonfinite": "zero", "has_aux": True, "return_losses": True, "unit": unit}
    make = lambda: clipped(
        loss, model, max_norm={"enc*": 0.1, "*": 0.5}, chunk_size=chunk_size, **options
    )
    got, want = replay.of(make())(*batch), make()(*batch)
    assert got[3].pop("name") == want[3].pop("name")
    assert_close(got, want, equal_nan=True)
    assert replay.graphs == 1


def test_norms_by_parameter_and_a_shared_tensor(replay):
    model, x = mlp(), torch.randn(5, 4)
    make = lambda: per_sample_grad_norm(lambda x, s: model(x * s).sum(), model, by_parameter=True)
    function = replay.of(make())
    for scale in torch.randn(2, 4):
        assert_close(function(x, shared(scale)), make()(x, shared(scale)))
    assert (replay.graphs, replay.runs) == (1, 2)


def test_micro_batches_and_fresh_noise(replay):
    model, batch, found = Tagger(), examples(9), []
    backward = private_backward(loss_of(model), model, 0.5, 1e-6, 1)
    for _ in range(2):
        model.zero_grad()
        replay.of(backward.accumulate)(*(x[:5] for x in batch))
        replay.of(backward)(*(x[5:] for x in batch))
        found.append(grads_of(model))
        assert_close(found[-1], clipped_by_loop(loss_of(model), model, batch, 0.5)[0])
    assert not torch.equal(found[0]["spare"], found[1]["spare"])
    assert (replay.graphs, replay.runs) == (1, 4)


def test_sizes_and_lengths_that_keep_changing(replay):
    model, chance = nn.Sequential(nn.Embedding(9, 4), mlp(nn.LayerNorm(6))), random.Random(0)

    def loss(ids):
        logits = torch.cat([model(ids), F.layer_norm(model[0](ids), (4,))], 2)
        return F.cross_entropy(logits.mT, F.pad(ids % 6, (0, 1), value=-100)[:, 1:])

    function = replay.of(clipped(loss, model))
    for step in range(100):
        size = sum(chance.random() < 0.01 for _ in range(1200))
        ids = torch.randint(9, (size, chance.randint(3, 40)))
        got = function(ids)
        if step % 10 == 0:
            assert_close(got, by_loop(loss, model, ids))
    assert replay.graphs <= 4 and replay.runs >= 100


SETTINGS = {"scale": 1.0}


def change_of_hooks(model, knobs):
    model[0].register_forward_hook(lambda module, inputs, output: 2 * output)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, knobs: model[0].weight.data.mul_(2),
        lambda model, knobs: setattr(model[0].weight, "data", torch.randn(4, 6).T),
        lambda model, knobs: setattr(model[0], "bias", nn.Parameter(torch.ones(6))),
        lambda model, knobs: model[0].requires_grad_(False),
        lambda model, knobs: model.train(),
        lambda model, knobs: model.__setitem__(1, nn.Sigmoid()),
        lambda model, knobs: setattr(knobs, "power", 2),
        lambda model, knobs: setattr(knobs, "reverse", -1.0),
        lambda model, knobs: setattr(knobs, "weight", torch.tensor(3.0)),
        lambda model, knobs: knobs.weight.fill_(3),
        lambda model, knobs: knobs.array.fill(3),
        lambda model, knobs: SETTINGS.update(scale=SETTINGS["scale"] + 1),
        lambda model, knobs: knobs.weights.__setitem__(0, 5.0),
        lambda model, knobs: knobs.classes.resize_(5),
        change_of_hooks,
    ],
)
def test_a_graph_is_never_stale(replay, change):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * knobs.reverse)

    def loss(x):
        scale = knobs.weight * torch.tensor(2.0) * SETTINGS["scale"] * float(knobs.array[0])
        scale = scale * torch.tensor(knobs.weights) / len(knobs.classes)
        return (Reverse.apply(model(x)) ** knobs.power * scale).sum()

    model, x = mlp(nn.Dropout(1.0)).eval(), torch.randn(3, 4)
    knobs = types.SimpleNamespace(power=1, reverse=1.0, weight=torch.tensor(1.0), array=np.ones(1))
    knobs.weights, knobs.classes = [1.0, 2.0], torch.ones(2)
    function = replay.of(clipped(loss, model))
    function(x)
    change(model, knobs)
    assert_close(function(x), by_loop(loss, model, x))
    assert replay.runs == 2


def test_nor_after_a_patch_of_a_layer_or_a_write_into_a_table(replay, monkeypatch):
    model, x, table = mlp(), torch.randn(3, 4), pytest.importorskip("pandas").Series({"a": 1.0})
    loss = lambda x: (model(x) * float(table["a"])).sin().sum()
    function = replay.of(clipped(loss, model))
    function(x)
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sin())
    assert_close(function(x), by_loop(loss, model, x))
    table["a"] = 4.0
    assert_close(function(x), by_loop(loss, model, x))
    assert replay.runs == 3


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", ["hook", "grad", "memory", "array", "subclass"])
def test_what_no_graph_can_follow_runs_eagerly(replay, kind):
    model, x, leaf = mlp(), torch.randn(3, 4), torch.ones(()).requires_grad_()
    leaf.grad, number, array = torch.ones(()), ctypes.c_double(1), np.ones(1 << 21)
    loss = {
        "hook": lambda x: model(x).sum(),
        "grad": lambda x: model(x).sum() * leaf.grad,
        "memory": lambda x: model(x).sum() * number.value,
        "array": lambda x: model(x).sum() * float(array[5]),
        "subclass": lambda x: model(x.as_subclass(Marked)).sum(),
    }[kind]
    function = replay.of(clipped(loss, model, fallback="allow"))
    with pytest.warns(UserWarning, match="eagerly"):
        function(x)
        leaf.grad, number.value, array[5] = torch.tensor(3.0), 3, 3
        model[0].weight.register_hook(lambda grad: 2 * grad) if kind == "hook" else None
        got = function(x)
    assert_close(got, clipped(loss, model, fallback="allow")(x))


def test_nor_under_autocast_a_hook_for_all_or_another_argument(replay):
    model, x = mlp(), torch.randn(3, 4)
    loss = lambda x, power=1: model(x).float().pow(power).sum()
    function, eager = replay.of(clipped(loss, model)), clipped(loss, model)
    for _ in range(2):
        assert_close(function(x), eager(x))
        assert_close(function(x, power=2), eager(x, power=2))
        with torch.autocast("cpu"):
            assert_close(function(x), eager(x))
    assert (replay.graphs, replay.runs) == (3, 6)
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: 2 * output):
        assert_close(function(x), eager(x))


def test_what_the_loss_only_writes_or_never_reads_may_change(replay):
    class Trainer:
        def __init__(self):
            self.model, self.scale, self.step, self.calls, self.history = mlp(), 1.0, 0, 0, []
            self.optimizer = torch.optim.Adam(self.model.parameters())

        def loss(self, x):
            self.calls += 1
            return self.model(x).sum() * self.scale

    trainer, x = Trainer(), torch.randn(3, 4)
    backward = replay.of(private_backward(trainer.loss, trainer.model, 9.0, 0, 1))
    for trainer.step in range(40):
        trainer.scale = float(1 + trainer.step // 30)
        backward(x)
        assert_close(trainer.model[2].bias.grad, torch.full((2,), 3.0 * trainer.scale))
        trainer.history.append(trainer.step)
        trainer.optimizer.step()
    assert (replay.graphs, replay.runs) == (2, 40) and trainer.calls < 30


def test_a_trainer_may_keep_its_losses_and_its_times(replay):
    class Trainer:
        def __init__(self):
            self.model, self.losses, self.times = mlp(), torch.zeros(0), {}

        def loss(self, x):
            return self.model(x).sum()

        def note(self, step, losses):
            self.losses, self.times[step] = losses, time.time()

    trainer, chance = Trainer(), random.Random(0)
    function = replay.of(per_sample_grad(trainer.loss, trainer.model, return_losses=True))
    for step in range(40):
        x = torch.randn(chance.randint(8, 16), 4)
        trainer.note(step, function(x)[1])
        assert_close(trainer.losses, trainer.model(x).sum(1))
    assert replay.graphs == 2 and replay.runs >= 40


def test_a_setting_that_changes_at_each_step(replay):
    model, x, scale = nn.Linear(1, 1), torch.ones(2, 1), [1.0]
    function = replay.of(per_sample_grad(lambda x: model(x).sum() * scale[0], model))
    with pytest.warns(UserWarning, match="keeps changing"):
        for scale[0] in range(20):
            assert function(x)["bias"].eq(scale[0]).all()
    assert replay.graphs <= 17


OUTSIDE = torch.tensor(2.0)


@pytest.mark.parametrize(
    "factor",
    [
        lambda x: 2 if x.sum() > 0 else 3,
        lambda x: OUTSIDE.item(),
        lambda x: OUTSIDE.tolist(),
        lambda x: torch.tensor([OUTSIDE]),
        lambda x: x[x > 0].sum(),
    ],
)
def test_a_loss_that_cannot_be_recorded_runs_eagerly(replay, factor):
    model, x = mlp(), torch.randn(6, 4)
    loss = lambda x: (model(x) * factor(x)).sum()
    function = replay.of(clipped(loss, model, fallback="allow"))
    line = f"test_compiled.py:{factor.__code__.co_firstlineno}"
    with pytest.warns(UserWarning, match=f"cannot be recorded.*{line}.*eagerly"):
        function(x)
    OUTSIDE.add_(1)
    assert_close(function(x), by_loop(loss, model, x))
    assert replay.runs == 0


def test_nor_can_a_loss_that_seeds(replay):
    model = mlp(nn.Dropout(0.5))
    loss = lambda x: torch.manual_seed(0) and model(x).sum()
    function = replay.of(per_sample_grad_norm(loss, model, fallback="allow", chunk_size=None))
    with pytest.warns(UserWarning, match="sets the random state"):
        assert len(function(torch.ones(4, 4)).unique()) == 1


def test_a_checkpoint_repeats_its_dropout(replay):
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(40, 1, bias=False))

    def loss(x):
        kept = []
        y = checkpoint(
            lambda x: kept.append(z := model[0](x)) or model[1](z), x, use_reentrant=False
        )
        return y.sum(), kept[0]

    function = replay.of(per_sample_grad(loss, model, has_aux=True))
    found = [function(torch.ones(3, 40)) for _ in range(2)]
    for grads, dropped in found:
        assert_close(grads["1.weight"], dropped)
    assert replay.runs == 2 and not torch.equal(found[0][1], found[1][1])


def test_a_graph_leaves_the_model_as_it_was(replay):
    class Doubling(nn.BatchNorm1d):
        def forward(self, x):
            self.kept = x
            return super().forward(x) * self.running_var.new_ones(()) * scale.mul_(2)

    scale, model, x = torch.ones(()), nn.Sequential(Doubling(3), mlp()), torch.randn(5, 3, 4)
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="batch norm"):
        got, want = (f(clipped(wavy(model), model))(x) for f in (replay.of, lambda f: f))
    assert_close((got, model.state_dict()), (want, before))
    assert replay.runs == 1 and scale == 1 and not hasattr(model[0], "kept")


def test_a_bad_example_raises_as_it_does_eagerly(replay):
    model = nn.Embedding(3, 2)
    function = replay.of(clipped(wavy(model), model, chunk_size=None))
    function(torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        function(torch.tensor([0, 7]))
    with pytest.raises(ValueError, match="compile is 'yes'"):
        clipped(model, model, compile="yes")


@pytest.mark.parametrize(("kind", "lengths"), [("gpt2", (10, 8, 7)), ("mixtral", (10,))])
def test_on_the_zoo(replay, kind, lengths):
    from tests.gradients.zoo import build

    model, loss, batch = build(kind)
    function = replay.of(clipped(loss, model, chunk_size=None))
    for length in lengths:
        cut = {name: x[:, :length] for name, x in batch.items()}
        assert_close(function(cut), by_loop(loss, model, cut), atol=2e-5, rtol=1e-4)
    assert (replay.graphs, replay.runs) == (min(2, len(lengths)), len(lengths))


def test_dropout_on_fake_tensors():
    with FakeTensorMode():
        assert vmap(F.dropout, randomness="different", fallback="error")(
            torch.ones(3, 5)
        ).shape == (3, 5)
