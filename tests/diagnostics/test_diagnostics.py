import itertools

import pytest
import torch
from torch import nn

from batching import check, custom_vmap, eval_shape, explain, extend, vmap


def branches(x):
    if x.sum() > 0:
        return x
    return -x


def fills(x):
    out = torch.zeros(2)
    out += x
    return out


XS = torch.tensor([[1.0, 2.0], [-1.0, -2.0], [3.0, 1.0]])


@pytest.mark.parametrize(
    ("f", "step", "words"),
    [
        (torch.sin, "direct", ["1 vectorised run of 3"]),
        (fills, "watched", ["written into a shared tensor", "out += x"]),
        (branches, "rejoined", ["for a bool", "test_diagnostics.py:11", "if x.sum() > 0:"]),
        (lambda x: x * len(str(x[0].item())), "loop", ["fallback", "for a float", "per_example"]),
    ],
)
def test_explain(f, step, words):
    mapped = vmap(f, fallback="error")
    for _ in range(2):
        report = explain(mapped, XS)
        assert report.step == step
        assert all(word in str(report) for word in words), report


@torch.library.custom_op("diagnostics_test::unruled", mutates_args=())
def unruled(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def test_explain_names_a_looped_operator():
    (finding,) = explain(vmap(unruled), XS).findings
    assert finding.kind == "operator" and "diagnostics_test::unruled" in finding.cause


@pytest.mark.parametrize("tool", [check, explain])
def test_only_mapped_functions_are_taken(tool):
    with pytest.raises(TypeError, match="branches is not a mapped function"):
        tool(branches, XS)


def test_check_passes_right_functions_and_leaves_arguments_alone():
    xs = XS.clone()
    check(vmap(lambda x: x.mul_(2)), xs)
    check(vmap(branches, out_dims=1, chunk_size=2), xs.requires_grad_())
    check(vmap(nn.Sequential(nn.Linear(2, 8), nn.Dropout()), randomness="different"), xs)
    check(vmap(lambda x, *, w: {"y": x @ w}, kwarg_dims=0, reduce="mean"), xs, w=xs)
    assert torch.equal(xs, XS) and xs.grad is None


FAULTS = {
    "values": (lambda xs: xs.flip(0) * 2, "other values"),
    "dtype": (lambda xs: xs.double() * 2, "dtype torch.float64"),
    "shape": (lambda xs: xs[:, None] * 2, r"shape \[3, 1, 2\]"),
    "gradient": (lambda xs: xs + xs.detach(), "gradient"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_check_names_the_operator_with_a_wrong_rule(fault):
    @torch.library.custom_op(f"diagnostics_test::wrong_{fault}", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_autograd(lambda ctx, g: g * 2)
    extend.register_rule(double)(lambda info, in_dims, xs: (FAULTS[fault][0](xs), 0))

    def f(x):
        y = double(x.sin())
        return y.cos()

    culprit = rf"wrong_{fault}\S* on \[2\] float32 \(mapped\)\n  at .*py:\d+\n    y = double"
    with pytest.raises(AssertionError, match=rf"{culprit}.*\nThere, .*{FAULTS[fault][1]}"):
        check(vmap(f), XS.clone().requires_grad_())


def test_check_names_a_wrong_custom_vmap_under_two_maps():
    @custom_vmap
    def centre(x):
        return x - x.mean()

    centre.register_vmap(lambda info, in_dims, xs: (xs - xs.mean(), in_dims[0]))
    with pytest.raises(AssertionError, match=r"first call that differs is centre on \[2\]"):
        check(vmap(vmap(lambda x: centre(x.exp()))), torch.randn(2, 3, 2))


def test_check_finds_a_difference_that_no_operator_makes():
    counter = itertools.count()
    with pytest.raises(AssertionError, match="Python around them"):
        check(vmap(lambda x: x * next(counter)), XS)


def test_eval_shape_of_inputs_larger_than_memory():
    layer = nn.Linear(1000, 7)
    for xs in torch.empty(10**9, 1000, device="meta"), torch.zeros(1).expand(10**9, 1000):
        got = eval_shape(vmap(lambda x: {"y": layer(x).half(), "n": None}, chunk_size="auto"), xs)
        assert (got["y"].shape, got["y"].dtype, got["n"]) == ((10**9, 7), torch.half, None)


def test_eval_shape_of_a_model_on_the_meta_device():
    model = nn.Linear(10**6, 10**6, device="meta")
    assert eval_shape(lambda x: model(x) + 1, torch.ones(2, 10**6)).shape == (2, 10**6)


def test_eval_shape_changes_nothing():
    norm, state, xs = nn.BatchNorm1d(2), torch.get_rng_state(), XS.clone()
    assert eval_shape(lambda x: norm(x.add_(1)) + torch.rand(2), xs).shape == (3, 2)
    assert norm.num_batches_tracked == 0 and norm.running_mean.eq(0).all()
    assert torch.equal(xs, XS) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("f", "bounds"),
    [
        (torch.nonzero, (12, 2)),
        (torch.unique, (12,)),
        (lambda x: x.masked_select(x > 0), (12,)),
        (lambda x: x[x[:, 0] > 0], (3, 4)),
        (lambda x: x[0].repeat_interleave(x[1]), (None,)),
        (lambda x: x[0].bincount(), (None,)),
    ],
)
def test_eval_shape_of_sizes_that_depend_on_the_data(f, bounds):
    got = eval_shape(f, torch.ones(3, 4, dtype=torch.long))
    assert isinstance(got.shape[0], torch.SymInt) and got.max_shape == bounds


def test_eval_shape_through_a_map_with_a_mask():
    assert eval_shape(vmap(lambda x: x[x > 0].sum()), XS).shape == (3,)


@pytest.mark.parametrize("f", [branches, vmap(branches), lambda x: x.numpy()])
def test_eval_shape_says_when_values_are_needed(f):
    with pytest.raises(RuntimeError, match=r"test_diagnostics.py:\d+ needs the values"):
        eval_shape(f, XS)
