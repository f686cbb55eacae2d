import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vjp

from batching import vmap
from tests.oracle import OperatorCount, assert_like_loop, assert_same, loop
from tests.rules.layers import assert_any_mapping, randn, scalar

attend = F.scaled_dot_product_attention
aten = torch.ops.aten


def qkv(*leading):
    return randn(3, *leading, 4, 8), randn(3, *leading, 5, 8), randn(3, *leading, 5, 8)


@pytest.mark.parametrize("leading", [(), (2,), (1, 2), (2, 2), (2, 1, 2)])
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.7}])
def test_examples_of_any_rank(leading, options):
    f = lambda q, k, v: attend(q, k, v, **options)
    args = qkv(*leading)
    assert_any_mapping(f, *args)
    assert_like_loop(f, *(x.detach().movedim(0, -1).contiguous() for x in args), in_dims=-1)


@pytest.mark.parametrize(
    "shape", [(4, 5), (1, 5), (2, 4, 5), (1, 1, 4, 5), (2, 1, 1, 5), (2, 2, 4, 5)]
)
@pytest.mark.parametrize("kind", ["bool", "float", "learned"])
def test_masks(shape, kind):
    mask = randn(3, *shape)
    mask = {"bool": mask > -0.5, "float": mask.detach(), "learned": mask}[kind]
    q, k, _ = qkv(2, 2)
    f = lambda q, k, mask: attend(q, k, k.cos(), mask)
    assert_any_mapping(f, q, k, mask)
    assert_any_mapping(f, q.detach(), k.detach(), mask)


@pytest.mark.parametrize("leading", [(), (2,), (1, 2)])
def test_a_row_that_is_all_masked_gives_zeros(leading):
    mask = torch.rand(3, 4, 5) > 0.3
    mask[1, 2] = False
    args = qkv(*leading)
    assert not assert_like_loop(attend, *args, mask)[1, ..., 2, :].any()
    assert_like_loop(attend, *(x.detach() for x in args), mask)


@pytest.mark.parametrize("leading", [(), (2,)])
def test_grouped_heads(leading):
    q, k, v = randn(3, *leading, 4, 3, 8), randn(3, *leading, 2, 5, 8), randn(3, *leading, 2, 5, 8)
    assert_any_mapping(lambda *args: attend(*args, enable_gqa=True), q, k, v)


def test_keys_that_broadcast():
    args = randn(3, 2, 2, 4, 8), randn(3, 1, 5, 8), randn(3, 1, 2, 5, 6)
    assert_any_mapping(attend, *args)
    assert_any_mapping(attend, *(x.detach() for x in args))


@pytest.mark.parametrize("leading", [(), (2,)])
def test_second_and_forward_derivatives(leading):
    q, k, v = qkv(*leading)

    def derivatives(mapper):
        f = lambda q: scalar(mapper(attend)(q, k, v))
        return grad(lambda q: grad(f)(q).square().sum())(q), jvp(f, (q,), (q.cos(),))

    try:
        want = derivatives(loop)
    except RuntimeError as error:
        assert "flash_attention" in str(error) and leading
        pytest.skip("this release fuses attention over three dims, and so has no such derivatives")
    assert_same(derivatives(vmap), want)


def test_only_the_cotangent_is_mapped():
    output, pull = vjp(lambda *args: attend(*args, is_causal=True), *(x[0] for x in qkv(2, 2)))
    assert_like_loop(pull, torch.randn(3, *output.shape, dtype=output.dtype))


def test_nested_maps():
    q, k, v = randn(2, 3, 1, 2, 4, 8), randn(2, 1, 2, 5, 8), randn(3, 1, 2, 5, 8)
    for f in attend, grad(lambda *args: scalar(attend(*args)), (0, 1, 2)):
        nest = lambda mapper, f=f: mapper(mapper(f, (0, None, 0)), (0, 0, None))(q, k, v)
        assert_same(nest(vmap), nest(loop))


@pytest.mark.parametrize("size", [0, 1])
def test_small_batches(size):
    q = torch.randn(size, 1, 2, 4, 8)
    assert vmap(attend, fallback="error")(q, q, q).shape == q.shape
    assert vmap(grad(lambda q: attend(q, q, q).sum()), fallback="error")(q).shape == q.shape


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_randomness(randomness):
    q = torch.randn(1, 2, 8, 8).expand(2, -1, -1, -1, -1)
    f = lambda q: attend(q, q, q, dropout_p=0.5)
    first, second = vmap(f, randomness=randomness, fallback="error")(q)
    assert torch.equal(first, second) == (randomness == "same")
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(f)(q)


@pytest.mark.parametrize("dropout", [0.0, 1.0])
def test_autocast(dropout):
    q = torch.randn(3, 1, 2, 4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        f = lambda q: attend(q, q, q, dropout_p=dropout)
        assert_like_loop(f, q, tol=3e-2, randomness="same")


def test_the_work_does_not_grow_with_the_batch():
    f = vmap(grad(lambda q: attend(q, q, q).sum()))
    counts = []
    for size in 4, 16:
        with OperatorCount() as counter:
            f(torch.ones(size, 1, 2, 4, 8))
        counts.append(counter.count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_shapes_of_cuda_kernels_on_meta_tensors(kernel):
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    q = torch.empty(3, 2, 2, 4, 8, device="meta")
    rest = () if kernel == "flash" else (torch.empty(2, 2, 4, 4, device="meta"), True)
    f = lambda q, k: op(q, k, k, *rest)[0]
    assert vmap(f, (0, None), fallback="error")(q, q[0]).shape == q.shape
    grads = vmap(grad(lambda q, k: f(q, k).sum(), (0, 1)), (0, None), fallback="error")(q, q[0])
    assert [x.shape for x in grads] == [q.shape] * 2


def test_dropout_of_shared_weights_under_grad():
    q, v = torch.randn(1, 4, 8, 8), torch.ones(2, 1, 2, 8, 8)
    f = grad(lambda v: attend(q, q[:, :2], v, dropout_p=0.5, enable_gqa=True).sum())
    first, second = vmap(f, randomness="different", fallback="error")(v)
    assert not torch.equal(first, second)


def test_slight_dropout_changes_little():
    q, k, v, mask = randn(3, 4, 3, 8), randn(3, 2, 5, 8), randn(3, 2, 5, 8), randn(3, 3, 5) > -0.5
    f = lambda *args: attend(*args, dropout_p=1e-12, scale=0.3, enable_gqa=True)
    assert_like_loop(f, q, k, v, mask, randomness="different")


@pytest.mark.parametrize("query", [(4, 3, 8), (2, 1, 3, 8)])
def test_no_examples_and_a_query_that_broadcasts(query):
    args = torch.randn(1, *query), torch.randn(1, 2, 4, 6, 8), torch.randn(1, 2, 4, 6, 8)
    one = assert_like_loop(F.scaled_dot_product_attention, *args)
    none = vmap(F.scaled_dot_product_attention, fallback="error")(*(x[:0] for x in args))
    assert none.shape == (0, *one.shape[1:])
