"""The IR, and kernels for other processors than this one."""

import math

import pytest
import torch

from batching import vmap
from batching.compiler import cache
from batching.compiler.ir import passes, text, verifier
from batching.compiler.ir.graph import Block, Buffer, Builder, Exit, Graph, Space
from batching.compiler.ir.values import DOUBLE, make
from batching.compiler.llvm import target
from tests.compiler import test_programs as programs
from tests.compiler.checks import assert_compiles, examples


def halving():
    graph, head = Graph(), Block([DOUBLE])
    builder, (x,) = Builder(graph.entry), head.params
    builder.jump(head, [builder.load(Buffer(Space.MAPPED, DOUBLE, 1), 0)])
    again, builder.block = builder.branch(x > 1)
    Builder(again).jump(head, [x / 2])
    builder.store(Buffer(Space.RESULT, DOUBLE, 1), 0, x)
    builder.block.exit = Exit("finish", detail=1)
    return graph, head, again


def test_the_printer():
    assert text.show(passes.run(halving()[0], passes.LATE)).splitlines() == [
        "b0():",
        "    v0: float64 = read[mapped0] 0",
        "    jump v0 -> b1",
        "b1(v1: float64):",
        "    v2: bool = lt 1.0, v1",
        "    branch v2 -> b2, b3",
        "b2():",
        "    v3: float64 = mul v1, 0.5",
        "    jump v3 -> b1",
        "b3():",
        "    store[result0] 0, v1",
        "    finish[1]",
    ]


def test_the_verifier():
    def fault(change):
        graph, head, again = halving()
        change(graph, head, again, head.params[0])
        with pytest.raises(verifier.Malformed) as caught:
            verifier.verify(graph)
        return str(caught.value)

    jump = lambda block, *args: setattr(block, "exit", block.exit._replace(args=args))
    scratch, shared = Buffer(Space.SCRATCH, DOUBLE, 1), Buffer(Space.SHARED, DOUBLE, 1)
    assert "does not fit" in fault(lambda graph, head, again, x: jump(again, x > 0))
    assert "every path" in fault(lambda graph, head, again, x: jump(graph.entry, x))
    assert "gives" in fault(lambda graph, head, again, x: jump(again, make("add", x > 0, x)))
    assert "shared" in fault(lambda graph, head, again, x: Builder(again).store(shared, 0, x))
    foreign = Builder(Block()).load(scratch, 0)
    assert "not defined" in fault(lambda graph, head, again, x: jump(again, foreign))


@pytest.mark.parametrize("name", ["exp", "log", "sinh", "cosh", "tanh", "sin", "cos"])
def test_own_functions_are_as_exact_as_the_c_library(name):
    sizes = torch.cat(
        [torch.logspace(-320, 308, 3000, dtype=torch.float64), torch.rand(20_000) * 30]
    )
    edges = torch.tensor(
        [0.0, 707.9, 709.7, 710, 745, 747, math.inf, math.nan], dtype=torch.float64
    )
    x = torch.cat([sizes, edges, torch.arange(3000, dtype=torch.float64) * (math.pi / 2)])
    x = torch.cat([x, -x])
    got, want = vmap(getattr(torch, name), compile=True)(x), getattr(torch, name)(x)
    # PyTorch's own overflow a little early.
    want = want.where(want.isfinite() | (x.abs() > 711) | (name not in ("sinh", "cosh")), got)
    torch.testing.assert_close(got, want, rtol=3 * 2.0**-52, atol=1e-323, equal_nan=True)
    assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())


@pytest.fixture(params=["no vector features", "256 bits", "no Sleef"])
def other_processor(request, monkeypatch):
    host = target.host()
    if request.param != "no Sleef" and "sse2" not in host.features:
        pytest.skip("these are variants of x86")
    if request.param == "256 bits" and host.bits < 256:
        pytest.skip("this processor could not run it")
    other = {
        "no vector features": host._replace(cpu="x86-64", features="", bits=128, has_fma=False),
        "256 bits": host._replace(cpu="haswell", features="", bits=256),
        "no Sleef": host._replace(library=None),
    }[request.param]
    monkeypatch.setattr(target, "host", lambda: other)
    monkeypatch.setattr(cache, "_entries", type(cache._entries)())


def functions(x):
    y = x.float()
    return (
        x.exp() + x.atan() + x.round() + x.floor(),
        y.erf() + y.tanh() + y.abs() ** y,
        (x * 9).long() // 4,
    )


def test_other_processors(other_processor):
    for function in functions, programs.recursion, programs.large_tensors:
        assert_compiles(function, examples(4, grad=True), tol=1e-5)
    draw = vmap(lambda x: torch.randn(()), randomness="different", compile=True)
    assert abs(draw(torch.ones(5000)).std() - 1) < 0.05
