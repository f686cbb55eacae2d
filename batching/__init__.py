"""A vmap for PyTorch: `vmap(f)(xs)` equals `torch.stack([f(x) for x in xs])`."""

from batching.core.errors import FallbackError, FallbackWarning
from batching.gradients.per_sample import clipped_grad_sum, per_sample_grad, per_sample_grad_norm
from batching.transform import vmap

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "clipped_grad_sum",
    "per_sample_grad",
    "per_sample_grad_norm",
    "vmap",
]
