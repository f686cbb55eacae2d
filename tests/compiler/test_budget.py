"""The default gives up early on what is to get no kernel, and survives a compiler that fails."""

import pytest
import torch
from torch import nn

from batching import explain, vmap
from batching.compiler import cache
from batching.compiler.llvm import target
from batching.compiler.staging import budget
from tests.oracle import assert_same, loop

FEW, PLAIN, ALL = budget.AUTOMATIC.steps
# The step that passes a limit is counted too.
SLACK = 500


@pytest.fixture
def budgets(monkeypatch):
    found, start = [], budget.Budget.__init__
    monkeypatch.setattr(budget.Budget, "__init__", lambda *x: (found.append(x[0]), start(*x))[1])
    return found


def sort_in_place(x):
    """Its paths multiply, since it recurses and writes into one tensor."""
    x = x.clone()

    def sort(low, high):
        if low < high:
            place = low
            for n in range(low, high + 1):
                if x[n] <= x[high]:
                    x[place], x[n] = x[n].clone(), x[place].clone()
                    place += 1
            sort(low, place - 2)
            sort(place, high)

    sort(0, len(x) - 1)
    return x


def test_a_small_nest_of_maps(budgets):
    x = torch.randn(2, 3, 6)
    inner = vmap(sort_in_place, fallback="allow")
    assert_same(vmap(inner, fallback="allow")(x), x.sort()[0])
    assert not budgets
    assert_same(vmap(lambda y: inner(y), fallback="allow")(x), x.sort()[0])
    assert [x.spent < FEW + SLACK for x in budgets] == [True]


def test_paths_that_multiply(budgets):
    x = torch.arange(6.0).expand(1000, 6)
    report = explain(vmap(sort_in_place, fallback="allow"), x)
    assert report.step != "compiled" and "would take too long" in repr(report)
    assert [x.spent < ALL + SLACK for x in budgets] == [True]


def test_a_deep_network_is_not_decomposed(budgets, monkeypatch):
    def never(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        "batching.core.internals.dispatcher.decompositions",
        lambda: {torch.ops.aten.softshrink.default: never},
    )
    layers = [x for _ in range(60) for x in (nn.Linear(4, 4), nn.LayerNorm(4), nn.Softshrink())]
    report = explain(vmap(nn.Sequential(*layers)), torch.randn(1000, 4))
    assert report.step == "direct" and not report.findings
    assert [x.spent < PLAIN + SLACK for x in budgets] == [True]


def test_what_was_skipped_before_a_branch_is_staged_after_all():
    def f(x):
        y = nn.functional.softshrink(x)
        return y if y.sum() > 0 else y.cos()

    x = torch.randn(1000, 2)
    assert explain(vmap(f), x).step == "compiled"
    assert_same(vmap(f)(x), loop(f)(x))


def test_a_float_that_pytorch_needs_as_it_is():
    norm, x = nn.LayerNorm(3), torch.randn(5, 3)
    for norm.eps in 1e-5, 1.0:
        assert_same(vmap(norm, compile=True)(x), loop(norm)(x))


def test_large_gradients_are_left_to_autograd():
    table, indices = torch.randn(10_000, 4, requires_grad=True), torch.arange(1000)
    mapped = vmap(lambda n: table[n] if n % 2 else -table[n])
    assert explain(mapped, indices).step == "rejoined"
    with torch.no_grad():
        assert explain(mapped, indices).step == "compiled"


def test_a_machine_on_which_llvm_fails(monkeypatch):
    def fail(*args):
        raise OSError("no executable memory")

    monkeypatch.setattr(target.Code, "__init__", fail)
    monkeypatch.setattr(cache, "_entries", type(cache._entries)())
    f, x = lambda x: x if x > 0 else x * 3, torch.randn(1000)
    assert_same(vmap(f)(x), loop(f)(x))
    assert "no executable memory" in repr(explain(vmap(f), x))
    with pytest.raises(OSError, match="no executable memory"):
        vmap(f, compile=True)(x)
