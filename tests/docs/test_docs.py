"""Runs every code sample of the README, the docs and the docstrings, and every notebook."""

import ast
import doctest
import importlib
import re

import pytest

import batching
from tests.processes import ROOT, run_python, torchrun

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_page(page, tmp_path):
    # In a process of its own, since some samples register rules.
    script = tmp_path / "samples.py"
    script.write_text("\n".join(samples(page)))
    if "init_process_group" in script.read_text():
        torchrun(str(script))
    else:
        strict = (
            "import batching, warnings; warnings.simplefilter('error', batching.FallbackWarning)"
        )
        code = f"{strict}; import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
        run_python("-c", code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    names = [*batching.__all__, *batching.extend.__all__]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", text)] == []


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("batching/**/*.py")) if ">>> " in path.read_text()],
    ids=lambda path: path.stem,
)
def test_docstrings(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    # From the source, since public names give `batching` as their module.
    kinds = ast.Module, ast.ClassDef, ast.FunctionDef
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for text in filter(None, map(ast.get_docstring, nodes)):
        runner.run(parser.get_doctest(text, dict(vars(module)), path.stem, str(path), 0))
    assert runner.tries > 0 and runner.failures == 0


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("TEXTS", "20")  # the size of the notebook on influence
    notebook = nbformat.read(path, as_version=4)

    def plots():
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return sum("image/png" in output.get("data", ()) for output in outputs)

    saved = plots()
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": ROOT}}).execute()
    assert plots() == saved > 0
