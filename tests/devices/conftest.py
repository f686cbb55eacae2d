"""Tests that take the `device` fixture run where `pytest --device` says."""

import pytest
import torch

# Autograd hands a backward pass to another thread once more than 60 passes are nested.
_NESTED = 61


def with_backward_thread(function):
    """Call a function so that its backward passes run on another thread, as they do on a GPU."""
    errors = []

    def descend(depth):
        with torch.enable_grad():
            if depth:
                leaf = torch.zeros((), requires_grad=True)
                leaf.register_hook(lambda _: descend(depth - 1))
                return leaf.backward()
            try:
                function()
            except BaseException as error:
                errors.append(error)

    descend(_NESTED)
    if errors:
        raise errors[0]


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if pyfuncitem.funcargs.get("device") == "cpu":
        pyfuncitem.obj = lambda **fixtures: with_backward_thread(lambda: test(**fixtures))
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


@pytest.fixture
def cuda(device):
    if torch.device(device).type != "cuda":
        pytest.skip("needs --device cuda")
    return device


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
