"""The containers that are registered with PyTorch."""

import torch.utils._cxx_pytree  # noqa: F401  # fills optree's "torch" namespace
from torch.utils import _pytree

# By type, the functions that take a container apart and rebuild it.
NODES = _pytree.SUPPORTED_NODES
