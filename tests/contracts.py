"""Contracts for import-linter, for what its own cannot express."""

import ast
import graphlib
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output
from importlinter.application import contract_utils
from importlinter.application.contract_utils import AlertLevel

# The names under which the source imports PyTorch.
ROOTS = {"torch", "Tensor", "nn", "F", "aten"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """Each path from `torch`, or import from it, that has a private step."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [prefix + alias.name for alias in node.names]
        else:
            continue
        for steps in (path.split(".") for path in paths):
            if steps[0] in ROOTS and any(map(is_private, steps)):
                yield ".".join(steps)


class PrivateNames(Contract):
    """Only the folder `allowed` may name a private part of PyTorch."""

    package = fields.StringField()
    allowed = fields.StringField()

    def check(self, graph, verbose):
        found = [
            f"{path}: {name}"
            for path in sorted(Path(self.package).rglob("*.py"))
            if Path(self.allowed) not in path.parents
            for name in sorted(set(private_names(path.read_text())))
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)


class NoCycles(Contract):
    """No module imports itself by way of others, be it late or under `TYPE_CHECKING`."""

    ignore_imports = fields.SetField(subfield=fields.ImportExpressionField(), required=False)

    def check(self, graph, verbose):
        contract_utils.remove_ignored_imports(graph, self.ignore_imports, AlertLevel.ERROR)
        imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(check.metadata["cycle"]))
