"""Functions that PyTorch's transforms refuse, and plain autograd differentiates."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import functional as plain
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from batching import hessian, jacfwd, jacrev, vmap
from tests.oracle import assert_same, loop


@torch.library.custom_op("stepping_down::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    lambda ctx, seed: 3 * seed * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, seed):
        slope = np.cos(ctx.saved_tensors[0].detach().numpy())
        return torch.from_numpy(seed.detach().numpy() * slope)


def forces(x):
    x.requires_grad_(True)
    return -torch.autograd.grad((x.sin() * x.roll(1)).sum(), x, create_graph=True)[0]


def held_scale(x):
    with torch.no_grad():
        scale = x.norm()
    return x.pow(3) / scale


IMAGE, SPARSE = torch.randn(1, 1, 4, 4), torch.eye(4).roll(1, 0).to_sparse_csr()
FUNCTIONS = {
    "custom operator": cube,
    "NumPy": lambda x: NumpySine.apply(x) * x,
    "sparse": lambda x: SPARSE @ x.square(),
    "requires_grad_": forces,
    "checkpoint": lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
    "no forward formula": lambda x: F.grid_sample(IMAGE, x.view(1, 1, 2, 2), align_corners=False),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "no_grad": held_scale,
}


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
@pytest.mark.parametrize("func", FUNCTIONS.values(), ids=FUNCTIONS)
def test_like_plain_autograd(jacobian, func):
    derivative = jacobian(func, fallback="allow")
    for with_grad in True, False:
        x = torch.rand(4)
        want = plain.jacobian(func, x)
        with torch.set_grad_enabled(with_grad):
            got = derivative(x)
        assert_same(got, want)
        assert not got.requires_grad and not x.requires_grad


@pytest.mark.parametrize("name", ["custom operator", "requires_grad_", "no_grad", "checkpoint"])
def test_second_derivatives(name):
    func, x = lambda x: FUNCTIONS[name](x).square().sum(), torch.rand(4)
    assert_same(hessian(func)(x), plain.hessian(func, x))


def test_a_second_derivative_through_numpy_is_refused():
    with pytest.raises(RuntimeError, match=r"NumpySine\.backward"):
        hessian(lambda x: NumpySine.apply(x).sum(), fallback="allow")(torch.rand(3))


def test_the_result_is_differentiable_and_corrected():
    w, x = torch.rand(3, requires_grad=True), torch.tensor([0.0, 0.0, 2.0])
    (got,) = torch.autograd.grad(jacrev(lambda x: cube(w * x))(x).sum(), w)
    assert_same(got, 9 * (w * x) ** 2)
    want = plain.hessian(lambda x: x[0] * x[1] * x[2] + x.pow(3).sum(), x)
    assert_same(hessian(lambda x: x.prod() + cube(x).sum())(x), want)


def test_inside_a_map():
    x = torch.rand(3, 4)
    want = loop(lambda row: plain.jacobian(forces, row))(x)
    assert_same(vmap(jacrev(forces), fallback="allow")(x), want)


def test_a_subclass_keeps_its_methods():
    class Doubled(torch.Tensor):
        def sin(self):
            return 2 * torch.sin(self)

    x = torch.rand(3)
    for jacobian in jacrev, jacfwd:
        got = jacobian(lambda x: x.sin())(x.as_subclass(Doubled))
        assert_same(got.as_subclass(torch.Tensor), 2 * x.cos().diag())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_in_forward_mode():
    q = torch.randn(1, 1, 2, 16)
    want = plain.jacobian(lambda q: (q @ q.mT / 4).softmax(-1) @ q, q)
    assert_same(jacfwd(lambda q: flex_attention(q, q, q))(q), want, 1e-4)


def test_compiled():
    func, x = lambda v: (v.sin() * v).sum() ** 2, torch.randn(4, 3)
    got = torch.compile(vmap(hessian(func)), backend="aot_eager", fullgraph=True)(x)
    assert_same(got, loop(lambda row: plain.hessian(func, row))(x), 1e-4)
    for func in torch.sin, held_scale:
        got = torch.compile(jacfwd(func), backend="aot_eager")(x[1])
        assert_same(got, plain.jacobian(func, x[1]))


def test_data_is_constant_at_every_order():
    func, x = lambda x: (x * x.data).square().sum(), torch.randn(3)
    want = torch.diag(2 * x * x)
    for second in hessian(func), jacrev(jacrev(func)), jacfwd(jacfwd(func)):
        torch.testing.assert_close(second(x), want)
