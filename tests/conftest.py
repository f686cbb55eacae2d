import pytest
import torch

from batching.core.internals import native
from batching.core.levels import state

# Test processes run side by side, and their tensors are small.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests/devices and tests/opinfo run")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


def dispatch_keys():
    C = torch._C
    keys = C._dispatch_tls_local_include_set(), C._dispatch_tls_local_exclude_set()
    return *map(str, keys), C._is_torch_function_enabled(), torch.is_grad_enabled()


@pytest.fixture(autouse=True)
def seeded_and_closed():
    torch.manual_seed(0)
    before = dispatch_keys()
    yield
    assert dispatch_keys() == before, "the dispatcher's state was left changed"
    assert native.depth() == 0 and state.top is None, "a level was left open"


@pytest.fixture
def any_cpu_takes_bfloat16(monkeypatch):
    """Under autocast PyTorch sends an LSTM to oneDNN, even where that has no kernel for it."""
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
