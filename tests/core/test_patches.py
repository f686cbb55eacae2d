import inspect

from batching.core.internals import patches
from tests.processes import ROOT


def test_the_docs_list_every_patch():
    page = (ROOT / "docs" / "architecture.md").read_text()
    functions = inspect.getmembers(patches, inspect.isfunction)
    names = [name for name, _ in functions if not name.startswith(("_", "is_"))]
    assert len(names) > 10
    assert [name for name in names if f"`{name}`" not in page] == []
