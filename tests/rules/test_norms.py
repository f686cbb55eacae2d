import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, stack_module_state

from batching import vmap
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rules.layers import assert_any_mapping, randn, scalar

LAYERS = {
    "batch": lambda: nn.BatchNorm1d(3, momentum=0.3).double(),
    "instance": lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True).double(),
}
both_layers = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def ours(func, *dims, **options):
    return vmap(func, *dims, fallback="error", **options)


def assert_moves_like_loop(model, run, mapper=ours):
    """`run(mapper, model)` gives the loop's results and leaves the loop's statistics."""
    twin = copy.deepcopy(model)
    for _ in range(2):
        assert_same(run(mapper, model), run(loop, twin))
        assert_same(dict(model.named_buffers()), dict(twin.named_buffers()))


@both_layers
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_shared_statistics(make, chunk_size):
    x = randn(5, 2, 3, 4)
    mapper = lambda f: ours(f, chunk_size=chunk_size)
    assert_moves_like_loop(make(), lambda m, model: m(model)(x), mapper)
    assert_moves_like_loop(make(), lambda m, model: m(lambda x: model(model(x) * 3))(x), mapper)
    model = make()
    assert_like_loop(model, x, wrt=model.parameters())


@both_layers
def test_a_shared_input_moves_them_once_for_each_example(make):
    x = randn(5, 2, 3, 4)
    assert_moves_like_loop(make(), lambda m, model: m(lambda row: model(x[0]) + row)(x))


@both_layers
def test_groups_move_them_in_the_order_of_the_examples(make):
    x, flags = randn(24, 2, 3, 4), torch.arange(24) % 3 == 0

    def run(mapper, model):
        def f(x, flag):
            y = model(x)
            return model(y * 2) if flag else y

        return mapper(f)(x, flags)

    assert_moves_like_loop(make(), run)


@both_layers
def test_nested_maps(make):
    x = randn(2, 3, 2, 3, 4)
    assert_moves_like_loop(make(), lambda m, model: m(lambda x: m(model)(model(x[0]) + x))(x))


@both_layers
def test_gradients_inside_the_map(make):
    x = randn(4, 2, 3, 4).detach()

    def functional(mapper, model):
        loss = lambda params, buffers, x: scalar(functional_call(model, (params, buffers), x))
        state = dict(model.named_parameters()), dict(model.named_buffers())
        return mapper(grad(loss), (None, None, 0))(*state, x)

    def plain(mapper, model):
        return mapper(lambda x: torch.autograd.grad(scalar(model(x)), model.weight))(x)

    assert_moves_like_loop(make(), functional)
    assert_moves_like_loop(make(), plain)


@both_layers
@pytest.mark.parametrize("order", ["alone", "models outside", "models inside"])
def test_mapped_statistics(make, order):
    models, x = [make() for _ in range(2)], randn(3, 2, 3, 4)
    f = lambda state, x: functional_call(models[0], state, x)
    results = []
    for mapper in ours, loop:
        state = stack_module_state(models)
        if order == "alone":
            results.append((mapper(f)(state, x[:2]), state))
        else:
            dims = [(0, None), (None, 0)][:: 1 if order == "models inside" else -1]
            results.append((mapper(mapper(f, dims[0]), dims[1])(state, x), state))
    assert_same(*results)


@both_layers
def test_statistics_made_inside_belong_to_one_example(make):
    model = make()

    def f(x):
        buffers = {name: value.clone() for name, value in model.named_buffers()}
        return functional_call(model, buffers, x), buffers

    assert_like_loop(f, randn(3, 2, 3, 4))


def test_a_run_that_fails_leaves_no_trace():
    model = LAYERS["batch"]()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ZeroDivisionError):
        vmap(lambda x: (model(x), 1 / 0))(randn(3, 2, 3))
    assert_same(model.state_dict(), before)


def test_what_depends_on_the_order_falls_back():
    x, mapper = randn(4, 2, 3), lambda f: vmap(f, fallback="allow")
    cumulative = nn.BatchNorm1d(3, momentum=None).double()
    assert_moves_like_loop(cumulative, lambda m, model: m(model)(x), mapper)
    train_then_evaluate = lambda m, model: m(lambda x: model.train()(x) + model.eval()(x))(x)
    assert_moves_like_loop(LAYERS["batch"](), train_then_evaluate, mapper)


def test_an_empty_batch_moves_nothing():
    model = LAYERS["batch"]()
    before = copy.deepcopy(model.state_dict())
    assert vmap(model)(randn(0, 2, 3)).shape == (0, 2, 3)
    assert_same(model.state_dict(), before)


NORMS = {
    "training": lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
    "evaluating": lambda x, w, b: F.batch_norm(x, b.detach(), w.detach().exp(), w, b),
    "instance": lambda x, w, b: F.instance_norm(x, None, None, w, b),
    "group": lambda x, w, b: F.group_norm(x.mT, 2, w, b),
    "layer": lambda x, w, b: F.layer_norm(x, (4,), w, b),
    "rms": lambda x, w, b: F.rms_norm(x, (4,), w) + b,
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_any_mapping(norm):
    args = randn(3, 2, 4, 4), randn(3, 4), randn(3, 4)
    assert_any_mapping(norm, *args)
    assert_like_loop(norm, *(x.movedim(0, -1).contiguous() for x in args), in_dims=-1)


@pytest.mark.parametrize("name", ["training", "evaluating", "group", "layer"])
def test_low_precision_input_with_float32_parameters(name):
    x, w, b = randn(3, 2, 4, 4, dtype=torch.bfloat16), *randn(2, 3, 4, dtype=torch.float32)
    assert_any_mapping(NORMS[name], x, w, b, tol=0.1)


@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
@pytest.mark.parametrize("dims", [(0, 0, None), (0, None, 0)])
def test_one_statistic_mapped_and_one_shared(norm, dims):
    x, results = torch.randn(2, 2, 3, 4), []
    for mapper in ours, loop:
        stats = [torch.ones(2, 3) if dim == 0 else torch.ones(3) for dim in dims[1:]]
        results.append(
            (mapper(lambda *args: norm(*args, None, None, True), dims)(x, *stats), stats)
        )
    assert_same(*results)


def test_forward_mode_columns_move_nothing_more():
    x = randn(3, 2, 3, 4).detach()
    assert_moves_like_loop(LAYERS["instance"](), lambda m, model: m(torch.func.jacfwd(model))(x))


def test_looped_examples_take_their_turn_among_the_vectorised():
    x, flags = randn(24, 2, 3).detach(), torch.arange(24) % 8 == 3

    def run(mapper, model):
        return mapper(lambda x, flag: model(x * x.sum().item() if flag else x))(x, flags)

    assert_moves_like_loop(LAYERS["batch"](), run, lambda f: vmap(f, fallback="allow"))


def test_forward_derivatives_of_group_norm_with_mapped_weights():
    def f(x, weight):
        norm = lambda x, weight: F.group_norm(x, 2, weight)
        return torch.func.jvp(norm, (x, weight), (x.cos(), weight.sin()))

    assert_like_loop(f, torch.randn(3, 2, 6, 3), torch.randn(3, 6), tol=1e-4)
