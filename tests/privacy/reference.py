"""A small model, and clipping by a loop of ordinary autograd."""

import fnmatch

import torch
import torch.nn.functional as F
from torch import nn

from tests.gradients.loop import loop_grads


class Tagger(nn.Module):
    """The output layer is tied to the embedding, and the loss never reaches `spare`."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.encoder = nn.Sequential(nn.Conv1d(6, 5, 2), nn.Tanh(), nn.Flatten(), nn.Linear(10, 6))
        self.head = nn.Linear(6, 11)
        self.head.weight = self.embed.weight
        self.spare = nn.Parameter(torch.ones(3))
        # DistributedDataParallel broadcasts buffers in each forward pass.
        self.register_buffer("scale", torch.tensor(0.5))

    def forward(self, x):
        return self.head(self.encoder(self.scale * self.embed(x).mT))


def loss_of(model):
    return lambda x, y, weight, *rest: (F.cross_entropy(model(x), y) * weight).sum()


def examples(size):
    """The weights put the norms on both sides of 1."""
    return torch.randint(11, (size, 3)), torch.randint(11, (size,)), torch.rand(size) ** 2


def clipped_by_loop(loss, model, batch, max_norm, ids=None):
    """The sums, without what is not finite, and the norms for each example's unit."""
    grads = loop_grads(loss, model, *batch)[0]
    ids = list(range(len(batch[0]))) if ids is None else ids
    limits = max_norm if isinstance(max_norm, dict) else {"*": max_norm}
    group_of = {name: next(p for p in limits if fnmatch.fnmatch(name, p)) for name in grads}
    sums = {name: torch.zeros_like(rows[0]) for name, rows in grads.items()}
    norms = {pattern: torch.zeros(len(ids)) for pattern in limits}
    for unit in set(ids):
        members = [n for n, other in enumerate(ids) if other == unit]
        summed = {name: rows[members].sum(0) for name, rows in grads.items()}
        for pattern, limit in limits.items():
            names = [name for name in summed if group_of[name] == pattern]
            norm = torch.cat([summed[name].flatten() for name in names]).norm()
            norms[pattern][members] = norm
            if all(grad.isfinite().all() for grad in summed.values()):
                for name in names:
                    sums[name] += summed[name] * (limit / norm).clamp(max=1)
    return sums, norms if isinstance(max_norm, dict) else norms["*"]


def grads_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])
