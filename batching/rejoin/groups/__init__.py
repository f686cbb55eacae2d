"""Tensors on part of a level: which rows run, and how values are cut down and joined."""
