"""What a result or an example shows of the memory under it."""

import copy

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from torch import nn

from batching import FallbackError, vmap
from tests.oracle import assert_like_loop, assert_same, loop

ALIASES = {
    "the input": lambda x: x,
    "a view": lambda x: x.flatten()[1:],
    "a built-in view": torch.flatten,
    "one tensor twice": lambda x: (y := x + 1, y.T),
    "an expansion": lambda x: x.sum().expand(3),
}


@pytest.mark.parametrize("options", [{}, {"chunk_size": 8}, {"out_dims": 1}], ids=str)
@pytest.mark.parametrize("func", ALIASES.values(), ids=ALIASES)
def test_a_write_into_a_result_changes_nothing_else(func, options):
    x = torch.randn(5, 2, 3)
    before = x.clone()
    got, want = vmap(func, **options)(x), loop(func, 0, options.get("out_dims", 0))(x)
    for result in got, want:
        (result[0] if isinstance(result, tuple) else result)[0, 0] += 1
    assert_same((got, x), (want, before))


def test_a_compiled_result_is_no_view_of_the_input():
    x = torch.zeros(3, 2)
    torch.compile(vmap(lambda row: row[:1]), backend="aot_eager", fullgraph=True)(x).add_(1)
    assert not x.any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_breaks_where_it_would_see_the_batch(dynamic):
    torch.compiler.reset()
    w, x = torch.randn(3, 5, requires_grad=True), torch.randn(3, 4, 5)
    for func in (
        lambda x: x if (x * w).grad_fn is None else 2 * x,
        lambda x: (x * 1).as_strided((3, 2), (2, 1)),
    ):
        mapped = torch.compile(
            vmap(func, 1, fallback="allow"), backend="aot_eager", dynamic=dynamic
        )
        assert_same(mapped(x), loop(func, 1)(x))


def test_strides_are_those_of_one_example():
    def func(x, k):
        y, column = x * 1, torch.arange(12.0).view(3, 4)[:, k]
        return torch.tensor([*y.stride(), y.is_contiguous(), *column.stride(), *x.stride()])

    assert_like_loop(func, torch.randn(3, 4, 5), torch.arange(4), in_dims=(1, 0))


def test_base_and_version_are_those_of_one_example():
    def func(x):
        y = x * 1
        y[1:].add_(1)
        return torch.tensor([y[1:]._base is y, y._version])

    assert_like_loop(func, torch.randn(3, 4), fallback="allow")


def test_the_text_of_a_tensor_is_that_of_one_example():
    assert_like_loop(lambda k: torch.tensor(len(str(k))), torch.tensor([1, 20, 1, 300]))
    x = torch.tensor([[1.0], [2.25]])
    assert_like_loop(lambda x: torch.tensor(len(f"{x} {x!r}")), x, fallback="allow")


def test_a_row_follows_a_write_in_inference_mode():
    def func(k):
        with torch.inference_mode():
            table = torch.arange(12.0).view(6, 2)
            row = table[k]
            table += 1
            table[2] = 0
            return row.clone()

    assert_like_loop(func, torch.arange(6))


def test_an_operand_that_overlaps_its_target_is_read_as_in_a_plain_call():
    def scale(m, k):
        m = m.clone()
        m[:, k] *= m[0, k]
        return m

    def add_rows(m, k):
        m = m.clone()
        m[k] += m[2 - k]
        m[k] += m[0]
        return m

    m, k = torch.randn(3, 3, 3), torch.arange(3)
    assert_like_loop(scale, m, k, fallback="allow")
    assert_like_loop(add_rows, m, k)
    with pytest.raises(FallbackError, match="Clone the right side"):
        vmap(scale, fallback="error")(m, k)


def _fill_later(x):
    stages = x.expand(2, -1).clone()
    early = (stages[:1] * x).sum(0)
    stages.data[1] = 1.0
    return early * stages[1]


def test_autograd_overlooks_a_write_through_data():
    def slope(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(_fill_later(x).sum(), x)[0]

    assert_like_loop(_fill_later, torch.randn(4, 3, requires_grad=True))
    assert_like_loop(slope, torch.randn(4, 3))


def test_parameters_from_a_vector_share_its_memory():
    base = nn.Linear(2, 1)

    def func(vector):
        layer, vector = copy.deepcopy(base), vector.clone()
        nn.utils.vector_to_parameters(vector, layer.parameters())
        vector += 1
        (output := layer(torch.ones(2))).square().sum().backward()
        return output.detach(), layer.weight.grad

    assert_like_loop(func, torch.randn(5, 3))


def test_setting_the_data_of_an_argument_leaves_the_callers_tensor():
    def func(x):
        x.data = x + 1
        return x * 2

    x = torch.randn(4, 3)
    before = x.clone()
    assert_like_loop(func, x)
    assert_same(x, before)


class Pose(torch.Tensor):
    def position(self):
        return self[:2] + 1


def test_an_example_keeps_its_class():
    poses = torch.randn(3, 4).as_subclass(Pose)
    assert type(assert_like_loop(lambda pose: (pose * 2).position(), poses)) is Pose


@pytest.mark.parametrize("own_leaf", [False, True])
def test_a_backward_pass_frees_its_graph(own_leaf):
    w = torch.randn(3, requires_grad=True)

    def func(x, retain):
        loss = (w * (x.clone().requires_grad_() if own_leaf else x)).exp().sum()
        loss.backward(retain_graph=retain)
        loss.backward()
        return loss.detach()

    x = torch.randn(4, 3)
    with pytest.raises(RuntimeError, match="a second time"):
        vmap(func)(x, retain=False)
    w.grad = None
    vmap(func, fallback="error")(x, retain=True)
    assert_same(w.grad, 2 * (x * (w * x).exp()).sum(0))


def test_a_kernel_error_names_its_example_and_keeps_the_work_before_it():
    table, totals = torch.arange(3.0), torch.zeros(4)
    with pytest.raises(IndexError) as caught:
        vmap(lambda total, k: total.add_(1) + table[k], fallback="error")(
            totals, torch.tensor([0, 1, 5, 2])
        )
    assert "example 2" in caught.value.__notes__[0]
    assert totals.tolist() == [1, 1, 1, 0]


def test_a_write_reaches_the_members_of_a_lazy_stack():
    members = [TensorDict(a=torch.full((2,), float(n)), b=torch.ones(())) for n in range(3)]
    stack = LazyStackedTensorDict(*members)
    mapped = vmap(lambda entries: entries["a"].add_(entries["b"]).sum(), fallback="error")
    assert mapped(stack).tolist() == [2, 4, 6]
    assert [member["a"][0] for member in members] == [1, 2, 3]


def test_one_tensordict_takes_out_dims_in_a_tuple():
    entries = TensorDict(a=torch.randn(3, 2), batch_size=[3])
    assert_same(vmap(lambda x: x.apply(torch.sin), (0,), (0,))(entries)["a"], entries["a"].sin())


@pytest.mark.parametrize("in_dim", [0, 1])
@pytest.mark.parametrize("chunk_size", [None, 1])
def test_a_lazy_stack_comes_back_as_one_and_keeps_its_lock(in_dim, chunk_size):
    members = [TensorDict(a=torch.randn(2, 4), batch_size=[2]) for _ in range(3)]
    stack = LazyStackedTensorDict(*members)
    mapped = vmap(lambda x: x.set("b", x["a"].sin()), in_dim, (1,), chunk_size=chunk_size)
    got = mapped(stack)
    assert isinstance(got, LazyStackedTensorDict)
    assert_same(got["b"], stack["a"].sin().movedim(in_dim, 1))
    with pytest.raises(RuntimeError, match="locked"):
        mapped(stack.lock_())
