"""Where a joined tensor, or a write into some rows, could be told from what the loop has."""

import functools
import logging

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from batching import cond, per_example, vmap, while_loop
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rejoin.checks import collector, examples, name

VALUES, value = collector()
GRADIENTS, gradient = collector()


def leaves(x):
    return x.clone().requires_grad_(), (2 * x).requires_grad_()


@value
def a_cache_that_the_function_makes(x):
    power = functools.cache(lambda n: x**n)
    return power(2) + 1 if x[0] > 0 else power(2) - 1


@value
def one_of_two_equal_constants(x):
    a, b = torch.zeros(6), torch.zeros(6)
    return (a if x[0] > 0 else b) is a


@value
def one_of_two_equal_tuples_or_ranges(x):
    pair = x, 1
    return (pair if x[0] > 0 else (x, 1)) is pair, range(0, 4 if x[1] > 0 else 3, 2).stop


@value
def a_write_through_an_expanded_tensor(x):
    rows = (x * 1).expand(3, 6) if x[0] > 0 else x.repeat(3, 1)
    rows[0] += 1
    return rows


@value
def a_number_beside_a_double(x):
    first = x[0].item() if x[0] > 0 else 0.1
    return torch.tensor([first, x[1]]) * 1e6 % 1


@value
def a_term_that_some_examples_add_in_place(x):
    a, b = leaves(x)
    optimiser, loss = torch.optim.SGD([a, b], lr=0.1, weight_decay=0.5), a.sum()
    if x[0] > 0:
        loss += b.sum()
    loss.backward()
    optimiser.step()
    return b.detach()


@value
def a_gradient_for_a_tensor_that_some_examples_change(x):
    hidden = leaves(x)[0] * 2
    early = hidden.sum()
    if x[0] > 0:
        hidden += 1
    return torch.autograd.grad(early + hidden.square().sum(), hidden)[0]


@value
def a_leaf_that_some_examples_freeze(x):
    a, b = leaves(x)
    if x[0] > 0:
        b.requires_grad_(False)
    (a * b).sum().backward()
    return a.grad if b.grad is None else b.grad * 3


@value
def a_gradient_for_the_end_of_a_while_loop(x):
    def body(x, loss):
        x = (x / 2).detach().requires_grad_()
        return x, x.square().sum()

    x = leaves(x)[0]
    x, loss = while_loop(lambda x, loss: loss > 1, body, (x, x.square().sum()))
    return torch.autograd.grad(loss + x.sum(), x)[0]


@value
def a_tensor_and_its_view_from_cond(x):
    def both():
        y = x * 2
        return y, y[:2]

    whole, part = cond(x[0] > 0, both, both)
    whole += 1
    return part


def _is_same(a, b):
    return a is b


@value
def a_helper_that_compares_identities(x):
    y = x * 1
    return _is_same(y, y if x[0] > 0 else y * 2)


@value
def a_list_that_a_tensor_extends(x):
    picked = [x[0]]
    if x[1] > 0:
        picked += x
    return sum(picked)


@value
def a_joined_tensor_that_becomes_a_leaf(x):
    a = x.clone()
    chosen = (a if x[0] > 0 else x * 2).requires_grad_()
    return torch.autograd.grad((chosen * a).sum(), chosen)[0]


@value
def a_list_from_cond(x):
    items = [x]
    cond(x[0] > 0, lambda: items, lambda: [x]).append(x)
    return len(items)


@value
def a_float_from_per_example(x):
    return per_example(lambda v: v[0].item() / 3)(x) * x * 1e6 % 1


@value
def floats_from_a_closure_of_per_example(x):
    third, half = per_example(lambda: (x[0].item() / 3, x[1].item() / 2))()
    return (third + half) * x * 1e6 % 1


@value
def a_write_by_per_example_in_a_branch(x):
    y, seen = x * 1, []
    if x[0] > 0:
        per_example(Tensor.neg_)(y)
    per_example(lambda v: seen.append(1) or v)(x)
    return y * len(seen)


@value
def two_views_written_at_once(x):
    y = x * 1
    if x[0] > 0:
        torch._foreach_add_([y, y[:2]], 1.0)
    return y


@value
def an_error_of_an_inner_map(x):
    def checked(v):
        if v > 1:
            raise ValueError
        return v

    try:
        return vmap(checked, fallback="allow")(x)
    except ValueError:
        return x * 0


@value
def counts_that_an_inner_map_changes(x):
    counts = {"all": 0, "positive": 0}

    def count(v):
        counts["all"] += 1
        if v > 0:
            counts["positive"] += 1
        return v

    vmap(count, fallback="allow")(torch.cat([x, x.abs()]))
    return counts


@value
def inner_results_whose_shape_depends_on_the_outer_example(x):
    return vmap(lambda v: v.repeat(2) if x[0] > 0 else v[None], fallback="allow")(x).sum()


@pytest.mark.parametrize("f", VALUES, ids=name)
def test_values(f):
    assert_like_loop(f, examples()[0], fallback="allow")


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


@gradient
def a_backward_that_makes_something_of_zero(x):
    hidden = Normalised.apply(x)
    return hidden * 2 if x[0] > 0 else x * 3


class Penalised(Normalised):
    @staticmethod
    def backward(ctx, grad):
        return grad + 0.1


@gradient
def a_backward_that_adds_to_a_gradient_of_zero(x):
    hidden = Penalised.apply(x)
    return (hidden.sum() - 3).relu() * (2 if x[0] > 0 else 3) if x[1] > 0 else hidden[0] * 0


@gradient
def before_a_nested_map(x):
    return vmap(lambda root, y: root * 2 if y > 0 else y)(x[:1].sqrt(), x[:1])


@gradient
def before_per_example(x):
    return per_example(lambda root, x: root if x[0] > 0 else x[1] * 2)(x[0].sqrt(), x)


@gradient
def a_checkpoint_that_reads_a_variable_which_differs(x):
    activation = torch.sin if x[0] > 0 else torch.cos
    return checkpoint(lambda v: activation(v) * v, x, use_reentrant=False)


@pytest.mark.parametrize("f", GRADIENTS, ids=name)
def test_gradients(f):
    assert_like_loop(f, examples()[0].relu().requires_grad_(), fallback="allow")


def test_arguments_that_overlap_across_examples():
    ours, theirs = torch.ones(9), torch.ones(9)
    vmap(Tensor.add_, fallback="allow")(ours[1:], ours[:-1])
    loop(Tensor.add_)(theirs[1:], theirs[:-1])
    assert_same(ours, theirs)


def test_no_number_is_left_in_an_object_of_a_library():
    logger = logging.getLogger("levels")

    def f(x):
        logger.level = 10 if x[0] > 0 else 20
        return x * logger.level

    assert_like_loop(f, examples()[0])
    assert type(logger.level) is int


def root_of_a_constant(x):
    return (x[0] if x[0] > 0 else x.new_zeros(())).sqrt() * x[1]


def power_of_a_count(x):
    return x.relu() ** (1 if x[0] > 0 else 2)


def root_of_a_sum_in_place(x):
    total = x.new_zeros(())
    if x[0] > 0:
        total += x[0]
    return total.sqrt() + x[1] ** 2


def test_a_tangent_that_only_some_examples_write():
    xs, f = examples()[0], root_of_a_sum_in_place
    found = [torch.func.jvp(call(f), (xs,), (xs,)) for call in (vmap, loop)]
    assert_same(*found)


def test_the_search_for_poles_under_automatic_chunks():
    def f(x):
        y = x * 2.0
        return y if x[0] > 0 else -y

    assert_like_loop(f, examples(grad=True)[0], chunk_size="auto")


@pytest.mark.parametrize("f", [root_of_a_constant, power_of_a_count], ids=name)
def test_forward_and_second_derivatives(f):
    def derivatives(call):
        xs = data.clone().requires_grad_()
        (first,) = torch.autograd.grad(call(xs).sum(), xs, create_graph=True)
        tangent = torch.func.jvp(call, (data,), (torch.ones_like(data),))[1]
        return tangent, torch.autograd.grad(first.square().sum(), xs)

    data = examples()[0]
    assert_same(derivatives(vmap(f, fallback="error")), derivatives(loop(f)))


def test_a_pole_in_a_map_that_a_backward_pass_runs():
    def f(x):
        root = x[0].sqrt()
        return root if x[0] > 0 else x[1] * 2

    def slopes(call):
        def hook(grad):
            with torch.enable_grad():
                xs = data.clone().requires_grad_()
                found.append(torch.autograd.grad(call(xs).sum(), xs)[0])

        found, start = [], torch.ones((), requires_grad=True)
        (middle := start * 2).register_hook(hook)
        torch.autograd.grad(middle * 2, start)
        return found

    data = examples()[0].relu()
    assert_same(slopes(vmap(f, fallback="error")), slopes(loop(f)))
