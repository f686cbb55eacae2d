"""Ordinary Python under the map: splits, watched runs and ragged data."""

import pytest
import torch
from torch.func import grad

from batching import FallbackWarning, explain, vmap
from tests.oracle import assert_like_loop, assert_same, loop

TABLE = [torch.sin, torch.cos, torch.exp, torch.tanh]


def branch(x, n):
    return x[0].sqrt() * x if x[0] > 0 else x * x


def newton(x, n):
    root = target = x.abs().sum() + 1
    while (root * root - target).abs() > 1e-4:
        root = (root + target / root) / 2
    return root


def repeat(x, n):
    for _ in range(n):
        x = x.sin() * 2
    return x


def guarded(x, n):
    try:
        return branch(x, n)
    except Exception:
        return x * 0


def swallows_everything(x, n):
    try:
        return branch(x, n)
    except BaseException:
        return x * 0


def rotation(x, n):
    c, s = x[0].cos(), x[0].sin()
    matrix = torch.zeros(3, 3)
    matrix[0, 0] = matrix[1, 1] = c
    matrix[0, 1], matrix[1, 0], matrix[2, 2] = -s, s, 1
    return matrix


def accumulate(x, n):
    total = torch.zeros(())
    for value in x:
        step = torch.ones(())
        step *= value
        total += step
    return total


def through_views(x, n):
    base = torch.zeros(2, 6)
    row = base[1]
    row.view(2, 3)[0].copy_(x[:3])
    return base.T @ base + row


SHARED = torch.arange(6.0)


def into_clone(x, n):
    mine = SHARED.clone()
    mine[n] = x[0]
    return mine


def writes_in_branches(x, n):
    if x[0] > 0:
        out = torch.zeros(6)
        out[:2] = x[:2]
    else:
        out = torch.ones(6)
        out += x
    return out


PROGRAMS = {
    **{f.__name__: f for f in (branch, newton, repeat, guarded, swallows_everything, rotation)},
    **{f.__name__: f for f in (accumulate, through_views, into_clone, writes_in_branches)},
    "logic": lambda x, n: x * 2 if (x[0] > 0 and not x[1] > 0) or n == 2 else x,
    "list index": lambda x, n: TABLE[n](x),
    "slice": lambda x, n: x[n : n + 2] * x[:n].sum(),
    "int": lambda x, n: x * int(n) + max(x[0], x[1]),
    "int of a float": lambda x, n: x.roll(int(x[0].detach() * 2)),
    "full": lambda x, n: x * torch.full((6,), x[0].detach()) + x.new_full((), fill_value=n),
    "full_like": lambda x, n: x + torch.full_like(n, n) + torch.full((), n > 1),
    "squeezed scalar": lambda x, n: x.sum().squeeze(-1) * torch.squeeze(x[0], dim=(-1,)),
    "int list": lambda x, n: x * n[None].tolist()[0],
    "equal": lambda x, n: x * torch.equal(x.abs()[:1], x[:1]) + torch.allclose(n, n * 2),
    "tensor": lambda x, n: x[:2] @ torch.tensor([[x[0], 1], [n, -x[1]]]),
    "data": lambda x, n: x / x.data.norm(),
}


def inputs(grad=False, size=9):
    return torch.randn(size, 6, requires_grad=grad), torch.arange(size) % 4


@pytest.mark.parametrize("chunk_size", [None, 149])
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_are_vectorised(name, chunk_size):
    # Of a few examples, each could have a run of its own without a fallback.
    args = inputs(grad=True, size=150)
    assert_like_loop(PROGRAMS[name], *args, chunk_size=chunk_size)
    assert len(explain(vmap(PROGRAMS[name], chunk_size=chunk_size), *args).runs) <= 12


@pytest.mark.parametrize("name", sorted(set(PROGRAMS) - {"tensor", "data", "int list"}))
def test_programs_under_grad(name):
    assert_like_loop(grad(lambda x, n: PROGRAMS[name](x, n).sin().sum()), *inputs())


@pytest.mark.parametrize("dims", [(0, None), (None, 0)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_in_nested_maps(name, dims):
    xs, ns = inputs()
    mapped = vmap(vmap(PROGRAMS[name], dims, fallback="error"), dims[::-1], fallback="error")
    assert_same(
        mapped(xs[:4], ns[:5]), loop(loop(PROGRAMS[name], dims), dims[::-1])(xs[:4], ns[:5])
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_in_inference_mode(name):
    with torch.inference_mode():
        assert_like_loop(PROGRAMS[name], *inputs())


def test_an_untaken_branch_never_runs():
    def f(matrix):
        return torch.linalg.cholesky(matrix) if matrix[0, 0] > 0 else matrix.abs().sqrt()

    xs = torch.tensor([1.0, -1.0, 4.0])[:, None, None] * (torch.eye(2) + 0.1)
    assert_like_loop(f, xs.requires_grad_())


def test_branches_may_differ_in_dtype_and_key_order():
    f = lambda x: {"a": x, "b": 1} if x > 0 else {"b": x.double(), "a": x.half()}
    got = vmap(f, fallback="error")(torch.tensor([2.0, -1.0]))
    assert_same(
        dict(sorted(got.items())),
        {"a": torch.tensor([2.0, -1]), "b": torch.tensor([1.0, -1]).double()},
    )


@pytest.mark.parametrize(
    ("other", "message"),
    [(None, "a tensor for example . but None|None for example"), ((1, 2), "different structures")],
)
def test_branches_must_return_alike(other, message):
    with pytest.raises(ValueError, match=message):
        vmap(lambda x: x if x > 0 else other)(torch.tensor([1.0, -1.0]))


def test_only_written_tensors_get_a_batch_dim():
    def f(x):
        out, constant = torch.zeros(2), torch.ones(2)
        out += x
        return out, constant

    assert_like_loop(f, torch.randn(3, 2), out_dims=(0, None))


def test_out_arguments():
    def f(x):
        fresh, empty = torch.empty(2), torch.empty(0)
        torch.add(x, 1, out=fresh)
        torch.cat([x, fresh], out=empty)
        return empty

    assert_like_loop(f, torch.randn(3, 2))


def test_a_mapped_function_remembers_what_it_needed():
    calls = []
    watched = vmap(lambda x, n: calls.append(0) or rotation(x, n))
    looped = vmap(lambda x, n: calls.append(0) or x * x.numpy()[0], fallback="allow")
    for mapped, expected in (watched, 1), (looped, 9):
        mapped(*inputs())
        calls.clear()
        mapped(*inputs())
        assert len(calls) == expected


def test_a_loop_for_one_setting_is_not_remembered_for_another():
    mapped = vmap(
        lambda x, slow: x * (x.numpy().item() if slow else 2), (0, None), fallback="allow"
    )
    mapped(torch.randn(3), True)
    assert mapped.__batching_plan__.plain_calls
    calls = []
    mapped.__batching_plan__.options.func = lambda x, slow: calls.append(0) or x
    mapped(torch.randn(3), False)
    assert len(calls) == 1


def forces(x):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad((x @ WEIGHT).tanh().sum(), x, create_graph=True)
    return first + torch.autograd.grad(first.square().sum(), x, create_graph=True)[0]


WEIGHT = torch.randn(6, 2, generator=torch.Generator().manual_seed(0)).requires_grad_()


def parameter_gradient(x):
    loss = (x @ WEIGHT).sin().sum() if x[0] > 0 else (x @ WEIGHT).square().sum()
    return torch.autograd.grad(loss, WEIGHT, create_graph=True)[0]


def fresh_leaf(x):
    point = torch.ones(6, requires_grad=True)
    return torch.autograd.grad((point * x @ WEIGHT).exp().sum(), point, create_graph=True)[0]


@pytest.mark.parametrize("f", [forces, parameter_gradient, fresh_leaf])
def test_autograd_inside(f):
    assert_like_loop(f, torch.randn(5, 6), wrt=[WEIGHT], tol=1e-4)
    assert_same(
        vmap(vmap(f), fallback="error")(xs := torch.randn(2, 3, 6)), loop(loop(f))(xs), 1e-4
    )
    with torch.no_grad():
        assert_like_loop(torch.enable_grad()(f), torch.randn(5, 6), tol=1e-4)


def test_autograd_with_respect_to_the_example():
    f = lambda x: torch.autograd.grad(x.sin().prod(), x, create_graph=True)[0]
    assert_like_loop(f, torch.randn(4, 3, requires_grad=True))


def test_a_gradient_through_history_from_outside_is_not_dropped():
    derived = WEIGHT.exp()
    f = lambda x: torch.autograd.grad((x @ (derived + WEIGHT)).sum(), WEIGHT, retain_graph=True)[0]
    assert_like_loop(f, torch.randn(3, 6), fallback="allow")


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return x * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        x, scale = ctx.saved_tensors
        return (g * scale).clamp(-0.5, 0.5), (g * x).sum()


def test_a_function_with_no_vmap_rule():
    xs, scale = torch.randn(4, 3, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    assert_like_loop(Clipped.apply, xs, scale, in_dims=(0, None))
    assert_like_loop(grad(lambda x: Clipped.apply(x, x[0]).sum()), xs.detach())


def test_ten_thousand_paths():
    ns = torch.arange(10_000)
    with pytest.warns(FallbackWarning, match="too many different paths"):
        assert_same(
            vmap(lambda n: int(str(int(n))[::-1]))(ns), loop(lambda n: int(str(int(n))[::-1]))(ns)
        )


def test_ten_thousand_trips():
    def count(n):
        total = n * 0
        while total < n:
            total = total + 1
        return total

    ns = torch.tensor([10_000, 3, 10_000])
    assert_same(vmap(count, fallback="error")(ns), ns)


def test_splitting_gives_way_to_the_loop():
    # It has no source, so its examples cannot rejoin.
    bits = eval("lambda x: sum(2**n for n, value in enumerate(x) if value > 0)")
    xs, mapped = torch.randn(2000, 16), vmap(bits, fallback="allow")
    assert_same(mapped(xs), ((xs > 0) * 2 ** torch.arange(16)).sum(1))
    report = explain(mapped, xs)
    assert report.step == "loop" and len(report.runs) < 200


def positives(x):
    return x[: (x > 0).sum()]


RAGGED = torch.tensor([[1.0, 2, -1], [-1, -1, -1], [3, -1, -1], [4, 5, -1]])


@pytest.mark.parametrize("chunk_size", [None, 1, 3])
def test_ragged_outputs(chunk_size):
    xs = RAGGED.clone().requires_grad_()
    with pytest.raises(ValueError, match=r'example \d +\[\d\]\n +example \d +\[\d\]\n.*"pad"'):
        vmap(positives, chunk_size=chunk_size)(xs)
    listed = vmap(positives, ragged="list", chunk_size=chunk_size, fallback="error")(xs)
    assert_same(listed, [positives(x) for x in xs])
    padded = vmap(positives, out_dims=1, ragged="pad", chunk_size=chunk_size)(xs)
    assert_same(padded, xs.relu()[:, :2].T)
    assert_same(torch.autograd.grad(padded.sum(), xs)[0], (xs > 0).float())


def test_ragged_outputs_from_the_loop():
    f = lambda x: {"kept": torch.tensor([v for v in x.tolist() if v > 0])}
    assert_same(vmap(f, ragged="pad", fallback="allow")(RAGGED), {"kept": RAGGED.relu()[:, :2]})


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_a_jagged_input_is_grouped_by_length(chunk_size):
    rows = [torch.randn(n, 3, requires_grad=True) for n in (2, 4, 2, 1, 4)]
    jagged, scales = torch.nested.as_nested_tensor(rows, layout=torch.jagged), torch.randn(5)
    f = lambda x, scale: x.softmax(0)[0] * scale * len(x)
    mapped = vmap(f, chunk_size=chunk_size, fallback="error")
    got, want = mapped(jagged, scales), torch.stack(list(map(f, rows, scales)))
    assert_same(got, want)
    assert_same(*(torch.autograd.grad(y.square().sum(), rows) for y in (got, want)))
    assert chunk_size or sorted(explain(mapped, jagged, scales).runs) == [1, 2, 2]
