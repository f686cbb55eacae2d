"""Per-sample gradient norms and a clipped sum for a pretrained language model.

    scripts/example language_model_gradients

It takes a padded batch of paragraphs from Python's language reference, or the lines of your own
--file. It checks the results against a loop of ordinary gradients, and prints what they cost.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from batching import clipped_grad_sum, per_sample_grad_norm

TOLERANCE = 1e-3

Batch = dict[str, Tensor]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--file", type=Path, help="a file with one text on each line")
    parser.add_argument("--device", type=torch.device, default=device)
    parser.add_argument("--texts", type=positive, default=8, help="how many are in the batch")
    parser.add_argument("--tokens", type=positive, default=48, help="the most in one text")
    parser.add_argument("--checked", type=positive, default=4, help="texts that the loop runs")
    parser.add_argument("--rounds", type=positive, default=3, help="timings of each call")
    return parser.parse_args()


def reference_paragraphs() -> list[str]:
    """The first paragraph of prose on each topic."""
    found = []
    for page in topics.values():
        paragraphs = (" ".join(x.split()) for x in page.split("\n\n") if x[:1].isupper())
        found += [x for x in paragraphs if x.endswith(".")][:1]
    return list(dict.fromkeys(found))


def padded_batch(given: argparse.Namespace) -> tuple[list[str], Batch]:
    if given.file and not given.file.is_file():
        raise SystemExit(f"There is no file {given.file}.")
    lines = given.file.read_text("utf-8-sig").splitlines() if given.file else reference_paragraphs()
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    cut = {"truncation": True, "max_length": given.tokens}
    # A single token has nothing to predict, and so no loss.
    texts = [x for x in lines if len(tokenizer(x, **cut).input_ids) > 1][: given.texts]
    if not texts:
        raise SystemExit("No text has two tokens or more.")
    batch = tokenizer(texts, padding=True, return_tensors="pt", **cut).to(given.device)
    return texts, {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


def rows(batch: Batch, start: int, stop: int) -> Batch:
    return {key: values[start:stop] for key, values in batch.items()}


def length(tensors: list[Tensor]) -> float:
    return sum(x.square().sum().item() for x in tensors) ** 0.5


def seconds(call: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def main() -> None:
    given = parse_arguments()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    texts, batch = padded_batch(given)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32).to(given.device)
    parameters = list(model.parameters())
    print(
        f"{given.model} on {given.device}: {sum(x.numel() for x in parameters):,} weights, "
        f"{len(texts)} texts padded to {batch['labels'].shape[1]} tokens"
    )

    def loss(batch: Batch) -> Tensor:
        return model(**batch, use_cache=False).loss

    # With fallback="error", a call that cannot run vectorised raises.
    norms_of = per_sample_grad_norm(loss, model, fallback="error")
    norms = norms_of(batch).tolist()
    max_norm = statistics.median(norms)
    clipped_sum_of = clipped_grad_sum(loss, model, max_norm, fallback="error")
    print(f"\nThe largest gradients, where the median norm is {max_norm:.1f}:")
    for norm, text in sorted(zip(norms, texts), reverse=True)[:3]:
        print(f"{norm:8.1f}  {text[:70]}")

    count, norm_error = min(given.checked, len(texts)), 0.0
    want = [torch.zeros_like(x) for x in parameters]
    for n in range(count):
        grads = torch.autograd.grad(loss(rows(batch, n, n + 1)), parameters, materialize_grads=True)
        norm = length(grads)
        norm_error = max(abs(norms[n] / norm - 1), norm_error)
        for total, grad in zip(want, grads):
            total.add_(grad, alpha=min(1, max_norm / norm))
    got = clipped_sum_of(rows(batch, 0, count)).values()
    sum_error = length([a - b for a, b in zip(got, want)]) / length(want)
    print(f"\nRelative error beside a loop over {count} texts:")
    print(f"  norms {norm_error:.0e}, clipped sum {sum_error:.0e}")
    if not (norm_error < TOLERANCE and sum_error < TOLERANCE):
        raise SystemExit(f"That is more than {TOLERANCE:g}.")
    del want, got, grads

    model.train()
    calls = {
        "ordinary gradient": lambda: torch.autograd.grad(
            loss(batch), parameters, allow_unused=True
        ),
        "norms": lambda: norms_of(batch),
        "clipped sum": lambda: clipped_sum_of(batch),
    }
    rounds = [[seconds(x, given.device) for x in calls.values()] for _ in range(given.rounds + 1)]
    # The first round also measures how many texts fit in memory.
    times = [statistics.median(column) for column in zip(*rounds[1:])]
    print("\nCost in training mode, with dropout:")
    for name, each in zip(calls, times):
        print(f"  {name:18}{each * 1e3:8.0f} ms {each / times[0]:6.2f} x")


if __name__ == "__main__":
    main()
