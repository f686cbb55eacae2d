"""A vmap for PyTorch: `vmap(f)(xs)` equals `torch.stack([f(x) for x in xs])`."""

from batching.core.errors import FallbackError, FallbackWarning
from batching.transform import vmap

__all__ = ["FallbackError", "FallbackWarning", "vmap"]
