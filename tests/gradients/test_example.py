import re
import runpy
from pathlib import Path

import pytest


def test_the_example_finds_most_flipped_labels(capsys):
    pytest.importorskip("sklearn")
    script = Path(__file__).parents[2] / "examples" / "find_flipped_labels.py"
    runpy.run_path(str(script), run_name="__main__")
    flipped, found = re.search(r"Flipped (\d+).*\nFound (\d+)", capsys.readouterr().out).groups()
    assert int(found) >= 0.85 * int(flipped)
