import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import functional

from batching import hessian, jacfwd, jacrev, vmap
from tests.oracle import assert_like_loop, assert_same

both = pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
chunks = pytest.mark.parametrize("chunk_size", [None, 1, 4, "auto"])


def pair(a, b):
    return (a.sin() @ b).tanh(), (a.sum() * b.prod()).double()


@both
@chunks
def test_several_inputs_and_outputs(jacobian, chunk_size):
    a, b = torch.randn(2, 3), torch.randn(3)
    want = functional.jacobian(pair, (a, b))
    got = jacobian(pair, (0, 1), chunk_size=chunk_size, fallback="error")(a, b)
    torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-4, atol=1e-5)
    assert_same(jacobian(pair, -1, chunk_size=chunk_size)(a, b)[0], want[0][1])


@both
@chunks
def test_pytrees_and_aux(jacobian, chunk_size):
    def f(scale, params, *, shift):
        y = pair(params["a"], params["b"][0])[0] * scale + shift
        return {"y": y}, {"norm": y.norm(), "note": "kept"}

    a, b = torch.randn(2, 3), torch.randn(3)
    got, aux = jacobian(f, 1, has_aux=True, chunk_size=chunk_size)(2, {"a": a, "b": [b]}, shift=1)
    by_a, by_b = functional.jacobian(lambda a, b: pair(a, b)[0] * 2, (a, b))
    assert_same(got, {"y": {"a": by_a, "b": [by_b]}})
    assert_same(aux, f(2, {"a": a, "b": [b]}, shift=1)[1])


@chunks
def test_hessian(chunk_size):
    f, a, b = lambda a, b: pair(a, b)[0].prod(), torch.randn(2, 3), torch.randn(3)
    got = hessian(f, (0, 1), chunk_size=chunk_size, fallback="error")(a, b)
    assert_same(got, functional.hessian(f, (a, b)), 1e-4)


@pytest.mark.parametrize("transform", [jacrev, jacfwd, hessian])
def test_inside_a_map_with_branches(transform):
    f = lambda x: x.sin().prod() if x[0] > 0 else x.exp().sum()
    assert_like_loop(transform(f, chunk_size=2), torch.randn(6, 3, requires_grad=True))
    assert_same(
        vmap(transform(f))(torch.ones(1, 3))[0],
        getattr(torch.func, transform.__name__)(f)(torch.ones(3)),
    )


def layers():
    lstm, gru = nn.LSTM(3, 4), nn.GRU(3, 4)
    attention = lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)
    return {"lstm": lambda x: lstm(x)[0], "gru": lambda x: gru(x)[0], "attention": attention}


@both
@pytest.mark.parametrize("name", ["lstm", "gru", "attention"])
def test_fused_layers_are_vectorised(jacobian, name):
    f, x = layers()[name], torch.randn(2, 3)
    assert_same(jacobian(f, fallback="error")(x), functional.jacobian(f, x), 1e-4)


@pytest.mark.parametrize("name", ["lstm", "attention"])
def test_hessians_through_fused_layers(name):
    layer, x = layers()[name], torch.randn(2, 3)
    f = lambda x: layer(x).square().sum()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = functional.hessian(f, x)
    assert_same(hessian(f, fallback="error")(x), want, 1e-4)


@both
def test_empty_and_unused_inputs(jacobian):
    got = jacobian(lambda a, b: b * 2, (0, 1))(torch.ones(2), torch.ones(0))
    assert [block.shape for block in got] == [(0, 2), (0, 0)]
    assert_same(jacobian(lambda a, b: b * 2)(torch.ones(2), torch.ones(3)), torch.zeros(3, 2))


@both
@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"argnums": 1}, torch.ones(2), "argnums is 1.*1 positional"),
        ({"argnums": (0, -1)}, torch.ones(2), "different positions"),
        ({"has_aux": True}, torch.ones(2), "Return a pair"),
        ({}, torch.ones(2, dtype=torch.long), "the input is of dtype torch.int64"),
        ({}, torch.ones(2, dtype=torch.cfloat), "view_as_real"),
    ],
)
def test_bad_input(jacobian, options, x, message):
    with pytest.raises(RuntimeError, match=rf"{jacobian.__name__}\(sin\): .*{message}"):
        jacobian(torch.sin, **options)(x)


@both
def test_compiled(jacobian):
    x = torch.randn(3)
    compiled = torch.compile(jacobian(torch.sin), fullgraph=True, backend="aot_eager")
    assert_same(compiled(x), x.cos().diag())


def positive(n):
    a = torch.randn(n, n, dtype=torch.float64)
    return a @ a.T + n * torch.eye(n)


def nestings(f, order):
    for modes in itertools.product([jacrev, jacfwd], repeat=order):
        yield functools.reduce(lambda inner, mode: mode(inner, fallback="error"), modes, f)


def by_permutations(a):
    """The determinant as a polynomial, whose derivatives autograd cannot get wrong."""
    total = 0
    for order in itertools.permutations(range(len(a))):
        swaps = sum(i > j for i, j in itertools.combinations(order, 2))
        total = total + functools.reduce(torch.mul, a[range(len(a)), order], (-1) ** swaps)
    return total


@pytest.mark.parametrize(("size", "rank"), [(2, 2), (3, 1), (5, 5), (5, 3), (5, 0)])
def test_det_at_repeated_and_zero_singular_values(size, rank):
    turn = torch.linalg.qr(torch.randn(size, size).double())[0]
    for x in (eye := (torch.arange(size) < rank).double().diag()), turn @ eye:
        want = torch.func.jacrev(torch.func.grad(by_permutations))(x)
        for second in hessian(torch.det), *nestings(torch.linalg.det, 2):
            assert_same(second(x), want)
        assert_same(jacfwd(Tensor.det)(x), torch.func.grad(by_permutations)(x))


def test_det_of_a_badly_scaled_matrix():
    x = positive(5) * torch.logspace(-12, 12, 5).double()[:, None]
    torch.testing.assert_close(jacfwd(torch.det)(x), x.det() * x.inverse().T, rtol=1e-9, atol=0)


B = torch.tensor([1.0, -2.0, 0.5]).double()
MATRIX = torch.tensor([[4.0, 1.0, -0.5], [1.0, 3.0, 0.3], [-0.5, 0.3, 2.0]]).double()
WRONG_IN_PYTORCH = {
    "solve": lambda a: torch.linalg.solve(A=a, B=B),
    "solve by its operator": lambda a: torch.ops.aten.linalg_solve.default(a, a.sin(), left=False),
    "slogdet": lambda a: a.slogdet().logabsdet,
    "complex slogdet": lambda a: torch.linalg.slogdet(a + 1j * a.cos()).sign.real,
    "cholesky": lambda a: torch.linalg.cholesky(a),
    "cholesky_inverse": lambda a: torch.cholesky_inverse(a.tril()),
    "eigh": lambda a: torch.linalg.eigh(a).eigenvectors.square(),
    "layer_norm": nn.LayerNorm(3).double(),
    "batch_norm": nn.BatchNorm1d(3, track_running_stats=False).double(),
    "weight_norm": lambda a: torch._weight_norm(a, a[:, :1].cos()),
    "cumprod in place": lambda a: (a - MATRIX.tril()).cumprod_(1),
    "logcumsumexp": lambda a: (a * 300).logcumsumexp(dim=1) / 300,
}


@pytest.mark.parametrize("name", WRONG_IN_PYTORCH)
def test_every_nesting_gives_the_hessian(name):
    x, f = MATRIX, lambda a: WRONG_IN_PYTORCH[name](a).sin().sum()
    assert_same(jacfwd(f)(x), functional.jacobian(f, x), 1e-6)
    gradient = lambda a: functional.jacobian(f, a)
    direction = positive(3)
    want = (gradient(x + 1e-6 * direction) - gradient(x - 1e-6 * direction)) / 2e-6
    for second in nestings(f, 2):
        assert_same((second(x) * direction).sum((-1, -2)), want, 1e-5)


def test_training_on_a_forward_mode_jacobian():
    model = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1)).double()
    xs, weight = torch.randn(5, 2).double(), model[0].weight
    want = sum(functional.jacobian(model, x, create_graph=True).square().sum() for x in xs)
    got = vmap(jacfwd(model), fallback="error")(xs).square().sum()
    assert_same(*(torch.autograd.grad(total, weight) for total in (got, want)))


def test_values_are_pytorchs_own():
    x = torch.eye(3)
    f = lambda a: (a.sum(), (torch.linalg.eigh(a), F.layer_norm(a, (3,)), torch.det(a * 3)))
    assert_same(hessian(f, has_aux=True)(x)[1], f(x)[1], 0)
    with pytest.raises(torch.linalg.LinAlgError):
        hessian(lambda a: torch.linalg.solve(a, a[0]).sum())(torch.zeros(3, 3))


def test_torch_func_is_unchanged():
    """Its graph has PyTorch's own node, also after one of our Jacobians has failed."""
    with pytest.raises(ZeroDivisionError):
        jacrev(lambda a: 1 / 0)(MATRIX)
    names = []
    f = lambda a: names.append((value := a.det()).grad_fn.name()) or value
    for jacobian in torch.func.jacrev, jacrev:
        jacobian(f)(MATRIX)
    assert ["Det" in name for name in names] == [True, False]


class Square(torch.autograd.Function):
    forward = staticmethod(lambda x: x * x)
    backward = jvp = staticmethod(lambda ctx, change: 2 * ctx.saved_tensors[0] * change)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)


class GeneratedSquare(Square):
    generate_vmap_rule = True


class RuledSquare(Square):
    vmap = staticmethod(lambda info, dims, x: (RuledSquare.apply(x), dims[0]))


class OldSquare(torch.autograd.Function):
    backward = jvp = Square.backward

    @staticmethod
    def forward(ctx, x):
        Square.setup_context(ctx, (x,), None)
        return x * x


@pytest.mark.parametrize("function", [Square, GeneratedSquare, RuledSquare, OldSquare])
def test_nested_through_a_function(function):
    f, x = lambda x: function.apply(function.apply(x)), torch.tensor(3.0)
    for order, want in enumerate([108, 108, 72], 1):
        assert [derivative(x).item() for derivative in nestings(f, order)] == [want] * 2**order
    assert_same(vmap(jacfwd(jacfwd(f)))(torch.tensor([1.0, 2.0])), torch.tensor([12.0, 48.0]))


def test_a_function_that_hides_its_second_derivative_raises():
    class Sine(torch.autograd.Function):
        backward = jvp = staticmethod(lambda ctx, change: ctx.slope * change)

        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos()
            return x.sin()

    x = torch.tensor(1.0)
    for first in nestings(Sine.apply, 1):
        assert_same(first(x), x.cos())
    for second in nestings(Sine.apply, 2):
        with pytest.raises(RuntimeError, match=r"Sine\.backward is differentiable"):
            second(x)


def test_missing_forward_formulas_give_way_to_reverse_mode():
    @torch.library.custom_op("test_jacobians::double", mutates_args=())
    def double(x: Tensor) -> Tensor:
        return x * 2

    double.register_autograd(lambda ctx, grad: grad * 2)
    x = torch.ones(2)
    assert_same(jacfwd(lambda x: x * double(x.detach()))(x), 2 * torch.eye(2))
    for f in double, lambda x: x.scatter_reduce(0, torch.tensor([0, 0]), x, "prod"):
        assert_same(jacfwd(f, fallback="allow")(x), functional.jacobian(f, x))


def uses_buffer(x, work):
    work["counts"] += 1
    view = work["space"][:2]
    view += x.sin()
    return (vmap(torch.mul)(work["space"], work["space"]) * x.sum() * work["counts"]).sum()


@chunks
@pytest.mark.parametrize("transform", [jacrev, jacfwd, hessian])
def test_writes_into_an_argument(transform, chunk_size):
    fresh = lambda: {"space": torch.ones(3), "counts": torch.tensor(1)}
    plain = functional.hessian if transform is hessian else functional.jacobian
    x, ours, theirs = torch.randn(2), fresh(), fresh()
    derivative = transform(uses_buffer, chunk_size=chunk_size, fallback="error")
    for _ in range(2):
        theirs["space"] = theirs["space"].detach()
        assert_same(derivative(x, work=ours), plain(lambda x: uses_buffer(x, theirs), x), 1e-4)
        assert_same(ours, theirs)


def test_writes_under_nested_jacobians_and_a_map():
    def f(x, work):
        work[:2] = x.sin()
        return (work * x.sum()).square().sum()

    xs = torch.randn(4, 2)
    want = torch.stack([functional.hessian(lambda x: f(x, torch.ones(3)), x) for x in xs])
    for second in nestings(f, 2):
        assert_same(second(xs[0], torch.ones(3)), want[0], 1e-4)
        assert_same(vmap(second, fallback="error")(xs, torch.ones(4, 3)), want, 1e-4)


@both
def test_batch_norm_moves_its_statistics_once(jacobian):
    ours, theirs, x = nn.BatchNorm1d(2), nn.BatchNorm1d(2), torch.randn(3, 2)
    assert_same(jacobian(ours, chunk_size=2)(x), functional.jacobian(theirs, x), 1e-4)
    assert_same(ours.state_dict(), theirs.state_dict())


@both
def test_a_written_buffer_with_another_name(jacobian):
    space, x = torch.ones(4), torch.randn(2)
    f = lambda x, a, b: a.copy_(x) * b
    assert_same(jacobian(f)(x, space[:2], space[2:]), torch.eye(2))
    want = torch.tensor([[x[1], x[0]], [0, space[2]]])
    assert_same(jacobian(f)(x, space[:2], space[1:3]), want)


def test_a_pullback_beside_a_grad_level():
    def f(x):
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(leaf.sin().sum(), leaf)[0] @ jacrev(torch.cos)(x)

    assert_like_loop(f, torch.randn(3, 2))


def test_a_graph_breaks_where_it_would_hold_a_wrong_derivative():
    torch.compiler.reset()
    f, a = lambda a: torch.cholesky_inverse(a.tril()).sum(), positive(3)
    want = torch.autograd.functional.jacobian(lambda a: (a.tril() @ a.tril().T).inverse().sum(), a)
    assert_same(torch.compile(jacfwd(f), backend="aot_eager")(a), want)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="derivative of cholesky_inverse is wrong in a graph"):
        torch.compile(jacfwd(f), backend="aot_eager", fullgraph=True)(a)


def test_the_hessian_of_batch_norm_moves_its_statistics_once():
    ours, theirs = (torch.nn.BatchNorm1d(2).double() for _ in range(2))
    x = torch.randn(3, 2, dtype=torch.float64)
    want = torch.autograd.functional.hessian(lambda x: theirs(x).sin().sum(), x)
    assert_same(hessian(lambda x: ours(x).sin().sum())(x), want)
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))


@pytest.mark.parametrize("is_boolean", [True, False])
def test_second_derivatives_of_attention_with_an_empty_row(is_boolean):
    keep = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    mask = keep if is_boolean else keep.double().log()

    def by_hand(x):
        weights = (x @ x.mT / 2**0.5).exp() * keep
        return (weights / (weights.sum(-1, keepdim=True) + ~keep.any(-1, keepdim=True)) @ x).sum()

    x = torch.randn(1, 1, 3, 2, dtype=torch.float64)
    want = torch.autograd.functional.hessian(by_hand, x)
    for second in nestings(lambda x: F.scaled_dot_product_attention(x, x, x, mask).sum(), 2):
        assert_same(second(x), want)


def test_second_derivatives_where_a_formula_has_a_special_case():
    x = torch.tensor([0.0, 1e-9, 1.0], dtype=torch.float64)
    for second in nestings(lambda x: x.sinc().sum(), 2):
        assert_same(second(x), x.new_tensor([-(torch.pi**2) / 3, -(torch.pi**2) / 3, 2]).diag())
    for second in nestings(lambda x: x.logit(1e-3).sum(), 2):
        assert_same(second(x), x.new_zeros(3, 3))


def test_an_entry_that_index_reduce_leaves_out_gets_no_share():
    def f(x):
        return torch.ones(1).index_reduce(0, torch.tensor([0]), x, "amax", include_self=False)

    assert_same(jacrev(f)(torch.ones(1)), torch.ones(1, 1))
