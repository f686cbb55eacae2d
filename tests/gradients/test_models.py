"""Every other way for a loss to reach a parameter, and to run more than once."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import batching
from batching import FallbackError, FallbackWarning, clipped_grad_sum, per_sample_grad
from tests.gradients.loop import assert_gradients_match, loop_grads, wavy

pytestmark = pytest.mark.usefixtures("double")


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, w):
        return x * w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w, 2 * (grad * x).sum(0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def written(model, x):
    out = torch.zeros(2, 3)
    out[0], out[1] = model(x)[0], model[2].bias
    return out


def penalty(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


def inner_step(model, x):
    weight = model[0].weight
    value = model(x).square().sum() + (x @ weight.T).sum().sin()
    return F.linear(x, weight - torch.autograd.grad(value, weight, create_graph=True)[0])


def partly_frozen(model, x):
    with torch.no_grad():
        target, view = model(x.cos()), model[0].weight.T
    return model(x @ model[0].weight.detach()) * target + (x @ view.detach()).sum()


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def until_small(model, x):
    while x.norm() > 0.8:
        x = 0.5 * model[0](x).tanh() * x
    return model(x)


VECTORISED = {
    "checkpoint": lambda m, x: checkpoint(m, x, use_reentrant=False),
    "older autograd.Function": lambda m, x: F.linear(x, Reverse.apply(m[0].weight)),
    "weight decay": lambda m, x: model_and_decay(m, x),
    "einsum": lambda m, x: torch.einsum("bi,oi->bo", x, m[0].weight) + m[0](x),
    "elements": lambda m, x: x * m[0].weight[1] + m[0].weight[2, 3] + m[0].weight.diag(),
    "indexed by the example": lambda m, x: m[0].weight[x.argmax(1)] * x,
    "concatenated": lambda m, x: F.linear(x, torch.cat([m[0].weight, m[2].weight])),
    "merged lora": lambda m, x: F.linear(x, m[0].weight + m[2].weight.T @ m[2].weight),
    "parameter as input": lambda m, x: m[2](m[0].weight) * x[0, 0],
    "mapped bias": lambda m, x: F.linear(x, m[0].weight, x[0]),
    "no input": lambda m, x: m(torch.ones(4)),
    "autograd.Function": lambda m, x: Scale.apply(m[0](x), m[0].bias),
    "unused layer": lambda m, x: [m[2](x), m[0](x)][1],
    "no_grad and detach": partly_frozen,
    "branch": lambda m, x: m[0](x) if m(x).sum() > m(x * 0).sum() else m[2](x),
    "branch with no gradient": lambda m, x: m(x) if x.sum() > 0 else x,
    "while": until_small,
    "written into a new tensor": written,
    "autograd.grad of the input": penalty,
    "autograd.grad of a weight": inner_step,
    "torch.func.grad": lambda m, x: torch.func.grad(lambda x: m(x).sum())(x),
    "torch.func.jacfwd": lambda m, x: torch.func.jacfwd(m)(x),
    "batching.vmap": lambda m, x: batching.vmap(m)(torch.cat([x, x.sin()])),
    "torch.vmap": lambda m, x: torch.vmap(m)(torch.cat([x, x.sin()])),
    "cond": lambda m, x: batching.cond(x.sum() > 0, m, m[2], (m[0](x),)),
    "autograd.grad in cond": lambda m, x: batching.cond(
        x.sum() > 0, lambda x: inner_step(m, x), m[0], (x,)
    ),
    "scan": lambda m, x: batching.scan(lambda h, t: (m[0](h) * t, m(h)), x, x[0]),
    "while_loop": lambda m, x: batching.while_loop(
        lambda h: h.norm() > 0.8, lambda h: 0.5 * m[0](h).tanh() * h, x
    ),
    "per_example": lambda m, x: m(batching.per_example(lambda v: torch.tensor(v.tolist()))(x)),
    "weights inside per_example": lambda m, x: batching.per_example(m)(x),
    "forward-mode AD": tangent,
    "functional_call": lambda m, x: torch.func.functional_call(m, {"0.bias": m[0].bias ** 2}, x),
}


def model_and_decay(model, x):
    return model(x) + sum(p.square().sum() for p in model.parameters())


@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("name", VECTORISED)
def test_vectorised(name, chunk_size):
    model = mlp()
    loss = wavy(lambda x: VECTORISED[name](model, x))
    assert_gradients_match(loss, model, torch.randn(7, 4), chunk_size=chunk_size)


def hooked(model, x):
    hidden = model[0](x)
    if hidden.requires_grad:
        hidden.register_hook(lambda grad: grad / grad.norm())
    return model[2](hidden)


def adapted(model, x):
    def inner(values):
        return torch.func.functional_call(model, values, x).square().sum()

    return torch.func.grad(inner)(dict(model.named_parameters()))


def frozen_for_a_while(model, x):
    try:
        model[0].weight.requires_grad = False
        hidden = model[0](x)
    finally:
        model[0].weight.requires_grad = True
    return model(hidden)


LOOPED = {
    "frozen for a while": frozen_for_a_while,
    "numpy": lambda m, x: m(torch.from_numpy(x.numpy() * 2)),
    "tensor hook": hooked,
    "torch.func.grad of the weights": adapted,
}


def assert_loops(loss, model, *args):
    with pytest.raises(FallbackError):
        per_sample_grad(loss, model, fallback="error")(*args)
    assert_gradients_match(loss, model, *args, fallback="allow", chunk_size=3)


@pytest.mark.parametrize("name", LOOPED)
def test_looped(name):
    model = mlp()
    assert_loops(wavy(lambda x: LOOPED[name](model, x)), model, torch.randn(5, 4))


def test_one_branch_loops_and_the_other_does_not():
    model = mlp()
    loss = wavy(lambda x: LOOPED["numpy"](model, x) if x.sum() > 0 else model(x))
    assert_gradients_match(loss, model, torch.randn(12, 4), fallback="allow")


def test_reentrant_checkpoint():
    model, x = mlp(), torch.randn(4, 4)
    loss = wavy(lambda x: checkpoint(model[1:], model[0](x), use_reentrant=True))
    model[2].bias.grad = kept = torch.ones(3)
    got = per_sample_grad(loss, model, fallback="error")(x)
    torch.testing.assert_close(got, loop_grads(wavy(model), model, x)[0])
    assert model[2].bias.grad is kept and kept.eq(1).all() and model[0].bias.grad is None


class Recomputed(torch.autograd.Function):
    """A checkpoint written by hand. The module's parameters are none of its inputs."""

    @staticmethod
    def forward(module, x):
        return module(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.module = inputs[0]
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.module(x).backward(grad)
        return None, x.grad


class RecomputedOldStyle(torch.autograd.Function):
    backward = Recomputed.backward

    @staticmethod
    def forward(ctx, module, x):
        Recomputed.setup_context(ctx, (module, x), None)
        return module(x)


@pytest.mark.parametrize("function", [Recomputed, RecomputedOldStyle])
def test_a_function_that_fills_grad_itself(function):
    model, x, calls = mlp(), torch.randn(4, 4, requires_grad=True), []
    hook = model[2].bias.register_post_accumulate_grad_hook(calls.append)
    loss = wavy(lambda x: function.apply(model[1:], model[0](x)))
    got = per_sample_grad(loss, model, fallback="allow")(x)
    torch.testing.assert_close(got, loop_grads(wavy(model), model, x)[0])
    assert not calls and all(leaf.grad is None for leaf in (x, *model.parameters()))
    model(x).sum().backward()
    assert len(calls) == 1
    hook.remove()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this release has no TorchScript")
def test_torchscript():
    model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(mlp()))
    assert_gradients_match(wavy(model), model, torch.randn(5, 4), fallback="allow")


def test_a_compiled_model():
    model = torch.compile(mlp(), backend="eager")
    assert_gradients_match(wavy(model), model, torch.randn(5, 4))


def test_a_compiled_loss():
    model = mlp()
    loss = torch.compile(lambda x: model(x).sin().sum(), backend="aot_eager")
    got = per_sample_grad(loss, model, fallback="allow")(x := torch.randn(5, 4))
    torch.testing.assert_close(got, loop_grads(lambda x: model(x).sin().sum(), model, x)[0])


def test_tensors_computed_from_a_parameter_before_the_call():
    model = mlp()
    doubled, turned = model[0].weight.exp(), model[2].weight.T
    loss = wavy(lambda x: model(x @ doubled) + x @ turned)
    with pytest.warns(FallbackWarning, match=r"the parameter \d.weight is used out of sight"):
        per_sample_grad(loss, model)(torch.randn(3, 4))
    assert_loops(loss, model, torch.randn(5, 4))
    assert_loops(wavy(model[2]), model, model[0](torch.randn(5, 4)).tanh())


def test_other_tensors_that_require_grad_are_left_alone():
    model, other, x = mlp(), nn.Linear(4, 4), torch.randn(5, 4, requires_grad=True)
    assert_gradients_match(wavy(lambda x: model(other(x))), model, x.exp())
    assert x.grad is None and other.weight.grad is None


@pytest.mark.parametrize("kind", ["module", "parameter"])
def test_backward_hooks(kind):
    model = mlp()
    if kind == "module":
        model[2].register_full_backward_hook(lambda _, into, out: (into[0] / into[0].norm(),))
    else:
        model[0].weight.register_hook(lambda grad: grad / grad.norm())
    assert_loops(wavy(model), model, torch.randn(5, 4))


def test_embedding_with_max_norm():
    model = nn.Embedding(6, 4, max_norm=1.0)
    assert_loops(wavy(model), model, torch.randint(6, (5, 3)))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        lambda layer: parametrizations.spectral_norm(layer).eval(),
        nn.utils.weight_norm,
        lambda layer: prune.random_unstructured(layer, "weight", 0.5),
    ],
)
def test_parametrisations(wrap):
    model = mlp()
    wrap(model[0])
    assert_gradients_match(wavy(model), model, torch.randn(5, 4))
    assert model[0].weight.tolist()


class Twice(nn.Bilinear):
    def forward(self, x):
        return super().forward(x, x.cos())


OTHER_LAYERS = {
    "prelu": (lambda: nn.PReLU(3), (3, 4)),
    "instance norm": (lambda: nn.InstanceNorm1d(3, affine=True), (3, 4)),
    "batch norm": (lambda: nn.BatchNorm1d(3).eval(), (3, 4)),
    "bilinear": (lambda: Twice(3, 3, 2), (3,)),
    "projected lstm": (lambda: nn.LSTM(3, 4, proj_size=2, batch_first=True), (5, 3)),
}


@pytest.mark.parametrize("name", OTHER_LAYERS)
def test_layers_without_a_tap(name):
    make, shape = OTHER_LAYERS[name]
    model = make()
    assert_gradients_match(wavy(model), model, torch.randn(5, *shape))


def test_a_recurrent_layer_under_autocast():
    model, x = nn.GRU(3, 4, batch_first=True).float(), torch.randn(4, 5, 3).float()
    with torch.autocast("cpu"):
        got = per_sample_grad(wavy(model), model, fallback="error")(x)
        want = loop_grads(wavy(model), model, x)[0]
    torch.testing.assert_close(got, want, rtol=0.05, atol=0.05)


def test_a_loss_that_is_part_of_a_parameter():
    model = mlp()
    assert_gradients_match(lambda x: model[0].bias[int(x.sum() > 0)], model, torch.randn(5, 4))


def test_complex_and_scalar_parameters():
    model = nn.ParameterList([torch.randn(4, 3, dtype=torch.complex128), torch.tensor(0.7)])
    loss = lambda x: ((x @ model[0]).abs() * model[1]).sum()
    assert_gradients_match(loss, model, torch.randn(5, 4, dtype=torch.complex128))


def test_batch_norm_in_training_warns_once_and_keeps_its_statistics():
    model, x = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3)), torch.randn(4, 2, 6)
    twin = copy.deepcopy(model)
    grads = per_sample_grad(wavy(model), model, fallback="error")
    with pytest.warns(UserWarning, match="Each example is normalised alone"):
        grads(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got = grads(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(got, loop_grads(wavy(twin), twin, x)[0])


def test_nothing_outlives_a_call():
    model, seen = mlp(), []

    def loss(x):
        hidden = model[0](x) * model[0].bias
        seen.append(weakref.ref(torch._C._functorch.get_unwrapped(hidden).untyped_storage()))
        return model[2](hidden).sum() if x.sum() > 0 else hidden.sum()

    gc.disable()
    try:
        clipped_grad_sum(loss, model, 1.0, chunk_size=None)(torch.randn(8, 4))
        assert seen and all(ref() is None for ref in seen)
    finally:
        gc.enable()


def test_a_loss_that_catches_the_errors_of_some_examples():
    model = nn.Linear(3, 3)

    def loss(x, n):
        try:
            return model(x)[0, n[0]].sin()
        except IndexError:
            return model(x).sum()

    assert_gradients_match(
        loss, model, torch.randn(4, 3), torch.tensor([0, 5, 1, 2]), fallback="allow"
    )
