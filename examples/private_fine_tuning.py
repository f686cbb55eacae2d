"""Fine-tune a pretrained text model with LoRA under differential privacy.

    python examples/private_fine_tuning.py
    torchrun --nproc-per-node=2 examples/private_fine_tuning.py

The model learns to tell which package of Python's standard library a sentence of documentation
comes from. With --csv and --labels it learns your own file instead, which has the columns `text`
and `label`. Each row is protected on its own, and ε covers the model and every figure printed.
"""

import argparse
import ast
import csv
import hashlib
import os
import random
import re
import sysconfig
from collections.abc import Callable
from pathlib import Path

import pandas
import torch
import torch.distributed as dist
from opacus.accountants import RDPAccountant
from peft import LoraConfig, get_peft_model
from scipy.optimize import brentq
from torch.utils.data import DataLoader
from tqdm.auto import trange
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding
from transformers.utils import logging

from batching import private_backward

PACKAGES = "asyncio", "email", "logging", "unittest"
MAX_TOKENS = 32

Row = tuple[str, str]
# Gaussian mechanisms: the noise multiplier, the sampling rate, and the number of steps.
Releases = list[tuple[float, float, int]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--csv", type=Path, help="a file with the columns text and label")
    parser.add_argument("--labels", nargs="+", help="all that the file may hold; they are public")
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=128, help="expected, over all ranks")
    parser.add_argument("--learning-rate", type=float, default=1e-2)
    parser.add_argument("--held-out", type=int, default=400, help="expected rows for the test")
    parser.add_argument("--seed", type=int, help="makes the run repeatable, and so not private")
    given = parser.parse_args()
    if given.csv and not given.labels:
        parser.error("--csv needs --labels. A label taken from the file could give a row away.")
    return given


def library_sentences() -> list[Row]:
    """The sentences of the packages' docstrings."""
    sentences = {}
    for package in PACKAGES:
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
                    text = " ".join((ast.get_docstring(node) or "").split())
                    sentences |= dict.fromkeys(re.split(r"(?<=\.) (?=[A-Z])", text), package)
    return [(text, package) for text, package in sentences.items() if len(text.split()) >= 6]


def csv_rows(path: Path, labels: list[str]) -> list[Row]:
    as_written = {"dtype": str, "keep_default_na": False, "index_col": False}
    try:
        table = pandas.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", **as_written)
    except (OSError, ValueError, csv.Error) as error:
        raise SystemExit(f"{path}: {error}. Save it as CSV in UTF-8, with a header.") from None
    table = table.rename(columns=lambda name: name.strip().lower()).fillna("")
    if not {"text", "label"} <= set(table.columns):
        raise SystemExit(f"{path} must start with the columns text and label, not {[*table]}.")
    pairs = zip(table["text"].str.strip(), table["label"].str.strip())
    rows = [(text, label) for text, label in pairs if text or label]
    for text, label in rows:
        if label not in labels:
            raise SystemExit(f"{path}: {text[:40]!r} has the label {label!r}, not one of --labels.")
    return rows


def is_held_out(text: str, share: float) -> bool:
    """It depends on no other row, as a place in a shuffled list would."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big") < share * 2**32


def epsilon_of(releases: Releases, delta: float) -> float:
    accountant = RDPAccountant()
    accountant.history = releases
    return accountant.get_epsilon(delta, alphas=[1 + 1.2**n / 10 for n in range(50)])


def least_noise(releases: Callable[[float], Releases], epsilon: float, delta: float) -> float:
    return brentq(lambda noise: epsilon_of(releases(noise), delta) - 0.999 * epsilon, 0.2, 1e4)


@torch.no_grad()
def hits(model: torch.nn.Module, loader: DataLoader, device: torch.device) -> int:
    model.eval()
    batches = (batch.to(device) for batch in loader)
    return sum(int((model(**batch).logits.argmax(1) == batch["labels"]).sum()) for batch in batches)


def main() -> None:
    given = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.getenv("LOCAL_RANK", "0"))))
    group, rank, ranks = None, 0, 1
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        group, rank, ranks = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    chance, generator = random.SystemRandom(), None
    if given.seed is not None:
        chance = random.Random(given.seed + rank)
        generator = torch.Generator().manual_seed(given.seed)

    labels = list(dict.fromkeys(given.labels if given.csv else PACKAGES))
    rows = csv_rows(given.csv, labels) if given.csv else library_sentences()
    # The number of rows is private too, so all that follows goes by a noisy count.
    count_noise = 30 / given.epsilon
    agreed = [round(chance.gauss(len(rows), count_noise))]
    if group is not None:
        dist.broadcast_object_list(agreed)
    [count] = agreed
    if count < given.held_out + given.batch_size:
        raise SystemExit(f"There are only about {count} rows. Lower --held-out or --batch-size.")
    rate = given.batch_size / (count - given.held_out)

    # A row is counted, and then either trained on or in the three figures of the test.
    def of_training(noise: float) -> Releases:
        return [(count_noise, 1, 1), (noise, rate, given.steps)]

    def of_test(noise: float) -> Releases:
        return [(count_noise, 1, 1), (noise, 1, 3)]

    noise, test_noise = (least_noise(x, given.epsilon, given.delta) for x in (of_training, of_test))

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    collator = DataCollatorWithPadding(tokenizer)
    training, held_out = [], []
    for text, label in rows:
        part = held_out if is_held_out(text, given.held_out / count) else training
        tokens = tokenizer(text, truncation=True, max_length=MAX_TOKENS)
        part.append({**tokens, "label": labels.index(label)})
    test = DataLoader(held_out, batch_size=64, collate_fn=collator)

    torch.manual_seed(0)  # every rank starts from the same adapters
    model = AutoModelForSequenceClassification.from_pretrained(given.model, num_labels=len(labels))
    lora = LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(model, lora).to(device)
    backward = private_backward(
        lambda batch: model(**batch).loss,
        model,
        max_norm=1.0,
        noise_multiplier=noise,
        batch_size=given.batch_size,
        generator=generator,
        group=group,
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=given.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, given.steps)

    before = hits(model, test, device) if rank == 0 else 0
    model.train()
    for _ in trange(given.steps, desc="private steps", disable=rank > 0):
        # Each rank samples from its own part, and an empty batch is a step like any other.
        drawn = [row for row in training[rank::ranks] if chance.random() < rate]
        backward(collator(drawn).to(device) if drawn else None)
        optimizer.step()
        schedule.step()

    if rank == 0:
        figures = len(held_out), before, hits(model, test, device)
        total, *right = (chance.gauss(figure, test_noise) for figure in figures)
        before, after = (min(1, max(0, figure / max(1, total))) for figure in right)
        epsilon = max(epsilon_of(x, given.delta) for x in (of_training(noise), of_test(test_noise)))
        caveat = "" if given.seed is None else ", but not against anyone who can guess --seed"
        print(f"About {count:,} texts, {len(labels)} labels, noise multiplier {noise:.2f}")
        print(f"ε = {epsilon:.2f} at δ = {given.delta:g}{caveat}")
        print(f"Held-out accuracy, with noise: {before:.1%} before, {after:.1%} after")
    if group is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
