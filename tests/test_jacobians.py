import pytest
import torch
import torch.nn.functional as F
from torch import nn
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
