import pytest

from batching.compiler import cache
from batching.compiler.llvm import kernel


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows with each staging and each kernel."""
    found, stage, build = [], cache._compile, kernel.Kernel.__init__
    monkeypatch.setattr(cache, "_compile", lambda *x: (found.append("staged"), stage(*x))[1])
    monkeypatch.setattr(kernel.Kernel, "__init__", lambda *x: (found.append("built"), build(*x))[1])
    return found
