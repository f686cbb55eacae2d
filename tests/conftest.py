import pytest
import torch

from batching.core import native
from batching.core.levels import state

# Test processes run side by side, and their tensors are small.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded_and_closed():
    torch.manual_seed(0)
    yield
    assert native.depth() == 0 and state.top is None, "a level was left open"
