"""Writes version2.pickle. Run it from a checkout of the second release, 6a5e11f."""

import pickle
import sys

import torch
from torch import nn

import batching

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 1))
# A loss that pickles, and whose gradient has every kind of term but that of experts.
layers = nn.Embedding(50, 30), nn.Conv1d(2, 20, 25), nn.Flatten(), nn.Linear(120, 30)
deep = nn.Sequential(*layers, nn.Tanh(), nn.Linear(30, 1))
factored = batching.factored_grad(deep, deep, chunk_size=2)(torch.randint(50, (3, 2)))
groups = {"*.weight": 0.5, "*": 0.25}
saved = {
    "vmap": batching.vmap(torch.sin, 1, 1, max_memory="1 MiB", fallback="error"),
    "nested": batching.vmap(batching.vmap(torch.sin), reduce="sum"),
    "custom_vmap": batching.custom_vmap(torch.sin),
    "shared": batching.shared(torch.ones(3)),
    "per_sample_grad": batching.per_sample_grad(model, model, parameters="*.weight"),
    "per_sample_grad_norm": batching.per_sample_grad_norm(model, model, return_losses=True),
    "clipped_grad_sum": batching.clipped_grad_sum(model, model, groups, return_norms=True),
    "private_backward": batching.private_backward(
        model, model, 0.5, 2.0, 4, generator=torch.Generator().manual_seed(7), nonfinite="propagate"
    ),
    "factored_grad": batching.factored_grad(model, model, chunk_size=1, max_memory="1 MiB"),
    "factored": (factored, factored.norms(), factored.sketch(8, 1)),
    "explain": batching.explain(batching.vmap(torch.sin), torch.ones(2)),
    "eval_shape": batching.eval_shape(torch.sin, torch.ones(3)),
    "model": model,
}
with open(sys.argv[1], "wb") as file:
    pickle.dump(saved, file)
