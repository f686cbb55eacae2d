"""Gradients through a kernel, and inside it."""

import types

import pytest
import torch
import torch.nn.functional as F

import batching
from batching import vmap
from batching.compiler import runs
from tests.compiler.checks import SIZE, assert_compiles, examples
from tests.oracle import assert_same, loop


@pytest.fixture
def in_the_kernel(monkeypatch):
    monkeypatch.delattr(runs._Node, "_ordinary_gradients")


def shared(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def settle(x, w):
    while x.norm() > 0.3:
        x = (x * w).tanh() * 0.6
    return x


KINKS = [
    *(torch.abs, torch.relu, torch.sign, torch.floor, F.leaky_relu, F.hardtanh, F.elu, F.softplus),
    *(torch.norm, torch.max, torch.amin, torch.std, torch.prod, torch.sigmoid, F.logsigmoid),
    lambda x: x.clamp(0, 1),
    lambda x: x.clamp(x[0], x[1]),
    lambda x: x.max(0).values,
    lambda x: torch.maximum(x[0], x[1]),
    lambda x: x.norm(1) + x.norm(torch.inf),
    lambda x: x.relu().sqrt(),
    lambda x: x.abs() ** x[0].abs(),
    lambda x: torch.where(x >= 0, x.sqrt(), x),
    lambda x: torch.atan2(x[0], x[1]),
    lambda x: x.cumprod(0),
    lambda x: (x * 1000).sigmoid() + torch.logaddexp(x[0], x[1]),
]


@pytest.mark.parametrize("function", KINKS)
def test_kinks(function, in_the_kernel):
    points = torch.tensor([-1.0, 0.0, 1.0, 2.0], dtype=torch.float64)
    assert_compiles(function, torch.cartesian_prod(points, points).requires_grad_())


def test_no_nan_from_what_an_example_has_not_used(in_the_kernel):
    def f(x, w):
        root, rate = (x * w).sqrt(), 1.0
        for _ in range(int(x.abs() * 3)):
            rate = rate * (x * w).log().abs() if x * w > 0 else rate
        return root * rate if x * w > 0 else x * w

    x, w = examples(grad=True), torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    found = assert_compiles(f, x, w, in_dims=(0, None))
    assert found.isfinite().all()


def test_shared_tensors_at_mapped_indices(in_the_kernel):
    table, matrix = shared(3000, 2), shared(20, 20)

    def f(x):
        rows = table[(x.abs() * 500).long()].flatten()
        while rows.norm() > 0.5:
            rows = (matrix @ rows).tanh() * rows * 0.5
        return rows

    assert_compiles(f, examples(10), wrt=[table, matrix])


def test_what_autograd_does_not_see(in_the_kernel):
    def f(x):
        y = x * x
        with torch.no_grad():
            frozen = x.exp()
            y += frozen
        y.detach().mul_(2)
        return y * frozen * x.detach() * x[0].item(), frozen

    x = examples(2, grad=True)
    assert [y.requires_grad for y in assert_compiles(f, x)] == [True, False]


def test_an_input_without_a_part_in_the_result_gets_none():
    a, b = shared(), shared()
    vmap(lambda x: x * a if x > b else x, compile=True)(examples()).sum().backward()
    assert a.grad is not None and b.grad is None


def test_a_hundred_thousand_rounds(in_the_kernel):
    def f(x):
        for _ in range(100_000):
            x = x * (1 + 1e-5)
        return x

    x = examples(grad=True)
    (found,) = torch.autograd.grad(vmap(f, compile=True)(x).sum(), x)
    assert_same(found, torch.full_like(x, (1 + 1e-5) ** 100_000))


def energy(x):
    return (x.square().sum() - 1).square() if x[0] > 0 else x.cosh().log().sum()


def newton(x):
    root = x[0].abs().detach() + 1
    for _ in range(50):
        root.requires_grad_()
        residual = root**3 - x[1].detach().abs() - 1
        (slope,) = torch.autograd.grad(residual, root)
        root = (root - residual / slope).detach()
        if residual.abs() < 1e-9:
            break
    return root * x


def descent(x):
    y = x.detach().clone().requires_grad_()
    for _ in range(30):
        (slope,) = torch.autograd.grad(energy(y), y)
        with torch.no_grad():
            y -= 0.02 * slope
    return y.detach() * x


def leapfrog(x):
    force, speed = torch.func.grad(lambda y: (y.square().sum() + 1).log()), x.flip(0)
    for _ in range(40):
        speed = speed - 0.1 * force(x)
        x = x + 0.1 * speed
    return x


def curvature(x):
    y = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(y.sin().prod(), y, create_graph=True)
    return torch.autograd.grad(slope, y, x.detach())[0] * x


def through_a_loop(x):
    (slopes, scale), (value, aux) = torch.func.grad_and_value(
        lambda y, w: (settle(y["x"], w).sum(), w * 2), (0, 1), has_aux=True
    )({"x": x}, x.sin())
    return slopes["x"], scale, value, aux


def of_a_large_tensor(x):
    return torch.func.grad(lambda y: energy(y.roll(1) * y))(
        torch.outer(x, x).repeat(3, 3).flatten() / 6
    )


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "function", [newton, descent, leapfrog, curvature, through_a_loop, of_a_large_tensor]
)
def test_derivatives_inside(function, grad):
    found = assert_compiles(function, examples(2, grad=grad))
    assert grad or not any(x.requires_grad for x in (found if type(found) is tuple else [found]))


def test_vmap_of_grad():
    f = torch.func.grad(lambda w, x: settle(x, w).sum())
    assert_compiles(f, shared(2).detach(), examples(2), in_dims=(None, 0))
    x = torch.randn(1000, 2, dtype=torch.float64)
    assert batching.explain(vmap(f, (None, 0)), x[0], x).step == "compiled"


def test_a_use_from_before_an_update_is_not_left_out():
    def f(x):
        y = x.clone().requires_grad_()
        loss = y.sum()
        for _ in range(int(x[0].abs() * 3)):
            with torch.no_grad():
                y += 1
        return torch.autograd.grad(loss + y.square().sum(), y)[0]

    with pytest.raises(batching.FallbackError, match="between its use and the derivative"):
        vmap(f, compile=True)(examples(2))


def test_second_derivatives_run_the_ordinary_way_on_the_state_of_the_call():
    x, base, state = examples(2, grad=True), shared(2), types.SimpleNamespace()
    found = []
    for run in (
        vmap(lambda x: settle(x * state.gain, state.w) * base, compile=True),
        loop(lambda x: settle(x * state.gain, state.w) * base),
    ):
        state.gain, state.w = 1.5, base.sin()
        y = run(x)
        state.gain, state.w = 9.0, None
        first = torch.autograd.grad(y.square().sum(), (x, base), create_graph=True)
        found.append(
            [*first, *torch.autograd.grad(sum(g.square().sum() for g in first), (x, base))]
        )
        assert (state.gain, state.w) == (9.0, None)
    assert_same(*found)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacfwd,
        torch.func.jacrev,
        batching.hessian,
        lambda f: lambda w: torch.autograd.functional.jacobian(f, w, vectorize=True),
        lambda f: lambda w: torch.autograd.functional.hessian(f, w),
    ],
)
def test_under_other_transforms(transform):
    x, w = examples(2)[:5], shared(2).detach()
    ours, theirs = vmap(settle, (0, None), compile=True), loop(settle, (0, None))
    assert_same(
        transform(lambda w: ours(x, w).sum())(w), transform(lambda w: theirs(x, w).sum())(w)
    )


def test_a_derivative_that_the_kernel_lacks():
    assert_compiles(lambda x: x.abs().lgamma() if x > 0 else x, examples(grad=True))


def test_checkpoints():
    x, w = examples(2, grad=True), shared(2)
    mapped = vmap(settle, (0, None), compile=True)
    y = torch.utils.checkpoint.checkpoint(mapped, x, w, use_reentrant=False)
    want = loop(settle, (0, None))(x, w)
    assert_same(*(torch.autograd.grad(z.sum(), (x, w)) for z in (y, want)))
    assert len(y) == SIZE


class Settling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.unused = torch.nn.Linear(2, 2).double(), torch.nn.Parameter(shared(3))

    def forward(self, x):
        while x.norm() > 0.5:
            x = self.layer(x).tanh() * x
        return x


@pytest.mark.parametrize("chunk_size", ["auto", 300])
def test_the_gradient_functions_get_the_kernel(chunk_size):
    model, x = Settling(), torch.randn(1000, 2, dtype=torch.float64)

    def loss(x):
        power = 10 ** int(x[0, 0].abs() * 8)  # a few examples leave
        return model(x).square().sum() + power % 2

    options = {"chunk_size": chunk_size, "fallback": "allow"}
    parameters = dict(model.named_parameters())
    rows = [
        torch.autograd.grad(
            loss(y[None]) + 0 * model.unused.sum(),
            list(parameters.values()),
            materialize_grads=True,
        )
        for y in x
    ]
    want = {name: torch.stack(column) for name, column in zip(parameters, zip(*rows))}
    each = batching.per_sample_grad(loss, model, **options)
    assert_same(each(x), want)
    assert batching.explain(each, x).step == "compiled"
    norms = torch.cat([y.flatten(1) for y in want.values()], 1).norm(dim=1)
    assert_same(batching.per_sample_grad_norm(loss, model, **options)(x), norms)
    scales = (0.01 / norms).clamp(max=1)
    clipped = {name: torch.einsum("n,n...->...", scales, y) for name, y in want.items()}
    assert_same(batching.clipped_grad_sum(loss, model, 0.01, **options)(x), clipped, 1e-5)


def test_derivatives_by_tensors_from_outside():
    w = shared(20)
    assert_compiles(lambda x: torch.autograd.grad(energy(x.sum() * w), w)[0], examples(2))
    assert_compiles(lambda x: x * torch.autograd.grad(energy(x), x)[0], examples(2, grad=True))
