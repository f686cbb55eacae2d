import pytest
import torch
from torch import linalg
from torch.func import hessian, jacfwd
from torch.fx.experimental.proxy_tensor import make_fx

from batching import vmap
from tests.oracle import assert_like_loop
from tests.rules.layouts import (
    assert_all_layouts,
    assert_no_loop,
    assert_raises_like_loop,
    floats,
)


def matrices(*shape):
    """Well conditioned, and in need of pivoting."""
    eye = torch.eye(3).expand(*shape, 3, 3)
    order = torch.rand(*shape, 3, 1).argsort(-2)
    return floats(*shape, 3, 3) / 2 + 3 * eye.take_along_dim(order, -2)


def positive(a):
    return a @ a.mT + torch.eye(3)


# Every size is 3, as is the number of examples, so that vectors and matrices look alike.
@pytest.mark.parametrize(
    ("stack", "shape"),
    [((), (3,)), ((), (3, 3)), ((), (2, 3, 3)), ((3,), (3,)), ((3,), (3, 3)), ((3,), (3, 2))],
)
def test_solve(stack, shape):
    assert_all_layouts(linalg.solve, matrices(3, *stack), floats(3, *shape))


def test_solve_from_the_right():
    func = lambda a, b: linalg.solve(a, b, left=False)
    assert_all_layouts(func, matrices(3), floats(3, 2, 3))
    assert_raises_like_loop(func, matrices(3), floats(3, 3))


@pytest.mark.parametrize("func", [linalg.det, lambda a: linalg.slogdet(a)[1], linalg.inv])
@pytest.mark.parametrize("layout", ["dense", "transposed", "spaced", "interleaved"])
def test_forward_derivatives_in_any_layout(func, layout):
    a = matrices(6)
    layouts = {
        "dense": a,
        "transposed": a.mT,
        "spaced": a[::2],
        "interleaved": a.movedim(0, -1).contiguous().movedim(-1, 0),
    }
    assert_like_loop(jacfwd(func), layouts[layout])
    assert_like_loop(hessian(lambda a: func(a).sum()), layouts[layout])


def test_forward_jacobian_of_solve():
    assert_like_loop(jacfwd(linalg.solve, (0, 1)), matrices(3), floats(3, 3))


SOLVERS = {
    "lu": lambda a, b: linalg.lu_solve(*linalg.lu_factor(a), b),
    "lu from the right": lambda a, b: linalg.lu_solve(
        *linalg.lu_factor(a), b.mT, left=False, adjoint=True
    ),
    "triangular": lambda a, b: linalg.solve_triangular(positive(a), b, upper=True),
    "triangular from the right": lambda a, b: linalg.solve_triangular(
        a, b.mT, upper=False, left=False, unitriangular=True
    ),
    "cholesky": lambda a, b: torch.cholesky_solve(b, linalg.cholesky(positive(a))),
}


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize(("stack", "shape"), [((), (3, 2)), ((2,), (3, 1)), ((), (2, 3, 3))])
def test_solving_with_factors(name, stack, shape):
    assert_all_layouts(SOLVERS[name], matrices(3, *stack), floats(3, *shape))


@pytest.mark.parametrize("name", SOLVERS)
def test_a_nan_stays_in_its_example(name):
    b = floats(3, 3, 2)
    b[1, 0, 0] = float("nan")
    assert_like_loop(SOLVERS[name], matrices(), b, in_dims=(None, 0))


def test_ldl_solve():
    func = lambda a, b: linalg.ldl_solve(*linalg.ldl_factor(a + a.mT), b)
    assert_all_layouts(func, matrices(3, 2), floats(3, 2, 3, 2), grad=False)


@pytest.mark.parametrize("left", [False, True])
def test_reflectors(left):
    a, tau = torch.geqrf(floats(3, 4, 3))
    func = lambda a, tau, b: torch.ormqr(a, tau, b if left else b.mT, left, transpose=True)
    assert_all_layouts(func, a, tau, floats(3, 4, 2), jvp=False)
    assert_all_layouts(linalg.householder_product, a, tau)


@pytest.mark.parametrize("shape", [(3, 3), (2, 4, 2), (2, 4)])
def test_lu(shape):
    assert_all_layouts(lambda a: tuple(linalg.lu(a)), floats(3, *shape))


@pytest.mark.parametrize("driver", ["gels", "gelsd"])
@pytest.mark.parametrize(
    ("shape", "given"), [((4, 3), (4,)), ((3, 3), (3, 3)), ((2, 3, 4), (2, 3))]
)
def test_lstsq(driver, shape, given):
    a, b = floats(3, *shape), floats(3, *given)
    assert_all_layouts(lambda a, b: tuple(linalg.lstsq(a, b, driver=driver)), a, b, grad=False)
    assert_all_layouts(lambda a, b: linalg.lstsq(a, b, driver=driver).solution, a, b)


def test_one_deficient_matrix_takes_no_residuals_from_the_others():
    a = floats(3, 4, 2)
    a[1, :, 0] = 0
    func = lambda a, b: linalg.lstsq(a, b, driver="gelsd").residuals.sum()
    assert_like_loop(func, a, floats(3, 4, 1))


@pytest.mark.parametrize("shape", [(3, 2), (2, 3, 3), (0, 0), (2, 0, 3)])
def test_mapped_tolerances(shape):
    def func(a, tol):
        ranks = linalg.matrix_rank(a, tol), linalg.matrix_rank(a, rtol=tol)
        return *ranks, linalg.matrix_rank(a, atol=0.8), linalg.pinv(a, rtol=tol)

    assert_all_layouts(func, floats(3, *shape), torch.tensor([0.1, 0.5, 0.9]), grad=False)


def test_tensorsolve():
    assert_all_layouts(linalg.tensorsolve, floats(3, 2, 2, 4), floats(3, 2, 2))


@pytest.mark.parametrize("func", [linalg.inv, linalg.cholesky, lambda a: linalg.solve(a, a[0])])
def test_a_singular_matrix_raises_for_its_example_alone(func):
    a = positive(matrices(3))
    a[1] = 0
    assert_raises_like_loop(func, a)

    def with_jitter(a):
        try:
            return func(a)
        except linalg.LinAlgError:
            return func(a + torch.eye(3))

    assert_like_loop(with_jitter, a)


def test_a_vector_is_no_matrix():
    for func in (linalg.lu, linalg.det, linalg.matrix_rank, *SOLVERS.values()):
        arity = func.__code__.co_argcount if hasattr(func, "__code__") else 1
        assert_raises_like_loop(func, *[matrices(3), floats(3, 3)][-arity:])


def test_no_loop():
    assert_no_loop(lambda a: (linalg.solve(a, a), linalg.lu(a).L, linalg.det(a)), matrices(4))


def test_a_traced_graph_still_raises():
    graph = make_fx(lambda a: vmap(linalg.cholesky)(a))(positive(matrices(2)))
    with pytest.raises(linalg.LinAlgError):
        graph(-positive(matrices(2)))
