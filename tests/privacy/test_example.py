import re
import runpy
import sys

import pytest

from tests.processes import ROOT

SCRIPT = str(ROOT / "examples" / "private_fine_tuning.py")


@pytest.fixture(scope="module")
def example():
    for package in "opacus", "pandas", "peft":
        pytest.importorskip(package)
    return runpy.run_path(SCRIPT)


def test_it_trains_within_its_budget(example, capsys, monkeypatch):
    small = "--steps=3", "--batch-size=4", "--held-out=16", "--epsilon=1"
    monkeypatch.setattr(sys, "argv", [SCRIPT, *small])
    example["main"]()
    printed = capsys.readouterr()
    assert 0.9 < float(re.search(r"ε = ([\d.]+)", printed.out)[1]) <= 1
    assert "Held-out accuracy" in printed.out and "3/3" in printed.err


@pytest.mark.parametrize(
    "text",
    [
        'text,label\n"a, b",NA\nc; d,1\n',
        '\ufeffTEXT;LABEL\r\na, b;NA\r\n;\r\n\r\n"c; d"; 1 \r\n',
        "id\t Label\tText \n7\tNA\ta, b\n8\t1\tc; d\n\t\t\n",
    ],
)
def test_it_reads_a_file_as_spreadsheets_save_it(example, tmp_path, text):
    (path := tmp_path / "rows.csv").write_bytes(text.encode())
    assert example["csv_rows"](path, ["1", "NA"]) == [("a, b", "NA"), ("c; d", "1")]
    with pytest.raises(SystemExit, match="'NA', not one of --labels"):
        example["csv_rows"](path, ["1"])


def test_it_takes_no_label_from_the_private_rows(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--csv=rows.csv"])
    with pytest.raises(SystemExit):
        example["main"]()
    assert "--csv needs --labels" in capsys.readouterr().err
