"""`factored_grad` and one method of its value, as multiples of one ordinary batch gradient.

Sketches differ between libraries, so each is shown with the RMS error of its cosines.
"""

import functools
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import batching
from benchmarks import factored_peers as peers
from benchmarks import harness
from benchmarks.factored_peers import DIM, GRAM, JOBS, SKETCH, SQUARES, VECTOR
from benchmarks.gradients import BASE, Deferred
from benchmarks.harness import OURS, Case, Figures
from benchmarks.workloads import WORKLOADS

# With the jobs that each one does. TorchJD calls torch.func, and so must run in the worker.
PEERS = {
    "torch.vmap": (peers.torch_vmap, JOBS),
    "TorchJD on torch.func": (peers.torchjd, [GRAM]),
    "BackPACK": (peers.backpack, [SQUARES]),
    "dattri-LLM": (peers.dattri, [VECTOR, GRAM, SKETCH]),
}
# The most time that each job may take, in batch gradients.
CEILINGS = {
    "mlp": (2, 2.5, 2.2, 8),
    "cnn": (1.4, 1.5, 1.4, 1.7),
    "transformer": (1.35, 1.8, 1.6, 1.8),
    "lstm": (2.2, 2.6, 2.4, 2.6),
}


def case(name: str, job: str) -> Case:
    model, x, y = workload = WORKLOADS[name]()
    parameters, vector = list(model.parameters()), peers.vector(*workload)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return peers.summed_loss(model(x), y)

    factored = batching.factored_grad(loss, model, fallback="error")
    method = {
        VECTOR: lambda g: g.dot(vector),
        GRAM: lambda g: g.dot(g),
        SQUARES: lambda g: g.square_sum(),
        SKETCH: lambda g: g.sketch(DIM),
    }[job]
    contenders = {
        BASE: lambda: torch.autograd.grad(loss(x, y), parameters),
        OURS: lambda: method(factored(x, y)),
    }
    for peer, (make, jobs) in PEERS.items():
        if job in jobs:
            contenders[peer] = Deferred(make, job, *workload)
    unchecked = tuple(contenders) if job == SKETCH else (BASE,)
    return Case(peers.loop(job, *workload), contenders, tol=1e-3, unchecked=unchecked)


def cosine_error(sketch: Callable[[], Tensor], gram: Tensor) -> float:
    rows, norms = F.normalize(sketch()), gram.diagonal().sqrt()
    errors = rows @ rows.T - gram / norms / norms[:, None]
    return float(errors.square().sum().div(len(gram) * (len(gram) - 1)).sqrt())


def report(name: str, job: str, timed: Case, figures: dict[str, Figures]) -> None:
    base, ours = figures[BASE], figures[OURS]
    if job == SKETCH:
        # The seed that the harness builds a case from.
        torch.manual_seed(0)
        gram = peers.loop(GRAM, *WORKLOADS[name]())()
    for contender, found in figures.items():
        if found.failure:
            harness.print_row([f"{name} {job}", contender, found.failure, "", "", "", ""])
            continue
        time, memory, notes = found.seconds / base.seconds, found.peak / base.peak, []
        if contender == OURS:
            ceiling = CEILINGS[name][JOBS.index(job)]
            notes.append(f"time ≤ {ceiling} {'met' if time <= ceiling else 'MISSED'}")
        if contender != BASE:
            notes += ["faster than ours"] * (found.seconds < ours.seconds)
            notes += ["smaller than ours"] * (found.peak < ours.peak)
        if job == SKETCH and contender != BASE:
            call = timed.contenders.get(contender, timed.loop)
            notes.append(f"cosine error {cosine_error(call, gram):.3f}")
        cells = harness.duration(found.seconds), f"{time:.2f}", harness.size(found.peak)
        harness.print_row([f"{name} {job}", contender, *cells, f"{memory:.2f}", ", ".join(notes)])


def main() -> None:
    warnings.simplefilter("ignore")
    cases = {
        f"{name} {job}": functools.partial(case, name, job) for name in WORKLOADS for job in JOBS
    }
    for n, (title, timed, figures) in enumerate(harness.measure(cases, always=(BASE, OURS))):
        if n == 0:
            columns = "time", "× gradient", "peak memory", "× gradient", "notes"
            harness.print_header("case", "contender", *columns)
        name, job = title.split()
        report(name, job, timed, figures)


if __name__ == "__main__":
    main()
