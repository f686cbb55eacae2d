"""Our kernels in PyTorch's dispatcher, and how they get there."""
