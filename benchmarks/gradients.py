"""Per-sample gradients, norms and clipped sums, as multiples of one ordinary batch gradient.

A full run also draws docs/gradients.png.
"""

import functools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import batching
from benchmarks import gradient_peers as peers
from benchmarks import harness, workloads
from benchmarks.harness import LOOP, OURS, Case, Figures
from benchmarks.workloads import Workload

BASE = "batch gradient"
KINDS = {"gradients": "Per-sample gradients", "norms": "Norms", "clipped": "Clipped sum"}
PEERS = {
    "torch.vmap": peers.torch_vmap,
    "Opacus hooks": peers.opacus_hooks,
    "Opacus ghost": peers.opacus_ghost,
    "JAX": peers.jax_jit,
}
# The most time that each kind may take, in batch gradients.
CEILINGS = {
    "mlp": (8, 1.5, 2),
    "cnn": (1.3, 1.3, 1.25),
    "transformer": (1.5, 1.25, 1.25),
    "lstm": (2.2, 2.2, 2.5),
    "strided": (1.6, 1.6, 1.6),
    "gpt2": (1.6, 1.6, 1.6),
    "gru": (2.5, 2.5, 2.5),
}
MEMORY_CEILING = 1.5
CHART = Path(__file__).parent.parent / "docs" / "gradients.png"


def strided() -> Workload:
    layers: list[nn.Module] = []
    for channels in (3, 32), (32, 64), (64, 128):
        layers += nn.Conv2d(*channels, 3, 2, 1), nn.GroupNorm(8, channels[1]), nn.ReLU()
    layers += nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return workloads.workload(torch.randn(64, 3, 64, 64), *layers)


class PaddedGPT2(nn.Module):
    """Token 0 is padding. The output layer is tied to the embedding."""

    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        sizes = {"vocab_size": 2000, "n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 4}
        drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = GPT2Config(**sizes, **drops, bos_token_id=1, eos_token_id=1, use_cache=False)
        self.gpt2 = GPT2LMHeadModel(config)

    def forward(self, tokens: Tensor) -> Tensor:
        # Opacus needs the examples in the input of every layer.
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        return self.gpt2(tokens, attention_mask=tokens != 0, position_ids=positions).logits


def gpt2() -> Workload:
    padding = torch.arange(65) >= torch.linspace(20, 65, 32).round()[:, None]
    tokens = torch.randint(1, 2000, (32, 65)).masked_fill(padding, 0)
    return PaddedGPT2(), tokens[:, :-1].clone(), tokens.masked_fill(padding, -100)[:, 1:].clone()


def gru() -> Workload:
    layers = nn.GRU(64, 128, 2, batch_first=True), workloads.LastStep(), nn.Linear(128, 10)
    return workloads.workload(torch.randn(64, 32, 64), *layers)


WORKLOADS = {**workloads.WORKLOADS, "strided": strided, "gpt2": gpt2, "gru": gru}


class Deferred:
    """A peer that is set up on its first call, so that it costs nothing unless it is chosen."""

    def __init__(self, make: Callable[..., Any], *args: Any) -> None:
        self.made = functools.cache(lambda: make(*args))

    def __call__(self) -> Any:
        return self.made()()

    @property
    def peak(self) -> int | None:
        return getattr(self.made(), "peak", None)


def case(name: str, kind: str) -> Case:
    model, x, y = workload = WORKLOADS[name]()
    parameters = list(model.parameters())

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return peers.summed_loss(model(x), y)

    ours = {
        "gradients": batching.per_sample_grad,
        "norms": batching.per_sample_grad_norm,
        "clipped": functools.partial(batching.clipped_grad_sum, max_norm=peers.MAX_NORM),
    }[kind](loss, model, fallback="error")
    contenders = {
        BASE: lambda: torch.autograd.grad(loss(x, y), parameters),
        OURS: lambda: ours(x, y),
    }
    for peer, make in PEERS.items():
        if (peer, kind) != ("Opacus ghost", "gradients") and (peer, name) != ("JAX", "gpt2"):
            contenders[peer] = Deferred(make, kind, *workload)
    return Case(peers.loop(kind, *workload), contenders, tol=1e-3, unchecked=(BASE,))


def report(name: str, kind: str, figures: dict[str, Figures]) -> None:
    base, ours = figures[BASE], figures[OURS]
    for contender, found in figures.items():
        time, memory = found.seconds / base.seconds, found.peak / base.peak
        limits = []
        if contender == OURS:
            ceiling = CEILINGS[name][list(KINDS).index(kind)]
            limits.append((f"time ≤ {ceiling}", time <= ceiling))
            if kind != "gradients":
                limits.append((f"memory ≤ {MEMORY_CEILING}", memory <= MEMORY_CEILING))
        elif (name, kind, contender) == ("mlp", "gradients", "torch.vmap"):
            limits.append(("≥ 4 × ours", found.seconds >= 4 * ours.seconds))
        notes = [f"{text} {'met' if met else 'MISSED'}" for text, met in limits]
        notes += ["faster than ours"] * (contender != BASE and found.seconds < ours.seconds)
        cells = [harness.duration(found.seconds), f"{time:.2f}"]
        cells += [harness.size(found.peak), f"{memory:.2f}", ", ".join(notes)]
        shown = [found.failure, "", "", "", ""] if found.failure else cells
        harness.print_row([f"{name} {kind}", contender, *shown])


def draw(results: dict[str, dict[str, Figures]]) -> None:
    from matplotlib.figure import Figure

    colours = ["#d1492e", "#3b75af", "#7fb685", "#2f7a4d", "#9b7fc0", "#b5b5b5"]
    names, shown = [OURS, *PEERS, LOOP], list(workloads.WORKLOADS)
    figure = Figure(figsize=(10, 5), dpi=130, layout="constrained")
    bars = {}
    for axes, (kind, title) in zip(figure.subplots(1, 3, sharex=True, sharey=True), KINDS.items()):
        for row, workload in enumerate(shown):
            figures = results[f"{workload} {kind}"]
            present = [name for name in names if name in figures]
            for n, name in enumerate(present):
                place = row + 0.145 * (n - (len(present) - 1) / 2)
                ratio = figures[name].seconds / figures[BASE].seconds
                if math.isnan(ratio):
                    axes.text(0.54, place, f"{name}: {figures[name].failure}", va="center", size=7)
                    continue
                bars[name] = axes.barh(place, ratio, 0.135, color=colours[names.index(name)])
                weight = "bold" if name == OURS else "normal"
                axes.bar_label(bars[name], fmt="%.1f", padding=2, size=8, weight=weight)
        axes.axvline(1, color="black", linewidth=0.6, alpha=0.4)
        axes.set(title=title, xscale="log", xlim=(0.5, 200), ylim=(len(shown) - 0.5, -0.5))
        axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
        axes.set_yticks(range(len(shown)), shown)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        f"Time as a multiple of one ordinary batch gradient, on a log scale. Shorter is better. "
        f"CPU threads: {torch.get_num_threads()}.",
        size=10,
    )
    listed = [name for name in names if name in bars]
    handles = [bars[name] for name in listed]
    figure.legend(handles, listed, loc="outside upper center", ncols=len(listed), frameon=False)
    figure.savefig(CHART)


def main() -> None:
    warnings.simplefilter("ignore")
    cases = {
        f"{name} {kind}": functools.partial(case, name, kind)
        for name in WORKLOADS
        for kind in KINDS
    }
    results = {}
    for title, _, figures in harness.measure(cases, always=(BASE, OURS)):
        if not results:
            columns = "time", "× gradient", "peak memory", "× gradient", "target"
            harness.print_header("case", "contender", *columns)
        results[title] = figures
        report(*title.split(), figures)
    if len(results) == len(cases) and all(LOOP in figures for figures in results.values()):
        draw(results)


if __name__ == "__main__":
    main()
