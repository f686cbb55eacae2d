"""Compare vmap with the loop over PyTorch's OpInfo database.

    python -m tests.opinfo.sweep --docs docs/operators.md

Each entry runs in a child process for each mode, and gets the status of its worst case.
"""

import argparse
import gc
import multiprocessing
import random
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing._internal import common_methods_invocations as opinfo

from batching import vmap
from tests.opinfo import report
from tests.opinfo.judge import STATUSES, verdicts
from tests.opinfo.modes import MODES
from tests.opinfo.samples import Sample

_CASE_SECONDS = 60
_MOST_ELEMENTS = 50_000
_OTHER_DTYPES = (torch.bool, torch.uint8, torch.int64, torch.float64, torch.complex64)


class Row(NamedTuple):
    mode: str
    entry: str
    status: str
    detail: str
    case: str


def _samples(op, mode, options, rng):
    dtypes = sorted(op.supported_dtypes("cpu"), key=lambda d: (d != torch.float32, str(d)))
    if mode.differentiates:
        dtypes = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    dtypes = [dtype for dtype in dtypes if dtype in _OTHER_DTYPES] if mode.any_dtype else dtypes[:1]
    for dtype in dtypes:
        found = op.sample_inputs("cpu", dtype, mode.differentiates, set_seed=False)
        samples = [(n, Sample(op, sample)) for n, sample in enumerate(found)]
        samples = [
            (n, sample)
            for n, sample in samples
            if sample.tensors and sum(x.numel() for x in sample.tensors) <= _MOST_ELEMENTS
        ]
        yield from rng.sample(samples, min(-(-options.samples // len(dtypes)), len(samples)))


def _child(op, name, options, pipe):
    rng = random.Random(f"{options.seed} {op.full_name} {name}")
    torch.manual_seed(options.seed)
    for number, sample in _samples(op, MODES[name], options, rng):
        for n, case in enumerate(MODES[name].cases(sample, rng)):
            signal.alarm(_CASE_SECONDS)  # a hang shows as a crash
            tensors = " ".join(f"{str(x.dtype)[6:]}{list(x.shape)}" for x in case.tensors)
            label = f"sample {number}.{n}: {tensors} in_dims={case.dims} {case.note}"
            for verdict in verdicts(op, case):
                pipe.send((label, verdict))


def sweep(op, name, options):
    reader, writer = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context("fork")
    process = context.Process(target=_child, args=(op, name, options, writer))
    process.start()
    writer.close()
    cases = {}
    try:
        while True:
            label, verdict = reader.recv()
            cases[label] = verdict
    except EOFError:
        process.join()
    if process.exitcode == 1:
        return Row(name, op.full_name, "error", "the sweep itself failed", "")
    cases = cases or {"": ("skipped", "no cases")}
    label = max(cases, key=lambda label: STATUSES.index(cases[label][0]))
    return Row(name, op.full_name, *cases[label], label)


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="entries, by name")
    parser.add_argument("--samples", type=int, default=4, help="most samples of an entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="take one entry in so many")
    parser.add_argument("--docs", type=Path, metavar="FILE", help="write the page of results")
    return parser, parser.parse_args()


def _prepare():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    # OpInfo reseeds around random operators, which would hide their draws from us.
    opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    # Lazy imports are paid once, and the children do not copy the heap.
    vmap(torch.func.grad(lambda x: torch.zeros(()).add_(x)))(torch.ones(3))
    vmap(lambda x: torch.func.jvp(torch.t_copy, (x,), (x,)))(torch.ones(3))
    gc.freeze()


def main():
    parser, options = _options()
    ops = [op for op in opinfo.op_db if {op.name, op.full_name} & set(options.only or [op.name])]
    if not ops or options.samples < 1 or options.every < 1:
        parser.error("nothing selected: check --only, --samples and --every")
    _prepare()
    rows = []
    for n, name in enumerate(options.mode):
        able = [op for op in ops if getattr(op, MODES[name].needs)]
        for op in able[(options.seed + n) % options.every :: options.every]:
            rows.append(row := sweep(op, name, options))
            if row.status not in ("skipped", "vectorised"):
                print(*row, sep="\t", flush=True)
        counts = Counter(row.status for row in rows if row.mode == name)
        print(f"{name}:", *(f"{status}={counts[status]}" for status in STATUSES), flush=True)
    if options.docs:
        options.docs.write_text(report.page(rows, options))
    return int(any(row.status in ("wrong", "crash", "error") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
