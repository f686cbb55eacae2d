import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from batching import vmap
from batching.distributed import shard
from tests.sharded_program import CHECKS


def torchrun(*program):
    """Run a program on two ranks that talk over loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *program]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    root = Path(__file__).parents[1]
    return subprocess.run(
        command,
        cwd=root,
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(root)},
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_two_ranks():
    launch = torchrun("-m", "tests.sharded_program")
    assert launch.returncode == 0, launch.stderr
    for check in CHECKS:
        assert launch.stdout.count(f"passed {check.__name__}\n") == 2


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        shard(vmap(torch.sin))(torch.ones(2))


def test_it_needs_a_mapped_function():
    with pytest.raises(TypeError, match="sin is not a mapped function"):
        shard(torch.sin)
