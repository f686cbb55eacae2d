"""A parameter that the loop's gradient reaches gets that gradient, whatever the road."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from batching import FallbackWarning, hessian, jacfwd, jacrev, per_sample_grad, vmap
from tests.gradients.loop import assert_gradients_match, loop_grads, wavy
from tests.oracle import assert_like_loop

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")


@pytest.fixture
def model():
    block = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Sigmoid(), nn.Linear(3, 3))
    return nn.Sequential(nn.Linear(3, 3), block)


@pytest.fixture
def x():
    return torch.randn(5, 3)


def rerunning(block, source):
    """A block as an adjoint solver runs it. `source` is where `backward` finds the weights."""

    class Rerun(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *weights):
            ctx.save_for_backward(x, *weights * (source == "saved"))
            ctx.weights = list(weights) * (source == "attribute")
            return block(x)

        @staticmethod
        def backward(ctx, seed):
            x, *weights = *ctx.saved_tensors, *ctx.weights
            again = torch.is_grad_enabled()
            with torch.enable_grad():
                x = x if again else x.detach().requires_grad_()
                wanted = [x, *(weights or block.parameters())]
                return torch.autograd.grad(block(x), wanted, seed, None, again, allow_unused=True)

    return lambda x: Rerun.apply(x, *block.parameters())


SOURCES = pytest.mark.parametrize("source", ["saved", "attribute", "module"])


@SOURCES
def test_a_backward_that_runs_its_module_again(model, x, source):
    block = rerunning(model[1], source)
    assert_gradients_match(wavy(lambda x: block(model[0](x))), model, x)


@SOURCES
@pytest.mark.parametrize("twice", [False, True])
def test_that_backward_inside_a_map(model, x, source, twice):
    block, weights = rerunning(model[1], source), list(model.parameters())

    def gradients(x):
        found = torch.autograd.grad(block(model[0](x)).sin().sum(), weights, create_graph=twice)
        return torch.autograd.grad(found[2].square().sum(), weights) if twice else found

    assert_like_loop(gradients, x)


def test_the_adjoint_method_of_torchdiffeq(model, x):
    torchdiffeq = pytest.importorskip("torchdiffeq")

    class Field(nn.Sequential):
        def forward(self, t, y):
            return super().forward(y)

    field, times = Field(*model[1]), torch.tensor([0.0, 0.5, 1.0])
    loss = wavy(lambda x: torchdiffeq.odeint_adjoint(field, model[0](x), times, method="rk4"))
    assert_gradients_match(loss, model, x, fallback="allow")


def test_a_backward_that_fills_grad_for_a_weight_that_forward_never_showed(model, x):
    weight, frozen = model[1][0].weight, model[1][0].weight.detach().clone()

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ frozen

        @staticmethod
        def backward(ctx, seed):
            with torch.enable_grad():
                (ctx.saved_tensors[0].detach() @ weight).backward(seed)
            return seed @ frozen.T

    with pytest.warns(FallbackWarning, match=r"reaches 1\.0\.weight by itself"):
        got = per_sample_grad(wavy(lambda x: Product.apply(model[0](x))), model)(x)
    assert weight.grad is None
    assert_close(got, loop_grads(wavy(lambda x: model[0](x) @ weight), model, x)[0])


def test_a_hook_that_trains_a_side_branch(model, x):
    def loss(x):
        hidden = model[0](x)
        guess = model[1](hidden.detach())
        hidden.register_hook(torch.enable_grad()(lambda g: (guess - g).square().sum().backward()))
        return hidden.sin().sum()

    def both(x):
        hidden = model[0](x)
        return (
            hidden.sin().sum() + (model[1](hidden.detach()) - hidden.cos().detach()).square().sum()
        )

    got = per_sample_grad(loss, model, fallback="allow")(x)
    assert_close(got, loop_grads(both, model, x)[0])


def test_a_step_of_meta_learning_through_a_layer_norm(model, x):
    model[1][2] = nn.LayerNorm(3)
    model, x = model.double(), x.double()

    def loss(x):
        weights = dict(model.named_parameters())
        grads = torch.autograd.grad(wavy(model)(x), list(weights.values()), create_graph=True)
        moved = {name: weights[name] - 0.1 * grad for name, grad in zip(weights, grads)}
        return torch.func.functional_call(model, moved, x).cos().sum()

    assert_gradients_match(loss, model, x)


def test_a_custom_operator_whose_backward_runs_the_module_again(model, x):
    layer = model[1][0]

    @torch.library.custom_op("roads::layer", mutates_args=())
    def operator(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x @ weight.T

    def backward(ctx, seed):
        x, weight = ctx.saved_tensors
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(x @ layer.weight.T, [x, weight], seed, allow_unused=True)

    def keep(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    operator.register_autograd(backward, setup_context=keep)
    loss = wavy(lambda x: operator(model[0](x), layer.weight))
    assert_gradients_match(loss, model, x, fallback="allow")


def test_a_reentrant_checkpoint_after_layers_that_are_left_out(model, x):
    loss = wavy(lambda x: checkpoint(model[1], model[0](x), use_reentrant=True))
    got = per_sample_grad(loss, model, parameters="1.*", fallback="error")(x)
    want = loop_grads(wavy(model), model, x)[0]
    assert_close(got, {name: rows for name, rows in want.items() if name.startswith("1.")})


@needs_torchscript
@pytest.mark.parametrize("plain_calls", [0, 3])
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_before_and_after_it_is_optimised(model, x, how, plain_calls):
    twin = copy.deepcopy(model)
    # Modules of one shape would share their executor with those of the other cases.
    twin.unique = how, plain_calls
    scripted = torch.jit.script(twin) if how == "script" else torch.jit.trace(twin, x)
    for _ in range(plain_calls):
        scripted(x)
    mapped, weights = vmap(scripted, fallback="error"), list(scripted.parameters())
    want = loop_grads(wavy(model), model, x)[0]
    for _ in range(3):
        total = torch.autograd.grad((mapped(x) + 0.3).sin().sum(), weights)
        assert_close(total, [rows.sum(0) for rows in want.values()])
        for transform in jacfwd, jacrev:
            assert_close(transform(scripted, fallback="error")(x[0]), jacobian(model, x[0]))
        assert_close(hessian(scripted)(x[0]), hessian(model)(x[0]))
        assert_close(per_sample_grad(wavy(scripted), scripted, fallback="allow")(x), want)
        inner = vmap(lambda x: torch.autograd.grad(wavy(scripted)(x), weights), fallback="allow")
        assert_close(inner(x), list(want.values()))
    assert_close(loop_grads(wavy(scripted), scripted, x)[0], want)


@needs_torchscript
def test_a_scripted_function_takes_parameters_keywords_and_defaults(model, x):
    @torch.jit.script
    def scaled(x, weight, power: int = 2, shift: float = 0.5):
        return (x @ weight + shift).tanh() ** power

    for _ in range(3):
        assert_gradients_match(wavy(lambda x: scaled(x, model[0].weight, shift=1.0)), model, x)
