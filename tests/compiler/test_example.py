import re
import runpy
import sys

import pytest
import torch

from tests.processes import ROOT


def test_the_fit_to_lynx_and_hares(capsys, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    script, plot = str(ROOT / "examples" / "lynx_and_hares.py"), tmp_path / "fit.png"
    monkeypatch.setattr(sys, "argv", [script, "--guesses=1000", "--steps=100", f"--plot={plot}"])
    try:
        runpy.run_path(script, run_name="__main__")
    finally:
        torch.set_default_dtype(torch.float32)
    printed = capsys.readouterr().out
    assert "vmap(misfit): compiled" in printed and plot.stat().st_size
    assert float(re.search(r"off by (\S+)", printed)[1]) < 0.23
