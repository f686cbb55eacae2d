import pytest
import torch

from batching import vmap
from batching.distributed import shard
from tests.distributed.sharded_program import CHECKS
from tests.processes import torchrun


def test_two_ranks():
    launch = torchrun("-m", "tests.distributed.sharded_program")
    for check in CHECKS:
        assert launch.stdout.count(f"passed {check.__name__}\n") == 2


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        shard(vmap(torch.sin))(torch.ones(2))


def test_it_needs_a_mapped_function():
    with pytest.raises(TypeError, match="sin is not a mapped function"):
        shard(torch.sin)
