"""A loop of ordinary autograd, and the comparison of all three functions with it."""

import torch
from torch.utils import _pytree as pytree

from batching import clipped_grad_sum, per_sample_grad, per_sample_grad_norm


def loop_grads(loss, model, *args, **kwargs):
    """Each example's gradients by name, and its loss."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    size = next(len(x) for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x))
    grads, losses = {name: [] for name in named}, []
    for n in range(size):
        one = pytree.tree_map_only(torch.Tensor, lambda x, n=n: x[n : n + 1], (args, kwargs))
        value = loss(*one[0], **one[1])
        found = [None] * len(named)
        if value.requires_grad:
            inputs = list(named.values())
            found = torch.autograd.grad(value, inputs, retain_graph=True, allow_unused=True)
        for (name, p), grad in zip(named.items(), found):
            grads[name].append(torch.zeros_like(p) if grad is None else grad.to_dense())
        losses.append(value.detach().reshape(()))
    return {name: torch.stack(rows) for name, rows in grads.items()}, torch.stack(losses)


def norms_of(grads):
    return {name: rows.reshape(len(rows), -1).norm(dim=1) for name, rows in grads.items()}


def total_norms(grads):
    return torch.stack(list(norms_of(grads).values())).norm(dim=0)


def clipped_sum_of(grads, max_norm):
    factors = (max_norm / total_norms(grads)).clamp(max=1)
    return {name: torch.tensordot(factors.to(rows), rows, 1) for name, rows in grads.items()}


def assert_gradients_match(loss, model, *args, tol=None, **options):
    """With fallbacks forbidden unless `fallback` says otherwise. Half the examples are clipped."""
    options = {"fallback": "error", "chunk_size": None, **options}
    close = lambda got, want: torch.testing.assert_close(got, want, rtol=tol, atol=tol)
    want, losses = loop_grads(loss, model, *args)
    norms = total_norms(want)
    assert norms.max() > 0
    limit = float(norms[norms > 0].median())
    close(per_sample_grad(loss, model, return_losses=True, **options)(*args), (want, losses))
    close(per_sample_grad_norm(loss, model, by_parameter=True, **options)(*args), norms_of(want))
    clipped = clipped_grad_sum(loss, model, limit, return_norms=True, **options)
    close(clipped(*args), (clipped_sum_of(want, limit), norms))
    assert all(p.grad is None for p in model.parameters())


def wavy(model):
    """A loss whose gradient differs at every element of the model's output."""

    def loss(*inputs):
        outputs = [x for x in pytree.tree_leaves(model(*inputs)) if x is not None]
        return sum((x + 0.3).sin().sum() for x in outputs)

    return loss
