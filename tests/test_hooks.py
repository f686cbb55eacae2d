"""Code that asks a mapped tensor about autograd."""

import functools

import pytest
import torch
from torch import nn

from batching import FallbackError, check, vmap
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
