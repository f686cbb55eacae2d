import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vjp

from batching import FallbackError, per_example, vmap
from batching.rules.operators import attention_dropout
from tests.devices.stand_ins import Launches, aten, cuda_kernels, efficient_attention
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rules.layers import assert_any_mapping, randn, scalar

attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True, scope="module")
def kernels():
    with cuda_kernels():
        yield


def under_grad(f):
    return grad(lambda *args: scalar(f(*args)))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("shape", [(8, 8), (1, 1, 1, 8), (2, 1, 8, 8), (2, 3, 8, 8)])
def test_masks_and_their_gradients(rows, shape):
    shape = (min(shape[0], rows), *shape[1:]) if len(shape) == 4 else shape
    f = lambda q, mask: efficient_attention(q, q.sin(), q.cos(), mask)
    args = randn(3, rows, 3, 8, 4), randn(3, *shape)
    assert_any_mapping(f, *args, always=[0])


@pytest.mark.parametrize("rows", [1, 2])
def test_saved_results_are_dense_when_only_the_cotangent_is_mapped(rows):
    output, pull = vjp(lambda q: efficient_attention(q, q.sin(), q.cos()), randn(rows, 3, 8, 4))
    with torch.no_grad():
        assert_like_loop(pull, torch.randn(3, *output.shape, dtype=output.dtype))


@pytest.mark.parametrize("f", [attend, under_grad(attend), under_grad(efficient_attention)])
@pytest.mark.parametrize("shape", [(64, 64), (2, 1, 64, 64), (2, 2, 64, 64)])
def test_a_shared_mask_is_not_copied_for_each_example(f, shape):
    q, mask = torch.randn(16, 2, 2, 64, 2), torch.randn(shape)
    mapped = vmap(lambda q: f(q, q, q, mask), fallback="error")
    with Launches() as launches:
        got = mapped(q)
    assert launches.largest <= 4 * 64 * 64
    assert_same(got, loop(lambda q: f(q, q, q, mask))(q), 1e-4)


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_attention_is_the_call_that_one_would_batch_by_hand(p):
    q, mask = torch.randn(5, 1, 2, 8, 4), torch.rand(5, 1, 1, 8, 8) > 0.2
    mapped = vmap(lambda q, mask: attend(q, q, q, mask, p), randomness="different")
    mapped(q, mask)
    records = []
    for call in mapped, lambda q, mask: attend(*[q[:, 0]] * 3, mask[:, 0], p):
        torch.manual_seed(1)
        with Launches() as launches:
            result = call(q, mask)
        records.append((result.flatten(), launches.names))
    assert_same(*records)


def test_dropout_is_one_kernel_each_way():
    x = torch.randn(5, 8, requires_grad=True)
    mapped = vmap(F.dropout, randomness="different")
    mapped(x)
    with Launches() as launches:
        torch.autograd.grad(mapped(x), x, x)
    assert [name for name in launches.names if name != "detach"] == [
        "native_dropout",
        "native_dropout_backward",
    ]


@pytest.mark.parametrize("limit", [65_535, 4])
@pytest.mark.parametrize("mask", [None, torch.zeros(2, 1, 8, 8).uniform_()])
def test_backward_draws_the_mask_of_forward(limit, mask, monkeypatch):
    """With the identity for values, the output holds the dropped weights."""
    monkeypatch.setattr("batching.rules.operators.attention_kernels.GRID_LIMIT", limit)
    q, seed = torch.randn(2, 2, 3, 8, 8)

    def f(v):
        output, pull = vjp(lambda v: efficient_attention(q, q, v, mask, 0.5), v)
        return output, pull(seed)[0]

    with Launches() as launches:
        mapped = vmap(f, randomness="different", fallback="error")
        weights, got = mapped(torch.eye(8).expand(5, 2, 3, 8, 8))
    assert len((weights == 0).unique(dim=0)) == 5
    assert_same(got, weights.mT @ seed)
    assert launches.names.count("_scaled_dot_product_efficient_attention") == (
        3 if limit == 4 else 1
    )


def test_a_jacobian_uses_the_one_mask_of_its_forward_pass():
    q = torch.randn(1, 2, 8, 8)
    pull = vjp(lambda v: efficient_attention(q, q, v, None, 0.5), q)[1]
    with torch.no_grad():
        assert_like_loop(pull, torch.randn(3, *q.shape), randomness="different", fallback="allow")


@pytest.mark.parametrize("f", [attend, under_grad(efficient_attention)])
def test_more_rows_than_a_kernel_takes(f):
    q = torch.randn(33_000, 2, 1, 2, 2)
    with Launches() as launches:
        got = vmap(lambda q: f(q, q, q), fallback="error")(q)
    rows = [len(args[0]) for name, args in launches.calls if "attention" in name]
    assert rows and max(rows) <= 65_535
    assert_same(got[-2:], loop(lambda q: f(q, q, q))(q[-2:]))


DRAWS = {
    "attention": lambda x: efficient_attention(x, x, x, None, 0.5),
    "dropout": lambda x: aten._fused_dropout(x, 0.5)[0],
    "native": lambda x: torch.native_dropout(x, 0.5, True)[0],
}
WAYS = {
    "vectorised": lambda f: f,
    "loop": lambda f: lambda x: f(torch.tensor(x.numpy())),
    "per_example": per_example,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_fused_dropout_follows_randomness(draw, way):
    xs = torch.randn(1, 2, 8, 4).expand(3, -1, -1, -1, -1)
    for randomness, count in ("same", 1), ("different", 3):
        got = vmap(way(draw), randomness=randomness, fallback="allow")(xs)
        assert len(got.unique(dim=0)) == count
    with pytest.raises(RuntimeError, match='randomness is "error"'):
        vmap(way(draw), fallback="allow")(xs)


def test_a_looped_kernel_draws_as_the_loop_does():
    xs, results = torch.randn(3, 8), []
    for mapper in loop, lambda f: vmap(f, randomness="different", fallback="allow"):
        torch.manual_seed(1)
        results.append(mapper(DRAWS["dropout"])(xs))
    assert_same(*results)


def test_a_fused_kernel_that_loops_says_so():
    with pytest.raises(FallbackError, match="draws its own dropout mask"):
        vmap(DRAWS["attention"], randomness="same", fallback="error")(torch.ones(2, 1, 2, 8, 4))


@pytest.mark.parametrize("ending", ["split", "loop"])
@pytest.mark.parametrize("way", [lambda f: f, under_grad, per_example])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_an_example_keeps_its_mask_through_a_split(as_on_a_gpu, way, ending, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(attention_dropout, "_draws_as_dropout_does", lambda query: False)
    q, mask = randn(24, 1, 2, 7, 3), torch.rand(7, 7) > 0.2
    layer = way(lambda q: attend(q, q[:, :1].sin(), q[:, :1].cos(), mask, 0.5, enable_gqa=True))
    first = lambda q: layer(q) + torch.rand(())

    def f(q):
        y = first(q)
        if ending == "loop":
            float(y.detach().sum())
        return [y + 0, y][int(y[0, 0, 0, 0] > 0.5)]

    results = []
    for each in first, f:
        torch.manual_seed(2)
        y = vmap(each, randomness="different", fallback="allow")(q)
        results.append((y, torch.autograd.grad(scalar(y), q)))
    assert_same(*results)
