"""Compare vmap with the loop over PyTorch's OpInfo database.

    python -m tests.opinfo.sweep --docs docs/operators.md

In each mode, an entry gets the status of its worst case. The cases run in a child process, and a
new one goes on after a crash.
"""

import argparse
import gc
import multiprocessing
import random
import signal
import sys
import warnings
from collections import Counter, deque
from functools import lru_cache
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


@lru_cache(maxsize=8)
def _all_samples(number, dtype, requires_grad, seed, device):
    op = opinfo.op_db[number]
    torch.manual_seed(seed)
    found = op.sample_inputs(device, dtype, requires_grad, set_seed=False)
    return [
        (n, sample)
        for n, sample in enumerate(Sample(op, each) for each in found)
        if sample.tensors and sum(x.numel() for x in sample.tensors) <= _MOST_ELEMENTS
    ]


def _samples(number, mode, seed, options, rng):
    supported = opinfo.op_db[number].supported_dtypes(torch.device(options.device).type)
    dtypes = sorted(
        supported, key=lambda dtype: (dtype != mode.dtype, dtype != torch.float32, str(dtype))
    )
    if mode.differentiates:
        dtypes = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    dtypes = [dtype for dtype in dtypes if dtype in _OTHER_DTYPES] if mode.any_dtype else dtypes[:1]
    for dtype in dtypes:
        samples = _all_samples(number, dtype, mode.differentiates, seed, options.device)
        yield from rng.sample(samples, min(-(-options.samples // len(dtypes)), len(samples)))


def _child(jobs, options, pipe):
    if options.device != "cpu":
        _prepare()
    for number, name, seed in jobs:
        op = opinfo.op_db[number]
        rng = random.Random(f"{seed} {op.full_name} {name}")
        for index, sample in _samples(number, MODES[name], seed, options, rng):
            torch.manual_seed(seed)
            for n, case in enumerate(MODES[name].cases(sample, rng)):
                signal.alarm(_CASE_SECONDS)  # a hang shows as a crash
                tensors = " ".join(f"{str(x.dtype)[6:]}{list(x.shape)}" for x in case.tensors)
                label = f"seed {seed} sample {index}.{n}: {tensors} in_dims={case.dims} {case.note}"
                for verdict in verdicts(op, case):
                    pipe.send((label, verdict))
        pipe.send(None)


def sweep(jobs, options):
    """Yield a row for each job: the number of an entry, the name of a mode and a seed."""
    # An accelerator cannot be used after a fork.
    context = multiprocessing.get_context("fork" if options.device == "cpu" else "spawn")
    jobs = deque(jobs)
    while jobs:
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_child, args=(list(jobs), options, writer), daemon=True)
        process.start()
        writer.close()
        alive = True
        while jobs and alive:
            number, name, _ = jobs.popleft()
            cases = {"": ("skipped", "no cases")}
            try:
                cases.update(iter(reader.recv, None))
            except EOFError:
                alive = False
                process.join()
                if process.exitcode == 1:
                    cases[""] = "error", "the sweep itself failed"
            label = max(cases, key=lambda label: STATUSES.index(cases[label][0]))
            yield Row(name, opinfo.op_db[number].full_name, *cases[label], label)
        process.join()


def worst_of_seeds(rows):
    ordered = sorted(rows, key=lambda row: STATUSES.index(row.status))
    return list({(row.mode, row.entry): row for row in ordered}.values())


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="entries, by name")
    parser.add_argument("--samples", type=int, default=4, help="most samples of an entry")
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--every", type=int, default=1, help="take one entry in so many")
    parser.add_argument("--docs", type=Path, metavar="FILE", help="write the page of results")
    return parser, parser.parse_args()


def _prepare():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with torch.backends.__allow_nonbracketed_mutation():
        torch.backends.cudnn.allow_tf32 = False
    # OpInfo reseeds around random operators, which would hide their draws from us.
    opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    # Lazy imports are paid once, and the children do not copy the heap.
    vmap(torch.func.grad(lambda x: torch.zeros(()).add_(x)))(torch.ones(3))
    vmap(lambda x: torch.func.jvp(torch.t_copy, (x,), (x,)))(torch.ones(3))
    gc.freeze()


def main():
    parser, options = _options()
    jobs = [
        (number, name, seed)
        for seed in options.seed
        for number, op in enumerate(opinfo.op_db)
        for name in options.mode
        if {op.name, op.full_name} & set(options.only or [op.name])
        and (number + seed) % max(options.every, 1) == 0
        and getattr(op, MODES[name].needs)
    ]
    if not jobs or options.samples < 1:
        parser.error("nothing selected: check --only, --samples and --every")
    _prepare()
    rows = []
    for row in sweep(jobs, options):
        rows.append(row)
        if row.status not in ("skipped", "rejected", "vectorised"):
            print(*row, sep="\t", flush=True)
    rows = worst_of_seeds(rows)
    for name in options.mode:
        counts = Counter(row.status for row in rows if row.mode == name)
        print(f"{name}:", *(f"{status}={counts[status]}" for status in STATUSES))
    if options.docs:
        options.docs.write_text(report.page(rows, options))
    return int(any(row.status in ("wrong", "crash", "error") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
