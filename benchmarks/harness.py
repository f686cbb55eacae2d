"""Checks, times and tabulates the cases of a benchmark.

    def sine() -> Case:
        x = torch.randn(8, 4)
        ours, theirs = batching.vmap(torch.sin), torch.vmap(torch.sin)
        return Case(
            loop=lambda: torch.stack([row.sin() for row in x]),
            contenders={"batching": lambda: ours(x), "torch.vmap": lambda: theirs(x)},
            targets={"torch.vmap": 5},
        )

    if __name__ == "__main__":
        main({"sine": sine})

Our gates leave an operator only after some calls of `torch.vmap`, which they slow until then. So
a contender with "torch.vmap" or "torch.func" in its name runs in a worker process, which builds the
same case from the same seed. Building a case must therefore not call a function that we map.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import optree
import torch

OURS = "batching"
LOOP = "loop"

_APART = re.compile(r"torch\.(vmap|func)")
# Idle threads spin for a while, and would take a core from the other process.
_SETTLE = 0.015
_BLOCK = 0.03
_LONGEST_PROFILE = 0.5

# The profiler would announce each start and stop.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")


@dataclass
class Case:
    """`targets` says how many times faster than a contender ours must be: 0.5 is half as fast.

    Every contender must give the loop's result within `tol`, except those named in `unchecked`.
    """

    loop: Callable[[], Any]
    contenders: dict[str, Callable[[], Any]]
    targets: dict[str, float] = field(default_factory=dict)
    tol: float = 1e-4
    unchecked: tuple[str, ...] = ()


@dataclass
class Figures:
    """One contender's median seconds and peak bytes, or why it has none."""

    seconds: float = float("nan")
    peak: int = 0
    failure: str = ""
    # The seconds of the first call, with the check of its result.
    first: float = 0


Cases = Mapping[str, Callable[[], Case]]


def peak_memory(function: Callable[[], Any]) -> int:
    """The most bytes that PyTorch holds during a call, beyond what it held before."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


class _Bench:
    """One case at a time, in this process."""

    def __init__(self, cases: Cases) -> None:
        self.cases = cases

    def build(self, name: str) -> list[str]:
        torch.manual_seed(0)
        self.case = self.cases[name]()
        self.calls = {**self.case.contenders, LOOP: self.case.loop}
        self.expected = optree.tree_leaves(self.case.loop())
        self.repeats: dict[str, int] = {}
        return list(self.calls)

    def check(self, name: str) -> str:
        """Why the contender cannot be timed, if it cannot. For ours that is an error."""
        if name == LOOP:
            return ""
        tol, failure = self.case.tol, "fails"
        try:
            got = optree.tree_leaves(self.calls[name]())
            failure = "wrong"
            if name not in self.case.unchecked:
                got = [torch.as_tensor(leaf) for leaf in got]
                torch.testing.assert_close(got, self.expected, rtol=tol, atol=tol, equal_nan=True)
        except Exception:
            if name.startswith(OURS):
                raise
            return failure
        return ""

    def time(self, name: str) -> float:
        call, repeats = self.calls[name], self.repeats.get(name, 1)
        if repeats > 1:
            call()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        seconds = (time.perf_counter() - start) / repeats
        self.repeats[name] = max(1, round(_BLOCK / seconds))
        return seconds

    def peak(self, name: str) -> int:
        """A contender that allocates outside PyTorch reports for itself, in a `peak` attribute."""
        call = self.calls[name]
        return getattr(call, "peak", None) or peak_memory(call)


class _Worker:
    """The same methods, in a process that runs this benchmark's module with --worker."""

    def __init__(self) -> None:
        module = sys.modules["__main__"].__spec__
        target = ["-m", module.name] if module else [sys.argv[0]]
        command = [sys.executable, *target, "--worker"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def __getattr__(self, method: str) -> Callable[[str], Any]:
        def ask(name: str) -> Any:
            assert self.process.stdin and self.process.stdout
            time.sleep(_SETTLE)
            print(json.dumps([method, name]), file=self.process.stdin, flush=True)
            answer = json.loads(self.process.stdout.readline())
            time.sleep(_SETTLE)
            return answer

        return ask


def _serve(bench: _Bench) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        method, name = json.loads(line)
        print(json.dumps(getattr(bench, method)(name)), file=answers, flush=True)


def measure(
    cases: Cases, always: tuple[str, ...] = ()
) -> Iterator[tuple[str, Case, dict[str, Figures]]]:
    """The figures of each case that the command line selects. It cannot drop `always`."""
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="", help="a regex that selects cases")
    parser.add_argument("--only", default="", help="a regex that selects contenders")
    parser.add_argument("--rounds", type=int, default=15, help="timings of each contender")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    here = _Bench(cases)
    if given.worker:
        sys.exit(_serve(here))
    chosen = [title for title in cases if re.search(given.pattern, title)]
    if not chosen:
        parser.error(f"no case matches {given.pattern!r}. The cases are: {', '.join(cases)}")
    worker = None
    for title in chosen:
        names = [
            name for name in here.build(title) if name in always or re.search(given.only, name)
        ]
        if any(map(_APART.search, names)):
            worker = worker or _Worker()
            worker.build(title)
        homes = {name: worker if _APART.search(name) else here for name in names}
        yield title, here.case, _interleave(homes, given.rounds)
    if worker is not None:
        worker.process.communicate()


def _interleave(homes: dict[str, Any], rounds: int) -> dict[str, Figures]:
    figures = {}
    for name, home in homes.items():
        start = time.perf_counter()
        figures[name] = Figures(failure=home.check(name), first=time.perf_counter() - start)
    times: dict[str, list[float]] = {name: [] for name in homes if not figures[name].failure}
    for _ in range(rounds + 1):
        for name, found in times.items():
            # A slow contender needs few timings.
            if len(found) < 3 or sum(found) < 0.1 * rounds:
                found.append(homes[name].time(name))
    for name, found in times.items():
        seconds = statistics.median(found[1:])
        # The profiler's record of a long loop would not fit in memory.
        is_long = name == LOOP and seconds > _LONGEST_PROFILE
        figures[name].seconds = seconds
        figures[name].peak = 0 if is_long else homes[name].peak(name)
    return figures


def duration(seconds: float) -> str:
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.3g} {unit}"


def size(peak: int) -> str:
    if not peak:
        return "–"
    return f"{peak / 1e3:.0f} kB" if peak < 1e6 else f"{peak / 1e6:.1f} MB"


def print_header(*titles: str) -> None:
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print_row(titles)
    print_row(["---"] * len(titles))


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main(cases: Cases) -> None:
    """Print a Markdown table. A ratio is the contender's time over that of the one named OURS."""
    for n, (title, case, figures) in enumerate(measure(cases)):
        if n == 0:
            print_header("case", "contender", "time", "peak memory", "ratio", "target")
        ours = figures.get(OURS, Figures()).seconds
        for name, found in figures.items():
            ratio, target = found.seconds / ours, case.targets.get(name)
            verdict = (
                "" if target is None else f"{target:g} {'met' if ratio >= target else 'MISSED'}"
            )
            cells = duration(found.seconds), size(found.peak), f"{ratio:.2f}", verdict
            print_row((title, name, *((found.failure, "", "", "") if found.failure else cells)))
