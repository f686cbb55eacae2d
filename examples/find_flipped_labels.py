"""Find wrong labels in scikit-learn's handwritten digits by per-sample gradient norm.

A model that is trained briefly learns the digits and not the mistakes. The examples whose labels
are wrong then still pull hard on its weights, so their gradients are the largest.
"""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from batching import per_sample_grad_norm

FLIPPED = 90
EPOCHS = 10


def digits_with_mistakes() -> tuple[Tensor, Tensor, Tensor]:
    """The images, their labels, and the numbers of the examples whose label we changed."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target, dtype=torch.int64)
    flipped = torch.randperm(len(labels))[:FLIPPED]
    labels[flipped] = (labels[flipped] + torch.randint(1, 10, (FLIPPED,))) % 10
    return images, labels, flipped


def timed(function: Callable[[], Tensor]) -> tuple[Tensor, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def main() -> None:
    torch.manual_seed(0)
    images, labels, flipped = digits_with_mistakes()
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model(x), y)

    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            loss(images[rows], labels[rows]).backward()
            optimizer.step()

    def in_a_loop() -> Tensor:
        norms = []
        for x, y in zip(images.split(1), labels.split(1)):
            grads = torch.autograd.grad(loss(x, y), list(model.parameters()))
            norms.append(torch.cat([grad.flatten() for grad in grads]).norm())
        return torch.stack(norms)

    grad_norms = per_sample_grad_norm(loss, model)
    _, first_call = timed(lambda: grad_norms(images, labels))
    norms, ours = timed(lambda: grad_norms(images, labels))
    expected, loop = timed(in_a_loop)
    torch.testing.assert_close(norms, expected, rtol=1e-3, atol=1e-4)

    found = int(torch.isin(norms.topk(FLIPPED).indices, flipped).sum())
    print(f"Flipped {FLIPPED} of {len(labels)} labels, and trained for {EPOCHS} epochs.")
    print(f"Found {found} of them among the {FLIPPED} examples with the largest gradient norms.")
    print(f"per_sample_grad_norm: {1e3 * ours:.0f} ms, after {first_call:.1f} s for the first call")
    print(f"loop, with the same result: {1e3 * loop:.0f} ms, {loop / ours:.0f} times as long")


if __name__ == "__main__":
    main()
