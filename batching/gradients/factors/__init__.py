"""The algebra of per-sample gradients that are held as factors."""
