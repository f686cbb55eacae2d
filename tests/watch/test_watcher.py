"""What no operator shows: autograd's flags, hooks, `except` and strides."""

import contextlib
import functools
import types

import pytest
import torch
from torch import as_strided as windows
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from batching import FallbackError, check, cond, explain, vmap
from tests.oracle import assert_like_loop


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_example_says_whether_it_requires_grad(requires_grad):
    def f(x):
        y = x * 2
        return y + x.requires_grad + 2 * y.requires_grad + 4 * y.detach().requires_grad

    xs = torch.randn(3, 2, 2, requires_grad=requires_grad)
    assert_like_loop(f, xs)
    assert_like_loop(vmap(f), xs, chunk_size=2)
    check(vmap(f), xs)


def test_a_hook_behind_a_test_of_requires_grad():
    def f(x):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(lambda grad: grad / grad.norm())
        return y

    assert_like_loop(f, torch.randn(3, 2, requires_grad=True), fallback="allow")


HOOKS = {
    "register_full_backward_hook": lambda module, given, _: (given[0] * 10,),
    "register_full_backward_pre_hook": lambda module, grads: (grads[0] / grads[0].norm(),),
    "register_backward_hook": lambda module, given, _: (given[0] * 10,),
}
WAYS = {
    "module": lambda net: net,
    "method": lambda net: net.forward,
    "closure": lambda net: lambda x: net(x),
    "helper": lambda net: functools.partial(lambda inner, x: inner(x), lambda x: net(x)),
}


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("register", HOOKS)
def test_backward_hooks_of_modules(register, way):
    net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))
    getattr(net[1], register)(HOOKS[register])
    assert_like_loop(WAYS[way](net), torch.randn(4, 2), wrt=[net[0].weight], fallback="allow")


def test_a_hook_added_between_calls():
    net, xs = nn.Tanh(), torch.randn(4, 2, requires_grad=True)
    mapped = vmap(net, fallback="error")
    mapped(xs)
    net.register_full_backward_hook(HOOKS["register_full_backward_hook"])
    with torch.no_grad():
        assert torch.equal(mapped(xs), xs.tanh())
    with pytest.raises(FallbackError, match="backward hooks"):
        mapped(xs)


def flag(x):
    return x.requires_grad


def test_flags_in_a_helper_and_in_a_submodule():
    class Flagged(nn.Module):
        def forward(self, x):
            return x + flag(x) + 2 * (x * 2).is_leaf + 4 * x.detach().is_leaf

    assert_like_loop(nn.Sequential(Flagged()), torch.randn(3, 2, requires_grad=True))


class Tools:
    static = staticmethod(flag)

    def method(self, x):
        return flag(x)

    def __call__(self, x):
        return self.method(x)


class Layer(nn.Module):
    def helper(self, x):
        return flag(x)

    def forward(self, x):
        return self.helper(x)


TOOLS, TABLE, OWN_MODULE = Tools(), {"flags": [flag]}, types.ModuleType("own")
OWN_MODULE.ask = flag
ROUTES = {
    "method": lambda x: TOOLS.method(x),
    "class": lambda x: Tools.static(x),
    "new object": lambda x: Tools()(x),
    "callable object": TOOLS,
    "method of a layer": nn.Sequential(Layer()),
    "containers": lambda x: TABLE["flags"][0](x),
    "python module": lambda x: OWN_MODULE.ask(x),
    "getattr": lambda x: getattr(x, "requires_grad", None),
}


@pytest.mark.parametrize("route", ROUTES)
def test_routes_to_a_helper(route):
    assert vmap(ROUTES[route])(torch.randn(2, requires_grad=True)).tolist() == [True, True]


def test_a_helper_that_is_found_only_as_the_function_runs():
    space = {}
    exec("def ask(x): return getattr(x, 'requires' + '_grad')", space)
    mapped = vmap(lambda x, *, name: space.get(name, torch.isnan)(x))
    assert not mapped(torch.randn(2, requires_grad=True), name="other").any()
    assert mapped(torch.randn(2, requires_grad=True), name="ask").all()


def test_a_grad_fn_is_looped():
    f = lambda x: x * (x.sin().grad_fn is not None)
    assert_like_loop(f, torch.randn(3, 2))
    assert_like_loop(f, torch.randn(3, 2, requires_grad=True), fallback="allow")


def guarded(risky):
    def f(x, n):
        try:
            return risky(x, n)
        except Exception:
            return x[0] * 0

    return f


def bare(x, n):
    try:
        return x[n]
    except:  # noqa: E722
        return x[0] * 0


def suppressed(x, n):
    with contextlib.suppress(IndexError):
        return x[n]
    return x[0] * 0


def swallowed_by_finally(x, n):
    value = x[0] * 0
    try:
        value = x[n]
    finally:
        return value  # noqa: B012


def fails_again_in_the_handler(x, n):
    try:
        return x[n]
    except IndexError:
        return x[n - 4 - 5 * (n > 8)] if n > 2 else {}["only for examples that did not fail"]


def raises_again_for_others(x, n):
    try:
        return x[n]
    except IndexError:
        if n > 2:
            return x[0]
        raise


def fails_in_a_cond_of_the_handler(x, n):
    try:
        return x[n]
    except IndexError:
        return cond(n > 2, lambda: x[0], lambda: {}["only for examples that did not fail"])


def fails_in_the_handler_of_a_cond(x, n):
    try:
        return cond(n > 2, lambda: {}["for some"], lambda: x[n])
    except KeyError:
        return x[0] if n > 2 else [][0]


CAUGHT = {
    "raise": raises_again_for_others,
    "cond in the handler": fails_in_a_cond_of_the_handler,
    "handler of a cond": fails_in_the_handler_of_a_cond,
    "suppress": suppressed,
    "finally": swallowed_by_finally,
    "handler": fails_again_in_the_handler,
    "index": guarded(lambda x, n: x[n]),
    "gather": guarded(lambda x, n: x.gather(0, n[None])[0]),
    "division": guarded(lambda x, n: x[0] + 7 // n),
    "numpy": guarded(lambda x, n: torch.tensor(x.numpy().max())),
    "tolist": guarded(lambda x, n: torch.tensor(max(x.tolist()))),
    "in a helper": lambda x, n: bare(x, n) + 1,
}


@pytest.mark.parametrize("name", CAUGHT)
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_an_error_that_is_caught_holds_only_for_its_examples(name, chunk_size):
    x, n = torch.randn(5, 3), torch.tensor([1, 4, 0, 2, 9])
    assert_like_loop(CAUGHT[name], x, n, fallback="allow", chunk_size=chunk_size)
    nested = vmap(CAUGHT[name], (0, None), fallback="allow")
    assert_like_loop(nested, x, n, in_dims=(None, 0), fallback="allow")


def test_an_except_that_catches_nothing_stays_vectorised():
    x, n = torch.randn(3, 3), torch.tensor([1, 0, 2])
    assert_like_loop(bare, x, n)
    assert explain(vmap(bare), x, n).runs == [3]


def test_an_error_that_is_not_caught_surfaces_as_in_the_loop():
    runs = []

    def f(x, n):
        runs.append(n)
        try:
            return x[n]
        except KeyError:
            return x[0]

    with pytest.raises(IndexError):
        vmap(f)(torch.randn(2, 3), torch.tensor([1, 5]))
    assert runs == [1, 5]


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize(
    "func",
    [
        lambda x: torch.func.linearize(torch.sin, x)[1](x),
        lambda x: make_fx(lambda v: v.sin())(x)(x * 2),
        lambda x: make_fx(lambda v: v.sin() * x)(torch.ones(3))(torch.zeros(3) + 2),
    ],
)
def test_a_graph_that_is_traced_inside(func):
    assert_like_loop(func, torch.randn(2, 3), fallback="allow")


def test_an_error_that_no_example_can_avoid_is_caught_for_all_at_once():
    def f(x):
        try:
            return x @ torch.ones(7)
        except RuntimeError:
            return x.sum()

    assert_like_loop(f, torch.randn(4, 3))


def test_an_error_that_the_function_rewraps_surfaces():
    def f(x, n):
        try:
            return x[n]
        except IndexError as error:
            raise LookupError("no such entry") from error

    with pytest.raises(LookupError, match="no such entry"):
        vmap(f, fallback="error")(torch.randn(2, 3), torch.tensor([1, 5]))


@pytest.mark.parametrize(
    "strider",
    [windows, torch.Tensor.as_strided, torch.as_strided_copy, torch.ops.aten.as_strided.default],
)
def test_as_strided_under_any_name(strider):
    f = lambda x: strider(x.clone(), (2, 2), (1, 1))
    assert_like_loop(f, torch.rand(3, 4, 5), in_dims=2, fallback="allow")
    assert_like_loop(f, torch.rand(3, 4, 5))


def test_two_writes_on_one_line():
    def f(x, i):
        x = x.clone()
        x[i] = x[i].add_(1).div_(x.sum())
        return x

    assert_like_loop(f, torch.rand(5, 4, 3), torch.tensor([0, 3, 1, 1, 2]))


@pytest.mark.parametrize("chunk_size", [None, 1, 3])
def test_a_row_is_copied_within_its_tensor(chunk_size):
    def f(m, k):
        m = m.clone()
        m[k] = m[2]
        return m

    assert_like_loop(f, torch.randn(4, 3, 3), torch.tensor([0, 1, 2, 0]), chunk_size=chunk_size)


def test_any_number_of_buffers_takes_few_runs():
    def f(x):
        buffers = [torch.zeros(n + 1) for n in range(40)]
        for buffer in buffers:
            buffer[0] = x
        return torch.cat(buffers)

    assert_like_loop(f, torch.randn(3))
    assert len(explain(vmap(f), torch.randn(3)).runs) <= 5


@pytest.mark.parametrize(("count", "fallback"), [(1, "error"), (9, "allow")])
def test_a_buffer_that_no_example_touches_stays_shared(count, fallback):
    def f(x):
        *written, spare = (torch.zeros(2) for _ in range(count + 1))
        return sum(buffer.add_(x) for buffer in written), spare

    assert_like_loop(f, torch.randn(3), out_dims=(0, None), fallback=fallback)


def test_pytorchs_own_test_for_overrides_is_back_outside_a_map():
    vmap(lambda x: x * 2)(torch.ones(2))
    assert torch.overrides.has_torch_function is torch._C._has_torch_function
