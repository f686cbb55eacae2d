"""Norms and clipped sums of full-size models on a device, beside `torch.vmap` and Opacus.

    python -m benchmarks.gradient_devices --device cuda
    python -m benchmarks.gradient_devices --device cpu --batch-size 4 "mlp|lstm"

Time and peak memory are multiples of those of one ordinary gradient. The error is that of two
examples' norms against a loop, with dropout off.
"""

import argparse
import functools
import gc
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

import batching
from benchmarks import harness
from benchmarks.gradient_models import MODELS, Job

BASE, NORMS, CLIPPED = "ordinary", "batching, norms", "batching, clipped sum"
# The most time that we aim at on a GPU.
AIMS = {NORMS: 1.15, CLIPPED: 1.25}
LOOSER_AIMS = dict.fromkeys(("mlp", "lstm", "wide_resnet"), 1.6)
MEMORY_AIM = 1.3

Call = Callable[[], object]


def trainable(model: nn.Module) -> list[Tensor]:
    return [x for x in model.parameters() if x.requires_grad]


def ordinary(job: Job) -> Call:
    return lambda: torch.autograd.grad(job.loss(*job.batch), trainable(job.model))


def ours(make: Callable[..., Callable[..., object]], job: Job) -> Call:
    return functools.partial(make(job.loss, job.model, fallback="error"), *job.batch)


def clipped_sum(grads: Iterable[Tensor]) -> list[Tensor]:
    grads = list(grads)
    norms = torch.stack([x.flatten(1).norm(dim=1) for x in grads]).norm(dim=0)
    return [torch.tensordot(norms.reciprocal().clamp(max=1).to(x.dtype), x, 1) for x in grads]


def torch_vmap(job: Job) -> Call:
    """The clipped sum, in chunks of at most 8 GB of gradients."""
    holder = nn.Module()
    holder.model, holder.forward = job.model, job.loss
    values = {name: x.detach() for name, x in holder.named_parameters() if x.requires_grad}

    def loss(values: dict[str, Tensor], *example: Tensor) -> Tensor:
        return torch.func.functional_call(holder, values, tuple(x[None] for x in example))

    dims = None, *[0] * len(job.batch)
    grads = torch.vmap(torch.func.grad(loss), dims, randomness="different")
    size = max(1, int(8e9 / sum(x.nbytes for x in values.values())))

    def call() -> None:
        for chunk in zip(*(x.split(size) for x in job.batch)):
            clipped_sum(grads(values, *chunk).values())

    return call


def opacus_hooks(job: Job) -> Call:
    from opacus import GradSampleModule

    wrapped = GradSampleModule(job.model)

    def call() -> None:
        job.loss(*job.batch).backward()
        clipped_sum(x.grad_sample for x in trainable(job.model))
        wrapped.zero_grad(set_to_none=True)

    return call


def opacus_ghost(job: Job) -> Call:
    """The loss is a mean, so the second pass is timed with one weight for all the examples."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    wrapped = GradSampleModuleFastGradientClipping(job.model, max_grad_norm=1.0)

    def call() -> None:
        loss = job.loss(*job.batch)
        loss.backward(retain_graph=True)
        weights = wrapped.get_clipping_coef()
        wrapped.zero_grad(set_to_none=True)
        wrapped.disable_hooks()
        (loss * weights.mean()).backward()
        wrapped.enable_hooks()
        wrapped.zero_grad(set_to_none=True)

    return call


CONTENDERS: dict[str, Callable[[Job], Call]] = {
    BASE: ordinary,
    NORMS: functools.partial(ours, batching.per_sample_grad_norm),
    CLIPPED: functools.partial(ours, functools.partial(batching.clipped_grad_sum, max_norm=1.0)),
    "torch.vmap": torch_vmap,
    "Opacus hooks": opacus_hooks,
    "Opacus ghost": opacus_ghost,
}


def seconds(call: Call, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def peak_memory(call: Call, device: torch.device) -> int:
    if device.type == "cpu":
        return harness.peak_memory(call)
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    call()
    return torch.accelerator.max_memory_allocated(device) - before


def error_of_norms(job: Job) -> float:
    model, loss, batch = job
    # cuDNN differentiates a recurrent layer only in training mode.
    model.train(any(isinstance(x, nn.RNNBase) for x in model.modules()))
    got = batching.per_sample_grad_norm(loss, model, chunk_size=None)(*(x[:2] for x in batch))
    errors = []
    for n, norm in enumerate(got.tolist()):
        grads = torch.autograd.grad(loss(*(x[n : n + 1] for x in batch)), trainable(model))
        errors.append(abs(norm / sum(x.float().square().sum().item() for x in grads) ** 0.5 - 1))
    return max(errors)


def measure(name: str, title: str, given: argparse.Namespace) -> tuple[float, int, list[str]]:
    """On a new model, since Opacus leaves its hooks behind."""
    torch.manual_seed(0)
    with given.device:
        job = MODELS[name](given.batch_size) if given.batch_size else MODELS[name]()
    notes = [f"error {error_of_norms(job):.0e}"] if title == NORMS else []
    job.model.train()
    call = CONTENDERS[title](job)
    times = [seconds(call, given.device) for _ in range(given.rounds + 2)]
    return statistics.median(times[2:]), peak_memory(call, given.device), notes


def report(name: str, given: argparse.Namespace) -> None:
    base = None
    for title in (x for x in CONTENDERS if x == BASE or re.search(given.only, x)):
        gc.collect()
        try:
            taken, peak, notes = measure(name, title, given)
        except Exception as error:
            if title == BASE or title in AIMS:
                raise
            harness.print_row([name, title, "fails", "", "", "", type(error).__name__])
            continue
        base = base or (taken, peak)
        slower, larger = taken / base[0], peak / base[1]
        if title in AIMS and given.device.type != "cpu":
            aim = LOOSER_AIMS.get(name, AIMS[title])
            notes.append(f"time ≤ {aim} {'met' if slower <= aim else 'MISSED'}")
            notes.append(f"memory ≤ {MEMORY_AIM} {'met' if larger <= MEMORY_AIM else 'MISSED'}")
        cells = harness.duration(taken), f"{slower:.2f}", harness.size(peak), f"{larger:.2f}"
        harness.print_row([name, title, *cells, ", ".join(notes)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regex that selects models")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--only", default="", help="a regex that selects contenders")
    parser.add_argument("--batch-size", type=int, help="in place of each model's own")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each contender")
    given = parser.parse_args()
    if not torch.get_device_module(given.device).is_available():
        parser.error(f"there is no {given.device}. Try --device cpu with a small --batch-size.")
    if not (chosen := list(filter(re.compile(given.pattern).search, MODELS))):
        parser.error(f"no model matches {given.pattern!r}. They are: {', '.join(MODELS)}")
    warnings.simplefilter("ignore")
    torch.set_float32_matmul_precision("high")
    print(f"On {given.device}, ", end="")
    ratio = f"× {BASE}"
    harness.print_header("model", "contender", "time", ratio, "peak memory", ratio, "notes")
    for name in chosen:
        report(name, given)


if __name__ == "__main__":
    main()
