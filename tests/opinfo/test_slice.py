"""A seeded slice of the sweep. `python -m tests.opinfo.sweep` runs all of it."""

import re

import pytest

from tests.opinfo.modes import MODES
from tests.processes import run_python

EVERY = 12
COMPILED = [name for name in MODES if name.startswith("compiled")]
PARTS = [[name for name in MODES if name not in COMPILED][n::3] for n in range(3)]


@pytest.mark.parametrize("modes", PARTS, ids="-".join)
def test_slice(modes, device):
    modes = [mode for mode in modes if device == "cpu" or mode != "indices"]
    # In a process of its own, since it forks, and since importing OpInfo changes global flags.
    options = ["--mode", *modes, "--every", str(EVERY), "--samples", "2", "--seed", "1"]
    done = run_python("-m", "tests.opinfo.sweep", "--device", device, *options)
    counts = r"^(\w+): .* rejected=(\d+) vectorised=(\d+) declined=0 looped=(\d+)"
    totals = re.findall(counts, done.stdout, re.M)
    assert [mode for mode, *_ in totals] == modes
    for _, rejected, vectorised, looped in totals:
        assert int(looped) <= 2 < int(rejected) + int(vectorised), done.stdout


def test_kernels():
    options = ["--mode", *COMPILED, "--every", "40", "--samples", "1", "--seed", "1"]
    done = run_python("-m", "tests.opinfo.sweep", *options)
    counts = re.findall(r"^\w+: .* vectorised=(\d+) declined=(\d+)", done.stdout, re.M)
    assert len(counts) == len(COMPILED)
    # Which entries are in the slice depends on the release of PyTorch.
    compiled, declined = (sum(map(int, column)) for column in zip(*counts))
    assert compiled > declined, done.stdout


def test_derivatives():
    options = ["--every", "16", "--samples", "1", "--points", "given", "identity"]
    done = run_python("-m", "tests.opinfo.derivatives", *options)
    assert int(re.search(r"right=(\d+)", done.stdout)[1]) > 15, done.stdout
