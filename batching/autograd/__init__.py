"""Custom autograd Functions and activation checkpoints inside a map or a Jacobian.

No mode sees `Function.apply` or `checkpoint` under a transform, so importing this package diverts
them. Outside our maps and Jacobians, they run PyTorch's own code.
"""

from batching.autograd import checkpoints, functions

__all__ = ["checkpoints", "functions"]
