"""What becomes of the gradients of each run."""
