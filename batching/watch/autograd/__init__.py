"""Autograd inside a map: custom Functions, checkpoints and gradients taken by the function."""
