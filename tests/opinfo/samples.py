"""One OpInfo sample as a function of its tensors, and examples that differ from each other."""

import re

import torch
from torch.utils import _pytree as pytree

# Moving elements would silently break a precondition (symmetry, rank, pivots, order, offsets).
_STRUCTURED = re.compile(r"linalg\.|cholesky|lu_|svd|pinverse|_segment_|searchsorted|bucketize")
# Their vectors are unique only up to a phase.
_SIGN_FREE = re.compile(r"(linalg\.)?(svd|eigh?)$")


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


class Sample:
    def __init__(self, op, sample):
        self.op = op
        self.is_sign_free = bool(_SIGN_FREE.match(op.name))
        self.finish = sample.output_process_fn_grad
        self.leaves, self.spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.slots = [
            n for n, x in enumerate(self.leaves) if torch.is_tensor(x) and x.layout == torch.strided
        ]
        self.tensors = [self.leaves[n].detach() for n in self.slots]
        self.wrt = tuple(n for n, slot in enumerate(self.slots) if self.leaves[slot].requires_grad)

    def arguments(self, tensors):
        given = dict(zip(self.slots, tensors))
        leaves = [given.get(n, leaf) for n, leaf in enumerate(self.leaves)]
        return pytree.tree_unflatten(leaves, self.spec)

    def call(self, *tensors, **extra):
        x, args, kwargs = self.arguments(tensors)
        return self.op(x, *args, **kwargs, **extra)

    def outputs(self, result):
        leaves = [x for x in pytree.tree_leaves(result) if x is not None]
        leaves = [x if torch.is_tensor(x) else torch.tensor(x) for x in leaves]
        return [x.abs() for x in leaves] if self.is_sign_free else leaves

    def forward(self, *tensors):
        return self.outputs(self.call(*tensors))

    def differentiable(self, *tensors):
        return [x for x in self.outputs(self.finish(self.call(*tensors))) if is_inexact(x)]


def weighted_sum(outputs):
    """Uneven weights, since a plain sum has no gradient through softmax and the norms."""
    reals = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in outputs]
    weights = [torch.arange(x.numel(), device=x.device).cos().view(x.shape) for x in reals]
    return sum((x * weight).sum() for x, weight in zip(reals, weights))


def vary(op, tensor, number, boldness):
    """The tensor of one example. Boldness 2 moves and scales, 1 scales, 0 changes nothing."""
    if boldness == 2 and not _STRUCTURED.match(op.name):
        tensor = ~tensor if tensor.dtype == torch.bool and number == 2 else tensor.roll(number)
    if boldness and is_inexact(tensor) and tensor.element_size() > 1:
        low = getattr(op, "domain", (None, None))[0]
        tensor = tensor * (1 + number * (0.07 if low is not None and low > 0 else -0.07))
    return tensor
