"""Per-sample gradients, and what is computed from them."""
