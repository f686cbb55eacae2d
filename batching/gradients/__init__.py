"""Per-sample gradients, their norms and clipped sums, and Jacobians."""
