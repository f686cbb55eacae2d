"""Custom autograd Functions and activation checkpoints inside a map or a Jacobian.

No mode sees `Function.apply`, `checkpoint` or `torch.autograd.backward` under a transform, so
importing this package diverts them. Outside our maps and Jacobians, they run PyTorch's own code.
"""

from batching.autograd import backward, checkpoints, functions

__all__ = ["backward", "checkpoints", "functions"]
