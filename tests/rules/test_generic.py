"""The generic rules, and native kernels of views and elementwise operators that we override."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from batching import FallbackError, vmap
from tests.oracle import OperatorCount, assert_like_loop, assert_same, loop


def assert_nested_like_loop(func, *args, outer=0, inner=0):
    mapped = vmap(vmap(func, inner, fallback="error"), outer, fallback="error")
    assert_same(mapped(*args), loop(loop(func, inner), outer)(*args))


def into(func, *outs):
    func(out=outs if len(outs) > 1 else outs[0])
    return outs


def scaled_lists(x):
    tensors = [x.clone(), x[0].clone()]
    torch._foreach_mul_(tensors, [2, 3])
    torch._foreach_addcmul_(tensors, [x, x[1]], [x, x[2]], value=0.5)
    return torch._foreach_norm(torch._foreach_add(tensors, tensors, alpha=2))


DIFFERENTIABLE = {
    "composite": torch.diagflat,
    "block_diag": lambda x: torch.block_diag(x, x[0]),
    "pointwise": lambda x: torch.special.log_ndtr(x),
    "in place": lambda x: x.clone().tril_().cumsum_(0).cumprod_(1),
    "in place, old values needed": lambda x: x.exp().add(1).lerp_(x.abs(), x.sigmoid()).pow_(x),
    "polygamma_": lambda x: (x.abs() + 1).polygamma_(1),
    "copy of a view": lambda x: (
        torch.t_copy(x),
        torch.split_copy(x, 2),
        torch.select_copy(x, 0, -1),
    ),
    "foreach": scaled_lists,
    "table": lambda x: torch.renorm(x, 2, 0, 1.0) + torch.fill(x, 2.0),
    "table, backward": torch.func.grad(lambda x: x.unfold(1, 3, 1).sin().sum()),
    "roll and flip of 0-d": lambda x: (x[0, 0].roll(1), x[0, 1].flip(0)),
    "scatter of another dtype": lambda x: x.select_scatter(x[0].double(), 0, 1),
    "view_as_complex": lambda x: torch.view_as_complex(x[:, :2].contiguous()).abs(),
    "addbmm_": lambda x: x[:, :1].mT.expand(4, 4).clone().addbmm_(x[None], x.mT[None]),
}


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients(name, dim):
    xs = torch.randn(3, 4, 5).movedim(0, dim).contiguous().requires_grad_()
    assert_like_loop(DIFFERENTIABLE[name], xs, in_dims=dim, tol=1e-4)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_no_more_operators_for_more_examples(name):
    mapped, counts = vmap(DIFFERENTIABLE[name]), []
    for xs in (torch.randn(4, 4, 5), torch.randn(16, 4, 5)):
        with OperatorCount() as counter:
            mapped(xs)
        counts.append(counter.count)
    assert 0 < counts[1] <= counts[0]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_nested(name):
    assert_nested_like_loop(DIFFERENTIABLE[name], torch.randn(2, 4, 3, 5), inner=1)


@pytest.mark.parametrize(
    "func",
    [
        lambda x: into(lambda out: torch.sum(x, 0, out=out), x.new_empty(0, dtype=torch.float64)),
        lambda x: into(lambda out: torch.sort(x, out=out), torch.empty(0), torch.empty(0).long()),
        lambda x: into(lambda out: torch.add(x, 1, out=out), torch.empty(4, 5)),
        lambda x: into(lambda out: torch.cat([x, x], out=out), x.new_empty(0)),
        lambda x: into(lambda out: torch.arange(4, out=out), x.new_empty(0)),
    ],
)
def test_out(func):
    assert_like_loop(func, torch.randn(4, 3, 5), in_dims=1)
    assert_nested_like_loop(func, torch.randn(2, 3, 4, 5))


@pytest.mark.parametrize(
    "func",
    [
        lambda x: x.clone().hypot_(x.expand(2, 4)),
        lambda x: x.clone().add_(x[None]),
        lambda x: x.long().fmod_(x),
        lambda x: torch.sin(x, out=x.long()),
        lambda x: x.clone(memory_format=torch.channels_last),
        lambda x: x.view(1, 2, 2).to(torch.float64, memory_format=torch.channels_last),
    ],
)
def test_raises_like_a_plain_call(func):
    for transform in (loop, vmap):
        with pytest.raises(RuntimeError, match=r"shape|cast|rank"):
            transform(func)(torch.randn(3, 4))


def test_composite_that_cannot_be_batched_does_not_loop_the_function():
    library = torch.library.Library("generic_test", "FRAGMENT")
    definitions = {
        "accumulate": lambda x, y: torch.zeros_like(y).add_(x),
        "peek": lambda x, y: y * x.tolist()[0],
    }
    for name, definition in definitions.items():
        library.define(f"{name}(Tensor x, Tensor y) -> Tensor")
        library.impl(name, definition, "CompositeImplicitAutograd")
    xs, y, runs = torch.randn(3, 4), torch.randn(4), []
    assert_like_loop(torch.ops.generic_test.accumulate, xs, y, in_dims=(0, None))

    def peek(x):
        runs.append(1)
        return torch.ops.generic_test.peek(x, y)

    assert_same(vmap(peek, fallback="allow")(xs), y * xs[:, :1])
    assert len(runs) == 1
    with pytest.raises(FallbackError, match="generic_test::peek"):
        vmap(peek, fallback="error")(xs)


PROMOTING = {
    "where": lambda a, b: torch.where(b > 0.5, a, b),
    "compare": lambda a, b: (a == b, b != a, a < b, a <= b, b > a, b >= a),
    "compare in place": lambda a, b: (a + b).mul(0).add(b).eq_(a),
    "clamp": lambda a, b: (b.clamp(min=a), a.clamp(b, b)),
    "addcmul": lambda a, b: (torch.addcmul(a, b, b), torch.addcmul(b, a, b)),
    "polynomial": lambda a, b: torch.special.hermite_polynomial_h(a, b * 3),
    "bucketize": lambda a, b: torch.bucketize(a, b.reshape(-1).sort().values),
    "stack": lambda a, b: torch.stack([a, b.sum()]),
    "linspace": lambda a, b: torch.linspace(a, b.sum(), 3),
}


@pytest.mark.parametrize("name", PROMOTING)
def test_a_0d_example_promotes_as_one(name):
    values = torch.tensor([0.1, 0.7, 1.3], dtype=torch.float64)
    dtypes = [(torch.float64, torch.float32), (torch.float32, torch.float64)]
    dtypes += [(torch.int64, torch.int16), (torch.float64, torch.int16)]
    layouts = [(0, 0), (0, None), (None, 0)]
    for (first, second), shape, dims in itertools.product(dtypes, [(), (3,)], layouts):
        b = (values.repeat(3, 1) if shape else values).to(second)
        args = [x if dim == 0 else x[1] for x, dim in zip((values.to(first), b), dims)]
        assert_like_loop(PROMOTING[name], *args, in_dims=dims)


def test_lerp_and_bitwise_writes_with_a_0d_tensor_of_another_dtype():
    assert_like_loop(torch.lerp, torch.randn(3, 4), torch.randn(3, 4), torch.rand(3).double())
    shorts = torch.tensor([3, 5, 6], dtype=torch.int16)
    assert_like_loop(lambda x: x.clone().bitwise_xor_(torch.tensor(7)), shorts)


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside):
    def products(x):
        with torch.autocast("cpu", enabled=inside or torch.is_autocast_enabled("cpu")):
            v, low = x[0], x.bfloat16()
            kept = x.mv(v), v.dot(v), torch.addmv(v, x, v), x.clone().addmm_(x, x)
            return *kept, x @ v, v @ v, torch.addmm(v, x, x), low.trace(), F.mse_loss(low, x)

    with torch.autocast("cpu", enabled=not inside):
        assert_like_loop(products, torch.randn(3, 4, 4), tol=0.02)


@pytest.mark.parametrize("dim", [0, 2, 4])
@pytest.mark.parametrize(
    "convert",
    [torch.clone, torch.Tensor.double, torch.ones_like],
)
def test_channels_last(convert, dim):
    def func(x):
        y = convert(x, memory_format=torch.channels_last)
        return y, y.permute(0, 2, 3, 1).view(-1)

    assert_like_loop(func, torch.randn(2, 3, 4, 5, 6), in_dims=dim)


RESHAPING = {
    "shrink": lambda x: x.clone().resize_(2, 3),
    "grow": lambda x: x.clone().resize_(7, 5)[:4],
    "resize_as_": lambda x: x.clone().resize_as_(x[0]),
    "shared resize_as_": lambda x: torch.ones(30).resize_as_(x) + x,
    "squeeze_": lambda x: x[None, :, :1].clone().squeeze_(),
    "detach_": lambda x: x.clone().detach_(),
    "input": lambda x: x.unsqueeze_(0).transpose_(1, 2),
}


@pytest.mark.parametrize(("size", "dim"), [(3, 0), (3, 1), (1, 2)])
@pytest.mark.parametrize("name", RESHAPING)
def test_shape_changed_in_place(name, size, dim):
    xs = torch.randn(size, 4, 5).movedim(0, dim).contiguous()
    before = xs.clone()
    assert_like_loop(RESHAPING[name], xs, in_dims=dim)
    assert_same(xs, before)
    assert_nested_like_loop(RESHAPING[name], torch.stack([xs, -xs]), inner=dim)


def test_growing_leaves_other_views_whole():
    def func(x):
        y = x.clone()
        row = y[1]
        return y.resize_(40)[:20], row

    assert_like_loop(func, torch.randn(3, 4, 5))


def test_as_strided():
    xs, sources = torch.randn(3, 12, requires_grad=True), torch.randn(3, 2, 2, requires_grad=True)
    assert_like_loop(lambda x: x.clone().as_strided_((2, 3), (1, 4), 2), xs)
    scatter = lambda x, source: x.clone().as_strided_scatter(source, (2, 2), (1, 4), 3)
    assert_like_loop(scatter, xs.detach(), sources.detach())
    assert_like_loop(lambda x, y: x.clone().as_strided_scatter(y, (2, 2), (1, 4)), xs, sources)
    assert_like_loop(scatter, xs[0].detach(), sources.detach(), in_dims=(None, 0))
    assert_nested_like_loop(
        scatter, xs.detach(), sources.detach(), outer=(None, 0), inner=(0, None)
    )
    beyond = lambda x: x.clone()[4:].as_strided((3,), (2,), 1)
    assert_like_loop(beyond, xs, fallback="allow")


@pytest.mark.parametrize("dim", [0, 1, 4])
def test_contiguous_in_channels_last(dim):
    def func(x):
        last = {"memory_format": torch.channels_last}
        y = x.contiguous(**last)
        answers = x.is_contiguous(**last), y.is_contiguous(**last), y.contiguous(**last) is y
        return y, torch.tensor(answers)

    assert_like_loop(func, torch.randn(2, 3, 4, 5, 6), in_dims=dim)


def test_view_across_the_mapped_dim():
    xs = torch.randn(4, 3, 5, requires_grad=True)
    assert_like_loop(lambda x: x.sin().view(-1), xs, in_dims=1)
    assert_like_loop(torch.func.grad(lambda x: (x * x).view(2, 10)[1].sum()), xs, in_dims=1)
    assert_nested_like_loop(lambda x: x.sin().view(-1), torch.randn(4, 2, 3, 5), outer=1, inner=1)

    def written(x):
        y = x.sin()
        y.view(-1)[7] = 0
        return y

    assert_like_loop(written, xs.detach(), in_dims=1, fallback="allow")
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        vmap(lambda x: x.sin().mT.view(-1), in_dims=1, fallback="error")(xs)


def test_forward_ad_inside_the_map():
    def tangent_of_sin(x, tangent):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, tangent)
            return tuple(forward_ad.unpack_dual(dual.sin())), forward_ad.unpack_dual(x).tangent

    xs, tangents = torch.randn(3, 3), torch.randn(3, 3)
    assert_like_loop(tangent_of_sin, xs, tangents, in_dims=(1, 0))
    assert_like_loop(tangent_of_sin, xs[0], tangents, in_dims=(None, 0))
    assert_like_loop(tangent_of_sin, xs, tangents[0], in_dims=(0, None))


def test_second_derivatives_of_glu():
    assert_like_loop(torch.func.hessian(lambda x: F.glu(x).sin().sum()), torch.randn(3, 2, 4))


@pytest.mark.parametrize(
    "func",
    [
        torch.tril,
        lambda x: x.clone().triu_(),
        lambda x: x.clone().fill_(x),
        lambda x: x[0].roll(1, 0),
    ],
)
def test_examples_are_not_taken_for_a_missing_dim(func):
    for transform in (loop, vmap):
        with pytest.raises((RuntimeError, IndexError), match=r"dim|0-d"):
            transform(func)(torch.randn(3, 4))


@pytest.mark.parametrize(
    "loss", [F.binary_cross_entropy_with_logits, F.soft_margin_loss, F.huber_loss, F.mse_loss]
)
def test_losses_of_mixed_dtypes(loss):
    for shape, dtypes in itertools.product([(3,), (3, 2)], [(0, 1), (1, 0)]):
        x, y = (torch.rand(shape, dtype=(torch.float32, torch.float64)[n]) for n in dtypes)
        assert_like_loop(loss, x, y, tol=1e-5)
        assert_like_loop(loss, x, y[0], in_dims=(0, None), tol=1e-5)


def test_in_place_arithmetic_with_numbers():
    func = lambda x: x.clone().add_(2, alpha=3).mul_(0.1).sub_(1).div_(3).squeeze_(-1)
    for dtype in (torch.float32, torch.bfloat16):
        assert_like_loop(func, torch.randn(3, dtype=dtype))
        assert_like_loop(func, torch.randn(3, 4, dtype=dtype))


def test_factors_of_matrix_products():
    ints = torch.randint(5, (3, 4, 4))
    assert_like_loop(lambda x: torch.addmm(x, x, x, beta=2.7, alpha=1.5), ints)
    xs = torch.randn(3, 4, 4, requires_grad=True)
    assert_like_loop(lambda x: torch.addmv(x[0] + torch.nan, x, x[1], beta=0), xs)


def test_clamp_between_a_mapped_and_a_shared_bound():
    x, lows = torch.randn(4, requires_grad=True), torch.randn(3, 4, requires_grad=True)
    assert_like_loop(torch.clamp, x, lows, torch.ones(4), in_dims=(None, 0, None))


def test_block_diag():
    func = lambda x: torch.block_diag(x, torch.ones(2, 1), x[0], x[0, 0].double())
    assert_like_loop(func, torch.randn(2, 3, 4, requires_grad=True), in_dims=1)


@pytest.mark.parametrize("outer", [(0, 0), (None, -1), (-1, None)])
@pytest.mark.parametrize("inner", [(0, -1), (None, -1), (-1, None)])
@pytest.mark.parametrize(
    ("func", "shapes"),
    [
        (F.mse_loss, [(4, 5), (4, 5)]),
        (lambda x, grid: F.grid_sample(x, grid, align_corners=True), [(2, 3, 4, 4), (2, 5, 3, 2)]),
    ],
)
def test_each_level_maps_its_own_arguments(func, shapes, inner, outer):
    args = []
    for shape, *dims in zip(shapes, inner, outer):
        for dim, size in zip(dims, (3, 2)):
            shape = shape if dim is None else (size, *shape) if dim == 0 else (*shape, size)
        args.append(torch.rand(shape))
    assert_nested_like_loop(func, *args, outer=outer, inner=inner)


def test_kernels_that_pytorch_writes_in_python_run_under_a_dispatch_mode():
    xs = torch.randn(3, 4)
    func = lambda x: (torch.addr(x, x, x), F.nll_loss(x[None], torch.tensor([1])))
    with OperatorCount():
        assert_like_loop(func, xs)
        assert_same(torch.vmap(func)(xs), loop(func)(xs))


def test_complex_view_across_the_mapped_dim():
    xs = torch.randn(4, 2, 3)
    assert_like_loop(lambda x: torch.view_as_complex(x.sin()), xs, in_dims=2)

    def written(x):
        y = x.sin()
        torch.view_as_complex(y).mul_(1j)
        return y

    assert_like_loop(written, xs, in_dims=2, fallback="allow")
