import functools
import itertools
import warnings

import pytest
import torch
from torch import Tensor

from batching import FallbackError, FallbackWarning, vmap
from batching.extend import (
    default_decompositions,
    get_decompositions,
    register_decomposition,
    register_rule,
    remove_decompositions,
)
from batching.rules import public, registry
from tests import oracle
from tests.oracle import assert_same, loop
from tests.processes import run_python

aten = torch.ops.aten
# These tests count the calls of a rule.
assert_like_loop = functools.partial(oracle.assert_like_loop, pair=None)
_numbers = itertools.count()

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.fixture(autouse=True)
def forget_registrations(monkeypatch):
    monkeypatch.setattr(public, "_decompositions", {})
    before = {name: list(chain) for name, chain in registry.handlers.items()}
    yield
    for name, chain in registry.handlers.items():
        chain[:] = [x for x in chain if not x.from_user or x in before.get(name, ())]


def new_name():
    return f"extend_test::centre{next(_numbers)}"


def define(name=None):
    @torch.library.custom_op(name or new_name(), mutates_args=())
    def centre(x: Tensor, scale: float = 1.0) -> Tensor:
        return (x - x.mean()) * scale

    return centre


def centre_rule(calls, label="rule"):
    def rule(info, in_dims, x, scale=1.0):
        calls.append(label)
        x = x.movedim(in_dims[0], -1)
        return (x - x.reshape(-1, info.batch_size).mean(0)) * scale, -1

    return rule


def test_custom_operator_follows_the_fallback_policy():
    centre, xs = define(), torch.randn(3, 4)
    with pytest.warns(FallbackWarning, match="extend_test::centre"):
        assert_like_loop(centre, xs, fallback="warn")
    with pytest.raises(FallbackError, match="register_rule"):
        vmap(centre, fallback="error")(xs)
    assert_like_loop(vmap(centre, fallback="allow"), torch.randn(2, 3, 4), fallback="allow")


def test_custom_operators_that_write_or_return_lists_are_looped():
    @torch.library.custom_op(new_name(), mutates_args=("x",))
    def shift(x: Tensor, by: list[Tensor]) -> list[Tensor]:
        x.add_(by[0].sum())
        return [x * 2, by[1].flip(0)]

    def func(x, y):
        x = x.clone()
        return *shift(x, [y, torch.arange(2.0)]), x

    assert_like_loop(func, torch.randn(3, 4), torch.randn(2, 3), in_dims=(0, 1), fallback="allow")


@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("form", ["object", "name", "packet", "overload", "list"])
def test_rule_holds_only_inside_our_levels(form, used_before):
    name, calls, xs = new_name(), [], torch.randn(4, 3)
    centre = define(name)
    packet = getattr(torch.ops.extend_test, name.partition("::")[2])
    if used_before:
        vmap(centre, fallback="allow")(xs)
    forms = {"object": centre, "name": name, "packet": packet, "overload": packet.default}
    rule = centre_rule(calls)
    assert register_rule(forms.get(form, [packet]))(rule) is rule
    assert_like_loop(lambda x: centre(x, 2.0), xs, in_dims=1)
    assert len(calls) == 1
    assert_same(torch.vmap(centre)(xs), loop(centre)(xs))
    assert len(calls) == 1


def test_rule_nests_and_the_later_one_wins():
    centre, calls = define(), []
    register_rule(centre, centre_rule(calls, "old"))
    register_rule(centre, centre_rule(calls, "new"))
    xs = torch.randn(2, 3, 4)
    assert_same(vmap(vmap(centre), fallback="error")(xs), loop(loop(centre))(xs))
    assert calls == ["new"]


def test_rule_wins_over_the_native_kernel_in_every_form():
    seen = []

    @register_rule(aten.mul.Tensor)
    def rule(info, in_dims, x, y):
        seen.append((info.batch_size, info.randomness, in_dims, y))
        return x * y, 0

    xs = torch.randn(3, 2)
    assert_like_loop(lambda x: (x * 2, x.clone().mul_(3), torch.mul(x, 4, out=x.clone())), xs)
    assert seen == [(3, "error", (0, None), y) for y in (2, 3, 4)]


@pytest.mark.parametrize("used_before", [False, True])
def test_rule_given_to_pytorch_is_used(used_before):
    centre, calls, xs = define(), [], torch.randn(3, 4)
    if used_before:
        vmap(centre, fallback="allow")(xs)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.library.register_vmap(centre, centre_rule(calls))
    assert_like_loop(centre, xs)
    assert len(calls) == 1


@pytest.mark.parametrize("ours_first", [False, True])
def test_each_vmap_takes_its_own_rule(ours_first):
    centre, calls, xs = define(), [], torch.randn(3, 4)
    steps = [(torch.library.register_vmap, "theirs"), (register_rule, "ours")]
    for register, label in steps[:: -1 if ours_first else 1]:
        register(centre, centre_rule(calls, label))
        vmap(torch.sin)(xs)
    vmap(centre)(xs)
    torch.vmap(centre)(xs)
    assert calls == ["ours", "theirs"]


def test_operator_defined_anew():
    name, calls, xs = new_name(), [], torch.randn(3, 4)
    for label in ("first", None, "second", "third"):
        centre = define(name)
        if label is None:
            with pytest.raises(FallbackError):
                vmap(centre, fallback="error")(xs)
        else:
            centre.register_vmap(centre_rule(calls, label))
            assert_like_loop(centre, xs)
    assert calls == ["first", "second", "third"]


def test_rule_of_an_autograd_function_is_used():
    calls = []

    class Centre(torch.autograd.Function):
        forward = staticmethod(lambda x: x - x.mean())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        vmap = staticmethod(centre_rule(calls))

    assert_like_loop(Centre.apply, torch.randn(3, 4))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (lambda x: x, TypeError, "returns a pair"),
        (lambda x: (x, 1), ValueError, "no dim of size 3"),
        (lambda x: (x, 2), ValueError, "out_dim 2"),
        (lambda x: ((x, x), (0,)), ValueError, "2 outputs and 1 out_dims"),
    ],
)
def test_bad_result_of_a_rule(result, error, message):
    centre = define()
    register_rule(centre, lambda info, in_dims, x: result(x))
    with pytest.raises(error, match=message):
        vmap(centre)(torch.randn(3, 4))


def test_bad_registrations():
    with pytest.raises(TypeError, match=r"register_rule: .*torch\.ops\.aten\.sin"):
        register_rule(torch.sin)
    with pytest.raises(ValueError, match="no operator called 'nowhere::nothing'"):
        register_decomposition("nowhere::nothing")
    with pytest.raises(TypeError, match="expected a function"):
        register_rule(aten.sin, 3)


def test_decomposition_is_differentiable_and_registered_once():
    centre = define()
    register_decomposition(centre)(lambda x, scale=1.0: (x - x.mean()) * scale)
    xs = torch.randn(3, 4, requires_grad=True)
    grad = torch.autograd.grad(vmap(centre, fallback="error")(xs).square().sum(), xs)[0]
    assert_same(grad, 2 * (xs - xs.mean(1, keepdim=True)))
    with pytest.raises(RuntimeError, match="already has a decomposition"):
        register_decomposition([aten.cos, centre])(torch.cos)
    assert aten.cos.default not in default_decompositions()


@pytest.mark.parametrize("op", [aten.sin, aten.sin.out, [aten.sin.default, aten.sin.out]])
def test_decomposition_serves_out_and_in_place(op):
    calls = []

    @register_decomposition(op)
    def sin(x):
        calls.append(x.shape)
        return torch.cos(x - torch.pi / 2)

    func = lambda x: (x.sin(), x.clone().sin_(), torch.sin(x, out=x.new_empty(0)))
    assert_like_loop(func, torch.randn(3, 4))
    assert calls == [(4,)] * 3


def test_decomposition_may_call_its_own_operator():
    register_decomposition(aten.cos)(lambda x: torch.cos(-x))
    assert_like_loop(torch.cos, torch.randn(3, 4))


def test_tables():
    table = get_decompositions([aten.renorm, aten.fill, aten.mkldnn_convolution])
    assert set(table) == {aten.renorm.default, aten.fill.Scalar, aten.fill.Tensor}
    x = torch.randn(3, 4)
    assert_same(table[aten.renorm.default](x, 2, 0, 1.0), x.renorm(2, 0, 1.0))
    remove_decompositions(table, [aten.fill, aten.sin])
    assert set(table) == {aten.renorm.default}

    defaults = default_decompositions()
    assert aten.renorm.default in defaults and aten.sin.default not in defaults
    remove_decompositions(defaults, aten.renorm)
    assert aten.renorm.default in default_decompositions()

    register_decomposition(aten.renorm)(torch.clone)
    assert get_decompositions(aten.renorm) == {aten.renorm.default: torch.clone}
    assert default_decompositions()[aten.renorm.default] is torch.clone


_FRESH_PROCESS = """
import warnings, torch, torch.nn.functional as F
import batching, batching.extend

def outcomes():
    found = []
    for dtype in (torch.float32, torch.float16, torch.uint8):
        for shape in ((3,), (3, 4, 4)):
            for func in (
                lambda x: x.clone().add_(2), lambda x: x.clone().mul_(1e5), lambda x: x * 0.1,
                lambda x: x.clone().div_(3, rounding_mode="floor"), lambda x: x.clone().tril_(),
                lambda x: x.clone().sub_(True), lambda x: x.clone().add_(300), lambda x: x.item(),
                lambda x: torch.where(x > 1, x, 2.5), lambda x: x.roll(1), lambda x: x // 2,
                lambda x: torch.zeros(x.shape).add_(x), lambda x: x + torch.rand(()),
                lambda x: torch.histc(x, 3), lambda x: torch.sin(x, out=x.clone()),
                lambda x: x.clone().copy_(2), lambda x: F.dropout(x), lambda x: x > 1.5,
            ):
                torch.manual_seed(0)
                xs = (torch.rand(shape) * 4).to(dtype)
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    try:
                        result = torch.vmap(func, randomness="same")(xs)
                        found.append((result.dtype, result.tolist(), len(caught)))
                    except Exception as error:
                        found.append((type(error), str(error).splitlines()[0]))
    return found

calls = []
batching.extend.register_rule(torch.ops.aten.cos, lambda info, dims, x: calls.append(1) or (x, 0))
before = outcomes()
assert batching.vmap(torch.cos)(torch.zeros(2)).tolist() == [0, 0] and calls == [1]
assert torch.vmap(torch.cos)(torch.zeros(2)).tolist() == [1, 1]
changed = [(n, a, b) for n, (a, b) in enumerate(zip(before, outcomes())) if a != b]
assert not changed, changed
"""


def test_rule_before_first_use_and_torch_vmap_unchanged():
    run_python("-c", _FRESH_PROCESS)


def product_rule(product, info, in_dims, *factors):
    pairs = zip(factors, in_dims)
    size = info.batch_size
    return product(*(x.expand(size, 3) if d is None else x.movedim(d, 0) for x, d in pairs)), 0


class Product(torch.autograd.Function):
    forward = staticmethod(lambda x, w: x * w)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    vmap = staticmethod(lambda *args: product_rule(Product.apply, *args))


@torch.library.custom_op("branches::product", mutates_args=())
def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x * w


product.register_vmap(lambda *args: product_rule(product, *args))


@pytest.mark.parametrize("op", [Product.apply, product], ids=["Function", "operator"])
def test_pytorchs_rules_learn_how_many_examples_take_a_branch(op):
    def f(x, w):
        for i in range(3):
            if x[i] > 0:
                x = op(x, w)
        return x

    assert_like_loop(f, torch.randn(100, 3), torch.randn(3), in_dims=(0, None))
