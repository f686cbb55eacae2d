import collections
import dataclasses
import io

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from batching import vmap
from batching.core import levels
from batching.core.internals import native
from batching.extend import restore_vmap
from tests.oracle import assert_same, loop

needs_newer_compiler = pytest.mark.skipif(
    torch.__version__ < "2.13",
    reason="its compiler breaks the graph at a dataclass, and at a mapped function in an attribute",
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def needs_our_rules(x, s):
    """PyTorch's own kernels have no rule for the first, and promote the second wrongly."""
    return F.scaled_dot_product_attention(x, x, x, is_causal=True), torch.where(x > 0, x, s)


def inputs(size=3):
    return torch.randn(size, 1, 2, 4, 8), torch.randn(size, dtype=torch.float64)


def compiled(func, backend="aot_eager", **options):
    return torch.compile(func, fullgraph=True, backend=backend, **options)


class Calls(torch.nn.Module):
    def __init__(self, func):
        super().__init__()
        self.func = func

    def forward(self, *args):
        return self.func(*args)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compile_uses_our_rules(backend):
    mapped = compiled(vmap(needs_our_rules, fallback="error"), backend)
    for size in (3, 5, 7):
        args = inputs(size)
        assert_same(mapped(*args), loop(needs_our_rules)(*args))


@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": 2}, {"chunk_size": "auto"}, {"out_dims": -1}], ids=str
)
def test_compile_a_map_made_inside_over_trees(options):
    def f(batch, w, *, scale):
        return {"y": (batch["x"] @ w).sin() * scale + batch["b"][0], "none": None}

    def run(batch, w):
        return vmap(f, ({"b": 0, "x": 1}, None), **options)(batch, w, scale=2.0)

    batch = {"x": torch.randn(4, 5), "b": [torch.randn(5)]}
    w = torch.randn(4, 2, requires_grad=True)
    got = compiled(run)(batch, w)
    want = loop(f, ({"b": 0, "x": 1}, None), options.get("out_dims", 0))(batch, w, scale=2.0)
    assert_same(got, want)
    assert_same(*(torch.autograd.grad(result["y"].square().sum(), w) for result in (got, want)))


@dataclasses.dataclass
class Pair:
    a: torch.Tensor
    b: torch.Tensor


@needs_newer_compiler
def test_compile_over_a_dataclass():
    pair = Pair(torch.randn(3, 2), torch.randn(3, 2))
    got = compiled(vmap(lambda p: Pair(p.a @ p.b, p.a)))(pair)
    assert_same((got.a, got.b), ((pair.a * pair.b).sum(1), pair.a))


Point = collections.namedtuple("Point", "x y")


def test_compile_over_named_tuples():
    point = Point(torch.randn(3, 2), torch.randn(3, 2))
    f = lambda p: (Point(p.y, p.x + 1), p.x.max(0))
    assert_same(compiled(vmap(f))(point), loop(f)(point))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_compile_a_reduction(reduce):
    xs = torch.randn(5, 3)
    want = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[reduce](xs.sin(), 0)
    assert_same(compiled(vmap(torch.sin, reduce=reduce, chunk_size=2))(xs), want)


@needs_newer_compiler
def test_compile_nested_maps_and_grad():
    f = torch.func.grad(lambda w, x: (w * x).sin().sum())
    ws, xs = torch.randn(2, 4), torch.randn(3, 4)
    got = compiled(vmap(vmap(f, (None, 0)), (0, None)))(ws, xs)
    assert_same(got, loop(loop(f, (None, 0)), (0, None))(ws, xs))


def test_compile_keeps_out_dims_none_honest():
    xs, w = torch.randn(3, 2), torch.randn(2)
    assert_same(compiled(vmap(lambda x: (x, w + 1), out_dims=(0, None)))(xs), (xs, w + 1))
    with pytest.raises(ValueError, match="depends on the example"):
        torch.compile(vmap(torch.sin, out_dims=None), backend="eager")(xs)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_compile_randomness_across_chunks(randomness):
    mapped = vmap(lambda x: x + torch.rand(2), randomness=randomness, chunk_size=2)
    distinct = len(compiled(mapped)(torch.zeros(5, 2)).unique(dim=0))
    assert distinct == (1 if randomness == "same" else 5)


def branches(x):
    return x.sqrt() if x > 0 else x * x


def test_a_split_breaks_the_graph_and_runs_eagerly():
    run = torch.compile(
        lambda xs: vmap(branches, fallback="error")(xs * 2) + 1, backend="aot_eager"
    )
    for _ in range(2):
        xs = torch.randn(6)
        assert_same(run(xs), loop(branches)(xs * 2) + 1)
    assert_same(torch.compile(vmap(branches), backend="aot_eager")(xs), loop(branches)(xs))


def fills(x):
    result = torch.zeros(2, 3)
    result[0] += x
    return result


@pytest.mark.parametrize(
    "func",
    [
        fills,
        lambda x: x[x > 0].sum(),
        lambda x: (x > 0).long().unique().sum(),
        lambda x: torch.sin(x, out=torch.empty(3)),
        lambda x: x.nonzero().sum(),
    ],
)
def test_writes_and_sizes_from_the_data_break_the_graph(func):
    xs = torch.randn(6, 3)
    run = torch.compile(lambda xs: vmap(func, fallback="error")(xs * 2) + 1, backend="aot_eager")
    assert_same(run(xs), loop(func)(xs * 2) + 1)
    assert native.depth() == 0 and levels.state.top is None


def test_a_split_in_one_function_does_not_stop_the_next_from_compiling():
    graphs, xs = [], torch.randn(6)
    backend = lambda graph, inputs: graphs.append(graph) or graph
    torch.compile(vmap(branches), backend=backend)(xs)
    assert_same(torch.compile(vmap(lambda x: x.cos()), backend=backend)(xs), xs.cos())
    assert "cos" in graphs[-1].code


def test_a_split_is_refused_in_a_full_graph():
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        compiled(vmap(branches))(torch.randn(6))


def test_a_compiled_map_can_be_mapped():
    inner, rows = torch.compile(vmap(torch.sin), backend="eager"), torch.randn(4, 2)
    assert_same(inner(rows), rows.sin())
    xs = torch.randn(3)
    assert_same(vmap(lambda x: x + inner(rows))(xs), xs[:, None, None] + rows.sin())


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=needs_newer_compiler)])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_export_with_a_dynamic_batch(strict, chunk_size):
    size = torch.export.Dim("size", min=2)
    program = torch.export.export(
        Calls(vmap(needs_our_rules, fallback="error", chunk_size=chunk_size)),
        inputs(),
        dynamic_shapes={"args": ({0: size}, {0: size})},
        strict=strict,
    )
    args = inputs(6)
    want = loop(needs_our_rules)(*args)
    assert_same(program.module()(*args), want)
    lowered = program.run_decompositions({})
    assert "batching" not in lowered.graph_module.code
    stored = io.BytesIO()
    torch.export.save(lowered, stored)
    assert_same(torch.export.load(stored).module()(*args), want)


@needs_newer_compiler
def test_strict_export_of_a_module_with_parameters():
    layer, xs = torch.nn.Linear(4, 2), torch.randn(3, 4)
    model = Calls(lambda xs: vmap(model.layer)(xs) + vmap(model.layer)(xs))
    model.layer = layer
    assert_same(torch.export.export(model, (xs,), strict=True).module()(xs), 2 * layer(xs))
    assert not native.requires_grad_allowed()


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx(mode):
    mapped = vmap(needs_our_rules, fallback="error", chunk_size=2)
    graph = make_fx(lambda x, s: mapped(x, s), tracing_mode=mode)(*inputs())
    args = inputs(5 if mode == "symbolic" else 3)
    assert_same(graph(*args), loop(needs_our_rules)(*args))


def test_make_fx_keeps_same_randomness_across_chunks():
    mapped = vmap(lambda x: x + torch.rand(2), randomness="same", chunk_size=2)
    graph = make_fx(lambda x: mapped(x))(torch.zeros(5, 2))
    assert len(graph(torch.zeros(5, 2)).unique(dim=0)) == 1


def test_make_fx_never_records_one_branch_as_the_function():
    with pytest.raises(RuntimeError, match="cannot be traced"):
        make_fx(lambda x: vmap(branches)(x))(torch.ones(3))


@pytest.mark.parametrize("chunk_size", [None, 2, "auto"])
def test_fake_tensors(chunk_size):
    with FakeTensorMode():
        got = vmap(needs_our_rules, fallback="error", chunk_size=chunk_size)(*inputs())
    assert [(x.shape, x.dtype) for x in got] == [((3, 1, 2, 4, 8), torch.float32)] * 2


def updates_rows(x, i):
    x = x * 1
    x[i] = x[2 - i]
    x[i] += 1
    old = x[i]
    x[i] = old * 2
    return x


def writes_through_a_row(x, i):
    x = x * 1
    x[i][0] = 3
    return x


def keeps_a_row(x, i):
    x = x * 1
    row = x[i]
    x *= 2
    return row


picks_rows = pytest.mark.skipif(torch.__version__ < "2.13", reason="it reads a 0-d index as an int")
ROWS = torch.arange(60.0).view(5, 3, 4), torch.tensor([0, 2, 1, 1, 0])


@picks_rows
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_rows_by_a_mapped_index(backend):
    assert_same(compiled(vmap(updates_rows), backend)(*ROWS), loop(updates_rows)(*ROWS))
    broken = torch.compile(vmap(writes_through_a_row), backend=backend)
    assert_same(broken(*ROWS), loop(writes_through_a_row)(*ROWS))


@picks_rows
@pytest.mark.parametrize("func", [writes_through_a_row, keeps_a_row])
@pytest.mark.parametrize("way", ["eager", "aot_eager"])
def test_a_row_that_is_no_view_is_refused_where_nothing_can_run_again(func, way):
    with pytest.raises(RuntimeError, match="has to share a change in place"):
        compiled(vmap(func), way)(*ROWS)
    assert native.depth() == 0 and levels.state.top is None
    assert_same(torch.vmap(torch.sin)(ROWS[0]), ROWS[0].sin())


def reads_before_it_assigns(x, i):
    x = x * 1
    x[i] = x[i].add_(1).div_(x.sum())
    return x


@pytest.mark.parametrize("func", [writes_through_a_row, keeps_a_row, reads_before_it_assigns])
def test_a_level_opened_by_hand_keeps_a_row_in_step(func):
    result, dim = restore_vmap(func, 0, 5, "error")(*ROWS)
    assert_same(result.movedim(dim, 0), loop(func)(*ROWS))


@picks_rows
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_graph_shows_a_write_into_a_row_at_once(backend):
    mapped = vmap(reads_before_it_assigns)
    assert_same(compiled(mapped, backend)(*ROWS), loop(reads_before_it_assigns)(*ROWS))


def writes_through_a_reshape(x):
    y = x * 1
    y.reshape(-1)[0] = 7
    return y


def writes_under_a_reshape(x):
    y = x * 1
    flat = y.flatten()
    y[0, 0] = 7
    return flat


@pytest.mark.parametrize("func", [writes_through_a_reshape, writes_under_a_reshape])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_graph_refuses_to_lose_a_write_through_a_reshape(func, backend):
    with pytest.raises(RuntimeError, match="has to share a change in place"):
        compiled(vmap(func, 1), backend)(torch.randn(3, 5, 4))
    assert native.depth() == 0 and levels.state.top is None


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_graph_may_write_into_a_reshape_whose_source_is_gone(backend):
    f, xs = lambda x: (x * 2).reshape(-1).relu_(), torch.randn(3, 5, 4)
    assert_same(compiled(vmap(f, 1), backend)(xs), loop(f, 1)(xs))


def test_a_graph_knows_that_a_mapped_tensor_requires_grad():
    def f(x):
        return x * 2 if x.sin().requires_grad else x * 3

    mapped = compiled(vmap(f))
    for xs in (torch.randn(3, 4), torch.randn(3, 4, requires_grad=True)):
        assert_same(mapped(xs), loop(f)(xs))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def test_compiling_keeps_the_backward_of_a_function():
    mapped, xs = vmap(lambda x: StraightThrough.apply(x)), torch.randn(3, 4)
    # From 2.16, the compiler itself refuses such a Function in a map.
    if torch.__version__ < "2.16":
        assert_same(compiled(mapped)(xs), xs.round())
    with pytest.raises(RuntimeError, match="backward of StraightThrough cannot be traced"):
        compiled(mapped)(xs.requires_grad_())
    torch.compile(mapped, backend="aot_eager")(xs).sum().backward()
    assert_same(xs.grad, torch.full((3, 4), 2.0))
