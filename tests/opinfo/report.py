"""The page of the docs that the sweep writes."""

from collections import Counter

import torch

from tests.opinfo.judge import STATUSES
from tests.opinfo.modes import MODES

_INTRODUCTION = """\
# Operator coverage

This page is generated. It compares `batching.vmap` with a Python loop over PyTorch's OpInfo
database, in shapes, dtypes and values, on PyTorch {version} and the device `{device}`:

```sh
python -m tests.opinfo.sweep --samples {samples} --seed {seed} --docs docs/operators.md
```

`--mode` and `--only` select modes and entries, and `--device` the device. The command fails on any
error, wrong answer or crash. `pytest tests/opinfo` runs a slice of it.

An entry counts under its worst case. It is *looped* if an operator or the whole function ran one
example at a time, which gives the right answer and a `FallbackWarning`. It is *skipped* if the mode
has no case for it, or the loop itself cannot run or stack any of them. It is *rejected* if in every
case the loop raises and `vmap` raises for the same cause. It is *declined* if `compile=True`
makes no kernel of it, so that by default it runs another way.
"""


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def _entries(rows, statuses):
    grouped = {}
    for row in rows:
        if row.status in statuses:
            grouped.setdefault(row.entry, []).append(row)
    lines = [
        (
            f"`{entry}`",
            ", ".join(name for name in MODES if any(row.mode == name for row in found)),
            found[0].detail.replace("|", "/"),
        )
        for entry, found in sorted(grouped.items())
    ]
    return _table(["Entry", "Modes", "Cause"], lines) if lines else "None.\n"


def page(rows, options):
    version = torch.__version__.partition("+")[0]
    totals = []
    for name in options.mode:
        counts = Counter(row.status for row in rows if row.mode == name)
        totals.append([name, MODES[name].summary, *(counts[status] for status in STATUSES)])
    sections = [
        _INTRODUCTION.format(
            version=version,
            samples=options.samples,
            seed=" ".join(map(str, options.seed)),
            device=options.device,
        ),
        _table(["Mode", "What it tries", *STATUSES], totals),
        "## What still loops\n",
        _entries(rows, ["looped"]),
        "## What fails\n",
        _entries(rows, ["error", "wrong", "crash"]),
    ]
    return "\n".join(sections)
