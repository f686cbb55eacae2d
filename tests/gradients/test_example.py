import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_example_finds_most_flipped_labels(capsys):
    pytest.importorskip("sklearn")
    runpy.run_path(str(EXAMPLES / "find_flipped_labels.py"), run_name="__main__")
    flipped, found = re.search(r"Flipped (\d+).*\nFound (\d+)", capsys.readouterr().out).groups()
    assert int(found) >= 0.85 * int(flipped)


def test_the_example_on_a_pretrained_language_model(capsys, monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    script, file = str(EXAMPLES / "language_model_gradients.py"), tmp_path / "texts.txt"
    file.write_text("The cat sat on the mat.\n\nOne\nGradients differ.\n")
    monkeypatch.setattr(sys, "argv", [script, f"--file={file}", "--rounds=1", "--device=cpu"])
    names = runpy.run_path(script, run_name="__main__")
    printed = capsys.readouterr().out
    assert "2 texts padded to 7 tokens" in printed
    errors = re.search(r"norms (\S+), clipped sum (\S+)", printed).groups()
    assert max(map(float, errors)) < 1e-4
    assert len(re.findall(r"\d ms +[\d.]+ x", printed)) == 3
    assert len(names["reference_paragraphs"]()) > 30
