"""Staging: the function is interpreted once, on tensors without data, and leaves a graph behind."""
