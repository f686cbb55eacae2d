"""Fine-tune a pretrained text model with LoRA under differential privacy.

    python examples/private_fine_tuning.py
    torchrun --nproc-per-node=2 examples/private_fine_tuning.py

The model learns to tell which package of Python's standard library a sentence of documentation
comes from. With --csv it learns your own file instead, which has the columns `text` and `label`.
Each row is protected on its own.
"""

import argparse
import ast
import csv
import os
import random
import re
import secrets
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding
from transformers.utils import logging

from batching import private_backward

PACKAGES = "asyncio", "email", "logging", "unittest"
MAX_TOKENS = 32

Row = tuple[str, str]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--csv", type=Path, help="a file with the columns text and label")
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=128, help="expected, over all ranks")
    parser.add_argument("--learning-rate", type=float, default=1e-2)
    parser.add_argument("--held-out", type=int, default=400, help="rows kept for the test")
    parser.add_argument("--seed", type=int, help="repeatable, and so private only if it is secret")
    return parser.parse_args()


def library_sentences() -> list[Row]:
    """The sentences of the packages' docstrings. Those of one docstring stay next to each other."""
    docstrings = []
    for package in PACKAGES:
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
                    docstrings.append((" ".join((ast.get_docstring(node) or "").split()), package))
    random.Random(0).shuffle(docstrings)
    sentences = {
        sentence: package
        for text, package in docstrings
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", text)
        if len(sentence.split()) >= 6
    }
    return list(sentences.items())


def csv_rows(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        if not {"text", "label"} <= set(reader.fieldnames or ()):
            raise SystemExit(f"{path} needs the columns text and label, not {reader.fieldnames}.")
        rows = [(row["text"], row["label"]) for row in reader]
    random.Random(0).shuffle(rows)
    return rows


@torch.no_grad()
def accuracy(model: torch.nn.Module, loader: DataLoader, device: torch.device) -> float:
    model.eval()
    batches = (batch.to(device) for batch in loader)
    hits = [model(**batch).logits.argmax(1) == batch["labels"] for batch in batches]
    return torch.cat(hits).float().mean().item()


def main() -> None:
    given = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.getenv("LOCAL_RANK", "0"))))
    group, rank, ranks = None, 0, 1
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        group, rank, ranks = dist.group.WORLD, dist.get_rank(), dist.get_world_size()

    rows = csv_rows(given.csv) if given.csv else library_sentences()
    if len(rows) < given.held_out + given.batch_size:
        raise SystemExit(f"There are only {len(rows)} rows. Lower --held-out or --batch-size.")
    labels = sorted({label for _, label in rows})
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    collator = DataCollatorWithPadding(tokenizer)
    encoded = [
        {**tokenizer(text, truncation=True, max_length=MAX_TOKENS), "label": labels.index(label)}
        for text, label in rows
    ]
    held_out = DataLoader(encoded[: given.held_out], batch_size=64, collate_fn=collator)
    training = encoded[given.held_out :]

    torch.manual_seed(0)  # every rank starts from the same adapters
    model = AutoModelForSequenceClassification.from_pretrained(given.model, num_labels=len(labels))
    lora = LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(model, lora).to(device)
    # Whoever knows this seed can tell the samples and take the noise away.
    torch.manual_seed(secrets.randbits(63) if given.seed is None else given.seed + rank)

    # Each rank samples from its own part, and an empty batch is a step like any other.
    rate, mine = given.batch_size / len(training), training[rank::ranks]
    sampler = UniformWithReplacementSampler(
        num_samples=len(mine), sample_rate=rate, steps=given.steps
    )
    loader = DataLoader(
        mine,
        batch_sampler=sampler,
        collate_fn=lambda drawn: collator(drawn).to(device) if drawn else None,
    )
    noise = get_noise_multiplier(
        target_epsilon=given.epsilon, target_delta=given.delta, sample_rate=rate, steps=given.steps
    )
    backward = private_backward(
        lambda batch: model(**batch).loss,
        model,
        max_norm=1.0,
        noise_multiplier=noise,
        batch_size=given.batch_size,
        group=group,
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=given.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, given.steps)
    accountant = RDPAccountant()

    before = accuracy(model, held_out, device) if rank == 0 else None
    model.train()
    for batch in tqdm(loader, desc="private steps", disable=rank > 0):
        backward(batch)
        optimizer.step()
        schedule.step()
        accountant.step(noise_multiplier=noise, sample_rate=rate)

    if rank == 0:
        epsilon, after = accountant.get_epsilon(given.delta), accuracy(model, held_out, device)
        print(f"{len(training):,} texts, {len(labels)} labels, noise multiplier {noise:.2f}")
        print(f"ε = {epsilon:.2f} at δ = {given.delta:g}")
        print(f"Held-out accuracy: {before:.1%} before, {after:.1%} after")
    if group is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
