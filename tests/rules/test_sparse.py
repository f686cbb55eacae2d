import pytest
import torch

from batching import vmap
from tests.oracle import assert_like_loop, assert_same, loop
from tests.rules.layouts import assert_all_layouts, assert_raises_like_loop, floats

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

PRODUCTS = {
    "sparse.mm": lambda a, x: torch.sparse.mm(a, x),
    "matmul": lambda a, x: a @ x,
    "mm": lambda a, x: torch.mm(a, x),
    "mv": lambda a, x: torch.mv(a, x[:, 0]),
    "matmul with a vector": lambda a, x: a @ x[:, 0],
    "from the right": lambda a, x: x.T @ a,
    "addmm": lambda a, x: torch.addmm(x.cos(), a, x, beta=2, alpha=3),
    "sparse.addmm": lambda a, x: torch.sparse.addmm(x.cos(), a, x, beta=2, alpha=3),
    "only the addend": lambda a, x: torch.sparse.addmm(x, a, torch.ones_like(a.to_dense()[:, :2])),
    "linear": lambda a, x: torch.nn.functional.linear(x.T, a),
}


def matrix(layout):
    return floats(4, 4).relu().to_sparse(layout=layout)


@pytest.mark.parametrize("name", PRODUCTS)
def test_coo(name):
    a = matrix(torch.sparse_coo)
    assert_all_layouts(lambda x: PRODUCTS[name](a, x), floats(3, 4, 2), jvp=False)


@pytest.mark.parametrize("name", PRODUCTS)
def test_csr(name):
    a = matrix(torch.sparse_csr)
    func = lambda x: PRODUCTS[name](a, x)
    assert_all_layouts(func, floats(3, 4, 2), grad=False)
    assert_like_loop(func, floats(3, 4, 2).requires_grad_())


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("func", [torch.sparse.mm, torch.mm])
def test_gradient_of_the_sparse_matrix(layout, func):
    a, x = matrix(layout).requires_grad_(), floats(3, 4, 2)
    got, want = (
        torch.autograd.grad(mapping(func, (None, 0))(a, x).square().sum(), a)[0].to_dense()
        for mapping in (vmap, loop)
    )
    assert_same(got, want)


@pytest.mark.parametrize("reduce", ["mean", "amax"])
def test_other_reductions(reduce):
    a = matrix(torch.sparse_csr)
    assert_like_loop(lambda x: torch.sparse.mm(a, x, reduce), floats(3, 4, 2).requires_grad_())


def test_a_stack_of_sparse_matrices():
    a = floats(2, 4, 4).relu().to_sparse()
    assert_all_layouts(lambda x: torch.bmm(a, x), floats(3, 2, 4, 3), grad=False)


def test_a_vector_is_no_matrix():
    a = matrix(torch.sparse_coo)
    assert_raises_like_loop(lambda x: torch.mm(a, x), floats(4, 4))


def test_an_addend_with_a_factor_of_zero_is_ignored():
    func = lambda x: torch.addmm(x * float("nan"), x, x, beta=0, alpha=2)
    assert_like_loop(func, floats(3, 2, 2))
