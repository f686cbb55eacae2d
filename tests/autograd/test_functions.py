import inspect

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function, forward_ad
from torch.autograd.function import once_differentiable
from torch.distributions import Beta, Dirichlet

import batching
from batching import FallbackError, cond, per_example, per_sample_grad, vmap
from tests.oracle import assert_like_loop, assert_same, loop
from tests.processes import run_python


class Scale(Function):
    @staticmethod
    def forward(ctx, x, weight, power):
        ctx.save_for_backward(x, weight)
        ctx.power, ctx.parts = power, {"sign": [x.sign()]}
        return x.abs() ** power * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        slope = ctx.power * x.abs() ** (ctx.power - 1) * ctx.parts["sign"][0]
        by_weight = grad * x.abs() ** ctx.power if ctx.needs_input_grad[1] else None
        return grad * weight * slope, by_weight, None


scale = Scale.apply


class ClipGradient(Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


class Sort(Function):
    @staticmethod
    def forward(ctx, x):
        values, order = x.sort()
        rank = order.float()
        ctx.mark_non_differentiable(rank)
        ctx.save_for_backward(order)
        return values, order, rank, x * 2

    @staticmethod
    @once_differentiable
    def backward(ctx, grad, _, by_rank, by_double):
        result = torch.zeros(grad.shape)
        result[ctx.saved_tensors[0]] = grad
        return result + by_rank + 2 * by_double


class ExpInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Branching(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.is_positive = bool(x.sum() > 0)
        return x * 2 if ctx.is_positive else x * 3

    @staticmethod
    def backward(ctx, grad):
        grad = grad * (2 if ctx.is_positive else 3)
        return grad / 2 if grad.max() > 1 else grad


class Cube(Function):
    @staticmethod
    def forward(x, factor=3):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * ctx.saved_tensors[0] ** 2 * grad, None

    @staticmethod
    def jvp(ctx, tangent, _):
        return ctx.factor * ctx.saved_tensors[0] ** 2 * tangent


def changed_in_place(x, w):
    y = x * w
    ExpInPlace.apply(y)
    return y.sin()


# Older releases take no keywords in `apply`.
FACTOR = {"factor": 2} if torch.__version__ >= "2.13" else {}
PROGRAMS = {
    "saved and stashed": lambda x, w: scale(x, w, 3),
    "broadcast gradient": lambda x, w: scale(x.expand(2, 4), w, 2),
    "nonlinear backward": lambda x, w: ClipGradient.apply(x) * ClipGradient.apply(w),
    "several outputs": lambda x, w: sum(Sort.apply(x * w)[:3]),
    "in place": changed_in_place,
    "result changed": lambda x, w: scale(x, w, 2).mul_(3),
    "branches inside": lambda x, w: Branching.apply(x * w),
    "in a branch": lambda x, w: scale(x, w, 2) if x[0] > 0 else changed_in_place(x[:], w),
    "in cond": lambda x, w: cond(x[0] > 0, lambda: scale(x, w, 2), lambda: Cube.apply(x)),
    "setup_context": lambda x, w: Cube.apply(x * w) + Cube.apply(w, **FACTOR),
    "inner map": lambda x, w: vmap(scale, (0, None, None))(x.outer(x), w, 3),
    "inner gradient": lambda x, w: torch.autograd.grad(scale(x, w, 3).sum(), w, create_graph=True)[
        0
    ],
}


def inputs():
    return torch.randn(6, 4, requires_grad=True), nn.Parameter(torch.randn(4))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(("dim", "chunk_size"), [(0, None), (1, 4)])
def test_like_the_loop(name, dim, chunk_size):
    xs, w = inputs()
    xs = xs.detach().movedim(0, dim).contiguous().requires_grad_()
    assert_like_loop(PROGRAMS[name], xs, w, in_dims=(dim, None), chunk_size=chunk_size, tol=1e-4)


@pytest.mark.parametrize("name", [x for x in PROGRAMS if x != "inner gradient"])
def test_per_sample_gradients(name):
    xs, w = inputs()
    model = nn.ParameterDict({"w": w})
    loss = lambda x: PROGRAMS[name](x[0], model["w"]).sin().sum()
    want = loop(lambda x: torch.autograd.grad(loss(x[None]), w, materialize_grads=True)[0])
    xs = xs.detach()
    xs[:, 0] = xs[:, 0].abs() if name == "in cond" else xs[:, 0]
    assert_same(per_sample_grad(loss, model, fallback="error")(xs)["w"], want(xs), 1e-4)


def test_flags_of_the_results():
    flags = lambda x: [y.requires_grad for y in Sort.apply(x)]
    assert_like_loop(lambda x: torch.tensor(flags(x)) * x, inputs()[0])
    with torch.no_grad():
        assert not vmap(ClipGradient.apply)(inputs()[0]).requires_grad


def test_second_derivatives_from_outside():
    xs, w = inputs()
    found = []
    for mapper in vmap, loop:
        total = mapper(scale, (0, None, None))(xs, w, 3).sin().sum()
        (grad,) = torch.autograd.grad(total, xs, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), (xs, w)))
    assert_same(*found, 1e-3)


def test_once_differentiable_raises_only_when_differentiated_twice():
    xs = inputs()[0]
    total = vmap(lambda x: Sort.apply(x)[0], fallback="error")(xs).square().sum()
    (grad,) = torch.autograd.grad(total, xs, create_graph=True)
    assert_same(grad, 2 * xs)
    with pytest.raises(RuntimeError, match=r"Sort\.backward is marked once_differentiable"):
        grad.sum().backward()


def test_other_transforms_inside_and_around():
    xs, w = (x.detach() for x in inputs())
    f = lambda w, x: scale(x, w, 3).sum()
    each = xs.abs() ** 3
    assert_same(vmap(torch.func.grad(f), (None, 0), fallback="error")(w, xs), each)
    assert_same(torch.func.grad(lambda w: vmap(f, (None, 0))(w, xs).sum())(w), each.sum(0))
    assert_same(torch.func.jvp(vmap(Cube.apply), (xs,), (xs,))[1], 3 * xs**3)
    with forward_ad.dual_level():
        dual = vmap(Cube.apply, fallback="error")(forward_ad.make_dual(xs, xs))
        assert_same(forward_ad.unpack_dual(dual).tangent, 3 * xs**3)


@pytest.mark.parametrize("cast_inputs", [None, torch.float32])
def test_custom_fwd(cast_inputs):
    class Product(Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a @ b

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return grad @ b.T, a.T @ grad

    f = torch.autocast("cpu")(lambda a, b: Product.apply(a.bfloat16(), b))
    a, b = torch.randn(3, 2, 4, requires_grad=True), torch.randn(4, 2, requires_grad=True)
    assert_like_loop(f, a, b, in_dims=(0, None), tol=0.03)


@pytest.mark.parametrize("make", [Dirichlet, lambda c: Beta(c[0], c[1])])
def test_reparameterised_samples(make):
    c = torch.tensor([[2.0, 6.0], [3.0, 1.0]]).repeat(2000, 1).requires_grad_()
    first = lambda c: make(c).rsample().flatten()[0]
    samples = vmap(first, randomness="different", fallback="error")(c)
    means = c[:, 0] / c.sum(1)
    average = lambda x: x.unflatten(0, (2000, 2)).mean(0)
    assert_same(average(samples), average(means), 0.02)
    assert_same(*(average(torch.autograd.grad(x.sum(), c)[0]) for x in (samples, means)), 0.01)


class NumpyForward(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class NumpyBackward(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.from_numpy(np.cos(ctx.saved_tensors[0].detach().numpy()))


@pytest.mark.parametrize("function", [NumpyForward, NumpyBackward])
def test_a_body_that_is_not_tensor_code_loops(function):
    xs = inputs()[0]
    assert_like_loop(function.apply, xs, fallback="allow")
    assert_like_loop(per_example(function.apply), xs)
    with pytest.raises(FallbackError, match="NumPy"):
        vmap(function.apply, fallback="error")(xs).sum().backward()


def test_a_function_that_fills_the_grad_of_a_parameter_loops():
    layer = nn.Linear(4, 4)

    class Recompute(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            x = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                layer(x).backward(grad)
            return x.grad

    xs = inputs()[0]
    with pytest.warns(batching.FallbackWarning, match="none of its arguments"):
        vmap(Recompute.apply)(xs).sum().backward()
    assert_same(layer.weight.grad, xs.detach().sum(0).expand(4, 4))


def test_a_saved_tensor_that_is_changed_later():
    def f(x, w):
        x = x * 1
        y = scale(x, w, 2)
        x.add_(1)
        return y

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        vmap(f, (0, None))(*inputs()).sum().backward()


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        (lambda grad: (grad, grad), "returned 2 values, but must return 1"),
        (lambda grad: grad[:3], r"shape \[3\] for argument 0, which has shape \[4\]"),
    ],
)
def test_a_bad_backward(grads, message):
    class Bad(ClipGradient):
        backward = staticmethod(lambda ctx, grad: grads(grad))

    with pytest.raises(RuntimeError, match=message):
        vmap(Bad.apply)(inputs()[0]).sum().backward()


def test_keywords_without_setup_context_do_what_they_do_in_the_loop():
    def f(x):
        try:
            return Scale.apply(x, x.cos(), power=2)
        except TypeError:
            return x

    assert_like_loop(f, inputs()[0], fallback="allow")


def test_an_apply_that_was_bound_before_the_import():
    program = """
import torch
class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, by=2: by * x)
twice = Twice.apply
import batching
assert batching.vmap(twice, fallback="error")(torch.arange(3.0)).tolist() == [0, 2, 4]
"""
    run_python("-c", program)


def test_nothing_changes_outside_our_maps():
    xs, w = inputs()
    assert type(scale(xs, w, 2).grad_fn).__name__ == "ScaleBackward"
    if inspect.ismethod(Scale.apply):  # in C++ it has no signature
        assert list(inspect.signature(Scale.apply).parameters) == ["args", "kwargs"]
    assert "retain_graph" in inspect.signature(torch.autograd.backward).parameters
    assert ClipGradient.setup_context is torch.autograd.Function.__base__.setup_context
    with pytest.raises(RuntimeError, match="setup_context"):
        torch.vmap(ClipGradient.apply)(xs)
    compiled = torch.compile(lambda x: ClipGradient.apply(x * 2), backend="eager", fullgraph=True)
    assert_same(compiled(xs), xs * 2)
