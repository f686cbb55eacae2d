import pytest
import torch

from tests.oracle import assert_like_loop

CALLS = {
    "add": lambda x, y, c: torch.add(x, y, alpha=c),
    "add a number": lambda x, y, c: x.add(2, alpha=c),
    "sub_": lambda x, y, c: x.clone().sub_(other=y, alpha=c),
    "addcmul": lambda x, y, c: x.addcmul(y, x, value=c),
    "addcdiv_": lambda x, y, c: x.clone().addcdiv_(y, y.abs() + 1, value=c),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_factor_for_each_example(call, dtype):
    x, y = torch.randn(2, 5, 3).to(dtype)
    if dtype.is_complex and call is CALLS["addcdiv_"]:
        call = lambda x, y, c: x.clone().addcdiv_(y, y + 9, value=c)
    tol = 0.03 if dtype == torch.bfloat16 else None
    assert_like_loop(call, x.requires_grad_(), y, torch.rand(5).double(), tol=tol)


PRODUCTS = {
    "addr into out": lambda m, c: torch.addr(m, m[0], m[1], alpha=c, out=torch.empty_like(m)),
    "addmm_": lambda m, c: m.clone().addmm_(m, m.T, alpha=c, beta=1 - c),
    "a zero beta": lambda m, c: torch.addmv(m[0] / c, m, vec=m[1], beta=c),
    "foreach": lambda m, c: torch._foreach_add([m, m[0]], [m.T, m[2]], alpha=c),
}


@pytest.mark.parametrize("call", PRODUCTS.values(), ids=PRODUCTS)
def test_products(call):
    assert_like_loop(call, torch.randn(4, 3, 3), torch.tensor([0, 0.5, 1, -2]))
