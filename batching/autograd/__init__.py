"""Custom autograd Functions, activation checkpoints and TorchScript inside a map or a Jacobian.

No mode sees their calls under a transform, so importing this package diverts them. Outside our maps
and Jacobians, they run PyTorch's own code.
"""

from batching.autograd import checkpoints, functions, scripts

__all__ = ["checkpoints", "functions", "scripts"]
