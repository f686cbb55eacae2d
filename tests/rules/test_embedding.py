import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vjp

from batching import vmap
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rules.layers import assert_any_mapping, randn


@pytest.mark.parametrize("shape", [(), (7,), (2, 4), (0,)])
@pytest.mark.parametrize("padding", [None, 0, -2])
@pytest.mark.parametrize("by_count", [False, True])
def test_embedding(shape, padding, by_count):
    f = lambda ids, table: F.embedding(ids, table, padding, scale_grad_by_freq=by_count)
    assert_any_mapping(f, torch.randint(4, (3, *shape)), randn(3, 4, 2))


def test_padding_keeps_its_forward_derivative():
    ids, tables = torch.randint(3, (3, 6), dtype=torch.int32), randn(3, 3, 2)
    f = lambda ids, table: F.embedding(ids, table, 1)
    push = lambda mapper: jvp(lambda t: mapper(f)(ids, t), (tables,), (tables.cos(),))
    assert_same(push(vmap), push(loop))


@pytest.mark.parametrize("bad", [-1, 4])
@pytest.mark.parametrize("lookup", [F.embedding, F.embedding_bag])
def test_an_index_out_of_range_reaches_no_neighbour(lookup, bad):
    ids = torch.tensor([[[0, 1]], [[2, bad]], [[1, 3]]])
    with pytest.raises((IndexError, RuntimeError), match=r"range|idx|[Ii]ndex"):
        vmap(lookup)(ids, torch.randn(3, 4, 2))


@pytest.mark.parametrize("dims", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("lookup", [F.embedding, F.embedding_bag])
def test_max_norm_shortens_the_rows_in_use(lookup, dims):
    args = torch.randint(9, (3, 1, 2)), torch.randn(3, 9, 4)
    ids, table = (x if dim == 0 else x[0] for x, dim in zip(args, dims))
    ours, theirs = table.clone(), table.clone()
    f = lambda ids, table: lookup(ids, table, max_norm=1.0, norm_type=1.5)
    assert_same(vmap(f, dims, fallback="error")(ids, ours), loop(f, dims)(ids, theirs))
    assert_same(ours, theirs)
    assert not torch.equal(ours, table)


OFFSETS = torch.tensor([[0, 2, 2, 6], [0, 0, 5, 6], [0, 1, 6, 6]])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize("has_end", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bags(mode, padding, has_end, dtype):
    options = {"mode": mode, "padding_idx": padding, "include_last_offset": has_end}
    f = lambda ids, table, offsets: F.embedding_bag(ids, table, offsets, **options)
    args = torch.randint(4, (3, 6)), randn(3, 4, 2, dtype=dtype), OFFSETS
    assert_any_mapping(f, *args)
    output, pull = vjp(lambda table: f(args[0][0], table, OFFSETS[0]), args[1][0].detach())
    assert_like_loop(pull, torch.randn(3, *output.shape, dtype=dtype))


@pytest.mark.parametrize("padding", [None, 1])
def test_weighted_bags(padding):
    def f(ids, table, weights):
        return F.embedding_bag(
            ids, table, mode="sum", per_sample_weights=weights, padding_idx=padding
        )

    ids = torch.randint(4, (3, 2, 3), dtype=torch.int32)
    assert_any_mapping(f, ids, randn(3, 4, 2), randn(3, 2, 3))


@pytest.mark.parametrize("offsets", [[1, 2], [0, 7]])
def test_bad_offsets_reach_no_neighbour(offsets):
    offsets = torch.tensor([[0, 2], offsets, [0, 3]])
    with pytest.raises(RuntimeError, match="offsets"):
        vmap(F.embedding_bag, (0, None, 0))(torch.zeros(3, 6).long(), torch.ones(4, 2), offsets)


@pytest.mark.parametrize("padding", [None, 0, 2])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_scaled_by_count(mode, padding):
    def f(ids, table, weights):
        options = {"per_sample_weights": weights if mode == "sum" else None, "padding_idx": padding}
        bags = F.embedding_bag(ids, table, scale_grad_by_freq=True, mode=mode, **options)
        return bags + weights.sum()

    assert_any_mapping(f, torch.randint(5, (3, 2, 4)), randn(3, 5, 2), randn(3, 2, 4))


@pytest.mark.parametrize("lookup", [F.embedding, F.embedding_bag])
def test_nested_maps(lookup):
    ids, tables = torch.randint(4, (2, 2, 3)), randn(3, 4, 2).detach()
    f = grad(lambda table, ids: lookup(ids, table, padding_idx=1).sin().sum())
    for inner, outer in ((0, None), (None, 0)), ((None, 0), (0, None)):
        assert_same(*(mapper(mapper(f, inner), outer)(tables, ids) for mapper in (vmap, loop)))


@pytest.mark.parametrize("lookup", [F.embedding, F.embedding_bag])
def test_sparse_gradients(lookup):
    ids, table = torch.randint(4, (3, 2, 3)), randn(4, 2)
    f = lambda ids: lookup(ids, table, sparse=True).sin().sum()
    pull = lambda output: torch.autograd.grad(output, table)[0].to_dense()
    assert_same(pull(vmap(f, fallback="error")(ids).sum()), pull(loop(f)(ids).sum()))
    assert_like_loop(lambda ids: pull(f(ids)), ids, fallback="allow")


def test_bags_of_one_index_that_is_shared_or_has_gaps():
    ids, offsets = torch.tensor([[1, 3], [2, 0], [3, 1]]), torch.zeros(3, 1, dtype=torch.int64)
    f = lambda ids, table, offsets: F.embedding_bag(ids[:1], table, offsets)
    assert_any_mapping(f, ids, randn(3, 4, 2), offsets)
