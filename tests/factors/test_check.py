import functools

import pytest
import torch
from torch import nn

import batching
from batching import check, vmap
from tests.factors.models import made

FUNCTIONS = [
    batching.per_sample_grad,
    functools.partial(batching.per_sample_grad_norm, by_parameter=True),
    functools.partial(batching.clipped_grad_sum, max_norm=1.0, return_norms=True),
    functools.partial(batching.private_backward, max_norm=1.0, noise_multiplier=1, batch_size=4),
    batching.factored_grad,
    functools.partial(batching.factored_grad, return_losses=True, chunk_size=3),
]


@torch.library.custom_op("check_tests::identity", mutates_args=())
def identity(x: torch.Tensor, error: float) -> torch.Tensor:
    return x.clone()


identity.register_autograd(lambda ctx, grad: (grad, None))
identity.register_vmap(lambda info, in_dims, x, error: (x * (1 + error), in_dims[0]))


def off_by(error):
    """The identity, with a rule that is not quite."""
    return lambda x: identity(x, error)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("make", FUNCTIONS)
def test_passes_gradient_functions(make, autocast):
    model, loss, batch = made("Mixed")
    check(make(torch.autocast("cpu", enabled=autocast)(loss), model), batch(4, 3))
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("make", FUNCTIONS)
def test_finds_a_wrong_gradient(make):
    model, wrong = nn.Linear(3, 2), off_by(0.01)
    with pytest.raises(AssertionError, match="differs from the loop"):
        check(make(lambda x: model(wrong(x)).sin().sum(), model), torch.randn(4, 3))


def test_leaves_the_batch_alone_and_takes_shared_entries():
    model, x = nn.Linear(3, 2), torch.ones(4, 3)
    function = batching.per_sample_grad(lambda x, *, s: (model(x.mul_(2)) * s).sum(), model)
    check(function, x, s=batching.shared(torch.randn(2)))
    assert x.eq(1).all()
    with pytest.raises(ValueError, match="is empty"):
        check(function, x[:0], s=1)


def test_allows_the_rounding_of_tf32_only_where_it_is_on():
    function, x = vmap(off_by(1e-3)), torch.randn(4, 3, requires_grad=True)
    with pytest.raises(AssertionError):
        check(function, x)
    try:
        torch.set_float32_matmul_precision("high")
        check(function, x)
        with pytest.raises(AssertionError):
            check(vmap(off_by(0.1)), x)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_under_another_default_device():
    model, x = nn.Linear(3, 2), torch.randn(4, 3, requires_grad=True)
    with torch.device("meta"):
        check(vmap(model), x)
        for make in FUNCTIONS:
            check(make(lambda x: model(x).sin().sum(), model), x)
        with pytest.raises(AssertionError, match="other values"):
            check(vmap(off_by(0.1)), x)
