"""Running Python in a process of its own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_python(*arguments, **environment):
    """Run `python *arguments` on this checkout, require success, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(*program):
    """`run_python` on two ranks that talk over loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2"
    address = "--master-addr=127.0.0.1", f"--master-port={port}"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return run_python(*launcher, *address, *program, GLOO_SOCKET_IFNAME=loopback)
